//! The periodic jobs that a worker does besides running agents.

use std::sync::Arc;
use std::time::Duration;

use gateway::Gateway;
use pg::report;
use sandbox::{SandboxId, Sandboxes};
use store::Store;
use tokio::time::sleep;

/// A session can undo or catch its own time-out, so it is ended from outside, once two checks in a row find it overdue.
pub async fn end_overdue_sessions(store: Store, limit: Duration) {
    let mut suspects = Vec::new();
    loop {
        sleep((limit / 8).min(Duration::from_secs(2))).await;
        let found = store.end_overdue_sessions(limit, &suspects).await;
        suspects = report("ending overdue sessions", found).unwrap_or_default();
    }
}

pub async fn remove_orphaned_sandboxes(store: Store, sandboxes: Arc<Sandboxes>, lease: Duration) {
    loop {
        let mut runs = Vec::new();
        for id in sandboxes.list().await {
            match id {
                SandboxId::Run(run) => runs.push(run),
                SandboxId::Spare(_) => sandboxes.remove(id).await,
            }
        }
        if !runs.is_empty() {
            for run in report("finding orphans", store.dead_runs(&runs).await).unwrap_or_default() {
                sandboxes.remove(SandboxId::Run(run)).await;
            }
        }
        report("tidying the cache of volumes", sandboxes.tidy_volume_cache().await);
        sleep(lease.min(Duration::from_secs(5))).await;
    }
}

pub async fn forget_external_runs(gateway: Arc<Gateway>) {
    loop {
        sleep(Duration::from_secs(600)).await;
        gateway.forget_idle_clients();
    }
}

pub async fn purge_old_trees(store: Store, retention: Duration) {
    let mut cursor = None;
    loop {
        cursor = report("purging", store.purge_old(retention, cursor.as_deref()).await).flatten();
        if cursor.is_none() {
            sleep((retention / 10).clamp(Duration::from_secs(1), Duration::from_secs(3600))).await;
        }
    }
}
