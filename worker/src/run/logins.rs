//! Sharing out the connections that agents may have.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use base::fair::{Line, Rank};
use base::ids::{AgentId, RunId};
use base::semaphore::KeyedSemaphore;
use parking_lot::Mutex;
use pg::{Connection, Target};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep_until};
use uuid::Uuid;

/// Each transaction that makes roles costs every session its cached plans.
const ROLE_INTERVAL: Duration = Duration::from_millis(200);

/// The right to one connection.
pub struct Slot {
    permit: Option<OwnedSemaphorePermit>,
    _owners_turn: Option<OwnedSemaphorePermit>,
}

impl From<Option<OwnedSemaphorePermit>> for Slot {
    fn from(permit: Option<OwnedSemaphorePermit>) -> Slot {
        Slot { permit, _owners_turn: None }
    }
}

pub struct Logins {
    /// Reaches the server directly, and never through a pooler.
    pub target: Target,
    slots: Arc<Semaphore>,
    /// An eighth of the slots, of which an owner may have one. So one owner's slow statements can't hold them all.
    reserve: Arc<Semaphore>,
    reserve_turns: KeyedSemaphore<Uuid>,
    /// An agent that is blocked on its descendants may be holding a slot, so they share one spare slot.
    spares: KeyedSemaphore<AgentId>,
    /// A program's pool of connections must not take them all.
    shares: KeyedSemaphore<RunId>,
    /// The sql tool's connections between steps, oldest first. They are closed when somebody needs the slot.
    parked: Mutex<VecDeque<(RunId, Connection, Slot)>>,
    line: Line,
    /// When the runs that wait in `gather_for_roles` go on.
    next_roles: Mutex<Instant>,
}

impl Logins {
    pub fn new(target: Target, slots: usize) -> Logins {
        let (parked, line) = Default::default();
        let reserved = if slots < 16 { 0 } else { slots / 8 };
        Logins {
            target,
            slots: Arc::new(Semaphore::new(slots - reserved)),
            reserve: Arc::new(Semaphore::new(reserved)),
            reserve_turns: KeyedSemaphore::new(1),
            spares: KeyedSemaphore::new(1),
            shares: KeyedSemaphore::new((slots / 4).max(2)),
            parked,
            line,
            next_roles: Mutex::new(Instant::now()),
        }
    }

    /// While there is a line for connections, runs lose little by asking for their roles together.
    pub async fn gather_for_roles(&self) {
        if self.line.is_empty() {
            return;
        }
        let due = {
            let (mut next, now) = (self.next_roles.lock(), Instant::now());
            if *next <= now {
                *next = now + ROLE_INTERVAL;
            }
            *next
        };
        sleep_until(due).await;
    }

    pub async fn slot_for_program(&self, run: RunId, rank: Rank, waiter: Option<AgentId>) -> [Slot; 2] {
        [self.shares.acquire(run).await.into(), self.slot(rank, waiter).await]
    }

    pub async fn slot(&self, rank: Rank, waiter: Option<AgentId>) -> Slot {
        tokio::select! {
            biased;
            slot = self.line.in_turn(rank, || self.next_slot()) => slot,
            Some(spare) = async { self.spares.acquire(waiter?).await } => Some(spare).into(),
            slot = self.reserved_slot(rank.owner) => slot,
        }
    }

    async fn reserved_slot(&self, owner: Uuid) -> Slot {
        let _owners_turn = self.reserve_turns.acquire(owner).await;
        Slot { permit: self.reserve.clone().acquire_owned().await.ok(), _owners_turn }
    }

    async fn next_slot(&self) -> Slot {
        if let Ok(slot) = self.slots.clone().try_acquire_owned() {
            return Some(slot).into();
        } else if let Some((_, _, slot)) = self.parked.lock().pop_front() {
            return slot;
        }
        self.slots.clone().acquire_owned().await.ok().into()
    }

    pub fn park(&self, run: RunId, connection: Connection, slot: Slot) {
        let is_spare =
            slot.permit.as_ref().is_none_or(|permit| !Arc::ptr_eq(permit.semaphore(), &self.slots));
        let mut parked = self.parked.lock();
        if !is_spare && self.line.is_empty() {
            parked.push_back((run, connection, slot));
        }
    }

    pub fn unpark(&self, run: RunId) -> Option<(Connection, Slot)> {
        let mut parked = self.parked.lock();
        let at = parked.iter().position(|(owner, ..)| *owner == run)?;
        parked.remove(at).map(|(_, connection, slot)| (connection, slot))
    }
}
