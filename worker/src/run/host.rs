//! The worker's side of the built-in loop. A loop in a sandbox is not trusted: whatever it sends, it
//! can write only its own transcript, and call only its own tools.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use gateway::{Batching, ItemStore, Refusal};
use parking_lot::Mutex;
use pg::DbError;
use runtime::host::{
    Ending, ErrorCode, Failure, Host, Inbox, InboxState, ModelCall, ModelOutcome, RunContext, Stopped,
    ToolOutcome, ToolResult,
};
use runtime::transcript::{Detail, Event, EventType};
use serde_json::Value;
use store::events::{InboxContents, StoredEvent};
use store::model::Model;
use store::servers::AttachedServer;
use store::tickets::FirstTask;
use store::transcripts::History;
use telemetry::ToolTimer;
use tokio::sync::{MappedMutexGuard, MutexGuard};
use wire::ToolCall;
use wire::json::{clean, storable_text};

use super::loop_model::Prompt;
use super::loop_state::{ENDED, LoopState, stopped};
use super::server_tools::{have_changed, server_tools};
use super::state::Run;

/// The event that the claim has already stored, so that a new agent's first step costs no call.
fn first_inbox(task: &FirstTask, item_id: i64) -> InboxContents {
    let event = StoredEvent {
        seq: 0,
        event_type: EventType::Message,
        detail: Detail::default(),
        item_ranges: format!("{item_id}-{item_id}"),
        items: vec![task.item.clone()],
        quiet_task_id: None,
        server_count: None,
    };
    InboxContents { events: vec![event], task_id: Some(task.id), steps: Some(0) }
}

impl Run {
    async fn loop_state(&self) -> Result<MappedMutexGuard<'_, LoopState>, Stopped> {
        MutexGuard::try_map(self.loop_state.lock().await, Option::as_mut)
            .map_err(|_| stopped("the loop has not opened"))
    }

    pub(super) fn own_model_name(&self) -> &str {
        self.ticket.run.model.as_deref().unwrap_or_default()
    }

    pub(super) async fn model(&self) -> Result<Arc<Model>, Refusal> {
        let (gateway, name) = (&self.services.gateway, self.own_model_name());
        match gateway.model(name).await? {
            model if Some(model.revision) == self.ticket.model_revision => Ok(model),
            _ => gateway.fresh_model(name).await,
        }
    }

    async fn history(&self) -> Result<History, DbError> {
        if !self.ticket.run.has_transcript && !self.has_restarted.load(Ordering::Relaxed) {
            return Ok(History { next_item_id: self.ticket.first_item_id, ..History::default() });
        }
        self.store().loop_history(self.id(), self.ticket.first_item_id).await
    }

    async fn batching(&self) -> Result<Option<Box<Batching>>, DbError> {
        let answers = match (self.ticket.batch_api, self.ticket.has_batch_calls) {
            (_, Some(true)) => Box::pin(self.store().batch_answers(self.id())).await?,
            (Some(_), _) => Vec::new(),
            (None, _) => return Ok(None),
        };
        Ok(Some(Box::new(Batching::new(self.ticket.batch_api, answers))))
    }

    async fn attached_servers(&self) -> Result<Vec<AttachedServer>, Stopped> {
        self.store().attached_servers(self.id()).await.map_err(self.fail_as(ErrorCode::NoResult))
    }

    async fn fetch_inbox(&self, state: &mut LoopState) -> Result<Vec<Event>, Stopped> {
        let at = state.position();
        let inbox = match &self.ticket.first_task {
            Some(task) if at.seq == 0 => Ok(Some(first_inbox(task, at.item_id))),
            _ => self.store().take_inbox(self.id(), at, state.task_id).await,
        };
        let InboxContents { events, task_id, steps } =
            inbox.map_err(self.fail_as(ErrorCode::NoResult))?.ok_or_else(|| stopped(ENDED))?;
        (state.task_id, state.steps) = (task_id, steps.unwrap_or(state.steps));
        let events = state.add_events(events);
        state.draft.iter().for_each(|draft| draft.set_task(task_id));
        Ok(events)
    }
}

