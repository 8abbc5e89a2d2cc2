//! What the worker remembers of a built-in loop between its calls.

use std::sync::Arc;

use gateway::{Batching, ItemStore, LoopCap};
use parking_lot::Mutex;
use runtime::host::{Failure, Stopped, ToolStyle};
use runtime::transcript::{Detail, Entry, Event, EventType};
use store::events::StoredEvent;
use store::servers::AttachedServer;
use store::transcripts::{Position, ResultSlot, Setup};
use telemetry::ToolTimer;
use tokio::time::Instant;
use uuid::Uuid;
use wire::json::storable_text;
use wire::media::{Attachment, attachments_in, with_attachments};
use wire::{Api, items};

use super::server_tools::ServerTool;
use crate::drafts::Draft;

pub struct LoopState {
    pub model: LoopModel,
    pub skipped: Skipped,
    /// Set if its calls go through a Batch API, or an earlier run's did.
    pub batching: Option<Box<Batching>>,
    pub setup: Arc<Setup>,
    pub setup_hash: blake3::Hash,
    pub servers: Vec<AttachedServer>,
    pub server_tools: Vec<ServerTool>,
    /// As the ticket had it.
    pub server_count: u32,
    /// A call may have attached one, and a run's list of tools is fixed.
    pub may_have_new_servers: bool,
    pub items: Arc<Mutex<ItemStore>>,
    pub next_seq: i32,
    /// What `next_seq` was when the run began.
    pub first_seq: i32,
    /// Those of the conversation, oldest first, each with its event's index. A summary's have -1.
    pub attachments: Vec<(i32, Attachment)>,
    /// The oldest open task, and the steps that have gone into it.
    pub task_id: Option<i64>,
    pub steps: u32,
    /// Postgres said with the latest event that the inbox holds nothing new.
    pub is_quiet: bool,
    /// The run has just answered its only open task. Any that has come since is found when the run ends.
    pub is_done: bool,
    pub timer: ToolTimer,
    /// Set if the agent streams.
    pub draft: Option<Arc<Draft>>,
}

pub struct LoopModel {
    pub name: String,
    pub api: Api,
    pub tool_style: ToolStyle,
    /// A hash of the model, prompt and tool list, which is stored with each reply.
    pub fingerprint: String,
    pub cap: Arc<LoopCap>,
}

/// The models that are passed over.
#[derive(Default)]
pub struct Skipped {
    pub task_id: Option<i64>,
    /// Those that have refused that task. Asking them again at each step would be paid for each time.
    pub refusals: Vec<(String, Failure)>,
    /// Those that have turned out to be paused in this step.
    pub paused: Vec<String>,
    pub waiting_since: Option<Instant>,
}

pub const ENDED: &str = "it has ended";

pub fn stopped(error: impl ToString) -> Stopped {
    Stopped(error.to_string())
}

impl LoopState {
    /// Whether the next call may be one that slept in an earlier run, perhaps under another definition.
    /// The prefix is `set_aside_id`'s.
    pub fn may_have_waited(&self, call_id: &str) -> bool {
        self.next_seq == self.first_seq || call_id.starts_with("aside_")
    }

    pub fn position(&self) -> Position {
        Position { seq: self.next_seq, item_id: self.items.lock().next_id() }
    }

    pub fn tool_names(&self) -> impl Iterator<Item = &str> {
        let tools = self.setup.tools.iter().chain(self.server_tools.iter().map(|tool| &tool.spec));
        tools.map(|tool| tool.name.as_str())
    }

    pub fn slot_for(&self, call_id: &str, tool: Option<String>, attachments: &[Attachment]) -> ResultSlot {
        let (call_id, marker) = (storable_text(call_id.as_bytes()), Uuid::new_v4().to_string());
        let (item, api) = match self.model.tool_style {
            ToolStyle::Native => {
                (items::tool_result(self.model.api, &call_id, &marker), Some(self.model.api))
            }
            ToolStyle::Json => (items::text("user", &marker), None),
        };
        let item = with_attachments(item, attachments);
        let (before, after) = item.split_once(&marker).unwrap_or_default();
        let detail = Detail { api, call_id: Some(call_id), ..Detail::default() };
        ResultSlot {
            position: self.position(),
            before: before.to_owned(),
            after: after.to_owned(),
            detail,
            tool,
        }
    }

    /// Advances past events that Postgres has stored.
    pub fn add_events(&mut self, rows: Vec<StoredEvent>) -> Vec<Event> {
        let mut stored = self.items.lock();
        let event = |StoredEvent { seq, event_type, detail, item_ranges, items, quiet_task_id, .. }| {
            self.is_quiet = self.task_id.is_some() && quiet_task_id == self.task_id;
            stored.learn(&item_ranges, &items);
            if let (Some(prefix), Some(tokens)) = (&detail.prefix, detail.tokens) {
                stored.learn_prefix(prefix, tokens);
            }
            self.next_seq = self.next_seq.max(seq + 1);
            Event { seq, entry: Entry { event_type, items, detail } }
        };
        let events: Vec<_> = rows.into_iter().map(event).collect();
        drop(stored);
        self.timer.note_calls(events.iter().map(|event| &event.entry));
        events.iter().for_each(|event| self.note_attachments(event.seq, &event.entry));
        if let Some(draft) = &self.draft {
            events.iter().for_each(|event| draft.note(&event.entry));
        }
        events
    }

    pub fn note_attachments(&mut self, seq: i32, entry: &Entry) {
        let found = || attachments_in(&entry.items).into_iter();
        if let Some(keeps_from) = entry.detail.keeps_from {
            self.attachments.retain(|(old, _)| *old >= keeps_from);
            self.attachments.splice(..0, found().map(|attachment| (-1, attachment)));
        } else if entry.event_type != EventType::Assistant {
            self.attachments.extend(found().map(|attachment| (seq, attachment)));
        }
    }

    pub fn add_event(&mut self, rows: Vec<StoredEvent>) -> Result<Event, Stopped> {
        self.may_have_new_servers |= rows.iter().any(|row| {
            row.event_type == EventType::ToolResult && row.server_count != Some(self.server_count)
        });
        let mut events = self.add_events(rows);
        events
            .pop()
            .filter(|_| events.is_empty())
            .inspect(|event| self.timer.note_result(&event.entry))
            .ok_or_else(|| stopped("the transcript is not as this run left it"))
    }
}
