//! The worker's side of the built-in loop. A loop in a sandbox is not trusted: whatever it sends, it
//! can write only its own transcript, and call only its own tools.

use std::sync::{Arc, Mutex};

use pg_agents_runtime::host::{
    Briefing, Ending, ErrorCode, Failure, Host, Inbox, InboxState, ModelCall, ModelOutcome, Stopped,
    ToolOutcome, ToolResult, ToolStyle,
};
use pg_agents_runtime::transcript::{Detail, Entry, Event, EventType};
use pg_agents_wire::json::{clean, storable_text};
use pg_agents_wire::{Api, ToolCall, ToolSpec};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokio::sync::{MappedMutexGuard, MutexGuard};
use tokio_postgres::types::Json;

use super::Run;
use crate::db::{DbError, params};
use crate::gateway::Store;
use crate::locking::lock;

pub struct Desk {
    pub api: Api,
    pub tool_style: ToolStyle,
    pub setup: String,
    pub tools: Vec<String>,
    pub store: Arc<Mutex<Store>>,
    pub next_seq: i32,
    /// The oldest open task, and the steps that have gone into it.
    pub task_id: Option<i64>,
    pub steps: u32,
    max_steps: u32,
}

/// An event as Postgres returns it.
#[derive(Deserialize)]
pub struct Row {
    seq: i32,
    event_type: EventType,
    detail: Detail,
    item_ranges: String,
    items: Vec<String>,
}

#[derive(Deserialize)]
struct Opened {
    cache_key: String,
    instructions: Option<String>,
    model_params: Map<String, Value>,
    max_steps: u32,
    output_schema: Option<Value>,
    tools: Vec<ToolSpec>,
    events: Vec<Row>,
    next_seq: i32,
    next_item_id: i64,
    is_new_fork: bool,
    resumes: bool,
}

#[derive(Deserialize)]
struct Taken {
    events: Vec<Row>,
    task: Option<OpenTask>,
}

#[derive(Deserialize)]
struct OpenTask {
    id: i64,
    message_id: String,
    steps: Option<u32>,
}

pub fn stopped(error: impl ToString) -> Stopped {
    Stopped(error.to_string())
}

impl Desk {
    pub fn next_item_id(&self) -> i64 {
        lock(&self.store).next_id()
    }

    fn take_in(&mut self, rows: Vec<Row>) -> Vec<Event> {
        let mut store = lock(&self.store);
        let event = |Row { seq, event_type, detail, item_ranges, items }| {
            store.learn(&item_ranges, &items);
            if let (Some(prefix), Some(tokens)) = (&detail.prefix, detail.tokens) {
                store.learn_prefix(prefix, tokens);
            }
            self.next_seq = self.next_seq.max(seq + 1);
            Event { seq, entry: Entry { event_type, items, detail } }
        };
        rows.into_iter().map(event).collect()
    }

    pub fn take_one(&mut self, Json(rows): Json<Vec<Row>>) -> Result<Event, Stopped> {
        let mut events = self.take_in(rows);
        events
            .pop()
            .filter(|_| events.is_empty())
            .ok_or_else(|| stopped("the transcript is not as this run left it"))
    }
}

impl Run {
    async fn desk(&self) -> Result<MappedMutexGuard<'_, Desk>, Stopped> {
        MutexGuard::try_map(self.desk.lock().await, Option::as_mut)
            .map_err(|_| stopped("the loop has not opened"))
    }

    /// Ends the loop from the worker's side.
    pub(super) fn cut_off(&self, ending: Ending) -> Stopped {
        *lock(&self.ending) = Some(ending);
        stopped("the worker ended it")
    }
}

