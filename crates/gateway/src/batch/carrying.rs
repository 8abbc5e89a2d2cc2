//! Taking stored batches a step further. Each stage is stored before its effect at the provider, and each step is
//! safe to repeat, so any worker can go on from where another died.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use pg::{DbError, report};
use store::batch_apis::{Batch, CallOutcome, CallResult, Release, Stage};
use store::ledger::Settlement;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::sleep;
use uuid::Uuid;

use super::remote::{Fault, Remote};
use crate::gateway::Gateway;

/// For each provider, so that one which hangs holds up no other.
const STEPS_AT_ONCE: usize = 8;
const BUSY_POLL: Duration = Duration::from_millis(250);
const IDLE_POLL: Duration = Duration::from_secs(2);
/// How many calls are settled in one transaction.
pub(super) const PAGE: usize = 200;
/// OpenAI takes 200 MB, and Anthropic 256. A payload is held in memory.
pub(super) const MAX_BYTES: usize = 100_000_000;
/// For all of a worker's payloads, so that one can be built while a slow provider holds another.
const PAYLOAD_MEMORY: usize = 2 * MAX_BYTES;

/// Why a step ended early.
#[derive(Debug, thiserror::Error)]
pub(super) enum StepError {
    #[error(transparent)]
    Provider(#[from] Fault),
    #[error(transparent)]
    Db(#[from] DbError),
    /// Another worker has the batch, or a call of it was erased.
    #[error("the batch has changed")]
    Changed,
}

/// What a step leaves to do.
pub(super) enum Next {
    Done,
    Now,
    Poll,
    /// The provider has no room until our other batches end, as it says in these words.
    Queue(String),
}

/// A tenth of the time that has passed, so that a result is never much later for the polling.
fn poll_pause(age_seconds: f64) -> Duration {
    Duration::from_secs_f64((age_seconds / 10.0).clamp(0.25, 60.0))
}

fn retry_pause(failing_seconds: f64) -> Duration {
    Duration::from_secs_f64((failing_seconds / 2.0).clamp(1.0, 600.0))
}

/// One step of one batch.
pub(super) struct Carrier {
    pub gateway: Arc<Gateway>,
    pub remote: Remote,
    pub batch: Batch,
    /// In bytes.
    pub payload_memory: Arc<Semaphore>,
}

impl Gateway {
    pub async fn keep_carrying_batches(self: Arc<Self>) {
        let payload_memory = Arc::new(Semaphore::new(PAYLOAD_MEMORY));
        let (mut steps, mut busy) = (JoinSet::new(), HashMap::<_, (Uuid, String)>::new());
        loop {
            let mut pause = IDLE_POLL;
            let mut providers = self.providers.names();
            providers.retain(|name| {
                busy.values().filter(|(_, provider)| provider == name).count() < STEPS_AT_ONCE
            });
            if !providers.is_empty() || busy.is_empty() {
                let (ids, began): (Vec<Uuid>, _) =
                    (busy.values().map(|(id, _)| *id).collect(), std::time::Instant::now());
                let claim = report("claiming a batch", self.store.claim_batch(&providers, &ids).await);
                if claim.as_ref().is_some_and(|claim| !claim.is_idle) {
                    // A large pool makes that query slow, so wait 20 times its duration before repeating it.
                    pause = (began.elapsed() * 20).clamp(BUSY_POLL, IDLE_POLL);
                }
                if let Some(batch) = claim.and_then(|claim| claim.batch)
                    && let Ok(provider) = self.providers.get(&batch.model.provider)
                {
                    let step = (batch.id, provider.name.clone());
                    let remote = Remote { provider, api: batch.model.api, batch: batch.id };
                    let carrier = Carrier {
                        gateway: self.clone(),
                        remote,
                        batch,
                        payload_memory: payload_memory.clone(),
                    };
                    busy.insert(steps.spawn(carrier.take_step()).id(), step);
                    continue;
                }
            }
            tokio::select! {
                Some(ended) = steps.join_next_with_id() => {
                    busy.remove(&ended.map_or_else(|error| error.id(), |(task, ())| task));
                }
                () = self.pooled.notified(), if pause == IDLE_POLL => sleep(BUSY_POLL).await,
                () = sleep(pause) => {}
            }
        }
    }
}

impl Carrier {
    async fn take_step(mut self) {
        let next = match self.batch.stage {
            Stage::Preparing => self.send().await,
            Stage::Submitting => self.find().await,
            Stage::Running | Stage::Cancelling => self.poll().await,
            Stage::Cleaning => self.clean().await,
        };
        let Batch { id, age_seconds, waited_seconds, failing_seconds, .. } = self.batch;
        let (pause, problem, is_failing) = match next {
            Ok(Next::Done) => (None, None, false),
            Ok(Next::Now) | Err(StepError::Changed) => (Some(Duration::ZERO), None, false),
            Ok(Next::Poll) => (Some(poll_pause(age_seconds)), None, false),
            // Each try uploads the whole batch again.
            Ok(Next::Queue(words)) => (Some(retry_pause(waited_seconds)), Some(words), false),
            Err(error) => {
                tracing::warn!(batch = %id, "a step of a batch failed, and will be retried: {error}");
                let problem = matches!(error, StepError::Provider(_)).then(|| error.to_string());
                (Some(retry_pause(failing_seconds)), problem.clone(), problem.is_some())
            }
        };
        let released =
            self.gateway.store.release_batch(&self.batch, Release { pause, problem, is_failing }).await;
        report("releasing a batch", released);
    }

    /// Stores the stage, with the batch's ids.
    pub async fn advance(&mut self, stage: Stage, call_count: Option<usize>) -> Result<(), StepError> {
        self.batch.stage = stage;
        let is_stored =
            self.gateway.store.advance_batch(&self.batch, call_count.map(|count| count as i32)).await?;
        is_stored.then_some(()).ok_or(StepError::Changed)
    }

    /// Ends every call that is still open in the same way. If they `may_be_billed`, each is charged its reservation.
    pub async fn end_all(
        &self,
        outcome: Option<CallOutcome>,
        problem: &str,
        may_be_billed: bool,
    ) -> Result<(), StepError> {
        let calls = self.gateway.store.open_batch_calls(&self.batch).await?;
        let results = calls.iter().map(|call| CallResult {
            id: call.id,
            outcome,
            problem: Some(problem.to_owned()),
            settlement: may_be_billed.then(|| Settlement { id: call.id, ..Settlement::default() }),
        });
        self.settle(&results.collect::<Vec<_>>()).await
    }
}
