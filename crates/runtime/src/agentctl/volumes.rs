//! Keeping the replicas of volumes in a sandbox in step with the worker, between commands.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use pg_agents_runtime::link::{self, Channel, Fetched, Merged, Mount, Overlaid, Plan, VolumeCall};
use pg_agents_runtime::workspace::{Folder, SaveError, skip_chunks};

use crate::files::offer;

const SHOWN_CONFLICTS: usize = 20;

pub struct Volumes {
    channel: Channel,
    /// By path.
    replicas: BTreeMap<String, Replica>,
    /// By path, for each volume whose latest changes were undone.
    pub save_errors: BTreeMap<String, String>,
}

struct Replica {
    mount: Mount,
    folder: Folder,
}

#[derive(Default)]
pub struct Mounted {
    pub notices: Vec<String>,
    pub has_failed: bool,
    pub needs_restart: bool,
}

impl Volumes {
    pub async fn open(mut channel: Channel) -> io::Result<Volumes> {
        let (overlaid, mut replicas): (Vec<Overlaid>, _) =
            (link::receive(&mut channel, usize::MAX).await?, BTreeMap::new());
        for Overlaid { mount, upper, folders } in overlaid {
            let folder = Folder::on_overlay(Path::new(&mount.path), upper.into(), folders)?;
            replicas.insert(mount.path.clone(), Replica { mount, folder });
        }
        Ok(Volumes { channel, replicas, save_errors: BTreeMap::new() })
    }

    pub fn paths(&self) -> Vec<PathBuf> {
        self.replicas.keys().map(PathBuf::from).collect()
    }

    /// The path of the read-only volume that `path` is in, if it is in one.
    pub fn read_only_root(&self, path: &Path) -> Option<&str> {
        let mut mounts = self.replicas.values().map(|replica| &replica.mount);
        mounts.find(|it| !it.is_writable && path.starts_with(&it.path)).map(|it| it.path.as_str())
    }

    pub async fn mount(&mut self) -> io::Result<Mounted> {
        link::send(&mut self.channel, &VolumeCall::Plan(self.replicas.keys().cloned().collect())).await?;
        let Plan { mounts, notices, needs_restart } = link::receive(&mut self.channel, usize::MAX).await?;
        let mut mounted = Mounted { notices, needs_restart, has_failed: false };
        for path in self.replicas.keys().cloned().collect::<Vec<_>>() {
            if !mounts.iter().any(|mount| mount.path == path && !mount.is_new) {
                self.discard(&path);
            }
        }
        for mount in mounts.into_iter().filter(|mount| mount.is_new || mount.is_stale) {
            let path = mount.path.clone();
            if let Err(error) = self.update(mount, &mut mounted.notices).await {
                let advice = if error.kind() == io::ErrorKind::StorageFull { "; raise disk_mb" } else { "" };
                mounted.notices.push(format!("The volume at {path} could not be mounted: {error}{advice}."));
                mounted.has_failed = true;
                self.discard(&path);
            }
        }
        Ok(mounted)
    }

    /// If it is the link that failed, the next call on it fails too.
    async fn update(&mut self, mount: Mount, notices: &mut Vec<String>) -> io::Result<()> {
        let (path, mode) = (mount.path.clone(), if mount.is_writable { 0o755 } else { 0o555 });
        let root = Path::new(&path);
        if mount.is_new {
            clear_mount_point(root, notices)?;
        }
        fs::set_permissions(root, Permissions::from_mode(0o755))?;
        let replica = self
            .replicas
            .entry(path.clone())
            .or_insert_with(|| Replica { mount, folder: Folder::empty(root) });
        link::send(&mut self.channel, &VolumeCall::Fetch(path.clone())).await?;
        let fetched: Fetched = link::receive(&mut self.channel, usize::MAX).await?;
        replica.folder.learn(fetched.map_err(io::Error::other)?);
        let mut applied = Ok(());
        // One list of changes comes from the worker's cache, and one from the database.
        for _ in 0..2 {
            let changes = link::receive(&mut self.channel, usize::MAX).await?;
            applied = match applied {
                Ok(()) => replica.folder.apply(changes, &mut self.channel).await,
                failed => skip_chunks(&changes, &mut self.channel).await.and(failed),
            };
        }
        applied?;
        fs::set_permissions(root, Permissions::from_mode(mode))
    }

