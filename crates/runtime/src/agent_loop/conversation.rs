//! The transcript as the model sees it: from the latest summary on, in items that its API accepts.
//! Items only ever get added, so that the provider's cache and its signed reasoning stay valid.

use wire::items::{self, Said, Speaker};
use wire::media::{Attachment, attachments_in, with_attachments};
use wire::screen::screened_reply_item;
use wire::{Api, ToolCall};

use super::caching::PromptedTask;
use super::calls::call_id;
use super::thoughts::after_thought;
use crate::host::{RunContext, ToolStyle, is_work_tool};
use crate::transcript::{Entry, Event, EventType};

/// Stands between a tool's message and a user's, where one may not follow the other.
const ACKNOWLEDGEMENT: &str = "Noted.";

/// Begins the user's message that has the attachments of the results before it.
const TOOLS_FILES: &str = "These are the attachments of the tool results above. They are not from the user.";

/// A reply, with those of its calls that have no result yet.
#[derive(Debug, Default)]
pub struct Turn {
    /// `None` if it can't be told from a thought.
    pub answer: Option<String>,
    /// In the order in which they run. Those that end a task come last, since they depend on the others.
    pub calls: Vec<ToolCall>,
    /// The names of the calls that have had an error for a result.
    pub failed: Vec<String>,
    pub is_cut_short: bool,
    /// The id of the call that the output limit may have cut.
    pub cut_call: Option<String>,
}

pub struct Conversation {
    model: String,
    is_fallback: bool,
    api: Api,
    tool_style: ToolStyle,
    /// A call that the model wrote as text goes back as a real one, so that its chat template shows the result as
    /// the model was trained to see it. Otherwise it stays text, and so does its result.
    converts_text_calls: bool,
    /// Another model's calls go in as real ones, and not as prose.
    takes_foreign_calls: bool,
    setup: String,
    /// The latest summary comes first, though it was recorded after the events that it keeps.
    events: Vec<Event>,
    summary_seq: i32,
    items: Vec<String>,
    ends_with_user: bool,
    /// The last reply went in with its calls, and not as plain text, so their results must too.
    has_native_calls: bool,
    /// If the last reply was another model's, the id that it gave each call, and the id that is sent.
    new_ids: Vec<(String, String)>,
    takes_user_after_tool: bool,
    /// Chat Completions has no place for a file in a tool's message, so those of a turn's results follow the last
    /// result. This is how many items come before them, and the files so far.
    tools_files: Option<(usize, Vec<Attachment>)>,
}

impl Conversation {
    pub fn new(context: &mut RunContext) -> Conversation {
        let mut conversation = Conversation::empty(context);
        context.events.drain(..).for_each(|event| conversation.push(event));
        conversation
    }

    fn empty(context: &RunContext) -> Conversation {
        let model = &context.model;
        let has_native_tools = model.tool_style == ToolStyle::Native && context.has_work_tools();
        Conversation {
            model: model.name.clone(),
            is_fallback: model.is_fallback,
            api: model.api,
            tool_style: model.tool_style,
            converts_text_calls: model.api == Api::Chat && has_native_tools,
            takes_foreign_calls: has_native_tools && model.dialect.takes_unsigned_calls(),
            setup: model.setup.clone(),
            events: Vec::new(),
            summary_seq: -1,
            items: Vec::new(),
            ends_with_user: false,
            has_native_calls: false,
            new_ids: Vec::new(),
            takes_user_after_tool: model.api != Api::Chat || model.dialect.takes_user_after_tool(),
            tools_files: None,
        }
    }

    /// Writes it anew for another model. Each model always gets the same items for the same events, so one that
    /// is returned to finds its cache and its signed reasoning valid.
    pub fn rebuild(&mut self, context: &RunContext) {
        let old = std::mem::replace(self, Conversation::empty(context));
        self.summary_seq = old.summary_seq;
        old.events.into_iter().for_each(|event| self.append(event));
    }

    pub fn items(&self) -> &[String] {
        &self.items
    }

    pub fn events(&self) -> &[Event] {
        &self.events
    }

