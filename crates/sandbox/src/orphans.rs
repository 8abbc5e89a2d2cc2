//! Tells a dead worker's spare from a live one's. Postgres knows which runs have ended, but knows nothing of spares.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::time::Duration;

use crate::blueprint::SandboxId;

/// What is half made after this long was left by a crash.
pub const ORPHAN_AGE: Duration = Duration::from_secs(60);

/// Locks on a spare's folders, which the kernel releases when the worker dies.
pub struct Hold {
    _locked: Vec<File>,
}

impl Hold {
    /// A run's own folders need none.
    pub fn take(id: SandboxId, folders: impl IntoIterator<Item = impl AsRef<Path>>) -> io::Result<Hold> {
        let folders = folders.into_iter().filter(|_| matches!(id, SandboxId::Spare(_)));
        Ok(Hold { _locked: folders.map(|folder| lock(folder.as_ref())).collect::<Result<_, _>>()? })
    }
}

fn lock(folder: &Path) -> io::Result<File> {
    let folder = File::open(folder)?;
    folder.try_lock()?;
    Ok(folder)
}

/// The sandbox of this name, unless it is a spare whose folder is held.
pub fn unless_held(name: &str, folder: &Path) -> Option<SandboxId> {
    name.parse().ok().filter(|id| matches!(id, SandboxId::Run(_)) || lock(folder).is_ok())
}

pub fn is_old(folder: &Path) -> bool {
    let made = fs::metadata(folder).and_then(|metadata| metadata.modified());
    made.is_ok_and(|made| made.elapsed().is_ok_and(|age| age > ORPHAN_AGE))
}
