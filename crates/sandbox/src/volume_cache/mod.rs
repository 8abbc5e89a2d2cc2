//! The volumes that this worker has seen, so that a sandbox need not get every file from the database.
//!
//! Only the database fills it, never a sandbox. A run gets a snapshot only of a volume that the database has just said it
//! may use, and then adds the changes since. Whatever fails here, the run reads the database instead.

mod folders;
mod snapshot;

use std::cmp::Reverse;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use base::ids::RunId;
use folders::LockedFolder;
use parking_lot::Mutex;
use pg::DbError;
use runtime::entry::TRY_OVERLAY;
use runtime::link::WORKSPACE;
use runtime::workspace::Manifest;
pub use snapshot::{Snapshot, changes_since};
use store::Store;
use store::files::UsableVolume;
use tokio::sync::OnceCell;
use uuid::Uuid;

use crate::backend::Backend;
use crate::blueprint::Overlay;
use crate::spec::Spec;

/// A smaller volume is read from the database about as fast.
const MIN_BYTES: u64 = 256 << 10;
const IDLE_TIME: Duration = Duration::from_secs(3600);

pub struct VolumeCache {
    store: Store,
    root: PathBuf,
    max_bytes: u64,
    /// By volume, and whether it is writable, since a read-only copy has other modes.
    slots: Mutex<HashMap<(Uuid, bool), Arc<Slot>>>,
    can_overlay: OnceCell<bool>,
}

/// A snapshot and its last use. Runs wait on the lock while one of them makes it.
type Slot = tokio::sync::Mutex<Option<(Arc<Snapshot>, Instant)>>;

impl VolumeCache {
    pub fn new(store: Store, state_dir: &Path, max_bytes: u64) -> VolumeCache {
        let root = state_dir.join("volumes");
        VolumeCache { store, root, max_bytes, slots: Mutex::default(), can_overlay: OnceCell::new() }
    }

    pub async fn get(&self, run: RunId, volume: &UsableVolume) -> Option<Arc<Snapshot>> {
        if !(MIN_BYTES..=self.max_bytes / 2).contains(&volume.bytes) {
            return None;
        }
        let slot = self.slots.lock().entry((volume.id, volume.is_writable)).or_default().clone();
        let mut slot = slot.lock().await;
        let find = async {
            if let Some((snapshot, _)) = &*slot
                && snapshot.exists()
                && snapshot.is_recent(&self.store, run, volume).await?
            {
                return Ok(snapshot.clone());
            }
            Snapshot::make(&self.store, run, volume, LockedFolder::new_in(&self.root)?).await.map(Arc::new)
        };
        let snapshot = or_warn(run, find.await)?;
        *slot = Some((snapshot.clone(), Instant::now()));
        Some(snapshot)
    }

    /// The volumes that a sandbox can have as overlays. Each snapshot must be held until the sandbox is gone.
    pub async fn overlays(
        &self,
        spec: &Spec,
        backend: &dyn Backend,
        agentctl: &Path,
    ) -> Vec<(Overlay, (UsableVolume, Arc<Snapshot>))> {
        let find = async {
            let (mut found, mut workspace) = (Vec::new(), None);
            for volume in self.store.usable_volumes(spec.run).await? {
                let is_mounted = volume.obstacle.is_none() && spec.access.mounts.contains(&volume.path);
                if !is_mounted
                    || volume.bytes < MIN_BYTES
                    || !self.can_overlay(agentctl).await
                    || !backend.takes_overlay(&volume.path, volume.bytes).await
                {
                    continue;
                }
                if let Ok(inside) = Path::new(&volume.path).strip_prefix(WORKSPACE) {
                    let saved = match workspace.take() {
                        Some(saved) => saved,
                        None => self.store.read_workspace(spec.run).await?,
                    };
                    if is_in_the_way(workspace.insert(saved), inside) {
                        continue;
                    }
                }
                if let Some(snapshot) = self.get(spec.run, &volume).await {
                    let lower = snapshot.tree(agentctl).await?.clone();
                    found.push((Overlay { path: volume.path.clone(), lower }, (volume, snapshot)));
                }
            }
            anyhow::Ok(found)
        };
        or_warn(spec.run, find.await).unwrap_or_default()
    }

    async fn can_overlay(&self, agentctl: &Path) -> bool {
        let trial = || async {
            let folder = LockedFolder::new_in(&self.root)?;
            crate::agentctl::run(agentctl, TRY_OVERLAY, &[folder.path.as_os_str()], Stdio::null()).await
        };
        let report = |error: &anyhow::Error| {
            tracing::warn!("volumes are copied, since overlays do not work: {error:#}")
        };
        *self.can_overlay.get_or_init(|| async { trial().await.inspect_err(report).is_ok() }).await
    }

    /// Lets go of volumes that have ended or lie unused, and of the least recently used while there are too many.
    pub async fn tidy(&self) -> Result<(), DbError> {
        let volumes = Vec::from_iter(self.slots.lock().keys().map(|(id, _)| *id));
        let ended = if volumes.is_empty() { Vec::new() } else { self.store.ended_volumes(&volumes).await? };
        self.evict(&ended);
        let root = self.root.clone();
        let _ = tokio::task::spawn_blocking(move || folders::remove_unlocked(&root)).await;
        Ok(())
    }

    fn evict(&self, ended: &[Uuid]) {
        let (mut slots, mut total) = (self.slots.lock(), 0);
        // A slot that a run is filling or waiting for stays.
        let unused = slots.iter().filter(|(_, slot)| Arc::strong_count(slot) == 1);
        let mut unused =
            Vec::from_iter(unused.filter_map(|(key, slot)| Some((*key, slot.try_lock().ok()?.clone()))));
        unused.sort_by_key(|(_, held)| Reverse(held.as_ref().map(|(_, used)| *used)));
        for (key, held) in unused {
            match held.filter(|(_, used)| used.elapsed() < IDLE_TIME && !ended.contains(&key.0)) {
                Some((snapshot, _)) if total + snapshot.disk_bytes <= self.max_bytes => {
                    total += snapshot.disk_bytes
                }
                _ => _ = slots.remove(&key),
            }
        }
    }
}

fn or_warn<T>(run: RunId, outcome: anyhow::Result<T>) -> Option<T> {
    outcome.inspect_err(|error| tracing::warn!(%run, "could not cache a volume: {error:#}")).ok()
}

/// Whether the workspace has something that `agentctl` must move aside or follow, before a volume can be at this path.
fn is_in_the_way(workspace: &Manifest, path: &Path) -> bool {
    path.ancestors().any(|part| {
        workspace
            .get(&runtime::workspace::escape(part))
            .is_some_and(|entry| part == path || !entry.is_folder())
    })
}
