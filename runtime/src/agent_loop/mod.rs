//! The built-in loop: take the inbox, call the model, run its tools, and again. Every step is
//! recorded before the next, so a new run goes on from wherever the last one stopped.

mod compaction;
mod conversation;
pub mod json_style;
mod request;

use pg_agents_wire::ToolCall;
use pg_agents_wire::json::clean;
use serde_json::Value;

use crate::host::{
    Briefing, Ending, ErrorCode, Failure, Host, InboxState, ModelCall, ModelOutcome, Purpose, Stopped,
    ToolOutcome, ToolResult,
};
use compaction::Plan;
use conversation::{Conversation, Turn};
use request::Requests;

/// How many replies in a row may be neither a tool call nor a valid result.
const STRIKES: u32 = 3;
const SUMMARY_ATTEMPTS: u32 = 4;

const FORKED: &str = "You are one of the forks. Your own task is in the next message; do only that.";
const INTERRUPTED: &str = "This call was interrupted. It may have run in part, or not at all.";
const COMMAND_INTERRUPTED: &str = "This command was interrupted, and was not run again. It may have run in part. \
                                   /workspace is as it was before it.";
const CUT_SHORT: &str = "Your reply hit the output limit, so this call was not run. Make it again, shorter.";

pub async fn run(host: &impl Host) -> Result<(), Stopped> {
    let mut briefing = host.open().await?;
    let conversation = Conversation::new(&mut briefing);
    let requests = Requests::new(&briefing);
    let ending = Agent { host, briefing, conversation, requests, strikes: 0 }.work().await?;
    host.end(ending).await
}

struct Agent<'a, H> {
    host: &'a H,
    briefing: Briefing,
    conversation: Conversation,
    requests: Requests,
    strikes: u32,
}

/// `Some` ends the run.
type Flow = Result<Option<Ending>, Stopped>;

