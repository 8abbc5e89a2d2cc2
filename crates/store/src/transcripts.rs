//! The built-in loop's setup, inbox, tool calls and results.

use base::ids::RunId;
use pg::{DbError, Pool, params};
use runtime::transcript::Detail;
use runtime::workspace::FileChange;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokio_postgres::types::Json;
use uuid::Uuid;
use wire::ToolSpec;

use crate::events::{InboxContents, StoredEvent, Submitted};
use crate::store::{Store, from_json};

/// What a definition gives the loop.
#[derive(Deserialize)]
pub struct Setup {
    pub instructions: Option<String>,
    pub model_params: Map<String, Value>,
    pub max_steps: u32,
    pub tools: Vec<ToolSpec>,
    pub file_tools: Vec<String>,
    pub agents_md: bool,
    /// One for each of its tools that is gone.
    pub warnings: Vec<String>,
    /// It has only built-in tools, and not `sql`. An owner's tools and tables can change at any time.
    pub is_fixed: bool,
    pub sql_needs_approval: bool,
}

#[derive(Default, Deserialize)]
pub struct History {
    pub events: Vec<StoredEvent>,
    pub next_seq: i32,
    pub next_item_id: i64,
    pub is_new_fork: bool,
    pub resumes: bool,
}

/// Where the next event goes. Each write names it, so a write that is sent twice happens once.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Position {
    pub seq: i32,
    pub item_id: i64,
}

/// Where a tool's result goes, and the text that the model's API wants around it.
#[derive(Debug, Serialize)]
pub struct ResultSlot {
    #[serde(flatten)]
    pub position: Position,
    pub before: String,
    pub after: String,
    pub detail: Detail,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool: Option<String>,
}

#[derive(Serialize)]
pub struct Submission<'a> {
    pub run_id: RunId,
    pub seq: i32,
    pub task_id: Option<i64>,
    pub result: &'a str,
    /// Set for a call of the submit tool.
    pub slot: Option<&'a ResultSlot>,
    /// If this was its last task, the run may end in the same transaction.
    pub may_end: bool,
}

#[derive(Deserialize)]
pub struct ToolCallback {
    #[serde(rename = "role")]
    pub(crate) owner: String,
    pub(crate) function: String,
    pub(crate) arguments: String,
}

/// What Postgres did with a tool call: its event, no event for a sleep, or what is left for the worker to do.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToolStep<HttpCall, ScopeCall> {
    Events(Vec<StoredEvent>),
    Sql(String),
    /// For the text of a function's result.
    Query {
        text: String,
        is_stable: bool,
    },
    /// A function that runs as the definition's owner.
    Callback(ToolCallback),
    Http(HttpCall),
    Server(Value),
    Scope(ScopeCall),
}

impl Store {
    pub async fn loop_setup(&self, definition_ref: i64) -> Result<Setup, DbError> {
        self.pool
            .call_retrying("SELECT agents_worker.loop_setup($1)", params![definition_ref])
            .await
            .map(from_json)
    }

    pub async fn loop_history(&self, run: RunId, first_item_id: i64) -> Result<History, DbError> {
        let sql = "SELECT agents_worker.loop_history($1, $2)";
        self.pool.call_retrying(sql, params![run, first_item_id]).await.map(from_json)
    }

    pub async fn open_task_texts(&self, run: RunId) -> Result<Vec<String>, DbError> {
        self.pool.call_retrying("SELECT agents_worker.open_task_texts($1)", params![run]).await
    }

    /// `None` if the run has ended.
    pub async fn take_inbox(
        &self,
        run: RunId,
        at: Position,
        task_id: Option<i64>,
    ) -> Result<Option<InboxContents>, DbError> {
        let request =
            serde_json::json!({"run_id": run, "seq": at.seq, "item_id": at.item_id, "task_id": task_id});
        self.inboxes.call((), &request).await
    }

    /// `None` if the run has ended.
    pub async fn submit_result(&self, submission: &Submission<'_>) -> Result<Option<Submitted>, DbError> {
        self.results.call((), submission).await
    }

    pub async fn step_tool_task(&self, run: RunId, at: Position) -> Result<Vec<StoredEvent>, DbError> {
        let sql = "SELECT agents_worker.step_tool_task($1, $2, $3)";
        self.pool.call_retrying(sql, params![run, at.seq, at.item_id]).await.map(from_json)
    }

    pub async fn record_notice(
        &self,
        run: RunId,
        at: Position,
        text: &str,
    ) -> Result<Vec<StoredEvent>, DbError> {
        let sql = "SELECT agents_worker.record_notice($1, $2, $3, $4)";
        self.pool.call_retrying(sql, params![run, at.seq, at.item_id, text]).await.map(from_json)
    }

    pub async fn record_result(
        &self,
        run: RunId,
        slot: &ResultSlot,
        text: &str,
        is_error: bool,
        files: &[FileChange],
    ) -> Result<Vec<StoredEvent>, DbError> {
        let sql = "SELECT agents_worker.record_result(_run_id => $1, _slot => $2, _text => $3, _is_error => $4, \
                   _files => $5)";
        self.pool
            .call_retrying(sql, params![run, Json(slot), text, is_error, Json(files)])
            .await
            .map(from_json)
    }

    /// It may wait for a row that a caller has locked, so unlike `call_retrying` it stops no other run's clock.
    pub async fn call_tool<H: DeserializeOwned, S: DeserializeOwned>(
        &self,
        run: RunId,
        slot: &ResultSlot,
        server: Option<Uuid>,
        arguments: &str,
    ) -> Result<ToolStep<H, S>, DbError> {
        let sql = "SELECT agents_worker.call_tool(_run_id => $1, _slot => $2, _tool => $3, _server_id => $4, \
                   _arguments => $5)";
        let json = Json(slot);
        let params = params![run, json, slot.tool, server, arguments];
        Pool::retry(|| self.pool.call(sql, params)).await.map(from_json)
    }
}
