//! Running the built-in loop's tools. An effect in the database commits with its result, so it happens once.

use outbound::{CallError, http_tool};
use pg::DbError;
use runtime::host::{ErrorCode, Failure, Stopped, ToolOutcome, ToolResult};
use runtime::transcript::Event;
use serde_json::json;
use store::events::{StoredEvent, Submitted};
use store::transcripts::{ResultSlot, Submission, ToolStep};
use wire::ToolCall;
use wire::json::{Fields, clean, storable_text};

use super::loop_state::{ENDED, LoopState, stopped};
use super::server_tools::ServerTool;
use super::sql_tools::Statement;
use super::state::Run;
use super::tool_output::Output;
use crate::scopes::{ScopeCall, ScopeError};
use crate::servers::ToolOutput;

/// Why a call has no result. The model is told, and the run continues.
#[derive(Debug, thiserror::Error)]
enum ToolError {
    #[error("{0}")]
    BadCall(String),
    #[error("{}", .0.message)]
    ResultRejected(Failure),
    #[error("{}", .0.clone().for_model())]
    Db(#[from] DbError),
    #[error("{}", as_json(.0))]
    Call(#[from] CallError),
    #[error("{}", as_json(.0))]
    Scope(#[from] ScopeError),
}

fn as_json(error: &impl ToString) -> serde_json::Value {
    json!({"error": error.to_string()})
}

impl Run {
    pub(super) async fn write_result(
        &self,
        state: &mut LoopState,
        mut result: ToolResult,
    ) -> Result<Event, Stopped> {
        let attachments = match result.media.is_empty() {
            true => Vec::new(),
            false => Box::pin(self.attach_files(&mut result)).await?,
        };
        let (slot, text) =
            (state.slot_for(&result.call_id, None, &attachments), storable_text(result.text.as_bytes()));
        let rows = self.store().record_result(self.id(), &slot, &text, result.is_error, &result.files).await;
        state.add_event(rows.map_err(self.fail_as(ErrorCode::NoResult))?)
    }

    pub(super) async fn run_tool(
        &self,
        state: &mut LoopState,
        call: ToolCall,
    ) -> Result<ToolOutcome, Stopped> {
        self.client.expect_no_call();
        let server_tool = state.server_tools.iter().find(|tool| tool.spec.name == call.name).cloned();
        if server_tool.is_none() && !state.setup.tools.iter().any(|tool| tool.name == call.name) {
            return Err(stopped("the loop called a tool that its definition lacks"));
        }
        let (slot, arguments) =
            (state.slot_for(&call.id, Some(call.name.clone()), &[]), clean(&call.arguments));
        let bad_call = |message: &str| Err(ToolError::BadCall(message.to_owned()));
        let output = match (call.name.as_str(), Fields::parse(&arguments)) {
            (_, Err(error)) => bad_call(&format!("The arguments are not a valid JSON object: {error}.")),
            ("sql", Ok(fields)) if !state.setup.sql_needs_approval && !state.may_have_waited(&call.id) => {
                match fields.read::<String>("query").filter(|_| fields.0.len() == 1) {
                    Some(query) => {
                        self.run_on_login(Statement::Written(&query), &slot).await.map_err(ToolError::Db)
                    }
                    None => bad_call("The sql tool takes one argument, query, which is a string."),
                }
            }
            ("submit", Ok(fields)) => match &fields.0[..] {
                [(name, result)] if name == "result" => self
                    .submit(state, result, Some(&slot))
                    .await?
                    .map(Output::Recorded)
                    .map_err(ToolError::ResultRejected),
                _ => bad_call("The submit tool takes one argument, result."),
            },
            (tool, Ok(_)) => Box::pin(self.dispatch(tool, server_tool.as_ref(), &arguments, &slot)).await,
        };
        let as_outcome = match &output {
            Err(ToolError::ResultRejected(Failure { code: ErrorCode::CheckFailed, .. })) => {
                ToolOutcome::CheckFailed
            }
            _ => ToolOutcome::Recorded,
        };
        let (ToolOutput { text, media }, is_error) = match output {
            Ok(Output::Recorded(rows)) if rows.is_empty() => return Ok(ToolOutcome::Asleep),
            Ok(Output::Recorded(rows)) => return state.add_event(rows).map(ToolOutcome::Recorded),
            Ok(Output::Unrecorded(output)) => (output, false),
            // If the call did commit after all, recording this finds its result there and changes nothing.
            Err(error) => (error.to_string().into(), true),
        };
        let result = ToolResult { call_id: call.id.clone(), text, is_error, media, files: Vec::new() };
        self.write_result(state, result).await.map(as_outcome)
    }

    /// Postgres checks the call, and either makes it or says what the worker is to do.
    async fn dispatch(
        &self,
        tool: &str,
        server_tool: Option<&ServerTool>,
        arguments: &str,
        slot: &ResultSlot,
    ) -> Result<Output, ToolError> {
        let (store, tools, run) = (self.store(), &self.services.tools, self.id());
        let queued = self.client.clock.queued();
        let step: ToolStep<http_tool::Call, ScopeCall> =
            store.call_tool(run, slot, server_tool.map(ServerTool::server), arguments).await?;
        drop(queued);
        Ok(match step {
            ToolStep::Events(rows) => Output::Recorded(rows),
            ToolStep::Sql(query) => self.run_on_login(Statement::Written(&query), slot).await?,
            ToolStep::Query { text, is_stable } => {
                self.run_on_login(Statement::Function { query: &text, is_stable }, slot).await?
            }
            // An approved call must not be lost to a deadlock or a restart. Postgres lets only one attempt commit.
            ToolStep::Callback(call) => {
                Output::Recorded(self.retry_callback(|| store.call_back_tool(&call, run, slot)).await?)
            }
            ToolStep::Http(call) => {
                let outcome = call.make(&tools.hosts, &tools.secrets).await;
                if let Err(CallError::Unavailable(why)) = &outcome {
                    store
                        .warn(self.ticket.agent_id, &format!("The tool \"{tool}\" is unavailable: {why}"))
                        .await;
                }
                Output::Unrecorded(outcome?.into())
            }
            ToolStep::Scope(call) => Output::Unrecorded(tools.scopes.call(call).await?.into()),
            ToolStep::Server(arguments) => {
                let tool = server_tool.ok_or_else(|| ToolError::BadCall("there is no such server".into()))?;
                Output::Unrecorded(tool.call(&tools.servers, arguments).await?)
            }
        })
    }

    /// Answers the oldest open task. With a `slot`, also returns the event of the tool's result.
    pub(super) async fn submit(
        &self,
        state: &mut LoopState,
        result: &str,
        slot: Option<&ResultSlot>,
    ) -> Result<Result<Vec<StoredEvent>, Failure>, Stopped> {
        self.client.expect_no_call();
        if let Some(failure) = self.run_completion_check(result).await {
            return Ok(Err(failure));
        }
        // After a reply in plain text, such a run has no more calls to make, no logs to save and no role to drop.
        let may_end = slot.is_none() && !self.has_sandbox() && !self.role.initialized();
        let submission = Submission {
            run_id: self.id(),
            seq: state.next_seq,
            task_id: state.task_id,
            result,
            slot,
            may_end,
        };
        let submitted = match &self.ticket.trigger {
            Some(trigger) => Ok(Box::pin(self.write_to_row(trigger, &submission)).await?),
            None => self.store().submit_result(&submission).await,
        };
        let problem = match submitted {
            Ok(None) => return Err(stopped(ENDED)),
            Ok(Some(Submitted { problem: None, was_last, events, run_status })) => {
                if let Some(status) = run_status {
                    self.ended_as.get_or_init(|| status);
                }
                (state.is_done, state.task_id) = (was_last, None);
                state.draft.iter().for_each(|draft| draft.set_task(None));
                return Ok(Ok(events.unwrap_or_default()));
            }
            Ok(Some(Submitted { problem: Some(problem), .. })) => problem,
            Err(refused) => refused.to_string(),
        };
        Ok(Err(Failure::new(ErrorCode::NoResult, problem)))
    }

    /// What the definition's completion check, if it has one, finds wrong with a result.
    async fn run_completion_check(&self, result: &str) -> Option<Failure> {
        let check = self.ticket.check.as_ref()?;
        match self.retry_callback(|| self.store().call_back_on_result(check, self.id(), result)).await {
            Ok(objection) => objection.map(|message| Failure::new(ErrorCode::CheckFailed, message)),
            Err(error) if error.is_transient() || error.is_cancelled() => {
                Some(Failure::new(ErrorCode::CheckFailed, "the completion check did not finish"))
            }
            Err(refused) => Some(Failure::new(ErrorCode::NoResult, refused.to_string())),
        }
    }
}
