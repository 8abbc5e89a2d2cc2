//! A run from its start to the record of how it ended, in this process or in a sandbox.

use std::future::pending;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use base::ids::RunId;
use base::secret::Secret;
use futures_util::FutureExt;
use pg::DbError;
use rules::Screen;
use runtime::agent_loop;
use runtime::host::{ErrorCode, Stopped};
use runtime::link::credentials::Credential;
use sandbox::{AgentRun, Exit, Program, Spec, Stream};
use store::RunStatus;
use store::runs::RunEnd;
use store::tickets::RunKind;
use telemetry::RunTimer;
use tokio::time::timeout;

use super::outcome::{Facts, Interruption};
use super::state::Run;
use super::{ending, programs};
use crate::environment::Environment;

/// A stopped program runs on while Postgres is asked why it was stopped.
const STOP_REASON_TIMEOUT: Duration = Duration::from_secs(3);

impl Run {
    fn as_program(&self) -> Option<programs::Program> {
        Some(programs::Program {
            run: self.id(),
            task: self.ticket.program_task?,
            epoch: self.ticket.run.epoch,
        })
    }

    pub async fn execute(self: Arc<Self>) -> RunId {
        let (id, services) = (self.id(), &self.services);
        let timer = RunTimer::begin(id, self.ticket.agent_id);
        let crashed = |_| Exit::Lost("the worker hit a bug; see its log".into());
        let exit =
            AssertUnwindSafe(self.run_until_interrupted()).catch_unwind().await.unwrap_or_else(crashed);
        self.client.close().await;
        if let Some(keys) = &self.ticket.keys {
            services.gateway.dismiss(&keys.key);
        }
        services.logins.unpark(id);

        timer.end(match self.ended_as.get() {
            Some(status) => Some(*status),
            None => Box::pin(self.record_end(exit)).await,
        });
        if self.ticket.has_callback {
            services.callback_hint.notify_one();
        }
        id
    }

    /// Returns the status that Postgres gave the run.
    async fn record_end(&self, exit: Exit) -> Option<RunStatus> {
        let (id, services) = (self.id(), &self.services);
        let (stdout, stderr) = self.has_sandbox().then(|| self.logs.texts()).unzip();
        let facts = Facts {
            is_loop: self.ticket.kind != RunKind::Program,
            has_sandbox: self.has_sandbox(),
            has_begun: self.has_begun.load(Ordering::Relaxed),
            exit,
            interruption: self.interruption.get().copied(),
            ending: self.ending.lock().take(),
            spent_budget: self.client.spent_budget(),
            lost_provider: self.client.lost_provider(),
            full_tier: self.client.full_tier(),
            stderr: stderr.as_deref().unwrap_or_default(),
        };
        let outcome = facts.outcome();
        if let Some(check) = &self.ticket.check
            && self.ticket.kind == RunKind::Program
            && outcome.status == RunStatus::Completed
        {
            // An answer that the check did not get to fails it.
            let call = || self.store().call_back_on_answers(check, id, stdout.as_deref());
            if let Err(error) = self.retry_callback(call).await {
                let warning = format!("The completion check did not finish: {error}");
                self.store().warn(self.ticket.agent_id, &warning).await;
            }
        }
        if self.ticket.kind == RunKind::Program && outcome.status == RunStatus::Completed {
            self.write_answers_to_row(stdout.as_deref()).await;
        }
        // Only the latest programs are remembered, and a long one may no longer be among them.
        if let Some(program) = self.as_program().filter(|_| self.has_begun.load(Ordering::Relaxed)) {
            services.programs.note(program);
        }
        let (epoch, budget_id) = (Some(self.ticket.run.epoch), self.client.sleeps_on());
        ending::record(self.store(), RunEnd { run_id: id, outcome, stdout, stderr, epoch, budget_id }).await
    }

    async fn run_until_interrupted(self: &Arc<Self>) -> Exit {
        let out_of_time = async {
            match self.ticket.timeout_seconds {
                0 => pending().await,
                seconds => self.client.clock.run_out(Duration::from_secs(seconds)).await,
            }
        };
        let shut_down = async {
            self.services.stopping.cancelled().await;
            // The next run would pay for the same reply again, and take longer to get it.
            if self.ticket.kind != RunKind::Program {
                let _ = timeout(self.services.reply_grace, self.client.until_idle()).await;
            }
        };
        let mut work = Box::pin(self.work());
        let interruption = tokio::select! {
            biased;
            () = shut_down => Interruption::Shutdown,
            exit = &mut work => return exit,
            () = out_of_time => Interruption::Timeout(self.ticket.timeout_seconds),
        };
        self.interruption.get_or_init(|| interruption);
        self.client.stop.cancel();
        work.await
    }

