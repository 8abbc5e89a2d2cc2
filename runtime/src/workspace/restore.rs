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

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;

    use super::*;
    use crate::workspace::{CHUNK_BYTES, FileEntry};

    #[tokio::test]
    async fn a_restored_folder_equals_the_scanned_one_and_only_later_changes_are_found() -> io::Result<()> {
        let (source, copy) = (tempfile::tempdir()?, tempfile::tempdir()?);
        let original = Folder::restore(source.path(), Manifest::default(), async || Ok(Vec::new())).await?;
        let odd = Path::new("pen").join(OsStr::from_bytes(b"new\nline\xff%41"));
        fs::create_dir(source.path().join("pen"))?;
        fs::write(source.path().join(&odd), vec![7; CHUNK_BYTES + 1])?;
        fs::set_permissions(source.path().join(&odd), Permissions::from_mode(0o751))?;
        fs::write(source.path().join("sheep"), "dolly")?;
        symlink("/nowhere", source.path().join("link"))?;

        let scan = original.scan(1 << 20)?;
        let mut saved = Manifest::default();
        saved.apply(original.changes(&scan));
        let chunks = saved.0.values().flat_map(FileEntry::chunks).map(|(hash, _)| scan.chunk(hash));
        let mut chunks = chunks.collect::<Vec<_>>().into_iter();
        let restored = Folder::restore(copy.path(), saved, async || chunks.next().expect("a chunk")).await?;

        assert_eq!(fs::read(copy.path().join(&odd))?, vec![7; CHUNK_BYTES + 1]);
        assert_eq!(restored.changes(&restored.scan(1 << 20)?), []);

        // The same size and the same time, so that only its ctime gives it away.
        let sheep = copy.path().join("sheep");
        let modified = fs::metadata(&sheep)?.modified()?;
        fs::write(&sheep, "molly")?;
        File::open(&sheep)?.set_modified(modified)?;
        fs::remove_file(copy.path().join("link"))?;
        let changes = restored.changes(&restored.scan(1 << 20)?);
        let changes: Vec<_> = changes.iter().map(|change| (&*change.path, change.entry.is_some())).collect();
        assert_eq!(changes, [("link", false), ("sheep", true)]);
        Ok(())
    }
}