impl Host for Run {
    async fn open(&self) -> Result<RunContext, Stopped> {
        let (ticket, mut unopened) = (&self.ticket, self.loop_state.lock().await);
        let unpriced =
            |refusal: Refusal| Ending::Failed(Failure::new(ErrorCode::ModelError, refusal.message));
        let model = match ticket.is_tool_task {
            true => Arc::new(Model::none()),
            false => self.model().await.map_err(|refusal| self.end_loop(unpriced(refusal)))?,
        };
        let setup = self.services.setups.get(self.store(), ticket.run.epoch, ticket.definition_ref).await;
        let (setup, setup_hash) = setup.map_err(self.fail_as(ErrorCode::StartFailed))?;
        let history = self.history().await.map_err(self.fail_as(ErrorCode::StartFailed))?;
        let batching = self.batching().await.map_err(self.fail_as(ErrorCode::StartFailed))?;
        let memory = batching.as_ref().and_then(|batching| batching.loop_memory());

        let servers = if ticket.server_count > 0 { self.attached_servers().await? } else { Vec::new() };
        let server_tools = Box::pin(server_tools(&self.services.tools.servers, &servers, &setup.tools)).await;
        for warning in &setup.warnings {
            self.store().warn(ticket.agent_id, warning).await;
        }
        let added = server_tools.iter().map(|tool| tool.spec.clone());
        let tools = setup.tools.iter().cloned().chain(added).collect();

        let credentials_note = self.credentials_note();
        let prompt = Prompt { setup: &setup, setup_hash, server_tools: &server_tools };
        let (loop_model, model_context) = self.set_up_model(&model, &model, prompt);
        let state = unopened.insert(LoopState {
            model: loop_model,
            skipped: Default::default(),
            batching,
            setup_hash,
            setup: setup.clone(),
            items: Arc::new(Mutex::new(ItemStore::for_transcript(
                history.next_item_id,
                ticket.run.item_block,
                // Servers and credentials are this agent's own.
                ticket.item_holder.filter(|_| server_tools.is_empty() && credentials_note.is_none()),
            ))),
            servers,
            server_tools,
            server_count: ticket.server_count,
            may_have_new_servers: false,
            next_seq: history.next_seq,
            first_seq: history.next_seq,
            attachments: Vec::new(),
            task_id: None,
            steps: 0,
            is_quiet: false,
            is_done: false,
            timer: ToolTimer::new(self.id()),
            draft: None,
        });
        let events = state.add_events(history.events);
        state.draft = self.open_draft(state, history.resumes.then_some(&events[..]));
        Ok(RunContext {
            model: model_context,
            instructions: setup
                .instructions
                .clone()
                .into_iter()
                .chain(credentials_note)
                .reduce(|all, note| all + "\n\n" + &note),
            output_schema: ticket.output_schema.clone(),
            tools,
            file_tools: setup.file_tools.clone(),
            reads_agents_md: setup.agents_md,
            compacts: !ticket.is_daemon,
            events,
            resumes: history.resumes,
            is_new_fork: history.is_new_fork,
            memory,
        })
    }

    async fn take_inbox(&self) -> Result<Inbox, Stopped> {
        let mut state = self.loop_state().await?;
        if state.is_done {
            return Ok(Inbox { events: Vec::new(), state: InboxState::End(Ending::Done) });
        }
        if std::mem::take(&mut state.may_have_new_servers) && self.attached_servers().await? != state.servers
            || have_changed(&self.services.tools.servers, &state.server_tools).await
        {
            return Err(self.end_loop(Ending::Moved));
        }
        let events = match std::mem::take(&mut state.is_quiet) {
            true => Vec::new(),
            false => self.fetch_inbox(&mut state).await?,
        };
        let max_steps = state.setup.max_steps;
        let next = match state.task_id {
            None => InboxState::End(Ending::Done),
            Some(_) if state.steps >= max_steps => {
                let message =
                    format!("the task took its max_steps, {max_steps}. resume_agent gives it as many again.");
                InboxState::End(Ending::Failed(Failure::new(ErrorCode::StepLimit, message)))
            }
            Some(_) if self.services.draining.is_cancelled() => InboxState::End(Ending::Moved),
            Some(_) => InboxState::Work,
        };
        Ok(Inbox { events, state: next })
    }

    async fn open_tasks(&self) -> Result<Vec<String>, Stopped> {
        self.open_task_texts().await
    }

    async fn call_model(&self, call: ModelCall) -> Result<ModelOutcome, Stopped> {
        let mut state = self.loop_state().await?;
        if !self.ticket.is_tool_task {
            return self.call_any_model(&mut state, call).await;
        }
        state.steps += 1;
        let rows = self.store().step_tool_task(self.id(), state.position()).await;
        state.add_event(rows.map_err(self.fail_as(ErrorCode::NoResult))?).map(ModelOutcome::Recorded)
    }

    async fn call_tool(&self, call: ToolCall) -> Result<ToolOutcome, Stopped> {
        self.run_tool(&mut *self.loop_state().await?, call).await
    }

    async fn record_result(&self, result: ToolResult) -> Result<Event, Stopped> {
        self.write_result(&mut *self.loop_state().await?, result).await
    }

    async fn record_notice(&self, text: String) -> Result<Event, Stopped> {
        let (mut state, text) = (self.loop_state().await?, storable_text(text.as_bytes()));
        let rows = self.store().record_notice(self.id(), state.position(), &text).await;
        state.add_event(rows.map_err(self.fail_as(ErrorCode::NoResult))?)
    }

    async fn offer_result(&self, result: Value) -> Result<Option<Failure>, Stopped> {
        Ok(self.submit(&mut *self.loop_state().await?, &clean(&result.to_string()), None).await?.err())
    }

    async fn end(&self, ending: Ending) -> Result<(), Stopped> {
        // A move costs no attempt, so a sandbox must not be able to claim one.
        if !matches!(ending, Ending::Moved) || self.services.draining.is_cancelled() {
            *self.ending.lock() = Some(ending);
        }
        Ok(())
    }
}