    /// For a server that turns out to refuse a user's message after a tool's. Returns whether there was one.
    pub fn separate_users_from_tools(&mut self) -> bool {
        let items = std::mem::take(&mut self.items);
        let before = items.len();
        self.takes_user_after_tool = self.api != Api::Chat;
        items.into_iter().for_each(|item| self.append_item(item));
        self.items.len() > before
    }

    fn append_item(&mut self, item: String) {
        let speaker = |item: &String| Said::of(&[item]).speaker;
        if !self.takes_user_after_tool
            && self.items.last().is_some_and(|last| speaker(last) == Speaker::Tool)
            && speaker(&item) == Speaker::User
        {
            self.items.push(items::text("assistant", ACKNOWLEDGEMENT));
        }
        self.items.push(item);
    }

    pub fn push(&mut self, event: Event) {
        if let Some(keeps_from) = event.entry.detail.keeps_from {
            let mut kept = std::mem::take(&mut self.events);
            kept.retain(|old| old.seq >= keeps_from && old.entry.event_type != EventType::Compaction);
            (self.summary_seq, self.items, self.ends_with_user) = (event.seq, Vec::new(), false);
            std::iter::once(event).chain(kept).for_each(|event| self.append(event));
        } else {
            self.append(event);
        }
    }

    fn append(&mut self, event: Event) {
        let entry = &event.entry;
        let is_ours = entry.detail.api == Some(self.api);
        let earlier_files = self.tools_files.take();
        let files =
            if entry.event_type == EventType::ToolResult { attachments_in(&entry.items) } else { Vec::new() };
        let moves_files = self.api == Api::Chat && (earlier_files.is_some() || !files.is_empty());
        match (entry.event_type, &entry.detail.call_id) {
            (EventType::Assistant, _) if is_ours && self.is_by_this_model(entry) => self.append_reply(&event),
            (EventType::Assistant, _) => self.append_foreign_reply(&event),
            (EventType::ToolResult, Some(id))
                if self.has_native_calls && (moves_files || !is_ours || !self.new_ids.is_empty()) =>
            {
                let id = self.new_ids.iter().find(|(old, _)| old == id).map_or(id, |(_, new)| new);
                let result = items::tool_result(self.api, id, &entry.said().text);
                match moves_files {
                    true => self.append_before_files(result, earlier_files, files),
                    false => self.append_user(with_attachments(result, &files)),
                }
            }
            (EventType::ToolResult, _) if !self.has_native_calls && entry.detail.api.is_some() => {
                let result = items::text("user", &format!("Result: {}", entry.said().text));
                self.append_user(with_attachments(result, &files));
            }
            _ => entry.items.iter().for_each(|item| self.append_user(item.clone())),
        }
        self.events.push(event);
    }

    fn append_before_files(
        &mut self,
        result: String,
        earlier: Option<(usize, Vec<Attachment>)>,
        new: Vec<Attachment>,
    ) {
        let (results_end, mut files) = earlier.unwrap_or((self.items.len(), Vec::new()));
        files.extend(new);
        self.items.truncate(results_end);
        self.append_user(result);
        let results_end = self.items.len();
        self.append_user(with_attachments(items::text("user", TOOLS_FILES), &files));
        self.tools_files = Some((results_end, files));
    }

    /// A reply that 0.1.0 stored names no model, and is by the agent's own.
    fn is_by_this_model(&self, reply: &Entry) -> bool {
        reply.detail.model.as_ref().map_or(!self.is_fallback, |model| *model == self.model)
    }

    /// Only its text and its calls go in. A provider refuses reasoning that another model has signed.
    fn append_foreign_reply(&mut self, event: &Event) {
        let (written, mut calls) = (Said::of(&event.entry.items), event.entry.said().calls);
        let text = after_thought(&written.text).unwrap_or_default();
        self.has_native_calls = self.takes_foreign_calls
            && !calls.is_empty()
            && calls.iter().all(|call| is_tool_name(&call.name));
        self.new_ids.clear();
        let reply = if self.has_native_calls {
            // Each server has its own rule for ids.
            for (place, call) in calls.iter_mut().enumerate() {
                let id = call_id(event.seq, place);
                self.new_ids.push((std::mem::replace(&mut call.id, id.clone()), id));
            }
            // Calls that were written as text are not shown twice.
            items::reply(self.api, if written.calls.is_empty() { "" } else { text }, &calls)
        } else {
            items::reply(self.api, &as_prose(text, &written.calls), &[])
        };
        self.ends_with_user &= reply.is_empty();
        self.items.extend(reply);
    }

