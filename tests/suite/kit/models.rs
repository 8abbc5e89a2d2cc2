//! Scripted stand-ins for the critic's and the grader's models. They know only what their tools tell them.

use pg_agents_tests::provider::{Call, Provider, Reply};
use pg_agents_tests::{Postgres, Worker};
use serde_json::{Value, json};

use crate::scripted;

/// A worker whose model plays both.
pub async fn worker(db: &Postgres) -> (Worker, Provider) {
    let provider = Provider::start(critic_or_grader).await;
    (scripted::worker(db, &provider, "responses").await.start().await, provider)
}

pub fn critic_or_grader(call: &Call) -> Reply {
    if call.tool_names().iter().any(|tool| tool == "list_pending") { grader(call) } else { critic(call) }
}

/// The result of the latest call of a tool, as JSON.
pub fn latest(call: &Call, tool: &str) -> Value {
    let calls: Vec<_> = call.turns().into_iter().flat_map(|turn| turn.tool_calls).collect();
    let id = calls.iter().rfind(|it| it.name == tool).map(|it| &it.id);
    let result = call.tool_results().into_iter().find(|it| Some(&it.call_id) == id);
    result.map_or(Value::Null, |it| serde_json::from_str(&it.text).unwrap_or(Value::String(it.text)))
}

/// Reports the first `# BUG` line, or each one if its instructions say "every". It first gets a place wrong, twice.
fn critic(call: &Call) -> Reply {
    let task = call.first_user_text();
    let path = task.split('"').find(|part| part.starts_with("/snapshots/")).unwrap_or_default();
    let found = latest(call, "exec");
    let mut issues = found.as_str().unwrap_or_default().lines().filter_map(|line| {
        let [file, line, text] = line.split_once("./")?.1.splitn(3, ':').collect::<Vec<_>>()[..] else { return None };
        let line: u32 = line.parse().ok()?;
        Some(json!({"id": format!("line-{line}"), "rationale": text, "file": file, "start_line": line, "end_line": line}))
    });
    let mut first = issues.next().unwrap_or_default();
    let rest: Vec<_> = issues.filter(|_| call.system().contains("every")).collect();
    let submit = |issues| Reply::tool("submit", json!({"result": {"issues": issues, "notes_md": found}}));
    match call.step() {
        0 => Reply::tool("exec", json!({"command": ["grep", "-rn", "BUG", "."], "cwd": path})),
        1 => {
            let recorded = Reply::tool("insert_issue", first.clone());
            first["end_line"] = json!(99);
            recorded.and_tool("insert_issue", first)
        }
        2 => submit(json!([{"rationale": "Imagined", "file": "missing.py"}])),
        _ => submit(json!(rest)),
    }
}

/// Gives full credit where a report has the known issue's name in it.
fn grader(call: &Call) -> Reply {
    let last = call.turns().into_iter().flat_map(|turn| turn.tool_calls).next_back().map(|it| it.name);
    let issue = latest(call, "show_issue");
    let about = |mut arguments: Value| {
        arguments["issue_id"] = issue["issue_id"].clone();
        arguments["critique_id"] = issue["critique_id"].clone();
        arguments
    };
    match last.as_deref() {
        Some("list_pending") => match &latest(call, "list_pending")["issues"][0] {
            Value::Null => Reply::text("All graded"),
            next => Reply::tool(
                "show_issue",
                json!({"issue_id": next["issue_id"], "critique_id": next["critique_id"]}),
            ),
        },
        Some("show_issue") => Reply::tool("show_gt", json!({})),
        Some("show_gt") => {
            let rationale = issue["rationale"].as_str().unwrap_or_default();
            let is_named = |pair: &&Value| pair["gt_id"].as_str().is_some_and(|id| rationale.ends_with(id));
            let edge = |pair: &Value| json!({"gt_id": pair["gt_id"], "occurrence_id": pair["occurrence_id"], "credit": 1, "rationale": rationale});
            let edges: Vec<_> =
                issue["pending"].as_array().into_iter().flatten().filter(is_named).map(edge).collect();
            Reply::tool("insert_edges", about(json!({"edges": edges})))
        }
        Some("insert_edges") => {
            let count = &latest(call, "insert_edges")["pending"];
            Reply::tool(
                "fill_remaining",
                about(json!({"expected_count": count, "rationale": "Another problem"})),
            )
        }
        _ => Reply::tool("list_pending", json!({})),
    }
}
