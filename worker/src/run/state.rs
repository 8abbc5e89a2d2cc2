//! The state of one run.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use base::ids::RunId;
use gateway::Client;
use parking_lot::Mutex;
use pg::DbError;
use rules::Screen;
use runtime::host::{Ending, ErrorCode, Failure, Stopped};
use store::tickets::{Keys, Ticket};
use store::{RunStatus, Store};
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;

use super::logs::Logs;
use super::loop_state::{LoopState, stopped};
use super::outcome::Interruption;
use super::services::RunServices;

pub struct Run {
    pub(super) services: Arc<RunServices>,
    pub(super) ticket: Ticket,
    pub(super) client: Arc<Client>,
    pub(super) logs: Logs,
    /// The keys of its role, once that is made.
    pub(super) role: OnceCell<Keys>,
    screen: OnceCell<Option<Screen>>,
    /// The status that Postgres gave it, if it ended along with its last task.
    pub(super) ended_as: OnceLock<RunStatus>,
    /// Set once the built-in loop has opened. The lock makes its calls run one at a time.
    pub(super) loop_state: tokio::sync::Mutex<Option<LoopState>>,
    pub(super) ending: Mutex<Option<Ending>>,
    /// The loop has continued in a new sandbox, so it has a transcript whatever its ticket says.
    pub(super) has_restarted: AtomicBool,
    pub(super) has_begun: AtomicBool,
    pub(super) interruption: OnceLock<Interruption>,
}

impl Run {
    pub fn new(services: Arc<RunServices>, ticket: Ticket) -> Arc<Run> {
        let client = match &ticket.keys {
            Some(keys) => services.gateway.admit(&keys.key, ticket.run.clone()),
            None => services.gateway.keyless_client(ticket.run.clone()),
        };
        services.gateway.expect_call(&client, ticket.calls_model_first());
        let (role, ended_as, loop_state, ending, has_restarted, has_begun) = Default::default();
        let logs = Logs::new();
        Arc::new(Run {
            services,
            ticket,
            client,
            logs,
            role,
            screen: OnceCell::new(),
            ended_as,
            loop_state,
            ending,
            has_restarted,
            has_begun,
            interruption: OnceLock::new(),
        })
    }

    pub fn id(&self) -> RunId {
        self.ticket.run.run_id
    }

    pub fn stop_token(&self) -> CancellationToken {
        self.client.stop.clone()
    }

    pub fn has_sandbox(&self) -> bool {
        self.ticket.sandbox.is_some()
    }

    pub(super) fn store(&self) -> &Store {
        &self.services.store
    }

    /// The keys of its role, which the first call makes. A run that never uses SQL costs no role.
    pub(super) async fn keys(&self) -> Result<&Keys, DbError> {
        let make = async || {
            let keys = self.ticket.keys.clone().unwrap_or_else(Keys::random);
            self.store().make_role(self.id(), &keys).await.map(|()| keys)
        };
        self.role.get_or_try_init(make).await
    }

    /// What its own SQL must pass, as things stood at its first use. `None` if the server has the session guard.
    pub(super) async fn screen(&self) -> Result<Option<&Screen>, DbError> {
        Ok(self.screen.get_or_try_init(|| self.store().screen_of(self.id())).await?.as_ref())
    }

    /// Ends the loop from the worker's side.
    pub(super) fn end_loop(&self, ending: Ending) -> Stopped {
        *self.ending.lock() = Some(ending);
        stopped("the worker ended it")
    }

    /// Ends the loop on an error from Postgres. The run is lost and retried, unless a retry would get the same error.
    pub(super) fn fail_as(&self, code: ErrorCode) -> impl Fn(DbError) -> Stopped + '_ {
        move |error| match error.would_recur() {
            true => {
                let message = format!("Postgres refused a step of the run: {error}");
                self.end_loop(Ending::Failed(Failure::new(code, message)))
            }
            false => stopped(error),
        }
    }
}
