//! Running the built-in loop's tools. Each one's effect commits with its result, so it happens once.

use std::time::Duration;

use pg_agents_runtime::host::{ErrorCode, Failure, Stopped, ToolOutcome, ToolResult, ToolStyle};
use pg_agents_runtime::transcript::{Detail, Event};
use pg_agents_wire::json::{Fields, clean, storable_text};
use pg_agents_wire::{ToolCall, items};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use tokio_postgres::types::Json;
use uuid::Uuid;

use super::Run;
use super::host::{Desk, ENDED, Row, stopped};
use super::logins::Slot;
use crate::db::{Connection, DbError, params};

/// How often a statement is tried whose connection was lost, or that met a deadlock.
const SQL_ATTEMPTS: u32 = 5;
const LOGIN_PAUSE: Duration = Duration::from_millis(200);

#[derive(serde::Deserialize)]
pub struct Submitted {
    problem: Option<String>,
    #[serde(default)]
    was_last: bool,
    events: Option<Vec<Row>>,
}

impl Desk {
    /// Tells Postgres where a call's result goes, and how this model's API wants it wrapped.
    fn slot_for(&self, call_id: &str) -> Value {
        let (call_id, mark) = (storable_text(call_id.as_bytes()), Uuid::new_v4().to_string());
        let (item, api) = match self.tool_style {
            ToolStyle::Native => (items::tool_result(self.api, &call_id, &mark), Some(self.api)),
            ToolStyle::Json => (items::text("user", &mark), None),
        };
        let (before, after) = item.split_once(&mark).unwrap_or_default();
        let detail = Detail { api, call_id: Some(call_id), ..Detail::default() };
        json!({"seq": self.next_seq, "item_id": self.next_item_id(), "before": before, "after": after, "detail": detail})
    }
}

fn error_text(error: DbError) -> String {
    match error {
        DbError::Refused { message, hint: Some(hint), .. } => json!({"error": message, "hint": hint}),
        error => json!({"error": error.to_string()}),
    }
    .to_string()
}

impl Run {
    pub(super) async fn write_result(&self, desk: &mut Desk, result: ToolResult) -> Result<Event, Stopped> {
        let (slot, text) = (desk.slot_for(&result.call_id), storable_text(result.text.as_bytes()));
        let sql = "SELECT agents_worker.record_result($1, $2, $3, $4, $5)";
        let rows = self
            .worker
            .pool
            .call_patiently(sql, params![self.id().0, slot, text, result.is_error, Json(&result.files)])
            .await;
        desk.take_one(rows.map(|Json(rows)| rows).map_err(stopped)?)
    }

    pub(super) async fn run_tool(&self, desk: &mut Desk, call: ToolCall) -> Result<ToolOutcome, Stopped> {
        if !desk.setup.tools.iter().any(|tool| tool.name == call.name) {
            return Err(stopped("the loop called a tool that its definition lacks"));
        }
        let (slot, arguments) = (desk.slot_for(&call.id), clean(&call.arguments));
        let outcome = match (call.name.as_str(), Fields::parse(&arguments)) {
            (_, Err(error)) => Err(format!("The arguments are not a valid JSON object: {error}.")),
            ("sql", Ok(fields)) => match fields.read::<String>("query").filter(|_| fields.0.len() == 1) {
                Some(query) => self.run_sql(&query, &slot).await,
                None => Err("The sql tool takes one argument, query, which is a string.".into()),
            },
            ("submit", Ok(fields)) => match &fields.0[..] {
                [(name, result)] if name == "result" => {
                    self.submit(desk, result, Some(slot)).await?.map_err(|failure| failure.message)
                }
                _ => Err("The submit tool takes one argument, result.".into()),
            },
            (tool, Ok(_)) => {
                let sql = "SELECT agents_worker.call_tool($1, $2, $3, $4)";
                let rows =
                    self.worker.pool.call_patiently(sql, params![self.id().0, slot, tool, &*arguments]).await;
                rows.map(|Json(rows)| rows).map_err(error_text)
            }
        };
        match outcome {
            Ok(rows) if rows.is_empty() => Ok(ToolOutcome::Asleep),
            Ok(rows) => desk.take_one(rows).map(ToolOutcome::Recorded),
            // If the call did commit after all, this finds its result there and changes nothing.
            Err(text) => {
                let result = ToolResult { call_id: call.id.clone(), text, is_error: true, files: Vec::new() };
                self.write_result(desk, result).await.map(ToolOutcome::Recorded)
            }
        }
    }

