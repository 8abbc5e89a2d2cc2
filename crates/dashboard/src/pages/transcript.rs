//! An agent's conversation, with its tool calls and their results.

use axum::extract::{Path, Query};
use client::format;
use maud::{Markup, html};
use pg::params;
use serde::Deserialize;
use uuid::Uuid;

use super::agent::{Agent, Tab};
use super::attachments::Attachment;
use crate::error::PageError;
use crate::layout::PageResult;
use crate::viewer::Viewer;
use crate::widgets::{Timestamp, empty, pager, prose, value};

const ENTRIES: i32 = 100;
const LONGEST_TEXT: i32 = 20_000;
/// A call or a result that is no longer than this is shown open.
const SHORT_BYTES: usize = 600;

#[derive(Deserialize)]
pub struct Window {
    /// Without it, the page follows the newest entries.
    since: Option<i32>,
}

#[derive(Deserialize)]
struct Transcript {
    entries: Vec<Entry>,
    draft: Option<Draft>,
    failed_calls: Vec<String>,
}

#[derive(Deserialize)]
struct Draft {
    text: String,
    tool: Option<String>,
}

#[derive(Deserialize)]
struct Entry {
    index: i32,
    role: String,
    event_type: Option<String>,
    created_at: Option<Timestamp>,
    content: Option<String>,
    is_cut: bool,
    attachments: Vec<Attachment>,
    calls: Vec<Call>,
    call_id: Option<String>,
    side_call: Option<String>,
}

impl Entry {
    fn aside(&self) -> Option<&str> {
        format::aside(self.index, &self.role, self.content.as_deref(), self.side_call.as_deref())
    }
}

/// A custom program's calls may lack any part.
#[derive(Deserialize)]
struct Call {
    id: Option<String>,
    name: Option<String>,
    arguments: Option<String>,
}

pub async fn page(viewer: Viewer, Path(id): Path<Uuid>, Query(window): Query<Window>) -> PageResult {
    let agent = Agent::find(&viewer, id).await?;
    let since = window.since.unwrap_or(agent.entries - ENTRIES).clamp(0, agent.entries);
    let transcript: Transcript =
        viewer.read(include_str!("transcript.sql"), params![id, since, ENTRIES, LONGEST_TEXT]).await?;
    let from = |index: i32| agent.path(&format!("/transcript?since={}", index.max(0)));
    let content = html! {
        (pager((since > 0).then(|| ("Earlier", from(since - ENTRIES))), None))
        section.card #transcript {
            @if transcript.entries.is_empty() { (empty("Nothing has been said to a model yet.")) }
            @for group in transcript.entries.chunk_by(|first, next| first.aside() == next.aside()) {
                (transcript.group(&agent, group))
            }
            @if since + ENTRIES >= agent.entries { (transcript.draft()) }
        }
        (pager(None, (since + ENTRIES < agent.entries).then(|| ("Later", from(since + ENTRIES)))))
        (agent.message_form(&viewer))
        div #end {}
    };
    agent.show(&viewer, Tab::Transcript, true, content).await
}

pub async fn whole_entry(viewer: Viewer, Path((id, index)): Path<(Uuid, i32)>) -> Result<String, PageError> {
    let sql = r"SELECT concat_ws(E'\n\n', content, jsonb_pretty(tool_calls))
                FROM agents.read_transcript($1, $2, 1) WHERE index = $2";
    viewer.query(sql, params![id, index]).await?.ok_or_else(|| PageError::not_found("entry"))
}

impl Transcript {
    /// Entries that follow each other, and are all of the conversation itself or all of one kind of aside.
    fn group(&self, agent: &Agent, group: &[Entry]) -> Markup {
        let entries = html! { @for entry in group { (self.entry(agent, entry)) } };
        let Some(kind) = group[0].aside() else { return entries };
        html! {
            details.asides id={ "asides-" (group[0].index) } {
                summary.muted { (kind) ": " (format::entries(group.len())) }
                (entries)
            }
        }
    }

    fn entry(&self, agent: &Agent, entry: &Entry) -> Markup {
        let (kind, speaker) = match (entry.event_type.as_deref(), entry.role.as_str()) {
            (Some("notice"), _) => ("aside", "Notice"),
            (Some("compaction"), _) => ("aside", "Summary"),
            (_, "system") => ("aside", "System"),
            (_, "assistant") => ("model", "Model"),
            (_, "tool") => ("tool", "Result"),
            _ => ("message", "Message"),
        };
        let text = entry.content.as_deref().unwrap_or_default();
        html! {
            article class={ "entry " (kind) } id={ "entry-" (entry.index) } data-row[entry.aside().is_none()] {
                div.speaker {
                    a href={ "#entry-" (entry.index) } { (speaker) }
                    span.muted { @if let Some(time) = &entry.created_at { (time) } @else { "before the fork" } }
                }
                div.said {
                    @if kind == "tool" {
                        @let has_failed = entry.call_id.as_ref().is_some_and(|id| self.failed_calls.contains(id));
                        (folded(self.tool_of(entry), text, has_failed))
                    } @else if !text.is_empty() {
                        (prose(text))
                    }
                    @for attachment in &entry.attachments { (attachment.preview()) }
                    @for call in &entry.calls {
                        (folded(call.name.as_deref(), call.arguments.as_deref().unwrap_or_default(), false))
                    }
                    @if entry.is_cut {
                        a href=(agent.path(&format!("/transcript/{}", entry.index))) { "This is cut off. Open all of it" }
                    }
                }
            }
        }
    }

    /// A draft keeps the words of a step that the transcript has, until the next step has its own.
    fn draft(&self) -> Markup {
        let Some(Draft { text, tool }) = &self.draft else { return html! {} };
        let turn = self.entries.iter().rev().take_while(|entry| entry.role != "user");
        let mut said =
            turn.filter(|entry| entry.role == "assistant").filter_map(|entry| entry.content.as_deref());
        let is_new =
            tool.is_none() && !text.is_empty() && !said.any(|said| said.trim().ends_with(text.trim()));
        html! {
            @if is_new || tool.is_some() {
                article.entry.model #draft {
                    div.speaker { span { "Model" } span.muted { @if is_new { "writing" } } }
                    div.said {
                        @if let Some(tool) = tool { span.muted { "Running " strong.id { (tool) } } } @else { (prose(text)) }
                    }
                }
            }
        }
    }

    /// Some models use one id again and again, so it is the nearest call with that id.
    fn tool_of(&self, result: &Entry) -> Option<&str> {
        let earlier = self.entries.iter().rev().filter(|entry| entry.index < result.index);
        earlier.flat_map(|entry| &entry.calls).find(|call| call.id == result.call_id)?.name.as_deref()
    }
}

fn folded(tool: Option<&str>, text: &str, has_failed: bool) -> Markup {
    html! {
        details.failed[has_failed] open[has_failed || text.len() <= SHORT_BYTES] {
            summary {
                strong.id { (tool.unwrap_or("tool")) }
                @if has_failed { span.badge.bad { "failed" } }
                span.clip.id.muted.preview { (&text[..text.floor_char_boundary(200)]) }
            }
            div.scrolls { (value(text)) }
        }
    }
}
