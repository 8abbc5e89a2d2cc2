//! The results that wait to be written to triggers' rows, which are grouped into jobs.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;
use pg::DbError;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::oneshot;
use uuid::Uuid;

use crate::events::Submitted;

/// As many as `begin_write_job` takes.
const MAX_WRITES: usize = 96;
const MAX_BYTES: usize = 4 << 20;

#[derive(Clone, PartialEq, Eq, Hash, Deserialize)]
pub struct Trigger {
    pub id: Uuid,
    pub(crate) owner: String,
}

/// What became of a result that was to be written to its row.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Write {
    /// As from `submit_result`.
    Submitted(Option<Submitted>),
    /// No other result would be written either.
    Failed(String),
    /// Another transaction holds the row. The built-in loop's agent has been given a time to wake.
    Locked,
    /// It was left for another job.
    Again,
    /// A program has no more answers.
    Done,
}

pub(crate) struct Queued {
    pub request: Value,
    pub bytes: usize,
    pub reply: oneshot::Sender<Result<Write, DbError>>,
}

/// The results that wait for each trigger's next job. A trigger has an entry while a task is working through them.
#[derive(Clone, Default)]
pub(crate) struct WriteQueues(pub Arc<Mutex<HashMap<Trigger, VecDeque<Queued>>>>);

impl WriteQueues {
    /// `None` ends the task that works through them.
    pub fn next_group(&self, trigger: &Trigger) -> Option<Vec<Queued>> {
        let mut queues = self.0.lock();
        let queue = queues.get_mut(trigger)?;
        queue.retain(|queued| !queued.reply.is_closed());
        let (mut group, mut bytes) = (Vec::new(), 0);
        while group.len() < MAX_WRITES
            && bytes < MAX_BYTES
            && let Some(queued) = queue.pop_front()
        {
            bytes += queued.bytes;
            group.push(queued);
        }
        if group.is_empty() {
            queues.remove(trigger);
            return None;
        }
        Some(group)
    }
}
