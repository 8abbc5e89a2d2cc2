//! The built-in loop: take the inbox, call the model, run its tools, and again. Every step is
//! recorded before the next, so a new run goes on from wherever the last one stopped.

mod agents_md;
mod bad_replies;
mod caching;
mod call_markup;
mod calls;
mod coercion;
mod compaction;
mod conversation;
mod fences;
mod json_style;
mod preview;
mod reply_parser;
mod request;
mod structured;
mod thoughts;

use bad_replies::BadReplies;
use calls::BadCall;
pub use calls::normalize_calls;
use compaction::Plan;
use conversation::{Conversation, Turn};
pub use preview::Preview;
pub use reply_parser::ReplyParser;
use reply_parser::{NoResult, TextCalls};
use request::Requests;
use serde_json::Value;
use wire::ToolCall;
use wire::dialect::refuses_user_after_tool;

use crate::host::{
    Ending, ErrorCode, Failure, Host, InboxState, ModelCall, ModelContext, ModelOutcome, Purpose, RunContext,
    Stopped, ToolOutcome, ToolResult, is_work_tool,
};
use crate::transcript::Event;

const SUMMARY_ATTEMPTS: u32 = 4;
const QUOTED_BYTES: usize = 500;

const FORKED: &str = "You are one of the forks. Your own task is in the next message; do only that.";
const INTERRUPTED: &str = "This call was interrupted. It may have run in part, or not at all.";
const SET_ASIDE: &str = "This call has not run. It comes after the pending one.";
const COMMAND_INTERRUPTED: &str = "This command was interrupted, and was not run again. It may have run in part. \
                                   /workspace is as it was before it.";

pub async fn run(host: &impl Host) -> Result<(), Stopped> {
    let mut context = host.open().await?;
    let conversation = Conversation::new(&mut context);
    let requests = Requests::new(&context);
    let bad_replies = BadReplies::recall(context.memory.as_deref());
    let ending = Agent { host, context, conversation, requests, bad_replies }.work().await?;
    host.end(ending).await
}

struct Agent<'a, H> {
    host: &'a H,
    context: RunContext,
    conversation: Conversation,
    requests: Requests,
    bad_replies: BadReplies,
}

/// `Some` ends the run.
type Flow = Result<Option<Ending>, Stopped>;

