//! The jobs that call an owner's functions: `on_complete`, completion checks, tools and daemons' views.

use base::ids::RunId;
use pg::{DbError, params};
use serde::Deserialize;
use serde_json::json;
use uuid::Uuid;

use crate::events::StoredEvent;
use crate::jobs::Job;
use crate::store::{Store, from_json, ignore};
use crate::transcripts::{ResultSlot, ToolCallback};
use crate::triggers::Trigger;

/// A function, and the owner whose rights it runs with. That need not be the agent's owner.
#[derive(Deserialize)]
pub struct OwnersFunction {
    #[serde(rename = "role")]
    owner: String,
    function: String,
}

#[derive(Default, Deserialize)]
pub struct Due {
    pub callbacks: Vec<Callback>,
    pub exited_runs: Vec<ExitedRun>,
}

#[derive(Deserialize)]
pub struct Callback {
    pub task_id: i64,
    owner: String,
    function: String,
    is_retry: bool,
}

/// An external run whose answers wait for its completion check, or to be written to its row.
#[derive(Deserialize)]
pub struct ExitedRun {
    pub run_id: RunId,
    pub check: Option<OwnersFunction>,
    pub trigger: Option<Trigger>,
}

impl Store {
    /// What is due, less the `on_complete` calls for the tasks in `begun`.
    pub async fn due_callbacks(&self, begun: &[i64]) -> Result<Due, DbError> {
        self.pool.call("SELECT agents_worker.due_callbacks($1)", params![begun]).await.map(from_json)
    }

    /// Returns false if another worker has done it, or is doing it.
    pub async fn call_back_on_complete(&self, callback: &Callback) -> Result<bool, DbError> {
        let job = Job::new("on_complete", json!({"task_id": callback.task_id}));
        // A retry is likely to meet the same lock again, so retries have a queue of their own.
        let job = if callback.is_retry { job.of("retries").alone() } else { job.of(&callback.function) };
        self.run_job(&callback.owner, job).await
    }

    pub async fn postpone_callback(&self, task: i64, error: &DbError) -> Result<bool, DbError> {
        let sql = "SELECT agents_worker.postpone_callback(_task_id => $1, _error => $2, _is_transient => $3)";
        self.pool.call_retrying(sql, params![task, error.to_string(), error.is_transient()]).await
    }

    /// Runs the completion check on a program's answers. Returns false if another worker is doing it.
    pub async fn call_back_on_answers(
        &self,
        check: &OwnersFunction,
        run: RunId,
        stdout: Option<&str>,
    ) -> Result<bool, DbError> {
        let job = Job::new("check_answers", json!({"run_id": run, "stdout": stdout}));
        self.jobs.run_past_locks(&check.owner, job.of(&check.function).alone()).await
    }

    pub async fn end_exited_run(&self, run: RunId, error: Option<&DbError>) -> Result<(), DbError> {
        let sql = "SELECT agents_worker.end_exited_run($1, $2)";
        self.pool.call_retrying(sql, params![run, error.map(DbError::to_string)]).await.map(ignore)
    }

    /// Runs the completion check on the loop's result, and returns its objection.
    pub async fn call_back_on_result(
        &self,
        check: &OwnersFunction,
        run: RunId,
        result: &str,
    ) -> Result<Option<String>, DbError> {
        let job = Job::new("check_result", json!({"run_id": run, "result": result}));
        let objection: String = self.jobs.run_past_locks(&check.owner, job.of(&check.function)).await?;
        Ok(Some(objection).filter(|text| !text.is_empty()))
    }

    /// Returns no event if the tool has gone to sleep.
    pub async fn call_back_tool(
        &self,
        call: &ToolCallback,
        run: RunId,
        slot: &ResultSlot,
    ) -> Result<Vec<StoredEvent>, DbError> {
        let job = Job::new("tool", json!({"run_id": run, "slot": slot, "arguments": call.arguments}));
        // Alone, since a tool may have effects outside the database, and another job must not make it run again.
        let job = job.of(&call.function).alone();
        if !self.jobs.run_past_locks::<bool>(&call.owner, job).await? {
            return Ok(Vec::new());
        }
        let sql = "SELECT agents_worker.recorded_events($1, $2)";
        let events: Vec<_> =
            self.pool.call_retrying(sql, params![run, slot.position.seq]).await.map(from_json)?;
        if events.is_empty() {
            return Err(DbError::unavailable("a failover has lost the tool's result"));
        }
        Ok(events)
    }

    /// Reads a daemon's view. Returns true if it should be read again soon.
    pub async fn call_back_daemon(&self, owner: &str, daemon: Uuid) -> Result<bool, DbError> {
        self.jobs.run_past_locks(owner, Job::new("daemon", json!({"id": daemon})).of(daemon)).await
    }
}
