//! A run's role, logs, warnings, images and end.

use base::ids::{AgentId, RunId};
use base::secret::Secret;
use pg::{DbError, params};
use runtime::host::ErrorCode;
use serde::Serialize;
use serde_json::{Value, json};
use uuid::Uuid;

use crate::status::RunStatus;
use crate::store::{Store, from_json, ignore};
use crate::tickets::{Keys, RunInfo, hex};

const MAX_ERROR_BYTES: usize = 10_000;

/// How a run ended, as its worker saw it.
#[derive(Serialize)]
pub struct RunEnd {
    pub run_id: RunId,
    #[serde(flatten)]
    pub outcome: RunOutcome,
    pub stdout: Option<String>,
    pub stderr: Option<String>,
    /// The server's epoch when the run began.
    pub epoch: Option<i64>,
    /// The account on which its agent now sleeps.
    pub budget_id: Option<Uuid>,
}

#[derive(Debug, Serialize)]
pub struct RunOutcome {
    pub status: RunStatus,
    pub error_code: Option<ErrorCode>,
    pub error: Option<String>,
    pub exit_code: Option<i32>,
}

impl RunOutcome {
    pub fn of(status: RunStatus) -> RunOutcome {
        RunOutcome { status, error_code: None, error: None, exit_code: None }
    }

    pub fn because(status: RunStatus, error: impl AsRef<str>) -> RunOutcome {
        let error = error.as_ref();
        let error = error[..error.floor_char_boundary(MAX_ERROR_BYTES)].replace('\0', "\u{FFFD}");
        RunOutcome { error: Some(error), ..RunOutcome::of(status) }
    }

    pub fn failed(code: ErrorCode, error: impl AsRef<str>) -> RunOutcome {
        RunOutcome { error_code: Some(code), ..RunOutcome::because(RunStatus::Failed, error) }
    }
}

#[derive(Clone, Copy, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum ConnectionAction {
    Connect,
    RefuseConnection,
}

impl Store {
    pub async fn find_run(&self, key: &Secret) -> Result<Option<RunInfo>, DbError> {
        let run: Option<_> =
            self.pool.call("SELECT agents_worker.find_run($1)", params![&key.hash()[..]]).await?;
        Ok(run.map(from_json))
    }

    /// Those of `runs` that have ended.
    pub async fn dead_runs(&self, runs: &[RunId]) -> Result<Vec<RunId>, DbError> {
        self.pool.call("SELECT agents_worker.dead_runs($1)", params![runs]).await
    }

    /// Returns the status that Postgres gave the run.
    pub async fn end_run(&self, end: &RunEnd) -> Result<Option<RunStatus>, DbError> {
        self.run_ends.call((), end).await
    }

    /// Does nothing if the role is there.
    pub async fn make_role(&self, run: RunId, keys: &Keys) -> Result<(), DbError> {
        self.roles.call((), &self.role_request(run, &keys.password(), Some(keys))).await
    }

    /// One for `agents_worker.make_roles`.
    pub(crate) fn role_request(&self, run: RunId, password: &Secret, keys: Option<&Keys>) -> Value {
        json!({
            "run_id": run,
            "password": self.pool.target().login_rules().password_to_store(password),
            "key_hash": keys.map(|keys| hex(&keys.key.hash())),
            "recorder_hash": keys.map(|keys| hex(&keys.recorder.hash())),
        })
    }

    pub async fn is_running_sql(&self, run: RunId) -> Result<bool, DbError> {
        self.pool.call_retrying("SELECT agents_worker.is_running_sql($1)", params![run]).await
    }

    pub async fn save_logs(&self, run: RunId, stdout: &str, stderr: &str) -> Result<(), DbError> {
        let sql = "SELECT agents_worker.save_logs($1, $2, $3)";
        self.pool.call_retrying(sql, params![run, stdout, stderr]).await.map(ignore)
    }

    /// Adds to `agents.warnings`.
    pub async fn warn(&self, agent: AgentId, text: &str) {
        let (sql, text) = ("SELECT true FROM agents_worker.warn($1, $2)", text.replace('\0', ""));
        if let Err(error) = Box::pin(self.pool.call_retrying::<bool>(sql, params![agent, text])).await {
            tracing::warn!(%agent, "could not record a warning: {error}");
        }
    }

    pub async fn warn_of_run(&self, run: RunId, text: &str) -> Result<(), DbError> {
        self.pool
            .call("SELECT true FROM agents_worker.warn_of_run($1, $2)", params![run, text])
            .await
            .map(ignore)
    }

    pub async fn audit_connection(
        &self,
        run: RunId,
        action: ConnectionAction,
        address: &str,
    ) -> Result<(), DbError> {
        let (sql, action) = ("SELECT agents_worker.audit_connection($1, $2, $3)", <&str>::from(action));
        self.pool.call_retrying(sql, params![run, action, address]).await.map(ignore)
    }

    pub async fn record_image(&self, run: RunId, digest: Option<&str>) -> Result<(), DbError> {
        self.pool
            .call_retrying("SELECT agents_worker.record_image($1, $2)", params![run, digest])
            .await
            .map(ignore)
    }

    pub async fn may_build_on(&self, run: RunId, image: &str) -> Result<bool, DbError> {
        self.pool.call_retrying("SELECT agents_worker.may_build_on($1, $2)", params![run, image]).await
    }

    pub async fn record_push(&self, run: RunId, image: &str) -> Result<(), DbError> {
        self.pool
            .call_retrying("SELECT agents_worker.record_push($1, $2)", params![run, image])
            .await
            .map(ignore)
    }
}