impl<H: Host> Agent<'_, H> {
    async fn work(mut self) -> Result<Ending, Stopped> {
        let mut ending = self.resume().await?;
        loop {
            match ending {
                Some(ending) => return Ok(ending),
                None => ending = self.step().await?,
            }
        }
    }

    /// Handles a reply that an earlier run recorded, but did not finish acting on.
    async fn resume(&mut self) -> Flow {
        let Some(mut turn) = self.conversation.unfinished_turn() else { return Ok(None) };
        if !self.context.resumes {
            for call in &turn.calls {
                let is_fork = self.context.is_new_fork && call.name == "fork_and_continue";
                self.answer_call(call, if is_fork { FORKED } else { INTERRUPTED }, !is_fork).await?;
            }
            return Ok(None);
        }
        // Calls run in order, so only the first can have begun. A tool commits with its result, unless it
        // runs in the sandbox, whose volumes are saved first.
        let is_command =
            |call: &ToolCall| call.name == "exec" || self.context.file_tools.contains(&call.name);
        if turn.calls.first().is_some_and(is_command) {
            let command = turn.calls.remove(0);
            self.answer_call(&command, COMMAND_INTERRUPTED, true).await?;
            turn.failed.push(command.name);
            return self.run_calls(turn).await;
        }
        self.act_on(turn).await
    }

    async fn step(&mut self) -> Flow {
        let inbox = self.host.take_inbox().await?;
        inbox.events.into_iter().for_each(|event| self.conversation.push(event));
        match inbox.state {
            InboxState::End(ending) => return Ok(Some(ending)),
            // Calls that were set aside have come back.
            InboxState::Work
                if let Some(turn) =
                    self.conversation.unfinished_turn().filter(|turn| !turn.calls.is_empty()) =>
            {
                return self.run_calls(turn).await;
            }
            InboxState::Work if self.conversation.ends_with_reply() => {
                let tasks = self.host.open_tasks().await?;
                self.notify(reminder_of(tasks.first().map_or("", String::as_str))).await?;
            }
            InboxState::Work => {}
        }
        if let Some(window) = self.context.model.context_window
            && self.conversation.tokens().is_some_and(|tokens| tokens > window / 5 * 4)
            && let Some(plan) = self.plan()
        {
            return self.compact(plan).await;
        }
        if self.context.reads_agents_md
            && let Some(files) = self.host.read_agents_md().await?
            && let Some(notice) = agents_md::notice(&files, self.conversation.events())
        {
            self.notify(notice).await?;
        }
        let call =
            ModelCall { memory: self.bad_replies.memory(), ..self.requests.step(self.conversation.items()) };
        match self.host.call_model(call).await? {
            ModelOutcome::Recorded(event) => {
                self.conversation.push(event);
                let turn = self.conversation.unfinished_turn().unwrap_or_default();
                self.act_on(turn).await
            }
            ModelOutcome::Overflow(message) => match self.plan() {
                Some(plan) => self.compact(plan).await,
                None => Ok(overflowed(&message)),
            },
            ModelOutcome::Switched(model) => self.switch_to(model),
            ModelOutcome::Failed(Failure { code: ErrorCode::ModelError, message })
                if refuses_user_after_tool(&message) && self.conversation.separate_users_from_tools() =>
            {
                Ok(None)
            }
            ModelOutcome::Failed(Failure { code: ErrorCode::ModelError, message })
                if self.requests.is_structured() && structured::is_refused_in(&message) =>
            {
                self.context.model.structured_output = false;
                self.requests = Requests::new(&self.context);
                Ok(None)
            }
            ModelOutcome::Failed(failure) => Ok(Some(Ending::Failed(failure))),
        }
    }

    /// The step begins again.
    fn switch_to(&mut self, model: ModelContext) -> Flow {
        self.context.model = model;
        self.conversation.rebuild(&self.context);
        self.requests = Requests::new(&self.context);
        Ok(None)
    }

    fn plan(&self) -> Option<Plan> {
        self.context
            .compacts
            .then(|| Plan::of(&self.conversation, self.context.model.context_window))
            .flatten()
    }

    async fn compact(&mut self, plan: Plan) -> Flow {
        let mut refusal = String::new();
        for halvings in 0..SUMMARY_ATTEMPTS {
            let body = self.requests.summary(&plan.prompt(halvings));
            let purpose = Purpose::Summary { keeps_from: plan.keeps_from };
            let call = ModelCall { body, purpose, shared_prefix: None, memory: self.bad_replies.memory() };
            match self.host.call_model(call).await? {
                ModelOutcome::Recorded(event) => {
                    self.conversation.push(event);
                    return Ok(None);
                }
                ModelOutcome::Overflow(message) => refusal = message,
                ModelOutcome::Switched(model) => return self.switch_to(model),
                ModelOutcome::Failed(failure) => return Ok(Some(Ending::Failed(failure))),
            }
        }
        Ok(overflowed(&refusal))
    }

    async fn act_on(&mut self, turn: Turn) -> Flow {
        if !turn.calls.is_empty() {
            return self.run_calls(turn).await;
        }
        let problem = match self.result_in(&turn) {
            Ok(result) => self.host.offer_result(result).await?,
            Err(error) => Some(Failure::new(ErrorCode::NoResult, error.to_string())),
        };
        if let Some(failure) = self.bad_replies.count(problem.as_ref()) {
            return Ok(Some(Ending::Failed(failure)));
        }
        if let Some(Failure { message, .. }) = problem {
            self.notify(format!("That is not a result: {message}. {}", self.requests.reminder())).await?;
        }
        Ok(None)
    }

    /// A reply that calls no tool may still be the result.
    fn result_in(&self, turn: &Turn) -> Result<Value, NoResult> {
        let text = turn.answer.as_deref().ok_or(NoResult::UnclearThought)?;
        let (parser, schema) = (ReplyParser::of(&self.context), self.context.output_schema.as_ref());
        if turn.is_cut_short {
            Err(NoResult::CutShort)
        } else if text.is_empty() {
            Err(NoResult::Empty)
        } else if parser.calls_in(text) != TextCalls::NoCall {
            Err(NoResult::UnclearCall)
        } else if let Some(schema) = schema {
            parser.result_in(text, schema)
        } else if self.requests.calls_in_json() && text.starts_with('{') {
            Err(NoResult::PartialCall)
        } else {
            Ok(text.into())
        }
    }

    /// Whether a reply gives different answers, and more of them than there are tasks to take them.
    async fn has_conflicting_answers(&self, turn: &Turn) -> Result<bool, Stopped> {
        let answers: Vec<_> = turn.calls.iter().filter(|call| !is_work_tool(&call.name)).collect();
        Ok(calls::disagree(&answers, &self.context) && answers.len() > self.host.open_tasks().await?.len())
    }

    async fn run_calls(&mut self, turn: Turn) -> Flow {
        let has_conflicting_answers = self.has_conflicting_answers(&turn).await?;
        let (mut is_asleep, mut is_answered, mut problem, mut failed) = (false, false, None, turn.failed);
        let mut calls = turn.calls.into_iter().peekable();
        while let Some(call) = calls.next() {
            let starts_next =
                call.name == "run_subagent" && calls.peek().is_some_and(|next| next.name == call.name);
            let runnable = if turn.cut_call.as_ref() == Some(&call.id) {
                Err(BadCall::CutShort)
            } else if has_conflicting_answers && !is_work_tool(&call.name) {
                Err(BadCall::TooManyAnswers)
            } else {
                calls::runnable(&call, &self.context)
                    .and_then(|call| calls::check_earlier_failures(call, &failed))
            };
            let outcome = match runnable {
                Err(error) => ToolOutcome::Recorded(self.record(&call, &error.to_string(), true).await?),
                Ok(runnable) => self.host.call_tool(runnable).await?,
            };
            if let ToolOutcome::Recorded(event) | ToolOutcome::CheckFailed(event) = &outcome {
                failed.extend(event.entry.detail.is_error.then(|| call.name.clone()));
                is_answered |= !event.entry.detail.is_error && !is_work_tool(&call.name);
            }
            match outcome {
                ToolOutcome::Recorded(event) if event.entry.detail.is_set_aside => {
                    return self.set_aside(event).await;
                }
                ToolOutcome::Recorded(event) => {
                    problem = problem.or(self.add_result(&call, event, ErrorCode::NoResult))
                }
                ToolOutcome::CheckFailed(event) => {
                    problem = self.add_result(&call, event, ErrorCode::CheckFailed)
                }
                ToolOutcome::Asleep => is_asleep = true,
            }
            // Children that are asked for together run together. Any other call waits its turn.
            if is_asleep && !starts_next {
                return Ok(Some(Ending::Asleep));
            }
        }
        // A reply whose answer was accepted is not a bad one, even if another of its calls failed.
        Ok(self.bad_replies.count(problem.as_ref().filter(|_| !is_answered)).map(Ending::Failed))
    }

    /// Gives the rest of the reply's calls interim results too.
    async fn set_aside(&mut self, result: Event) -> Flow {
        self.conversation.push(result);
        for call in self.conversation.unfinished_turn().unwrap_or_default().calls {
            self.answer_call(&call, SET_ASIDE, true).await?;
        }
        Ok(None)
    }

    /// Adds a call's result to the conversation. Returns a failure if it makes the reply count as a bad one.
    fn add_result(&mut self, call: &ToolCall, event: Event, code: ErrorCode) -> Option<Failure> {
        let message = event.entry.detail.is_error.then(|| format!("{:.2000}", event.entry.said().text));
        self.conversation.push(event);
        let message = message?;
        if call.name == "submit" {
            return Some(Failure::new(code, message));
        }
        let message = format!("it kept making a call of {:.100} that fails: {message}", call.name);
        self.bad_replies.has_failed_again(call).then(|| Failure::new(code, message))
    }

    async fn record(&self, call: &ToolCall, text: &str, is_error: bool) -> Result<Event, Stopped> {
        let result =
            ToolResult { call_id: call.id.clone(), text: text.into(), is_error, ..ToolResult::default() };
        self.host.record_result(result).await
    }

    async fn answer_call(&mut self, call: &ToolCall, text: &str, is_error: bool) -> Result<(), Stopped> {
        let event = self.record(call, text, is_error).await?;
        self.conversation.push(event);
        Ok(())
    }

    async fn notify(&mut self, text: String) -> Result<(), Stopped> {
        self.conversation.push(self.host.record_notice(text).await?);
        Ok(())
    }
}

/// Quotes a task that is still open. Rows of one batch begin alike, so a long one keeps its end too.
fn reminder_of(task: &str) -> String {
    let head = task.floor_char_boundary(QUOTED_BYTES);
    let tail = task.ceil_char_boundary(task.len().saturating_sub(QUOTED_BYTES));
    let quote =
        if head < tail { format!("{} … {}", &task[..head], &task[tail..]) } else { task.to_owned() };
    format!("Message that still needs an answer of its own:\n{quote}")
}

fn overflowed(message: &str) -> Option<Ending> {
    let advice = "Give it less at once, or a model with a larger context";
    let message = format!("the task does not fit the model's context ({message}). {advice}.");
    Some(Ending::Failed(Failure::new(ErrorCode::ContextOverflow, message)))
}
