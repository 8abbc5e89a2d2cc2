//! `STATE_DIR/link/ID`: the folder that a sandbox sees, with its socket and `agentctl`.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use base::secret::Secret;
use tokio::net::UnixListener;
use uuid::Uuid;

use crate::blueprint::SandboxId;
use crate::orphans::{self, Hold};

/// A sandbox's user may open files in a folder, but not list it.
const SEARCH_ONLY: u32 = 0o711;
const INSTALL_FILE: &str = "install";

#[derive(Clone)]
pub struct LinkFolders {
    root: PathBuf,
    pub install: String,
}

pub struct LinkFolder {
    pub id: SandboxId,
    pub path: PathBuf,
    /// Opens this link and nothing else. Only the sandbox's PID 1 has it.
    pub key: Secret,
    pub socket_name: String,
    _hold: Hold,
}

impl LinkFolder {
    pub const AGENTCTL: &str = "bin/agentctl";
}

/// A short path to a socket in `folder`. The limit is 107 bytes, and the state folder's path may be longer.
pub fn short_path(folder: &File, name: &str) -> String {
    format!("/proc/self/fd/{}/{name}", folder.as_raw_fd())
}

impl LinkFolders {
    pub fn new(state_dir: &Path, install: &str) -> anyhow::Result<LinkFolders> {
        let root = state_dir.join("link");
        let made = fs::create_dir_all(&root).and_then(|()| root.canonicalize());
        let root =
            made.with_context(|| format!("could not make {}; choose another --state-dir", root.display()))?;
        // This fails for a volume that another user owns, whose mode is then that user's choice.
        let _ = fs::set_permissions(&root, Permissions::from_mode(SEARCH_ONLY));
        Ok(LinkFolders { root, install: install.to_owned() })
    }

    /// A trial sandbox has no run, so under our own name other workers would remove it as an orphan.
    pub fn for_trials(&self) -> LinkFolders {
        LinkFolders { install: "trial".to_owned(), ..self.clone() }
    }

    pub fn path_of(&self, id: SandboxId) -> PathBuf {
        self.root.join(id.to_string())
    }

    pub fn make(&self, id: SandboxId, agentctl: &Path) -> io::Result<(LinkFolder, UnixListener)> {
        let path = self.path_of(id);
        for folder in [&path, &path.join("bin")] {
            fs::create_dir(folder)?;
            fs::set_permissions(folder, Permissions::from_mode(SEARCH_ONLY))?;
        }
        // Before the folder names its install, and so can be listed.
        let _hold = Hold::take(id, [&path])?;
        fs::write(path.join(INSTALL_FILE), &self.install)?;
        let program = path.join(LinkFolder::AGENTCTL);
        // With --link-volume, the folder is on another file system.
        fs::hard_link(agentctl, &program).or_else(|_| fs::copy(agentctl, &program).map(drop))?;

        let key = Secret::new(Uuid::new_v4().simple().to_string());
        let socket_name = runtime::link::socket_name(key.expose());
        let listener = UnixListener::bind(short_path(&File::open(&path)?, &socket_name))?;
        fs::set_permissions(path.join(&socket_name), Permissions::from_mode(0o666))?;
        Ok((LinkFolder { id, path, key, socket_name, _hold }, listener))
    }

    pub fn remove(&self, id: SandboxId) -> io::Result<()> {
        match fs::remove_dir_all(self.path_of(id)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }

    /// One that can't be removed now stays in `list`, for a later sweep.
    pub fn discard(&self, id: SandboxId) {
        if let Err(error) = self.remove(id) {
            tracing::warn!(sandbox = %id, "could not remove a link folder: {error}");
        }
    }

    /// Workers of other databases may share the state folder, and theirs are left out, as are spares that a worker holds.
    pub fn list(&self) -> Vec<SandboxId> {
        let is_ours = |folder: &fs::DirEntry| match fs::read_to_string(folder.path().join(INSTALL_FILE)) {
            Ok(install) if !install.is_empty() => install == self.install,
            // One that still names no install was left by a crash.
            _ => orphans::is_old(&folder.path()),
        };
        let folders = fs::read_dir(&self.root).into_iter().flatten().flatten().filter(is_ours);
        folders
            .filter_map(|folder| orphans::unless_held(folder.file_name().to_str()?, &folder.path()))
            .collect()
    }
}