    /// Returns warnings. A replica whose changes are refused is thrown away, and fetched anew for the next command.
    pub async fn save(&mut self) -> io::Result<Vec<String>> {
        let mut warnings = Vec::new();
        for path in self.replicas.keys().cloned().collect::<Vec<_>>() {
            match self.merge(&path).await? {
                Ok(conflicts) => {
                    let shown = conflicts.iter().take(SHOWN_CONFLICTS);
                    warnings.extend(
                        shown.map(|message| format!("A conflict in the volume at {path}: {message}.")),
                    );
                    if let Some(more @ 1..) = conflicts.len().checked_sub(SHOWN_CONFLICTS) {
                        warnings
                            .push(format!("There are {more} more conflicts, which agents.audit_log lists."));
                    }
                }
                Err(reason) => {
                    let message = format!(
                        "The changes to the volume at {path} were not saved, and are undone: {reason}."
                    );
                    warnings.push(message.clone());
                    self.save_errors.insert(path.clone(), message);
                    self.discard(&path);
                }
            }
        }
        Ok(warnings)
    }

    async fn merge(&mut self, path: &str) -> io::Result<Merged> {
        let Some(Replica { mount, folder }) = self.replicas.get_mut(path) else { return Ok(Ok(Vec::new())) };
        let mut scan = match folder.scan(mount.max_bytes) {
            Ok(scan) => scan,
            Err(error) => return Ok(Err(SaveError::storage(error))),
        };
        if !scan.unknown.is_empty() {
            let recall = VolumeCall::Recall { path: path.to_owned(), region: scan.unknown.clone() };
            link::send(&mut self.channel, &recall).await?;
            folder.recall(&mut scan, link::receive(&mut self.channel, usize::MAX).await?);
        }
        let (changes, mut merged) = (folder.changes(&scan), Ok(Vec::new()));
        if !changes.is_empty() {
            self.save_errors.remove(path);
            let save = VolumeCall::Save { path: path.to_owned(), changes };
            merged = match offer(&mut self.channel, &save, &scan).await? {
                Ok(()) => link::receive(&mut self.channel, usize::MAX).await?,
                Err(reason) => Err(reason),
            };
        }
        folder.mark_saved(scan);
        Ok(merged)
    }

    fn discard(&mut self, path: &str) {
        if self.replicas.remove(path).is_some() {
            // A mount point stays, empty.
            let _ = remove(Path::new(path));
        }
    }
}

/// Removes a tree, even where its modes forbid that.
fn remove(path: &Path) -> io::Result<()> {
    if !fs::symlink_metadata(path)?.is_dir() {
        return fs::remove_file(path);
    }
    let mut folders = vec![path.to_owned()];
    while let Some(folder) = folders.pop() {
        fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
        let children = fs::read_dir(&folder)?.flatten();
        folders
            .extend(children.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir())).map(|it| it.path()));
    }
    fs::remove_dir_all(path).inspect_err(|_| _ = fs::set_permissions(path, Permissions::from_mode(0o555)))
}

/// Leaves an empty folder at `root`, and moves aside what the workspace had there.
fn clear_mount_point(root: &Path, notices: &mut Vec<String>) -> io::Result<()> {
    let is_empty =
        || !root.is_symlink() && fs::read_dir(root).is_ok_and(|mut children| children.next().is_none());
    if fs::symlink_metadata(root).is_ok() && !is_empty() {
        let mut names = (1..).map(|number: u32| format!("{}.moved-{number}", root.display()));
        let aside = names.find(|name| fs::symlink_metadata(name).is_err()).unwrap_or_default();
        fs::rename(root, &aside)?;
        notices.push(format!("A volume is now at {}, and what was there is at {aside}.", root.display()));
    }
    fs::create_dir_all(root)
}
