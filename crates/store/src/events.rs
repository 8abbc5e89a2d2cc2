//! Transcript events, as Postgres returns them.

use runtime::transcript::{Detail, EventType};
use serde::Deserialize;

use crate::status::RunStatus;

#[derive(Deserialize)]
pub struct StoredEvent {
    pub seq: i32,
    pub event_type: EventType,
    pub detail: Detail,
    pub item_ranges: String,
    pub items: Vec<String>,
    /// The oldest open task, if the inbox holds nothing new. That saves the loop a call before its next step.
    pub quiet_task_id: Option<i64>,
    /// How many MCP servers the agent has now. Set for a tool's result, unless an earlier attempt stored it.
    pub server_count: Option<u32>,
}

/// What has come for an agent, and its oldest open task.
#[derive(Deserialize)]
pub struct InboxContents {
    pub events: Vec<StoredEvent>,
    pub task_id: Option<i64>,
    pub steps: Option<u32>,
}

#[derive(Deserialize)]
pub struct Submitted {
    /// Why the result was not accepted.
    pub problem: Option<String>,
    #[serde(default)]
    pub was_last: bool,
    pub events: Option<Vec<StoredEvent>>,
    /// Set if the run has ended too.
    pub run_status: Option<RunStatus>,
}
