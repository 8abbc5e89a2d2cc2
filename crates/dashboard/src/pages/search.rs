//! Finding a page of agents among any number. Status is derived and a task is a join, so a search on
//! those goes through the agents a chunk at a time, for a bounded time, and says how far it got.

use std::time::{Duration, Instant};

use client::newest::OWNERS;
use client::status::Status;
use pg::params;
use serde::Deserialize;
use uuid::Uuid;

use crate::error::PageError;
use crate::viewer::Viewer;
use crate::widgets::{AgentLink, Paging, Timestamp, Usd};

const CHUNK: i32 = 2_000;
const TIME_FOR_TASKS: Duration = Duration::from_secs(1);
const TIME_IN_ALL: Duration = Duration::from_secs(3);
/// Later than any agent, and still exact as the float that Postgres multiplies an interval by.
const LATEST_MICROS: i64 = 1 << 53;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Filter {
    pub q: String,
    pub status: String,
    pub definition: String,
    pub parent: String,
    pub roots: String,
    pub before: String,
}

#[derive(Deserialize)]
pub struct Row {
    cursor: String,
    #[serde(flatten)]
    pub agent: AgentLink,
    pub parent: Option<AgentLink>,
    pub status: Status,
    pub waiting_for: Option<String>,
    pub owner: String,
    pub definition: String,
    pub model: Option<String>,
    pub task: Option<String>,
    pub step_count: u64,
    pub cost_usd: Usd,
    pub created_at: Timestamp,
}

/// The last agent that was looked at.
#[derive(Clone, Deserialize)]
pub struct Position {
    pub cursor: String,
    pub created_at: Timestamp,
}

#[derive(Deserialize)]
struct Chunk {
    found: Vec<Row>,
    /// `None` once there are no older agents.
    last: Option<Position>,
}

#[derive(Default)]
pub struct SearchResults {
    pub rows: Vec<Row>,
    /// The cursor of the next page.
    pub older: Option<String>,
    /// From here on only names, ids and labels were searched.
    pub tasks_searched_until: Option<Position>,
    /// Time ran out here, before the page was full.
    pub stopped_at: Option<Position>,
}

fn given(text: &str) -> Option<&str> {
    Some(text.trim()).filter(|text| !text.is_empty())
}

fn parse_cursor(cursor: &str) -> Result<(i64, Uuid), PageError> {
    if cursor.is_empty() {
        return Ok((LATEST_MICROS, Uuid::max()));
    }
    let parsed = cursor.split_once('.').and_then(|(micros, id)| micros.parse().ok().zip(id.parse().ok()));
    parsed.ok_or_else(|| {
        PageError::bad_request("That is not a position in the list", "Start again from the newest agents.")
    })
}

impl Filter {
    /// Whether a page may take many chunks.
    fn is_expensive(&self) -> bool {
        [&self.q, &self.status, &self.definition].iter().any(|text| given(text).is_some())
    }

    pub async fn search(&self, viewer: &Viewer) -> Result<SearchResults, PageError> {
        let parent = given(&self.parent).map(str::parse::<Uuid>).transpose();
        let parent =
            parent.map_err(|_| PageError::bad_request("parent is not an id", "Give an agent's whole id."))?;
        let text = given(&self.q).map(str::to_lowercase);
        let (status, definition) = (given(&self.status), given(&self.definition));
        let (began, roots, mut cursor) = (Instant::now(), !self.roots.is_empty(), self.before.clone());
        let sql = format!("{OWNERS}\n{}", include_str!("search.sql"));
        let mut results = SearchResults::default();
        loop {
            // One more than a page tells whether there is another.
            let wanted = Paging::ROWS + 1 - results.rows.len() as i32;
            let length = if self.is_expensive() { CHUNK } else { wanted };
            let ((micros, id), in_tasks) = (parse_cursor(&cursor)?, results.tasks_searched_until.is_none());
            let params =
                params![micros, id, length, text, in_tasks, status, definition, parent, roots, wanted];
            let chunk: Chunk = viewer.read(&sql, params).await?;
            results.rows.extend(chunk.found);
            if results.rows.len() > Paging::ROWS as usize {
                results.rows.pop();
                results.older = results.rows.last().map(|row| row.cursor.clone());
                return Ok(results);
            }
            let Some(last) = chunk.last else { return Ok(results) };
            cursor = last.cursor.clone();
            if text.is_some() && in_tasks && began.elapsed() > TIME_FOR_TASKS {
                results.tasks_searched_until = Some(last);
            } else if began.elapsed() > TIME_IN_ALL {
                return Ok(SearchResults { older: Some(cursor), stopped_at: Some(last), ..results });
            }
        }
    }
}
