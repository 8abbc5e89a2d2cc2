//! Sandboxes that are started ahead, for the shapes that are in demand. Each serves one run at most.
//!
//! A spare's `agentctl` connects to its link and waits. It has run nothing, and has been sent nothing.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use base::ids::{AgentId, RunId};
use parking_lot::Mutex;
use runtime::link::{Channel, Service};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::{Semaphore, oneshot};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;
use uuid::Uuid;

use crate::blueprint::{Blueprint, SandboxId, Shape};
use crate::link::read_hello;
use crate::provisioner::{Provisioner, Vacant};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A spare that is paused does not answer. Passing over one that is only slow does no harm.
const WAKE_TIMEOUT: Duration = Duration::from_secs(2);
const REMOVE_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone, Copy)]
pub struct SpareLimits {
    pub count: usize,
    /// How long a spare is kept, and how long a start counts as demand for its shape.
    pub lifetime: Duration,
}

pub struct Spares {
    provisioner: Provisioner,
    limits: SpareLimits,
    state: Mutex<State>,
    /// A spare keeps its permit until it is removed or taken, which is later than it leaves `State::slots`.
    permits: Semaphore,
    cold_starts: TaskTracker,
    keepers: TaskTracker,
}

#[derive(Default)]
struct State {
    /// Oldest first.
    slots: Vec<Slot>,
    last_starts: Vec<(Shape, Instant)>,
}

/// A spare that is ready or on its way. Dropping this has it removed.
struct Slot {
    shape: Shape,
    claim: oneshot::Sender<Claim>,
}

/// Where a spare's keeper is to hand it over.
type Claim = oneshot::Sender<Spare>;

struct Spare {
    sandbox: Vacant,
    waiting: Channel,
}

impl State {
    /// Returns whether another of this shape has started within `window`.
    fn note_start(&mut self, shape: &Shape, window: Duration) -> bool {
        self.last_starts.retain(|(_, at)| at.elapsed() < window);
        let was_in_demand = self.last_starts.extract_if(.., |(other, _)| other == shape).count() > 0;
        self.last_starts.push((shape.clone(), Instant::now()));
        was_in_demand
    }

    /// A shape with no spare may displace one of a shape that has several. If it could displace any, more shapes than
    /// slots would have each other's spares removed unused, and double the back end's work.
    fn make_room(&mut self, shape: &Shape, capacity: usize) -> bool {
        self.slots.retain(|slot| !slot.claim.is_closed());
        let count = |shape: &Shape| self.slots.iter().filter(|slot| slot.shape == *shape).count();
        if self.slots.len() >= capacity
            && count(shape) == 0
            && let Some(surplus) = self.slots.iter().position(|slot| count(&slot.shape) > 1)
        {
            self.slots.remove(surplus);
        }
        self.slots.len() < capacity
    }
}

impl Spares {
    pub fn new(provisioner: Provisioner, limits: SpareLimits) -> Arc<Spares> {
        let (permits, cold_starts) = (Semaphore::new(limits.count), TaskTracker::new());
        // So that `wait` returns whenever there is none.
        cold_starts.close();
        let (state, keepers) = Default::default();
        Arc::new(Spares { provisioner, limits, state, permits, cold_starts, keepers })
    }

    /// No spare begins to start while this is held, since it would slow down a sandbox that a run is waiting for.
    pub fn hold_back(&self) -> TaskTrackerToken {
        self.cold_starts.token()
    }

    /// From now on the back end knows the sandbox by the run's id. Its folder keeps the spare's.
    pub async fn take(
        &self,
        shape: &Shape,
        run: RunId,
        agent: AgentId,
        stop: &CancellationToken,
    ) -> Option<Vacant> {
        loop {
            // One that is still starting is ahead of a cold start.
            let mut spare = stop.run_until_cancelled(self.claim(shape)).await??;
            let id = spare.sandbox.folder.id;
            let Err(error) = self.assign(&mut spare, shape, run, agent).await else {
                return Some(spare.sandbox);
            };
            tracing::debug!(sandbox = %id, "passing over a spare: {error:#}");
            drop(spare);
            // It may have the run's name already, which the next sandbox needs.
            self.provisioner.remove(SandboxId::Run(run)).await;
            self.provisioner.remove(id).await;
        }
    }

