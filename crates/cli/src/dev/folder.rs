//! The folder that holds the cluster, the worker's state and the logs.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use client::terminal::Stream;

/// Also marks the folder as ours.
const LOCK: &str = "pg-agents-dev.lock";

pub struct Folder {
    path: PathBuf,
    temporary: bool,
    _lock: File,
}

impl Folder {
    /// Opens `kept`, or else makes a folder that is deleted on drop.
    pub fn open(kept: Option<&Path>) -> anyhow::Result<Folder> {
        let fresh = || std::env::temp_dir().join(format!("pg-agents-dev-{:08x}", rand::random::<u32>()));
        let path = kept.map_or_else(fresh, Path::to_owned);
        let made = DirBuilder::new().recursive(kept.is_some()).mode(0o711).create(&path);
        made.with_context(|| format!("could not make the folder {}", path.display()))?;
        let path = path.canonicalize()?;
        let shown = path.display();
        ensure!(
            path.join(LOCK).exists() || fs::read_dir(&path)?.next().is_none(),
            "{shown} holds other files. Give --data-dir a new or empty folder."
        );
        let lock = File::create(path.join(LOCK)).with_context(|| format!("could not write in {shown}"))?;
        ensure!(lock.try_lock().is_ok(), "another `pg-agents dev` is using {shown}. Stop that one first.");
        // Root runs Postgres as another user, who must get through to the cluster.
        fs::set_permissions(&path, Permissions::from_mode(0o711))?;
        Ok(Folder { path, temporary: kept.is_none(), _lock: lock })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// Writes a file that only we can read.
    pub fn write(&self, name: &str, content: &str) -> anyhow::Result<PathBuf> {
        let path = self.join(name);
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&path);
        file.and_then(|mut file| file.write_all(content.as_bytes()))
            .with_context(|| format!("could not write {}", path.display()))?;
        Ok(path)
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        if self.temporary
            && let Err(error) = fs::remove_dir_all(&self.path)
        {
            Stream::Err.say(format!("Could not delete {}: {error}", self.path.display()));
        }
    }
}