impl Host for Run {
    async fn open(&self) -> Result<Briefing, Stopped> {
        let mut place = self.desk.lock().await;
        let name = self
            .ticket
            .pass
            .models
            .first()
            .filter(|_| place.is_none())
            .ok_or_else(|| stopped("it has opened before"))?;
        let model = self.worker.gateway.fresh_model(name).await;
        let model = model.map_err(|refusal| {
            self.cut_off(Ending::Failed(Failure::new(ErrorCode::ModelError, refusal.message)))
        })?;
        let opened =
            self.worker.pool.call_patiently("SELECT agents_worker.open_loop($1)", params![self.id().0]).await;
        let Json::<Opened>(opened) = opened.map_err(stopped)?;

        let setup = json!([
            model.upstream_model,
            model.tool_style,
            opened.instructions,
            opened.tools,
            opened.output_schema
        ]);
        let setup = blake3::hash(setup.to_string().as_bytes()).to_hex()[..8].to_owned();
        let desk = place.insert(Desk {
            api: model.api,
            tool_style: model.tool_style,
            setup: setup.clone(),
            tools: opened.tools.iter().map(|tool| tool.name.clone()).collect(),
            store: Arc::new(Mutex::new(Store::for_transcript(
                opened.next_item_id,
                self.ticket.pass.item_block,
            ))),
            next_seq: opened.next_seq,
            task_id: None,
            steps: 0,
            max_steps: opened.max_steps,
        });
        Ok(Briefing {
            model: model.name.clone(),
            api: model.api,
            tool_style: model.tool_style,
            context_window: model.context_window,
            model_params: opened.model_params,
            // Some compatible servers refuse a field that they do not know.
            cache_key: Some(opened.cache_key).filter(|_| model.provider == "openai"),
            instructions: opened.instructions,
            output_schema: opened.output_schema,
            tools: opened.tools,
            setup,
            events: desk.take_in(opened.events),
            resumes: opened.resumes,
            is_new_fork: opened.is_new_fork,
        })
    }

    async fn take_inbox(&self) -> Result<Inbox, Stopped> {
        let mut desk = self.desk().await?;
        let sql = "SELECT agents_worker.take_inbox($1, $2, $3, $4)";
        let taken = self
            .worker
            .pool
            .call_patiently(sql, params![self.id().0, desk.next_seq, desk.next_item_id(), desk.task_id])
            .await;
        let Json::<Taken>(taken) = taken.map_err(stopped)?;
        let events = desk.take_in(taken.events);
        let Some(task) = taken.task else {
            return Ok(Inbox { events, state: InboxState::End(Ending::Done) });
        };
        (desk.task_id, desk.steps) = (Some(task.id), task.steps.unwrap_or(desk.steps));
        let state = if desk.steps >= desk.max_steps {
            let words = format!(
                "the task took its max_steps, {}. resume_agent gives it as many again.",
                desk.max_steps
            );
            InboxState::End(Ending::Failed(Failure::new(ErrorCode::StepLimit, words)))
        } else if self.worker.draining.is_cancelled() {
            InboxState::End(Ending::Moved)
        } else {
            InboxState::Work(task.message_id)
        };
        Ok(Inbox { events, state })
    }

    async fn call_model(&self, call: ModelCall) -> Result<ModelOutcome, Stopped> {
        self.ask_model(&mut *self.desk().await?, call).await
    }

    async fn call_tool(&self, call: ToolCall) -> Result<ToolOutcome, Stopped> {
        self.run_tool(&mut *self.desk().await?, call).await
    }

    async fn record_result(&self, result: ToolResult) -> Result<Event, Stopped> {
        self.write_result(&mut *self.desk().await?, result).await
    }

    async fn record_notice(&self, text: String) -> Result<Event, Stopped> {
        let (mut desk, text) = (self.desk().await?, storable_text(text.as_bytes()));
        let sql = "SELECT agents_worker.record_notice($1, $2, $3, $4)";
        let rows = self
            .worker
            .pool
            .call_patiently(sql, params![self.id().0, desk.next_seq, desk.next_item_id(), text])
            .await;
        desk.take_one(rows.map_err(stopped)?)
    }

    async fn offer_result(&self, result: Value) -> Result<Option<Failure>, Stopped> {
        let (desk, result) = (self.desk().await?, clean(&result.to_string()).into_owned());
        if let Some(failure) = self.put_to_check(&result).await {
            return Ok(Some(failure));
        }
        let sql = "SELECT agents_worker.offer_result($1, $2, $3)";
        match self.worker.pool.call_patiently::<bool>(sql, params![self.id().0, desk.task_id, result]).await {
            Ok(_) => Ok(None),
            Err(DbError::Refused { code, message, .. }) if code != "42501" => {
                Ok(Some(Failure::new(ErrorCode::NoResult, message)))
            }
            Err(error) => Err(stopped(error)),
        }
    }

    async fn end(&self, ending: Ending) -> Result<(), Stopped> {
        // A move costs no attempt, so a sandbox must not be able to claim one.
        if !matches!(ending, Ending::Moved) || self.worker.draining.is_cancelled() {
            *lock(&self.ending) = Some(ending);
        }
        Ok(())
    }
}
