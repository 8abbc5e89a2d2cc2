//! What the gateway keeps for one run.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use base::clock::Clock;
use parking_lot::Mutex;
use store::tickets::RunInfo;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use uuid::Uuid;

use crate::backlog::Admitted;
use crate::items::ItemStore;
use crate::program_transcript::ProgramTranscript;

pub struct Client {
    pub run: RunInfo,
    pub clock: Clock,
    /// The run is over, or the worker is.
    pub stop: CancellationToken,
    pub(crate) calls: TaskTracker,
    pub(crate) in_flight: Arc<Semaphore>,
    pub items: Arc<Mutex<ItemStore>>,
    pub(crate) transcript: Mutex<ProgramTranscript>,
    spent_budget: Mutex<Option<String>>,
    /// Why its latest call gave up on the provider, if it did.
    pub(crate) lost_provider: Mutex<Option<String>>,
    /// Set once the tier `flex` has turned the built-in loop away, until a call is answered.
    pub(crate) full_tier: Mutex<Option<String>>,
    pub(crate) admitted: Mutex<Admitted>,
    pub(crate) sleeps_on: Mutex<Option<Uuid>>,
    /// Its budget's room may be held by batches for hours, so it never waits for that in its run.
    pub(crate) uses_batches: AtomicBool,
    was_used: AtomicBool,
    pub(crate) was_warned_of_search: AtomicBool,
}

impl Client {
    pub(crate) fn new(run: RunInfo, calls_at_once: usize, stop: CancellationToken) -> Client {
        Client {
            clock: Clock::default(),
            stop,
            calls: TaskTracker::new(),
            in_flight: Arc::new(Semaphore::new(calls_at_once)),
            items: Arc::new(Mutex::new(ItemStore::in_block(run.item_block))),
            transcript: Mutex::new(ProgramTranscript::new(run.has_transcript)),
            spent_budget: Mutex::default(),
            lost_provider: Mutex::default(),
            full_tier: Mutex::default(),
            admitted: Mutex::default(),
            sleeps_on: Mutex::default(),
            uses_batches: AtomicBool::new(false),
            was_used: AtomicBool::new(true),
            was_warned_of_search: AtomicBool::new(false),
            run,
        }
    }

    /// Ends the run's calls. Once this returns, none adds to its transcript, though a reply may still be on its way.
    pub async fn close(&self) {
        self.stop.cancel();
        self.expect_no_call();
        self.until_idle().await;
    }

    /// Waits until the run has no call.
    pub async fn until_idle(&self) {
        self.calls.close();
        self.calls.wait().await;
    }

    /// Whose budget refused the run's latest call or cut it short, if one did.
    pub fn spent_budget(&self) -> Option<String> {
        self.spent_budget.lock().clone()
    }

    pub fn lost_provider(&self) -> Option<String> {
        self.lost_provider.lock().clone()
    }

    pub fn full_tier(&self) -> Option<String> {
        self.full_tier.lock().clone()
    }

    /// The account for whose room the built-in loop has stopped waiting, if it has.
    pub fn sleeps_on(&self) -> Option<Uuid> {
        *self.sleeps_on.lock()
    }

    pub(crate) fn note_reservation(&self, refusal: Option<String>) {
        *self.spent_budget.lock() = refusal;
        self.was_used.store(true, Ordering::Relaxed);
    }

    pub(crate) fn take_was_used(&self) -> bool {
        self.was_used.swap(false, Ordering::Relaxed)
    }
}
