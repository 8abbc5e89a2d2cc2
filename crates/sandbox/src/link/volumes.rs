//! A run's volumes, between its sandbox and the database. Rights are checked anew at each call.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use base::ids::RunId;
use parking_lot::Mutex;
use pg::DbError;
use runtime::link::{
    self, Channel, FetchFailed, Fetched, MAX_FRAME_BYTES, Merged, Mount, Overlaid, Plan, VolumeCall,
};
use runtime::workspace::{FileChange, FileEntry, Manifest, Merge, Region, SaveError};
use store::Store;
use store::files::UsableVolume;
use uuid::Uuid;

use crate::chunks::{self, BUSY_PAUSE, Chunks, SaveQuota};
use crate::spec::{needs_mount_point, upper_layer_path};
use crate::volume_cache::{Snapshot, VolumeCache, changes_since};

/// A path must fit in an index entry of Postgres.
const MAX_PATH_BYTES: usize = 2000;

pub struct Volumes {
    pub store: Store,
    pub run: RunId,
    /// The paths of the volumes that the sandbox was started for.
    pub mounts: Vec<String>,
    pub cache: Arc<VolumeCache>,
    /// Those of them that the back end has mounted on the cache.
    pub overlaid: Vec<(UsableVolume, Arc<Snapshot>)>,
    /// The built-in loop can go on in a new sandbox, and a program can't.
    pub can_restart: bool,
    /// The paths for that new sandbox, once it is needed.
    pub next_mounts: Mutex<Option<Vec<String>>>,
}

struct Replica {
    volume: UsableVolume,
    is_overlaid: bool,
    /// What the sandbox has, and whether it has had all of `stored`.
    held: Manifest,
    is_fetched: bool,
    /// What the database had at `version`.
    stored: Manifest,
    version: i64,
    quota: SaveQuota,
}

#[derive(Default)]
struct Session {
    /// By path.
    replicas: HashMap<String, Replica>,
    reported: HashSet<Uuid>,
}

impl Volumes {
    pub async fn serve(&self, channel: &mut Channel) -> anyhow::Result<()> {
        const UNKNOWN: &str = "the sandbox named a volume that it does not have";
        let (mut session, mut overlaid) = (Session::default(), Vec::new());
        for (index, (volume, snapshot)) in self.overlaid.iter().enumerate() {
            let mut replica = Replica { is_overlaid: true, ..Replica::of(volume.clone()) };
            replica.start_from(snapshot);
            let (upper, folders) = (upper_layer_path(index), snapshot.folders.clone());
            overlaid.push(Overlaid { mount: replica.mount(false), upper, folders });
            session.replicas.insert(volume.path.clone(), replica);
        }
        link::send(channel, &overlaid).await?;
        loop {
            let frame = link::receive_bytes(channel, MAX_FRAME_BYTES).await?;
            match serde_json::from_slice(&frame)? {
                VolumeCall::Plan(held) => {
                    let plan = self.plan(&mut session, &held).await.context("could not list the volumes")?;
                    link::send(channel, &plan).await?;
                }
                VolumeCall::Fetch(path) => {
                    self.fetch(channel, session.replicas.get_mut(&path).context(UNKNOWN)?).await?
                }
                VolumeCall::Recall { path, region } => {
                    let replica = session.replicas.get(&path).context(UNKNOWN)?;
                    link::send(channel, &region.entries(&replica.held)).await?;
                }
                VolumeCall::Save { path, changes } => {
                    let replica = session.replicas.get_mut(&path).context(UNKNOWN)?;
                    self.save(channel, replica, changes, frame.len()).await?;
                }
            }
        }
    }

    async fn plan(&self, session: &mut Session, held: &[String]) -> Result<Plan, DbError> {
        let mut volumes = self.store.usable_volumes(self.run).await?;
        let mut plan = Plan::default();
        for volume in volumes.iter_mut().filter(|it| it.obstacle.is_none()) {
            if !self.has_place_for(volume) {
                plan.needs_restart = self.can_restart;
                volume.obstacle = (!self.can_restart).then(|| "it came after this run began".to_owned());
            }
        }
        if plan.needs_restart {
            let paths = volumes.into_iter().filter(|it| it.obstacle.is_none()).map(|it| it.path);
            *self.next_mounts.lock() = Some(paths.collect());
            return Ok(plan);
        }

        let mut earlier = std::mem::take(&mut session.replicas);
        for volume in volumes {
            let UsableVolume { id, is_writable, .. } = volume;
            let path = volume.path.clone();
            if let Some(obstacle) = &volume.obstacle {
                if session.reported.insert(id) {
                    plan.notices.push(format!("The volume {id} is not mounted at {path}: {obstacle}."));
                }
                continue;
            }
            let old = earlier.remove(&path).filter(|old| old.volume.id == id);
            let is_new =
                !held.contains(&path) || old.as_ref().is_none_or(|old| old.volume.is_writable != is_writable);
            let replica = match old {
                Some(old) if is_new => Replica { quota: old.quota, ..Replica::of(volume) },
                Some(old) => Replica { volume, ..old },
                None => Replica::of(volume),
            };
            plan.mounts.push(replica.mount(is_new));
            session.replicas.insert(path, replica);
        }
        Ok(plan)
    }

