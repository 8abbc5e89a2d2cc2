//! One version of a volume on the worker's disk. Nothing changes it once it is made.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use base::ids::RunId;
use pg::DbError;
use runtime::entry::UNPACK;
use runtime::workspace::{CHUNK_BYTES, FileChange, Manifest, bytes_of};
use store::Store;
use store::files::UsableVolume;
use tokio::fs::File;
use tokio::io::BufReader;
use tokio::sync::OnceCell;

use super::folders::LockedFolder;
use crate::chunks::Chunks;

const PACK: &str = "pack";
const WRITE_BITS: u32 = 0o222;
/// What a path takes on disk, besides its content.
const BLOCK_BYTES: u64 = 4096;
/// A snapshot is made anew when the changes that each run must add reach one part in this many of it.
const DRIFT_DIVISOR: u64 = 8;

pub struct Snapshot {
    pub version: i64,
    pub manifest: Manifest,
    /// The paths of all its folders.
    pub folders: Vec<String>,
    /// At most, when it is both packed and unpacked.
    pub disk_bytes: u64,
    epoch: i64,
    place: LockedFolder,
    tree: OnceCell<PathBuf>,
}

/// Returns the newest version, and the changes since an earlier one, with the modes that this run's copy has.
pub async fn changes_since(
    store: &Store,
    run: RunId,
    volume: &UsableVolume,
    since: i64,
) -> Result<(i64, Vec<FileChange>), DbError> {
    let (version, mut changes) = store.volume_changes(run, volume.id, since).await?;
    if !volume.is_writable {
        changes.iter_mut().flat_map(|change| &mut change.entry).for_each(|entry| entry.mode &= !WRITE_BITS);
    }
    Ok((version, changes))
}

impl Snapshot {
    pub async fn make(
        store: &Store,
        run: RunId,
        volume: &UsableVolume,
        place: LockedFolder,
    ) -> anyhow::Result<Snapshot> {
        let (version, changes) = changes_since(store, run, volume, 0).await?;
        let entries = BTreeMap::from_iter(changes.into_iter().filter_map(|it| Some((it.path, it.entry?))));
        let folders = entries.iter().filter(|(_, it)| it.is_folder()).map(|(path, _)| path.clone()).collect();
        let (paths, manifest) = (entries.len() as u64, Manifest::from(entries));
        let mut pack = File::create_new(place.path.join(PACK)).await?;
        let chunks = Chunks { store, run, volume: Some(volume.id) };
        let is_whole = chunks.send(&mut pack, &Manifest::default().changes_to(&manifest)).await?;
        ensure!(is_whole, "some of its content could not be read");
        let disk_bytes = 2 * manifest.bytes() + BLOCK_BYTES * paths;
        Ok(Snapshot {
            version,
            manifest,
            folders,
            disk_bytes,
            epoch: volume.epoch,
            place,
            tree: OnceCell::new(),
        })
    }

    /// Whether the volume is this snapshot and a few later changes.
    pub async fn is_recent(&self, store: &Store, run: RunId, volume: &UsableVolume) -> Result<bool, DbError> {
        if self.epoch != volume.epoch || self.version >= volume.version {
            return Ok(self.epoch == volume.epoch);
        }
        let (_, changes) = store.volume_changes(run, volume.id, self.version).await?;
        let bytes = |FileChange { path, entry }: &FileChange| {
            bytes_of(path, entry.as_ref()).max(bytes_of(path, self.manifest.get(path)))
        };
        Ok(changes.iter().map(bytes).sum::<u64>() <= self.manifest.bytes() / DRIFT_DIVISOR)
    }

    /// Whether nobody has deleted it from the disk.
    pub fn exists(&self) -> bool {
        self.place.path.join(PACK).exists()
    }

    /// All its changes and their chunks, as the link carries them.
    pub async fn open_pack(&self) -> io::Result<BufReader<File>> {
        Ok(BufReader::with_capacity(CHUNK_BYTES, File::open(self.place.path.join(PACK)).await?))
    }

    /// Its files, unpacked to be an overlay's lower layer.
    pub async fn tree(&self, agentctl: &Path) -> anyhow::Result<&PathBuf> {
        let unpack = || async {
            // An earlier try may have been stopped halfway.
            let tree = self.place.path.join(uuid::Uuid::new_v4().to_string());
            let pack = std::fs::File::open(self.place.path.join(PACK))?;
            crate::agentctl::run(agentctl, UNPACK, &[tree.as_os_str()], pack.into())
                .await
                .context("could not unpack it")?;
            Ok(tree)
        };
        self.tree.get_or_try_init(unpack).await
    }
}