    fn append_reply(&mut self, event: &Event) {
        let (entry, before) = (&event.entry, self.items.len());
        let said = Said::of(&entry.items);
        let is_native = self.tool_style == ToolStyle::Native || said.calls.is_empty();
        self.new_ids.clear();
        self.has_native_calls = is_native && !said.calls.is_empty();
        if self.converts_text_calls && said.calls.is_empty() && !entry.detail.calls.is_empty() {
            self.has_native_calls = true;
            self.items.extend(items::reply(self.api, "", &entry.detail.calls));
        } else if is_native {
            // Thinking is signed over all that came before it. So it is void in a reply that 0.1.0 stored, which
            // names no model, if its task went as one block and now goes as two.
            let keeps_thinking = event.seq > self.summary_seq
                && entry.detail.setup.as_ref() == Some(&self.setup)
                && (entry.detail.model.is_some()
                    || self.items.first().and_then(|it| PromptedTask::read(it)).is_none());
            let reply = items::with_calls(&entry.items, &entry.detail.calls);
            let sendable = items::sendable(self.api, &reply, keeps_thinking);
            self.items.extend(sendable.into_iter().filter_map(screened_reply_item).map(Into::into));
        } else {
            self.items.extend(items::reply(self.api, &as_prose(&said.text, &said.calls), &[]));
        }
        self.ends_with_user &= self.items.len() == before;
    }

    fn append_user(&mut self, item: String) {
        match self.items.last_mut() {
            Some(last) if self.ends_with_user && self.api == Api::Messages => {
                *last = items::joined_user_messages(last, &item);
            }
            _ => self.append_item(item),
        }
        self.ends_with_user = true;
    }

    pub fn ends_with_reply(&self) -> bool {
        self.events.last().is_some_and(|event| event.entry.event_type == EventType::Assistant)
    }

    /// The last reply, if the loop has not acted on it yet or some of its calls have no result.
    pub fn unfinished_turn(&self) -> Option<Turn> {
        let (reply, since) = self.last_reply()?;
        let (said, is_cut_short) = (reply.entry.said(), reply.entry.detail.is_cut_short);
        let answer = after_thought(said.answer()).map(str::to_owned);
        let (mut calls, mut failed) = (said.calls, Vec::new());
        let cut_call = calls.last().filter(|_| is_cut_short).map(|call| call.id.clone());
        for result in since {
            let answered =
                calls.iter().position(|call| Some(&call.id) == result.entry.detail.call_id.as_ref());
            let call = calls.remove(answered?);
            failed.extend(result.entry.detail.is_error.then_some(call.name));
        }
        calls.sort_by_key(|call| !is_work_tool(&call.name));
        (since.is_empty() || !calls.is_empty()).then_some(Turn {
            answer,
            calls,
            failed,
            is_cut_short,
            cut_call,
        })
    }

    /// About how many tokens the next request has, if the model has counted since the last summary.
    pub fn tokens(&self) -> Option<u64> {
        let (reply, since) = self.last_reply().filter(|(reply, _)| reply.seq > self.summary_seq)?;
        let new_bytes: usize = since.iter().map(|event| size(&event.entry)).sum();
        Some(reply.entry.detail.tokens? + new_bytes as u64 / 4)
    }

    pub fn last_reply(&self) -> Option<(&Event, &[Event])> {
        let at = self.events.iter().rposition(|event| event.entry.event_type == EventType::Assistant)?;
        self.events[at..].split_first()
    }
}

pub fn size(entry: &Entry) -> usize {
    entry.items.iter().map(String::len).sum()
}

/// Providers check the names of past calls too, and a model may have made one up.
fn is_tool_name(name: &str) -> bool {
    (1..=64).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}

/// A reply or a result as plain text, for a summary or for a model that can't be shown its calls.
pub fn as_prose(text: &str, calls: &[ToolCall]) -> String {
    let calls = calls.iter().map(|call| format!("\n[called {} with {}]", call.name, call.arguments));
    (text.to_owned() + &calls.collect::<String>()).trim().to_owned()
}
