//! Making a volume of a folder.

use std::collections::HashMap;
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use pg::params;
use runtime::workspace::Usage;
use tokio_postgres::Client;
use tokio_postgres::types::Type;
use uuid::Uuid;

/// The default `max_mb` of `create_shared_volume`.
pub const DEFAULT_MAX_MB: u16 = 100;
/// About what one statement carries.
const BATCH_BYTES: usize = 16 << 20;

const WRITE: &str = "
    SELECT count(CASE WHEN f.content IS NOT NULL THEN agents.write_file($1, f.path, f.content, f.executable)
                      WHEN f.target IS NOT NULL THEN agents.write_symlink($1, f.path, f.target)
                      ELSE agents.write_folder($1, f.path) END)
    FROM unnest($2, $3, $4, $5) f(path, content, executable, target)";

/// The files, folders and links in a folder. It is made before any file is read, so one that is too large costs little.
pub struct Listing {
    root: PathBuf,
    max_mb: u16,
    paths: Vec<(PathBuf, Metadata)>,
}

/// A folder has neither content nor a target.
pub struct LocalFile {
    pub path: String,
    pub content: Option<Vec<u8>>,
    pub is_executable: bool,
    pub target: Option<String>,
}

#[derive(Debug)]
pub struct TooLarge(String);

impl std::error::Error for TooLarge {}

impl std::fmt::Display for TooLarge {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(&self.0)
    }
}

/// Copies everything in a folder, as `Listing::put` does.
pub async fn put_folder(client: &Client, folder: &Path, path: &str, mode: &str) -> anyhow::Result<Uuid> {
    Listing::of(folder, DEFAULT_MAX_MB, |_, _| true)?.put(client, path, mode, |_| ()).await
}

impl Listing {
    /// `keeps` is asked about each relative path, a folder before what it holds. No link is followed.
    pub fn of(
        root: &Path,
        max_mb: u16,
        mut keeps: impl FnMut(&Path, &Metadata) -> bool,
    ) -> anyhow::Result<Listing> {
        let mut listing = Listing { root: root.to_owned(), max_mb, paths: Vec::new() };
        let (mut usage, mut folders) = (Usage::up_to(u64::from(max_mb) << 20), vec![PathBuf::new()]);
        while let Some(folder) = folders.pop() {
            let place = root.join(&folder);
            let unreadable = || format!("could not read the folder {}", place.display());
            for child in fs::read_dir(&place).with_context(unreadable)? {
                let child = child.with_context(unreadable)?;
                let (path, metadata) =
                    (folder.join(child.file_name()), child.metadata().with_context(unreadable)?);
                if !keeps(&path, &metadata) {
                    continue;
                } else if metadata.is_dir() {
                    folders.push(path.clone());
                } else if !metadata.is_file() && !metadata.is_symlink() {
                    continue;
                }
                let added =
                    usage.add(&path.to_string_lossy(), if metadata.is_dir() { 0 } else { metadata.size() });
                listing.paths.push((path, metadata));
                if added.is_err() {
                    bail!(listing.too_large());
                }
            }
        }
        Ok(listing)
    }

    fn too_large(&self) -> TooLarge {
        let mut sizes = HashMap::<_, u64>::new();
        for (path, metadata) in &self.paths {
            *sizes.entry(path.iter().next().unwrap_or_default()).or_default() += metadata.size();
        }
        let largest = sizes.into_iter().max_by_key(|(_, bytes)| *bytes).unwrap_or_default().0.display();
        TooLarge(format!(
            "{} holds more than {} MB, much of it in {largest}",
            self.root.display(),
            self.max_mb
        ))
    }

    /// Reads each as it is asked for.
    pub fn files(&self) -> impl Iterator<Item = anyhow::Result<LocalFile>> {
        self.paths.iter().map(|(relative, metadata)| {
            let path = self.root.join(relative);
            let unreadable = || format!("could not read {}", path.display());
            let text = |name: &Path| {
                let text = name.to_str().map(str::to_owned);
                text.with_context(|| format!("{} has a name that is not UTF-8; rename it", path.display()))
            };
            let content = metadata.is_file().then(|| fs::read(&path)).transpose().with_context(unreadable)?;
            let target =
                metadata.is_symlink().then(|| fs::read_link(&path)).transpose().with_context(unreadable)?;
            Ok(LocalFile {
                path: text(relative)?,
                content,
                is_executable: metadata.is_file() && metadata.mode() & 0o100 != 0,
                target: target.as_deref().map(text).transpose()?,
            })
        })
    }

    /// Makes a volume in the client's open transaction, and returns its id. Each file first goes through `edit`.
    pub async fn put(
        &self,
        client: &Client,
        mount_path: &str,
        mode: &str,
        mut edit: impl FnMut(&mut LocalFile),
    ) -> anyhow::Result<Uuid> {
        const CREATE: &str = "SELECT agents.create_shared_volume($1, '{}', $2, $3)";
        let max_mb = i32::from(self.max_mb);
        let created = client.query_typed_one(CREATE, params![mount_path, mode, max_mb]).await?;
        let (volume, mut batch, mut bytes) = (created.try_get(0)?, Vec::new(), 0);
        for file in self.files() {
            let mut file = file?;
            edit(&mut file);
            bytes += file.path.len() + file.content.as_ref().map_or(0, Vec::len);
            batch.push(file);
            if bytes >= BATCH_BYTES {
                write(client, volume, &std::mem::take(&mut batch)).await?;
                bytes = 0;
            }
        }
        write(client, volume, &batch).await?;
        Ok(volume)
    }
}

async fn write(client: &Client, volume: Uuid, files: &[LocalFile]) -> anyhow::Result<()> {
    let paths: Vec<_> = files.iter().map(|it| &it.path).collect();
    let contents: Vec<_> = files.iter().map(|it| it.content.as_deref()).collect();
    let executables: Vec<_> = files.iter().map(|it| it.is_executable).collect();
    let targets: Vec<_> = files.iter().map(|it| it.target.as_deref()).collect();
    client
        .query_typed(
            WRITE,
            &[
                (&volume, Type::UUID),
                (&paths, Type::TEXT_ARRAY),
                (&contents, Type::BYTEA_ARRAY),
                (&executables, Type::BOOL_ARRAY),
                (&targets, Type::TEXT_ARRAY),
            ],
        )
        .await?;
    Ok(())
}