    /// An overlay can't be moved out of another volume's way.
    fn has_place_for(&self, UsableVolume { id, path, .. }: &UsableVolume) -> bool {
        let overlaps = |other: &str| Path::new(path).starts_with(other) || Path::new(other).starts_with(path);
        (!needs_mount_point(path) || self.mounts.contains(path))
            && !self.overlaid.iter().any(|(other, _)| other.id != *id && overlaps(&other.path))
    }

    fn chunks(&self, replica: &Replica) -> Chunks<'_> {
        Chunks { store: &self.store, run: self.run, volume: Some(replica.volume.id) }
    }

    async fn catch_up(&self, replica: &mut Replica) -> Result<(), DbError> {
        let (version, changes) =
            changes_since(&self.store, self.run, &replica.volume, replica.version).await?;
        replica.stored.apply(changes);
        replica.version = version;
        Ok(())
    }

    async fn fetch(&self, channel: &mut Channel, replica: &mut Replica) -> anyhow::Result<()> {
        let snapshot =
            if replica.version == 0 { self.cache.get(self.run, &replica.volume).await } else { None };
        // Another process may have emptied the state folder, and then the database serves.
        let pack = match snapshot {
            Some(snapshot) => snapshot.open_pack().await.ok().inspect(|_| replica.start_from(&snapshot)),
            None => None,
        };
        if let Err(error) = self.catch_up(replica).await {
            return Ok(link::send(channel, &Fetched::Err(FetchFailed(error.to_string()))).await?);
        }
        let changes = replica.held.changes_to(&replica.stored);
        let around = if replica.is_overlaid { Region::around(&changes) } else { Region::default() };
        link::send(channel, &Fetched::Ok(around.entries(&replica.held))).await?;
        match pack {
            Some(mut pack) => _ = tokio::io::copy_buf(&mut pack, channel).await?,
            None => _ = self.chunks(replica).send(channel, &[]).await?,
        }
        (replica.held, replica.is_fetched) = (replica.stored.clone(), true);
        self.chunks(replica).send(channel, &changes).await.map(drop)
    }

    async fn save(
        &self,
        channel: &mut Channel,
        replica: &mut Replica,
        changes: Vec<FileChange>,
        request_bytes: usize,
    ) -> anyhow::Result<()> {
        // The changed paths' old chunks cover edits and moves. Listing every file's chunks would cost more than a copy does.
        let paths: HashSet<_> = changes.iter().map(|change| &change.path).collect();
        let replaced = paths.into_iter().filter_map(|path| replica.held.get(path));
        let known: HashSet<_> = replaced.flat_map(FileEntry::chunks).map(|(hash, _)| hash).collect();
        let wanted = chunks::unknown(&changes, |hash| known.contains(hash));
        let limit = replica.volume.max_bytes;
        let answer =
            replica.check(&changes).and_then(|()| replica.quota.spend(request_bytes, &wanted, limit));
        link::send(channel, &answer).await?;
        if answer.is_ok() {
            let merged = match self.chunks(replica).store(channel, &wanted).await? {
                Ok(()) => self.merge(replica, changes).await,
                Err(error) => Err(SaveError::storage(error)),
            };
            link::send(channel, &merged).await?;
        }
        Ok(())
    }

    /// Merges with the newest version and saves. If another writer saved first, it merges again.
    async fn merge(&self, replica: &mut Replica, changes: Vec<FileChange>) -> Merged {
        let mut mine = replica.held.clone();
        mine.apply(changes);
        loop {
            self.catch_up(replica).await.map_err(SaveError::storage)?;
            let Merge { merged, conflicts, .. } = Merge::of(&replica.held, &mine, &replica.stored);
            let changes = replica.stored.changes_to(&merged);
            replica.stored.check(&changes, replica.volume.max_bytes)?;
            let (id, version) = (replica.volume.id, replica.version);
            let saved = self.store.save_volume(self.run, id, version, &changes, &conflicts).await;
            match saved.map_err(SaveError::storage)? {
                Some(version) => {
                    (replica.is_fetched, replica.version) = (mine.changes_to(&merged).is_empty(), version);
                    (replica.held, replica.stored) = (mine, merged);
                    return Ok(conflicts);
                }
                None => tokio::time::sleep(BUSY_PAUSE).await,
            }
        }
    }
}

impl Replica {
    fn of(volume: UsableVolume) -> Replica {
        let (held, quota) = (Manifest::default(), SaveQuota::default());
        Replica {
            volume,
            is_overlaid: false,
            stored: held.clone(),
            held,
            is_fetched: false,
            version: 0,
            quota,
        }
    }

    fn start_from(&mut self, Snapshot { manifest, version, .. }: &Snapshot) {
        (self.held, self.stored, self.version) = (manifest.clone(), manifest.clone(), *version);
    }

    fn mount(&self, is_new: bool) -> Mount {
        let UsableVolume { is_writable, max_bytes, version, .. } = self.volume;
        let is_stale = !self.is_fetched || self.version < version;
        Mount { path: self.volume.path.clone(), is_writable, max_bytes, is_new, is_stale }
    }

    fn check(&self, changes: &[FileChange]) -> Result<(), SaveError> {
        if !self.volume.is_writable {
            Err(SaveError::ReadOnly)
        } else if changes.iter().any(|change| change.entry.is_some() && change.path.len() > MAX_PATH_BYTES) {
            Err(SaveError::PathTooLong(MAX_PATH_BYTES))
        } else {
            self.held.check(changes, self.volume.max_bytes)
        }
    }
}
