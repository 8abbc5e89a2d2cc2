//! A run's workspace, between its sandbox and the database.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Mutex, MutexGuard};

use anyhow::{Context, ensure};
use pg_agents_runtime::link::{self, Channel, MAX_FRAME_BYTES, Save};
use pg_agents_runtime::workspace::{self, CHUNK_BYTES, FileChange, FileEntry, Hash, Manifest};
use tokio::io::AsyncWriteExt;
use tokio::sync::OnceCell;
use tokio_postgres::types::{Json, Type};

use crate::db::Pool;
use crate::ids::RunId;
use crate::locking::lock;

/// Older content stays for forks, so a run that rewrites its files stores more than a workspace holds.
const WORKSPACES_A_RUN: u64 = 10;
/// The content that goes to or from the database in one call.
const BATCH_BYTES: usize = 4 << 20;
/// What a chunk's row takes besides its content.
const ROW_BYTES: usize = 128;

type Chunk<'a> = (&'a Hash, usize);

pub struct Files {
    pool: Pool,
    run: RunId,
    limit: u64,
    saved: OnceCell<BTreeMap<String, FileEntry>>,
    staged: Mutex<Vec<FileChange>>,
}

impl Files {
    pub fn new(pool: Pool, run: RunId, limit: u64) -> Files {
        Files { pool, run, limit, saved: OnceCell::new(), staged: Mutex::default() }
    }

    /// The saved workspace. It is read once, which may be while the sandbox is still starting.
    pub async fn saved(&self) -> anyhow::Result<&BTreeMap<String, FileEntry>> {
        const READ: &str = "SELECT agents_worker.read_workspace($1)";
        let read = async || {
            let Json(entries) = self.pool.call_patiently(READ, &[(&self.run.0, Type::UUID)]).await?;
            Ok(entries)
        };
        self.saved.get_or_try_init(read).await
    }

    /// The changes that wait to be committed with a command's result.
    pub fn take_staged(&self) -> Vec<FileChange> {
        std::mem::take(&mut self.staged())
    }

    fn staged(&self) -> MutexGuard<'_, Vec<FileChange>> {
        lock(&self.staged)
    }

    pub async fn serve(&self, channel: &mut Channel) -> anyhow::Result<()> {
        let mut manifest = self.restore(channel).await.context("could not restore the workspace")?;
        // A hash is no proof of having the content, so only this workspace's own chunks count as known.
        let mut known: HashSet<Hash> =
            manifest.0.values().flat_map(FileEntry::chunks).map(|(hash, _)| hash.clone()).collect();
        let most = self.limit.saturating_mul(WORKSPACES_A_RUN);
        let mut allowance = most;
        loop {
            let frame = link::receive_bytes(channel, MAX_FRAME_BYTES).await?;
            let Save { changes, awaits_result } = serde_json::from_slice(&frame)?;
            let mut seen = HashSet::new();
            let offered = changes.iter().flat_map(|change| &change.entry).flat_map(FileEntry::chunks);
            let wanted: Vec<_> =
                offered.filter(|(hash, _)| !known.contains(*hash) && seen.insert(*hash)).collect();
            let cost = (frame.len() + wanted.iter().map(|(_, length)| length).sum::<usize>()) as u64;
            let verdict = manifest.check(&changes, self.limit).and_then(|()| {
                allowance = allowance.checked_sub(cost).ok_or_else(|| {
                    format!("a run may save {most} bytes in all; keep files that change often in /tmp")
                })?;
                Ok(wanted.iter().map(|(hash, _)| *hash).collect::<Vec<_>>())
            });
            link::send(channel, &verdict).await?;
            if verdict.is_err() {
                continue;
            }

            self.store(channel, &wanted).await.context("could not store the workspace")?;
            known.extend(wanted.into_iter().map(|(hash, _)| hash.clone()));
            if awaits_result {
                self.staged().extend(changes.iter().cloned());
            } else {
                const SAVE: &str = "SELECT agents_worker.save_workspace($1, $2)";
                let json = Json(&changes);
                let saved = self
                    .pool
                    .call_patiently::<bool>(SAVE, &[(&self.run.0, Type::UUID), (&json, Type::JSONB)])
                    .await;
                saved.context("could not save the workspace")?;
            }
            manifest.apply(changes);
            channel.write_all(b"\n").await?;
        }
    }

    async fn restore(&self, channel: &mut Channel) -> anyhow::Result<Manifest> {
        let manifest = Manifest(self.saved().await?.clone());
        link::send(channel, &manifest.0).await?;

        let chunks: Vec<_> = manifest.0.values().flat_map(FileEntry::chunks).collect();
        for hashes in batches(&chunks) {
            const READ: &str = "SELECT agents_worker.read_chunks($1, $2)";
            let contents: Vec<Option<Vec<u8>>> = self
                .pool
                .call_patiently(READ, &[(&self.run.0, Type::UUID), (&hashes, Type::TEXT_ARRAY)])
                .await?;
            for content in contents {
                link::send_bytes(channel, &content.context("a chunk is missing from the database")?).await?;
            }
        }
        Ok(manifest)
    }

    async fn store(&self, channel: &mut Channel, wanted: &[Chunk<'_>]) -> anyhow::Result<()> {
        let mut lengths = wanted.iter().map(|(_, length)| *length);
        for hashes in batches(wanted) {
            let mut contents = Vec::with_capacity(hashes.len());
            for hash in &hashes {
                let content = link::receive_bytes(channel, CHUNK_BYTES).await?;
                let is_as_promised =
                    Some(content.len()) == lengths.next() && workspace::hash(&content) == **hash;
                ensure!(is_as_promised, "a chunk does not match its hash");
                contents.push(content);
            }
            const STORE: &str = "SELECT agents_worker.store_chunks($1, $2, $3)";
            let run = &self.run.0;
            self.pool
                .call_patiently::<bool>(
                    STORE,
                    &[(run, Type::UUID), (&hashes, Type::TEXT_ARRAY), (&contents, Type::BYTEA_ARRAY)],
                )
                .await?;
        }
        Ok(())
    }
}

fn batches<'a>(chunks: &[Chunk<'a>]) -> Vec<Vec<&'a Hash>> {
    let (mut batches, mut batch, mut bytes) = (Vec::new(), Vec::new(), 0);
    for (hash, length) in chunks {
        batch.push(*hash);
        bytes += length + ROW_BYTES;
        if bytes >= BATCH_BYTES {
            batches.push(std::mem::take(&mut batch));
            bytes = 0;
        }
    }
    batches.extend(Some(batch).filter(|batch| !batch.is_empty()));
    batches
}
