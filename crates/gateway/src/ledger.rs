//! Settling calls: how soon, and what to do if Postgres refuses.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use base::clock;
use base::supervisor::supervise;
use parking_lot::Mutex;
use store::Store;
use store::ledger::{LedgerError, Settlement};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use crate::budget_lines::BudgetLines;
use crate::items::NewItems;
use crate::leftovers::Reservations;

/// This many calls in a second make a worker busy.
const BUSY_CALLS: usize = 50;
const GROUP_SPAN: Duration = Duration::from_millis(25);
/// The memory for calls that are answered and not yet settled, and what each takes besides its request and response.
const ANSWERED_KIB: usize = 16 << 10;
const KIB_OF_A_CALL: usize = 16;
/// A settlement that Postgres refuses is retried for 30 seconds, and then its reply is given up.
const REFUSAL_RETRIES: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(500)).with_max_times(60);

struct Load {
    /// The latest calls of programs, up to one more than `BUSY_CALLS`.
    calls: VecDeque<Instant>,
    group: Instant,
}

impl Load {
    fn is_busy(&self, now: Instant) -> bool {
        self.calls.len() > BUSY_CALLS && now - self.calls[0] < Duration::from_secs(1)
    }
}

pub struct Ledger {
    store: Store,
    pub reservations: Arc<Reservations>,
    pub settled: Notify,
    pub lines: BudgetLines,
    load: Mutex<Load>,
    answered: Arc<Semaphore>,
}

impl Ledger {
    pub fn start(store: Store) -> Ledger {
        let reservations = Arc::<Reservations>::default();
        tokio::spawn(supervise(
            "the settling of leftovers",
            reservations.clone().settle_leftovers(store.clone()),
        ));
        Ledger {
            store,
            reservations,
            settled: Notify::new(),
            lines: BudgetLines::default(),
            load: Mutex::new(Load { calls: VecDeque::new(), group: Instant::now() }),
            answered: Arc::new(Semaphore::new(ANSWERED_KIB)),
        }
    }

    /// Counts a program's call. A busy worker answers such calls first and settles them in groups, and this returns
    /// when the next group is due. Their reservations stand until then, so no budget can be exceeded.
    pub fn next_group(&self) -> Option<Instant> {
        let (mut load, now) = (self.load.lock(), Instant::now());
        if load.calls.len() > BUSY_CALLS {
            load.calls.pop_front();
        }
        load.calls.push_back(now);
        if load.group <= now {
            load.group = now + GROUP_SPAN;
        }
        load.is_busy(now).then_some(load.group)
    }

    pub fn is_busy(&self) -> bool {
        self.load.lock().is_busy(Instant::now())
    }

    /// With this room, an answered call gives up its run's place. Otherwise one run could make only
    /// `--max-calls-per-run` calls in each group: 640 a second.
    pub fn room_for_answered(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        let kib = u32::try_from(KIB_OF_A_CALL + bytes / 1_024).ok()?;
        self.answered.clone().try_acquire_many_owned(kib).ok()
    }

    /// If it fails, `settle_leftovers` charges the call's cost, without its reply.
    pub async fn settle(
        &self,
        owner_account: Uuid,
        settlement: &Settlement,
        items: &NewItems,
    ) -> Result<(), LedgerError> {
        let call = settlement.id;
        self.reservations.remember_cost(settlement);
        let outcome = (|| self.store.settle(owner_account, settlement, items.bodies()))
            .retry(REFUSAL_RETRIES)
            .sleep(|pause| async move {
                let _stopped = clock::stop_all();
                sleep(pause).await;
            })
            .when(|error| matches!(error, LedgerError::Db(error) if !error.is_about_data()))
            .notify(
                |error, _| tracing::warn!(%call, "a settlement was refused, and will be retried: {error}"),
            )
            .await;
        self.settled.notify_waiters();
        if let Err(LedgerError::Db(error)) = &outcome {
            tracing::error!(%call, "a response could not be stored: {error}");
        }
        outcome
    }
}