impl<H: Host> Agent<'_, H> {
    async fn work(mut self) -> Result<Ending, Stopped> {
        let mut ending = self.pick_up().await?;
        loop {
            match ending {
                Some(ending) => return Ok(ending),
                None => ending = self.step().await?,
            }
        }
    }

    /// Deals with a reply that an earlier run recorded and did not see through.
    async fn pick_up(&mut self) -> Flow {
        let Some(mut turn) = self.conversation.unfinished_turn() else { return Ok(None) };
        if !self.briefing.resumes {
            for call in &turn.calls {
                let is_fork = self.briefing.is_new_fork && call.name == "fork_and_continue";
                self.tell(call, if is_fork { FORKED } else { INTERRUPTED }, !is_fork).await?;
            }
            return Ok(None);
        }
        // Calls run in order, so only the first can have begun. Any but a command commits with its result.
        if turn.calls.first().is_some_and(|call| call.name == "exec") {
            self.tell(&turn.calls.remove(0), COMMAND_INTERRUPTED, true).await?;
            return self.run_calls(turn).await;
        }
        self.act_on(turn).await
    }

    async fn step(&mut self) -> Flow {
        let inbox = self.host.take_inbox().await?;
        inbox.events.into_iter().for_each(|event| self.conversation.push(event));
        match inbox.state {
            InboxState::End(ending) => return Ok(Some(ending)),
            InboxState::Work(task) if self.conversation.ends_with_reply() => {
                self.notify(format!("Message {task} still needs an answer of its own.")).await?;
            }
            InboxState::Work(_) => {}
        }
        if let Some(window) = self.briefing.context_window
            && self.conversation.tokens().is_some_and(|tokens| tokens > window / 5 * 4)
            && let Some(plan) = self.plan()
        {
            return self.compact(plan).await;
        }
        match self.host.call_model(self.requests.step(self.conversation.items(), self.host)).await? {
            ModelOutcome::Recorded(event) => {
                self.conversation.push(event);
                let turn = self.conversation.unfinished_turn().unwrap_or_default();
                self.act_on(turn).await
            }
            ModelOutcome::Overflow(words) => match self.plan() {
                Some(plan) => self.compact(plan).await,
                None => Ok(overflowed(&words)),
            },
            ModelOutcome::Failed(failure) => Ok(Some(Ending::Failed(failure))),
        }
    }

    fn plan(&self) -> Option<Plan> {
        self.briefing.compacts.then(|| Plan::of(&self.conversation, self.briefing.context_window)).flatten()
    }

    async fn compact(&mut self, plan: Plan) -> Flow {
        let mut refusal = String::new();
        for halvings in 0..SUMMARY_ATTEMPTS {
            let body = self.requests.summary(&plan.prompt(halvings));
            let purpose = Purpose::Summary { keeps_from: plan.keeps_from };
            match self.host.call_model(ModelCall { body, purpose }).await? {
                ModelOutcome::Recorded(event) => {
                    self.conversation.push(event);
                    return Ok(None);
                }
                ModelOutcome::Overflow(words) => refusal = words,
                ModelOutcome::Failed(failure) => return Ok(Some(Ending::Failed(failure))),
            }
        }
        Ok(overflowed(&refusal))
    }

    async fn act_on(&mut self, turn: Turn) -> Flow {
        if !turn.calls.is_empty() {
            self.strikes = 0;
            return self.run_calls(turn).await;
        }
        let failure = match self.result_in(&turn) {
            Ok(result) => self.host.offer_result(result).await?,
            Err(words) => Some(Failure::new(ErrorCode::NoResult, words)),
        };
        let Some(Failure { code, message }) = failure else {
            self.strikes = 0;
            return Ok(None);
        };
        self.strikes += 1;
        if self.strikes == STRIKES {
            let words = format!("the model gave no valid result in {STRIKES} replies: {message}");
            return Ok(Some(Ending::Failed(Failure::new(code, words))));
        }
        self.notify(format!("That is not a result: {message}. {}", self.requests.how_to_answer())).await?;
        Ok(None)
    }

    /// A reply that calls no tool may still be the result.
    fn result_in(&self, turn: &Turn) -> Result<Value, String> {
        let text = turn.text.trim();
        if turn.is_cut_short {
            Err("the reply hit the output limit".into())
        } else if text.is_empty() {
            Err("the reply is empty".into())
        } else if self.briefing.output_schema.is_some() {
            json_style::json_in(text).map_err(|_| "the result must be JSON that fits its schema".into())
        } else if self.requests.calls_in_json() && text.starts_with('{') {
            Err("the reply is not a whole tool call".into())
        } else {
            Ok(text.into())
        }
    }

    async fn run_calls(&mut self, turn: Turn) -> Flow {
        let mut is_asleep = false;
        let mut calls = turn.calls.into_iter().peekable();
        while let Some(call) = calls.next() {
            let is_last = calls.peek().is_none();
            let starts_next =
                call.name == "run_subagent" && calls.peek().is_some_and(|next| next.name == call.name);
            match self.problem_with(&call) {
                _ if turn.is_cut_short && is_last => self.tell(&call, CUT_SHORT, true).await?,
                Some(problem) => self.tell(&call, &problem, true).await?,
                None => match self.host.call_tool(call).await? {
                    ToolOutcome::Recorded(event) => self.conversation.push(event),
                    ToolOutcome::Asleep => is_asleep = true,
                },
            }
            // Children that are asked for together run together. Any other call waits its turn.
            if is_asleep && !starts_next {
                return Ok(Some(Ending::Asleep));
            }
        }
        Ok(None)
    }

    fn problem_with(&self, call: &ToolCall) -> Option<String> {
        if !self.briefing.tools.iter().any(|tool| tool.name == call.name) {
            let names: Vec<_> = self.briefing.tools.iter().map(|tool| tool.name.as_str()).collect();
            return Some(format!("There is no tool {:?}. The tools are: {}.", call.name, names.join(", ")));
        }
        match serde_json::from_str(&clean(&call.arguments)) {
            Ok(Value::Object(_)) => None,
            Ok(_) => Some("The arguments must be a JSON object.".into()),
            Err(error) => Some(format!("The arguments are not valid JSON: {error}.")),
        }
    }

    async fn tell(&mut self, call: &ToolCall, text: &str, is_error: bool) -> Result<(), Stopped> {
        let result = ToolResult { call_id: call.id.clone(), text: text.into(), is_error, files: Vec::new() };
        self.conversation.push(self.host.record_result(result).await?);
        Ok(())
    }

    async fn notify(&mut self, text: String) -> Result<(), Stopped> {
        self.conversation.push(self.host.record_notice(text).await?);
        Ok(())
    }
}

fn overflowed(words: &str) -> Option<Ending> {
    let advice = "Give it less at once, or a model with a larger context";
    let message = format!("the task does not fit the model's context ({words}). {advice}.");
    Some(Ending::Failed(Failure::new(ErrorCode::ContextOverflow, message)))
}
