//! The connections and batchers that all of `Store`'s methods share.

use std::sync::Arc;
use std::time::Duration;

use base::ids::WorkerId;
use parking_lot::Mutex;
use pg::{DbError, Pool, Target};
use serde::de::DeserializeOwned;
use tokio_postgres::types::Json;
use uuid::Uuid;

use crate::batcher::{Batcher, ListFunction};
use crate::events::{InboxContents, Submitted};
use crate::jobs::{Job, Jobs};
use crate::ledger_batch::LedgerBatch;
use crate::role_batch::RoleBatch;
use crate::status::RunStatus;
use crate::write_queues::WriteQueues;

const CONNECTIONS: usize = 6;

#[derive(Clone)]
pub struct Store {
    pub(crate) pool: Pool,
    /// The lease, claims and the ledger have a connection each, so that they never queue behind other work.
    pub(crate) lease_pool: Pool,
    pub(crate) claim_pool: Pool,
    pub(crate) ledger_pool: Pool,
    pub(crate) jobs: Arc<Jobs>,
    /// Set by each `register`.
    pub(crate) worker_id: Arc<Mutex<WorkerId>>,
    pub(crate) inboxes: Batcher<ListFunction<Option<InboxContents>>>,
    pub(crate) results: Batcher<ListFunction<Option<Submitted>>>,
    pub(crate) roles: Batcher<RoleBatch>,
    pub(crate) writes: WriteQueues,
    pub(crate) run_ends: Batcher<ListFunction<Option<RunStatus>>>,
    pub(crate) ledger: Batcher<LedgerBatch>,
}

impl Store {
    /// Connects only when a call needs it. Runners' logins go to `sessions`, since a pooler may not know them.
    pub fn new(target: &Target, sessions: &Target, sql_timeout: Duration) -> anyhow::Result<Store> {
        let (pool, ledger_pool) = (Pool::new(target, CONNECTIONS)?, Pool::new(target, 1)?);
        let worker_id = Arc::new(Mutex::new(WorkerId(Uuid::nil())));
        Ok(Store {
            lease_pool: Pool::new(target, 1)?,
            claim_pool: Pool::new(target, 1)?,
            jobs: Jobs::start(pool.clone(), sessions.clone(), worker_id.clone(), sql_timeout),
            inboxes: Batcher::of_function(&pool, "SELECT agents_worker.take_inboxes($1::jsonb)"),
            results: Batcher::of_function(&pool, "SELECT agents_worker.submit_results($1::jsonb)"),
            roles: Batcher::start(RoleBatch(pool.clone())),
            writes: WriteQueues::default(),
            run_ends: Batcher::of_function(&pool, "SELECT agents_worker.end_runs($1::jsonb)"),
            ledger: Batcher::start(LedgerBatch::new(ledger_pool.clone(), worker_id.clone())),
            pool,
            ledger_pool,
            worker_id,
        })
    }

    /// Tries once. A job that met a locked row fails with `is_lock_timeout`.
    pub(crate) async fn run_job<T: DeserializeOwned>(&self, owner: &str, job: Job) -> Result<T, DbError> {
        self.jobs.run(owner, job).await
    }

    pub(crate) fn worker_id(&self) -> WorkerId {
        *self.worker_id.lock()
    }
}

pub(crate) fn from_json<T>(Json(value): Json<T>) -> T {
    value
}

/// For a function whose boolean result nobody needs.
pub(crate) fn ignore(_: bool) {}
