//! Filling an empty folder from a saved workspace.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;

use super::scan::Stamp;
use super::{Content, Folder, Manifest, name};

impl Folder {
    /// `next_chunk` is asked for the chunks of each file, in the manifest's order.
    pub async fn restore(
        root: &Path,
        saved: Manifest,
        mut next_chunk: impl AsyncFnMut() -> io::Result<Vec<u8>>,
    ) -> io::Result<Folder> {
        for (key, entry) in &saved.0 {
            let path = root.join(name::unescape(key));
            match &entry.content {
                Content::Folder => fs::create_dir(path)?,
                Content::Symlink(target) => symlink(name::unescape(target), path)?,
                Content::File { chunks, .. } => {
                    let mut file = File::create_new(path)?;
                    for _ in chunks {
                        file.write_all(&next_chunk().await?)?;
                    }
                }
            }
        }

        // Backwards, since a folder's mode may shut us out of what it holds.
        let mut stamps = HashMap::new();
        for (key, entry) in saved.0.iter().rev() {
            let path = root.join(name::unescape(key));
            let mtime = TimeSpec::new(entry.mtime.0, entry.mtime.1.into());
            utimensat(AT_FDCWD, &path, &mtime, &mtime, UtimensatFlags::NoFollowSymlink)?;
            if !matches!(entry.content, Content::Symlink(_)) {
                fs::set_permissions(&path, Permissions::from_mode(entry.mode))?;
            }
            if matches!(entry.content, Content::File { .. }) {
                stamps.insert(key.clone(), Stamp::once_settled(&fs::metadata(&path)?));
            }
        }
        if !stamps.is_empty() {
            tokio::time::sleep(super::scan::CLOCK_TICK).await;
        }
        Ok(Folder { root: root.to_owned(), saved, stamps })
    }
}
