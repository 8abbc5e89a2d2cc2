//! Posting bids and settlements to Postgres. Whatever comes while one batch commits makes up the next.

use std::sync::Arc;

use pg_agents_runtime::transcript::{Detail, EventType};
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio_postgres::types::Json;
use uuid::Uuid;

use super::model::Usd;
use super::store::NewItems;
use crate::db::{DbError, Pool, params};
use crate::ids::{RunId, WorkerId};
use crate::locking::Lanes;

const BATCH_POSTINGS: usize = 256;
const BATCH_BYTES: usize = 4 << 20;

#[derive(Debug, Serialize)]
pub struct Bid<'a> {
    pub id: Uuid,
    pub run_id: RunId,
    pub account_ids: &'a [Uuid],
    pub model: &'a str,
    pub revision: i64,
    pub request: &'a str,
    pub input_usd: Usd,
    pub usd_per_output_token: Usd,
    pub wanted_cap: u64,
    pub least_cap: u64,
    pub is_impatient: bool,
    #[serde(flatten)]
    pub items: &'a NewItems,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// The output cap that is paid for.
    Granted(u64),
    /// This account has the money, but other calls have reserved it.
    Blocked(Uuid),
    Refused(String),
    /// The model has changed since the bid was priced.
    Stale,
    Ended,
}

#[derive(Debug, Default, Serialize)]
pub struct Settlement {
    pub id: Uuid,
    pub response: Option<String>,
    pub status_code: Option<u16>,
    pub input_tokens: Option<u64>,
    pub cached_input_tokens: Option<u64>,
    pub cache_write_tokens: Option<u64>,
    pub output_tokens: Option<u64>,
    /// `None` charges the reservation.
    pub input_usd: Option<Usd>,
    pub output_usd: Option<Usd>,
    pub latency_ms: Option<i32>,
    #[serde(flatten)]
    pub items: NewItems,
    pub events: Vec<NewEvent>,
}

#[derive(Debug, Serialize)]
pub struct NewEvent {
    pub event_type: EventType,
    pub item_ranges: String,
    pub detail: Detail,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum PostError {
    #[error("the worker has lost its lease")]
    LeaseLost,
    #[error(transparent)]
    Db(DbError),
}

struct Posting {
    owner_account: Uuid,
    is_bid: bool,
    json: String,
    done: oneshot::Sender<Result<Option<Verdict>, PostError>>,
}

pub struct Ledger {
    postings: mpsc::UnboundedSender<Posting>,
    pub settled: Arc<Notify>,
    /// The calls that one account blocks stand in line, and only the first bids again.
    pub lines: Lanes<Uuid>,
}

impl Ledger {
    pub fn start(pool: Pool, worker: watch::Receiver<WorkerId>) -> Ledger {
        let (postings, queue) = mpsc::unbounded_channel();
        let settled = Arc::new(Notify::new());
        tokio::spawn(Poster { pool, worker, settled: settled.clone() }.run(queue));
        Ledger { postings, settled, lines: Lanes::of_width(1) }
    }

    pub async fn bid(&self, bid: &Bid<'_>) -> Result<Verdict, PostError> {
        self.post(bid.account_ids[0], true, bid).await?.ok_or(PostError::LeaseLost)
    }

    pub async fn settle(&self, owner_account: Uuid, settlement: &Settlement) -> Result<(), PostError> {
        let outcome = self.post(owner_account, false, settlement).await;
        if let Err(PostError::Db(error)) = &outcome {
            tracing::error!(call = %settlement.id, "a response could not be stored, so its reservation is charged: {error}");
            self.post(owner_account, false, &Settlement { id: settlement.id, ..Settlement::default() })
                .await?;
        }
        outcome.map(drop)
    }

    async fn post(
        &self,
        owner_account: Uuid,
        is_bid: bool,
        body: &impl Serialize,
    ) -> Result<Option<Verdict>, PostError> {
        let json = serde_json::to_string(body)
            .map_err(|error| PostError::Db(DbError::Unavailable(error.to_string())))?;
        let (done, outcome) = oneshot::channel();
        let _ = self.postings.send(Posting { owner_account, is_bid, json, done });
        outcome.await.unwrap_or(Err(PostError::LeaseLost))
    }
}

struct Poster {
    pool: Pool,
    worker: watch::Receiver<WorkerId>,
    settled: Arc<Notify>,
}

impl Poster {
    async fn run(self, mut queue: mpsc::UnboundedReceiver<Posting>) {
        while let Some(first) = queue.recv().await {
            let (mut bytes, mut batch) = (first.json.len(), vec![first]);
            while batch.len() < BATCH_POSTINGS
                && bytes < BATCH_BYTES
                && let Ok(posting) = queue.try_recv()
            {
                bytes += posting.json.len();
                batch.push(posting);
            }
            match self.commit(&batch).await {
                // One posting that Postgres refuses must not fail the rest.
                Err(PostError::Db(_)) if batch.len() > 1 => {
                    for alone in batch.into_iter().map(|posting| vec![posting]) {
                        let outcome = self.commit(&alone).await;
                        self.answer(alone, outcome);
                    }
                }
                outcome => self.answer(batch, outcome),
            }
        }
    }

    async fn commit(&self, batch: &[Posting]) -> Result<Vec<Verdict>, PostError> {
        let list = |is_bid| {
            let postings = batch.iter().filter(|posting| posting.is_bid == is_bid);
            format!("[{}]", postings.map(|posting| posting.json.as_str()).collect::<Vec<_>>().join(","))
        };
        let (worker, settlements, bids) = (self.worker.borrow().0, list(false), list(true));
        let mut owners: Vec<_> = batch.iter().map(|posting| posting.owner_account).collect();
        owners.dedup();
        let sql = "SELECT agents_worker.post_ledger($1, $2, $3::jsonb, $4::jsonb)";
        let verdicts: Option<Json<Vec<Verdict>>> = self
            .pool
            .call_patiently(sql, params![worker, owners, settlements, bids])
            .await
            .map_err(PostError::Db)?;
        Ok(verdicts.ok_or(PostError::LeaseLost)?.0)
    }

    fn answer(&self, batch: Vec<Posting>, outcome: Result<Vec<Verdict>, PostError>) {
        if batch.iter().any(|posting| !posting.is_bid) {
            self.settled.notify_waiters();
        }
        let mut verdicts = outcome.map(Vec::into_iter);
        for Posting { is_bid, done, .. } in batch {
            let _ = done.send(match &mut verdicts {
                Ok(verdicts) => Ok(is_bid.then(|| verdicts.next()).flatten()),
                Err(error) => Err(error.clone()),
            });
        }
    }
}