    /// Answers the oldest open task. Returns the event, if it is a call with a slot for one.
    pub(super) async fn submit(
        &self,
        desk: &mut Desk,
        result: &str,
        slot: Option<Value>,
    ) -> Result<Result<Vec<Row>, Failure>, Stopped> {
        if let Some(failure) = self.put_to_check(result).await {
            return Ok(Err(failure));
        }
        let request = json!({"run_id": self.id(), "task_id": desk.task_id, "result": result, "slot": slot});
        let problem = match self.worker.runs.results.call((), &request).await {
            Ok(None) => return Err(stopped(ENDED)),
            Ok(Some(Submitted { problem: None, was_last, events })) => {
                desk.is_done = was_last;
                return Ok(Ok(events.unwrap_or_default()));
            }
            Ok(Some(Submitted { problem: Some(problem), .. })) => problem,
            Err(refused) => refused.to_string(),
        };
        Ok(Err(Failure::new(ErrorCode::NoResult, problem)))
    }

    /// What the definition's completion check, if it has one, finds wrong with a result.
    async fn put_to_check(&self, result: &str) -> Option<Failure> {
        if !self.ticket.has_check {
            return None;
        }
        let sql = "SELECT agents_worker.call_back_on_result($1, $2)";
        match self
            .worker
            .callbacks
            .call::<String>(&self.ticket.owner, sql, params![self.id().0, result])
            .await
        {
            Ok(verdict) if verdict.is_empty() => None,
            Ok(verdict) => Some(Failure::new(ErrorCode::CheckFailed, verdict)),
            Err(DbError::Unavailable(_)) => {
                Some(Failure::new(ErrorCode::CheckFailed, "the completion check did not finish"))
            }
            Err(refused) => Some(Failure::new(ErrorCode::NoResult, refused.to_string())),
        }
    }

    /// Trying again is safe: a second commit would collide with the first one's event.
    async fn run_sql(&self, query: &str, slot: &Value) -> Result<Vec<Row>, String> {
        let mut attempts = 0;
        loop {
            let (connection, place) = self.log_in().await.map_err(error_text)?;
            let began = Instant::now();
            attempts += 1;
            match self.try_sql(&connection, query, slot).await {
                Err(DbError::Unavailable(_)) if began.elapsed() >= self.worker.settings.sql_timeout() => {
                    let limit = self.worker.settings.sql_timeout().as_secs();
                    return Err(json!({"error": format!("the statement passed the time limit of {limit} s, and was rolled back")}).to_string());
                }
                Err(DbError::Unavailable(_)) if attempts < SQL_ATTEMPTS => {}
                outcome => {
                    self.worker.runs.logins.park(self.id(), connection, place);
                    return outcome.map_err(error_text);
                }
            }
        }
    }

    async fn try_sql(&self, connection: &Connection, query: &str, slot: &Value) -> Result<Vec<Row>, DbError> {
        let is_one_select =
            query.get(..7).is_some_and(|start| start.eq_ignore_ascii_case("select ")) && !query.contains(';');
        // Postgres prepares only a single statement.
        let returns_rows = is_one_select || !connection.prepare(query).await?.columns().is_empty();
        let sql = "SELECT agents.sql_tool_record($1, $2, agents.sql_tool_run($3, $4))";
        let recorder = self.ticket.recorder.expose();
        Ok(connection
            .query_typed_one(sql, params![recorder, *slot, query, returns_rows])
            .await?
            .try_get::<_, Json<_>>(0)?
            .0)
    }

    async fn log_in(&self) -> Result<(Connection, Slot), DbError> {
        if let Some(parked) =
            self.worker.runs.logins.unpark(self.id()).filter(|(connection, _)| !connection.is_closed())
        {
            return Ok(parked);
        }
        self.make_role().await?;
        let queued = self.client.clock.queued();
        let place = self.worker.runs.logins.slot(self.ticket.waiter_id).await;
        drop(queued);
        let target = self.worker.sessions.as_role(&self.id().role(), &self.ticket.key);
        loop {
            match Box::pin(target.connect()).await.map_err(DbError::of_login) {
                Err(DbError::Unavailable(_)) => sleep(LOGIN_PAUSE).await,
                outcome => return Ok((outcome?, place)),
            }
        }
    }
}
