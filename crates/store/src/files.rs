//! Workspaces and volumes. Where a volume is optional, `None` means the run's workspace.

use std::collections::BTreeMap;

use base::ids::RunId;
use pg::{DbError, params};
use runtime::workspace::{FileChange, Hash, Manifest};
use serde::Deserialize;
use tokio_postgres::types::Json;
use uuid::Uuid;

use crate::store::{Store, from_json, ignore};

/// A volume that the agent may use now.
#[derive(Clone, Deserialize)]
pub struct UsableVolume {
    pub id: Uuid,
    pub path: String,
    pub is_writable: bool,
    pub max_bytes: u64,
    pub bytes: u64,
    pub version: i64,
    /// A version names one state only within a server's epoch.
    pub epoch: i64,
    /// Why it can't be mounted.
    pub obstacle: Option<String>,
}

impl Store {
    pub async fn read_workspace(&self, run: RunId) -> Result<Manifest, DbError> {
        let sql = "SELECT agents_worker.read_workspace($1)";
        self.pool.call_retrying(sql, params![run]).await.map(from_json::<BTreeMap<_, _>>).map(Manifest::from)
    }

    pub async fn save_workspace(&self, run: RunId, changes: &[FileChange]) -> Result<(), DbError> {
        let sql = "SELECT agents_worker.save_workspace($1, $2)";
        self.pool.call_retrying(sql, params![run, Json(changes)]).await.map(ignore)
    }

    pub async fn read_chunks(
        &self,
        run: RunId,
        volume: Option<Uuid>,
        hashes: &[&Hash],
    ) -> Result<Vec<Option<Vec<u8>>>, DbError> {
        self.pool
            .call_retrying("SELECT agents_worker.read_chunks($1, $2, $3)", params![run, volume, hashes])
            .await
    }

    /// Returns false if another writer has locked the volume.
    pub async fn store_chunks(
        &self,
        run: RunId,
        volume: Option<Uuid>,
        hashes: &[&Hash],
        contents: &[Vec<u8>],
    ) -> Result<bool, DbError> {
        let sql = "SELECT agents_worker.store_chunks($1, $2, $3, $4)";
        self.pool.call_retrying(sql, params![run, volume, hashes, contents]).await
    }

    pub async fn usable_volumes(&self, run: RunId) -> Result<Vec<UsableVolume>, DbError> {
        self.pool.call_retrying("SELECT agents_worker.usable_volumes($1)", params![run]).await.map(from_json)
    }

    /// Whether the run has been cancelled, and has neither ended nor been terminated.
    pub async fn is_cancelled(&self, run: RunId) -> Result<bool, DbError> {
        self.pool.call_retrying("SELECT agents_worker.is_cancelled($1)", params![run]).await
    }

    pub async fn ended_volumes(&self, volumes: &[Uuid]) -> Result<Vec<Uuid>, DbError> {
        self.pool.call_retrying("SELECT agents_worker.ended_volumes($1)", params![volumes]).await
    }

    /// Returns the newest version, and what has changed since the version `since`.
    pub async fn volume_changes(
        &self,
        run: RunId,
        volume: Uuid,
        since: i64,
    ) -> Result<(i64, Vec<FileChange>), DbError> {
        let sql = "SELECT agents_worker.volume_changes($1, $2, $3)";
        self.pool.call_retrying(sql, params![run, volume, since]).await.map(from_json)
    }

    /// Returns the new version, or `None` if the volume is locked or `version` is no longer its newest.
    pub async fn save_volume(
        &self,
        run: RunId,
        volume: Uuid,
        version: i64,
        changes: &[FileChange],
        conflicts: &[String],
    ) -> Result<Option<i64>, DbError> {
        let sql = "SELECT agents_worker.save_volume(_run_id => $1, _volume_id => $2, _version => $3, \
                   _changes => $4, _conflicts => $5)";
        self.pool.call_retrying(sql, params![run, volume, version, Json(changes), Json(conflicts)]).await
    }
}