    async fn work(self: &Arc<Self>) -> Exit {
        let Some(embeds) = self.client.stop.run_until_cancelled(self.embeds()).await else {
            return Exit::Stopped;
        };
        let (Some(sandbox), Some(keys), false) = (&self.ticket.sandbox, &self.ticket.keys, embeds) else {
            self.client.clock.start();
            let steps =
                async { if embeds { Box::pin(self.embed()).await } else { agent_loop::run(&**self).await } };
            return match self.client.stop.run_until_cancelled(steps).await {
                Some(Ok(())) => Exit::Code(0),
                Some(Err(stopped)) => Exit::Lost(stopped.0),
                None => Exit::Stopped,
            };
        };
        if let Some(program) = self.as_program() {
            let is_repeat = self.services.programs.repeats_lost_run(self.store(), program);
            match self.client.stop.run_until_cancelled(Box::pin(is_repeat)).await {
                Some(Ok(false)) => {}
                Some(Ok(true)) => {
                    return Exit::Lost(
                        "the program has run already, but a failover or a crash lost the record of that"
                            .into(),
                    );
                }
                Some(Err(error)) => return Exit::Lost(error.to_string()),
                None => return Exit::Stopped,
            }
        }
        let program = match self.ticket.kind {
            RunKind::Program => sandbox.command.clone().map_or(Program::Image, Program::Command),
            RunKind::Loop | RunKind::SandboxedLoop => Program::Loop,
        };
        let environment = match Environment::of(sandbox, &self.ticket.owner, &self.services.tools.secrets) {
            Ok(environment) => environment,
            Err(denied) => return Exit::StartFailed(denied.to_string()),
        };
        let spec = self.services.sandbox_limits.apply(
            sandbox,
            environment,
            self.id(),
            self.ticket.agent_id,
            keys.key.clone(),
            program,
        );
        let credentials = self.ticket.credentials.clone().unwrap_or_default();
        let spec = Spec { model: self.ticket.run.model.clone(), credentials, ..spec };
        let saving = tokio::spawn({
            let run = self.clone();
            async move { run.logs.keep_saving(run.store(), run.id()).await }
        });
        let _saving = tokio_util::task::AbortOnDropHandle::new(saving);
        Box::pin(self.services.sandboxes.run(spec, self.clone(), self.stop_token())).await
    }
}

impl AgentRun for Run {
    fn gateway(&self) -> axum::Router {
        self.services.link_routes.clone()
    }

    async fn admit_sql(&self) -> anyhow::Result<(Secret, Box<dyn Send + Sync>)> {
        match self.role.get() {
            // A failover may have lost it.
            Some(keys) => self.store().make_role(self.id(), keys).await?,
            None => _ = self.keys().await?,
        }
        let slot = self
            .services
            .logins
            .slot_for_program(self.id(), self.ticket.run.rank, self.ticket.waiter_id)
            .await;
        Ok((self.keys().await?.password(), Box::new(slot)))
    }

    async fn sql_screen(&self) -> Result<Option<&Screen>, DbError> {
        self.screen().await
    }

    async fn held_credentials(&self) -> Result<Vec<Credential>, Stopped> {
        self.store().held_credentials(self.id()).await.map_err(self.fail_as(ErrorCode::NoResult))
    }

    fn started(&self) {
        self.has_begun.store(true, Ordering::Relaxed);
        if let Some(program) = self.as_program() {
            self.services.programs.note(program);
        }
        self.client.clock.start();
    }

    /// The built-in loop has saved after each command, and a run that is lost starts again from the same files.
    async fn saves_when_stopped(&self) -> bool {
        if self.ticket.kind != RunKind::Program || !self.has_begun.load(Ordering::Relaxed) {
            return false;
        }
        match self.interruption.get() {
            Some(Interruption::Timeout(_)) => true,
            Some(Interruption::Shutdown) => false,
            None => matches!(
                timeout(STOP_REASON_TIMEOUT, self.store().is_cancelled(self.id())).await,
                Ok(Ok(true))
            ),
        }
    }

    async fn restarting(&self) {
        self.has_restarted.store(true, Ordering::Relaxed);
        *self.loop_state.lock().await = None;
    }

    fn output(&self, stream: Stream, bytes: &[u8]) {
        self.logs.push(stream, bytes);
    }
}
