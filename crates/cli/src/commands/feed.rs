//! What agents have said and done since the last poll: transcript entries and their programs' output.

use std::collections::HashMap;

use client::database::Database;
use client::format;
use client::terminal::{Span, Style};
use pg::params;
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

use super::lookup::TREE;

const ONE_AGENT: &str = "WITH tree(id) AS (SELECT $1)";
/// The server cuts the middle out of long output. We then find our position by searching for this many of the last bytes shown.
const ANCHOR_BYTES: usize = 1024;

pub struct Feed {
    top: Uuid,
    /// `TREE` or `ONE_AGENT`.
    scope: &'static str,
    next_seq: HashMap<Uuid, i32>,
    /// What has been shown of each live run's stdout and stderr.
    shown: HashMap<Uuid, [String; 2]>,
    ended_runs: Vec<Uuid>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Source {
    pub agent_id: Uuid,
    agent_name: Option<String>,
    pub created_at: String,
    #[serde(skip_serializing)]
    epoch: Decimal,
    /// What the whole tree had spent when this was read.
    #[serde(skip_serializing)]
    pub tree_cost_usd: Decimal,
}

#[derive(Deserialize, Serialize)]
pub struct Entry {
    #[serde(flatten)]
    pub source: Source,
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<i32>,
    /// A transcript's role, or `stdout`, `stderr` or `error`.
    pub role: String,
    content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_calls: Option<Vec<Value>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_call_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    side_call: Option<String>,
}

#[derive(Deserialize)]
struct Run {
    #[serde(flatten)]
    source: Source,
    id: Uuid,
    has_ended: bool,
    streams: [String; 2],
    error: Option<String>,
}

#[derive(Deserialize)]
struct LastEntry {
    agent_id: Uuid,
    seq: i32,
}

impl Feed {
    pub fn new(top: Uuid, with_descendants: bool) -> Feed {
        let scope = if with_descendants { TREE } else { ONE_AGENT };
        Feed { top, scope, next_seq: HashMap::new(), shown: HashMap::new(), ended_runs: Vec::new() }
    }

    /// Leaves out all that has happened so far, without reading the transcripts.
    pub async fn skip_past(&mut self, db: &Database) -> anyhow::Result<()> {
        self.output(db).await?;
        let sql = format!(
            "{} SELECT tree.id AS agent_id, e.seq FROM tree,
                    LATERAL (SELECT e.seq FROM agents.events e WHERE e.agent_id = tree.id ORDER BY e.seq DESC LIMIT 1) e",
            self.scope
        );
        let lasts = db.many_lookups::<LastEntry>(&sql, params![self.top]).await?;
        self.next_seq.extend(lasts.iter().map(|last| (last.agent_id, last.seq + 1)));
        Ok(())
    }

    /// Oldest first.
    pub async fn poll(&mut self, db: &Database) -> anyhow::Result<Vec<Entry>> {
        // Runs first, so that no step of a run is shown after its end.
        let output = self.output(db).await?;
        let mut entries = self.transcript(db).await?;
        entries.extend(output);
        entries.sort_by_key(|entry| entry.source.epoch);
        Ok(entries)
    }

    fn select(&self, time: &str) -> String {
        format!(
            "{} SELECT tree.id AS agent_id, (SELECT a.name FROM agents.agents a WHERE a.id = tree.id) AS agent_name,
                       {time} AS created_at, extract(epoch FROM {time}) AS epoch,
                       (SELECT c.tree_cost_usd FROM agents.agent_costs c WHERE c.agent_id = $1) AS tree_cost_usd",
            self.scope
        )
    }

    async fn transcript(&mut self, db: &Database) -> anyhow::Result<Vec<Entry>> {
        let sql = format!(
            "{}, e.seq AS index, e.side_call, p.*
             FROM tree, LATERAL (SELECT * FROM agents.events e WHERE e.agent_id = tree.id
                                 AND e.seq >= coalesce(($2 ->> tree.id::text)::int, 0) OFFSET 0) e,
                  jsonb_to_record(e.payload) p(role text, content text, tool_calls jsonb, tool_call_id text)
             ORDER BY e.seq",
            self.select("e.created_at")
        );
        let rows = db.many_lookups::<Entry>(&sql, params![self.top, json!(self.next_seq)]).await?;
        self.next_seq.extend(rows.iter().filter_map(|row| Some((row.source.agent_id, row.index? + 1))));
        Ok(rows.into_iter().map(|row| row.value).collect())
    }