    async fn claim(&self, shape: &Shape) -> Option<Spare> {
        loop {
            let slot = self.state.lock().slots.extract_if(.., |slot| slot.shape == *shape).next()?;
            let (claim, answer) = oneshot::channel();
            drop(slot.claim.send(claim));
            if let Ok(spare) = answer.await {
                return Some(spare);
            }
        }
    }

    async fn assign(
        &self,
        spare: &mut Spare,
        shape: &Shape,
        run: RunId,
        agent: AgentId,
    ) -> anyhow::Result<()> {
        let (backend, Spare { sandbox, waiting }) = (&self.provisioner.backend, spare);
        let version = backend.image_version(shape).await?;
        ensure!(sandbox.started.image_version == Some(version), "its image has changed");
        backend.assign(sandbox.folder.id, run, agent).await?;
        // Last, so that a spare that has died at any point until now costs the run nothing.
        let wake = async {
            waiting.write_all(b"\n").await?;
            waiting.read_u8().await
        };
        timeout(WAKE_TIMEOUT, wake).await.context("it does not answer")?.context("it has died")?;
        Ok(())
    }

    /// Call this once for each sandbox that a run has got. A shape that is used only once gets no spare.
    pub fn replenish(self: &Arc<Self>, shape: &Shape) {
        let mut state = self.state.lock();
        if !self.keepers.is_closed()
            && state.note_start(shape, self.limits.lifetime)
            && state.make_room(shape, self.limits.count)
        {
            let (claim, claimed) = oneshot::channel();
            state.slots.push(Slot { shape: shape.clone(), claim });
            self.keepers.spawn(self.clone().keep(shape.clone(), claimed));
        }
    }

    /// Starts a spare, and hands it over or removes it.
    async fn keep(self: Arc<Self>, shape: Shape, mut claimed: oneshot::Receiver<Claim>) {
        let turn = async {
            let permit = self.permits.acquire().await;
            self.cold_starts.wait().await;
            permit
        };
        let _permit = tokio::select! { biased; _ = &mut claimed => return, permit = turn => permit };
        let id = SandboxId::Spare(Uuid::new_v4());
        match self.start(id, &shape).await {
            Ok(mut spare) => {
                let claim = tokio::select! {
                    biased;
                    _has_died = spare.waiting.read_u8() => None,
                    claim = &mut claimed => claim.ok(),
                    () = sleep(self.limits.lifetime) => None,
                };
                if claim.is_some_and(|claim| claim.send(spare).is_ok()) {
                    return;
                }
            }
            Err(error) => tracing::debug!(sandbox = %id, "a spare did not start: {error:#}"),
        }
        drop(claimed);
        self.provisioner.remove(id).await;
    }

    async fn start(&self, id: SandboxId, shape: &Shape) -> anyhow::Result<Spare> {
        let sandbox =
            self.provisioner.start(&Blueprint::vacant(id, shape), &CancellationToken::new()).await?;
        let connect = async {
            let mut waiting = BufReader::new(sandbox.listener.accept().await?.0);
            let service = read_hello(&mut waiting, &sandbox.folder.key).await?;
            ensure!(service == Service::StandBy, "it is not standing by");
            Ok(waiting)
        };
        let waiting = timeout(CONNECT_TIMEOUT, connect).await.context("it did not reach the worker")??;
        Ok(Spare { sandbox, waiting })
    }

    /// Removes all spares, and starts no more.
    pub async fn close(&self) {
        self.keepers.close();
        self.state.lock().slots.clear();
        if timeout(REMOVE_TIMEOUT, self.keepers.wait()).await.is_err() {
            tracing::warn!("could not remove the spare sandboxes; the next worker on this machine will");
        }
    }
}
