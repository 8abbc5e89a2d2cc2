//! Posting bids and settlements to Postgres, in batches.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use pg_agents_runtime::transcript::{Detail, EventType};
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};
use tokio::time::Instant;
use tokio_postgres::types::Json;
use uuid::Uuid;

use super::model::Usd;
use super::store::NewItems;
use crate::db::{Batched, Batcher, DbError, Pool, json_list, params};
use crate::ids::{RunId, WorkerId};
use crate::locking::{Lanes, lock};

/// So many calls in a second make a worker busy.
const BUSY_CALLS: usize = 50;
const GROUP_SPAN: Duration = Duration::from_millis(25);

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
    #[serde(skip)]
    pub items: &'a NewItems,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// The output cap that is paid for, and if that is less than was wanted, whose budget is short.
    Granted(u64, Option<String>),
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
    #[serde(skip)]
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
    Db(#[from] DbError),
}

struct Load {
    /// The latest calls of programs, up to `BUSY_CALLS` of them.
    calls: VecDeque<Instant>,
    group: Instant,
}

pub struct Ledger {
    batcher: Batcher<Poster>,
    pub settled: Notify,
    /// The calls that one account blocks stand in line, and only the first bids again.
    pub lines: Lanes<Uuid>,
    load: Mutex<Load>,
}

impl Ledger {
    pub fn start(pool: Pool, worker: watch::Receiver<WorkerId>) -> Ledger {
        Ledger {
            batcher: Batcher::start(Poster { pool, worker }),
            settled: Notify::new(),
            lines: Lanes::of_width(1),
            load: Mutex::new(Load { calls: VecDeque::new(), group: Instant::now() }),
        }
    }

    /// Counts a program's call. While they come thick and fast, they are answered first and settled in
    /// groups, and this says when. Their reservations stand until then, so no budget can be passed.
    pub fn next_group(&self) -> Option<Instant> {
        let (mut load, now) = (lock(&self.load), Instant::now());
        load.calls.push_back(now);
        if load.group <= now {
            load.group = now + GROUP_SPAN;
        }
        let oldest = (load.calls.len() > BUSY_CALLS).then(|| load.calls.pop_front()).flatten()?;
        (now - oldest < Duration::from_secs(1)).then_some(load.group)
    }

    pub async fn bid(&self, bid: &Bid<'_>) -> Result<Verdict, PostError> {
        let posting = Posting {
            owner_account: bid.account_ids[0],
            call: bid.id,
            is_bid: true,
            items: bid.items.clone(),
        };
        self.batcher.call(posting, bid).await??.ok_or(PostError::LeaseLost)
    }

    pub async fn settle(&self, owner_account: Uuid, settlement: &Settlement) -> Result<(), PostError> {
        let posting = |items| Posting { owner_account, call: settlement.id, is_bid: false, items };
        let outcome = self.batcher.call(posting(settlement.items.clone()), settlement).await;
        if let Err(error) = &outcome {
            tracing::error!(call = %settlement.id, "a response could not be stored, so its reservation is charged: {error}");
            let bare = Settlement { id: settlement.id, ..Settlement::default() };
            self.batcher.call(posting(NewItems::default()), &bare).await??;
        }
        self.settled.notify_waiters();
        outcome?.map(drop)
    }
}

struct Posting {
    owner_account: Uuid,
    call: Uuid,
    is_bid: bool,
    items: NewItems,
}

struct Poster {
    pool: Pool,
    worker: watch::Receiver<WorkerId>,
}

impl Batched for Poster {
    type Label = Posting;
    /// A settlement gets no verdict.
    type Answer = Result<Option<Verdict>, PostError>;

    fn bytes_in(posting: &Posting) -> usize {
        posting.items.iter().map(|(_, body)| body.len()).sum()
    }

    async fn commit(&self, batch: &[(Posting, String)]) -> Result<Vec<Self::Answer>, DbError> {
        let list = |is_bid| {
            json_list(batch.iter().filter(|(posting, _)| posting.is_bid == is_bid).map(|(_, json)| json))
        };
        let (worker, settlements, bids) = (self.worker.borrow().0, list(false), list(true));
        let mut owners: Vec<_> = batch.iter().map(|(posting, _)| posting.owner_account).collect();
        owners.dedup();
        let (calls, ids, bodies): (Vec<_>, Vec<_>, Vec<_>) = batch
            .iter()
            .flat_map(|(posting, _)| posting.items.iter().map(|(id, body)| (posting.call, id, body)))
            .collect();
        let sql = "SELECT agents_worker.post_ledger($1, $2, $3::jsonb, $4::jsonb, $5, $6, $7)";
        let verdicts: Option<Json<Vec<Verdict>>> =
            self.pool.call(sql, params![worker, owners, settlements, bids, calls, ids, bodies]).await?;
        let mut verdicts = verdicts.map(|Json(verdicts)| verdicts.into_iter());
        let answer = |(posting, _): &(Posting, String)| match &mut verdicts {
            Some(verdicts) => Ok(posting.is_bid.then(|| verdicts.next()).flatten()),
            None => Err(PostError::LeaseLost),
        };
        Ok(batch.iter().map(answer).collect())
    }
}