    async fn output(&mut self, db: &Database) -> anyhow::Result<Vec<Entry>> {
        let sql = format!(
            "{}, r.id, r.ended_at IS NOT NULL AS has_ended, r.error,
                 ARRAY[coalesce(r.container_stdout, ''), coalesce(r.container_stderr, '')] AS streams
             FROM tree, LATERAL (SELECT * FROM agents.agent_runs r WHERE r.agent_id = tree.id OFFSET 0) r
             WHERE r.id <> ALL ($2)",
            self.select("coalesce(r.ended_at, now())")
        );
        let mut entries = Vec::new();
        for run in db.many_lookups::<Run>(&sql, params![self.top, self.ended_runs]).await? {
            let mut add = |role: &str, text: &str| {
                let (source, role, content) = (run.source.clone(), role.to_owned(), Some(text.to_owned()));
                entries.push(Entry {
                    source,
                    index: None,
                    role,
                    content,
                    tool_calls: None,
                    tool_call_id: None,
                    side_call: None,
                });
            };
            let shown = self.shown.entry(run.id).or_default();
            for ((role, all), shown) in ["stdout", "stderr"].into_iter().zip(&run.streams).zip(shown) {
                let whole_lines =
                    if run.has_ended { all } else { &all[..all.rfind('\n').map_or(0, |at| at + 1)] };
                unseen(shown, whole_lines).lines().for_each(|line| add(role, line));
                whole_lines.clone_into(shown);
            }
            if run.has_ended {
                run.error.iter().for_each(|error| add("error", error));
                self.shown.remove(&run.id);
                self.ended_runs.push(run.id);
            }
        }
        Ok(entries)
    }
}

/// The server keeps the head and the tail of a long stream, so `now` need not begin with what was shown.
fn unseen<'a>(shown: &str, now: &'a str) -> &'a str {
    now.strip_prefix(shown).unwrap_or_else(|| {
        let anchor = &shown[shown.floor_char_boundary(shown.len().saturating_sub(ANCHOR_BYTES))..];
        let shared = shown.bytes().zip(now.bytes()).take_while(|(old, new)| old == new).count();
        &now[now.rfind(anchor).map_or(now.floor_char_boundary(shared), |at| at + anchor.len())..]
    })
}

impl Entry {
    /// Its kind, if it is no part of the conversation itself.
    pub fn aside(&self) -> Option<&str> {
        format::aside(self.index?, &self.role, self.content.as_deref(), self.side_call.as_deref())
    }

    /// Marks an entry of a side call.
    pub fn side_label(&self) -> String {
        self.side_call.as_ref().map(|kind| format!("({kind}) ")).unwrap_or_default()
    }

    /// Names a descendant. The agent that was asked about needs no name.
    pub fn speaker(&self, top: Uuid) -> String {
        match (&self.source.agent_name, self.source.agent_id) {
            (_, id) if id == top => String::new(),
            (Some(name), _) => format!("[{}] ", format::excerpt(name, 24)),
            (None, id) => format!("[{}] ", format::short(id)),
        }
    }

    /// A label and a text for its message, and for each of its tool calls.
    pub fn parts(&self) -> Vec<(Span, String)> {
        let (style, name) = match self.role.as_str() {
            "user" => (Style::Bold, "user"),
            "assistant" => (Style::Green, "agent"),
            "tool" => (Style::Dim, "result"),
            "stderr" | "error" => (Style::Red, self.role.as_str()),
            other => (Style::Dim, other),
        };
        let label = |style: Style, label| style.of(format!("{label:7}"));
        let message = self.content.iter().filter(|text| !text.is_empty() || self.tool_calls.is_none());
        let calls = self.tool_calls.iter().flatten().map(|call| {
            // A custom tool takes a text, such as a script or a patch.
            let arguments =
                call["arguments"].as_str().map_or_else(|| call["arguments"].to_string(), str::to_owned);
            (label(Style::Cyan, "call"), format!("{} {arguments}", format::message(&call["name"])))
        });
        message.map(|text| (label(style, name), text.clone())).chain(calls).collect()
    }
}
