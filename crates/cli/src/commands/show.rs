//! `show`: one agent on one screen, with the reason that it failed or waits.

use anyhow::Context;
use client::database::Database;
use client::format::{self, usd};
use client::status::Status;
use client::terminal::{Span, Stream, Style, print_json};
use client::waits::{WAITS, Wait};
use pg::params;
use rust_decimal::Decimal;
use serde::Deserialize;
use serde_json::Value;
use uuid::Uuid;

use super::lookup::{self, DEFINITION};
use super::output::AgentArgs;
use super::requests::{self, Request};
use super::warnings::{self, Warning};
use super::{follow, outcome};

const LABEL_WIDTH: usize = 12;
const LAST_LINES: usize = 10;

#[derive(Deserialize)]
struct Agent {
    id: Uuid,
    name: Option<String>,
    parent_id: Option<Uuid>,
    owner: String,
    user_id: Option<String>,
    definition: String,
    model: Option<String>,
    status: Status,
    waiting_for: Option<String>,
    step_count: i64,
    created_at: String,
    /// The latest.
    task: Value,
    final_result: Value,
    error_code: Option<String>,
    error: Option<String>,
    cost_usd: Decimal,
    own_cost_usd: Decimal,
    budget_usd: Option<Decimal>,
    budget_period: Option<String>,
    remaining_usd: Option<Decimal>,
    /// How many have each status.
    children: serde_json::Map<String, Value>,
    run_count: i64,
    last_run: Option<Run>,
    last_tool_error: Option<String>,
    callback_error: Option<String>,
    requests: Vec<Request>,
    warnings: Vec<Warning>,
    wait_reasons: Vec<Wait>,
}

#[derive(Deserialize)]
struct Run {
    status: Status,
    container_exit_code: Option<i32>,
    container_stderr: Option<String>,
    seconds: f64,
}

pub async fn run(db: &Database, args: AgentArgs) -> anyhow::Result<()> {
    let id = lookup::agent(db, &args.agent).await?;
    let sql = format!(
        "SELECT a.*, {DEFINITION} AS definition, r.input, r.final_result, r.error_code, r.error, r.cost_usd,
                c.own_cost_usd, c.remaining_usd,
                (SELECT m.content FROM agents.messages m
                 WHERE m.id = (SELECT t.message_id FROM agents.tasks t WHERE t.agent_id = $1
                               ORDER BY t.created_at DESC LIMIT 1)) AS task,
                (SELECT coalesce(jsonb_object_agg(s.status, s.count), '{{}}')
                 FROM (SELECT k.status, count(*) FROM agents.agents k WHERE k.parent_id = $1 GROUP BY 1) s) AS children,
                (SELECT count(*) FROM agents.agent_runs n WHERE n.agent_id = $1) AS run_count,
                (SELECT to_jsonb(last) FROM (
                     SELECT n.*, extract(epoch FROM coalesce(n.ended_at, now()) - n.started_at) AS seconds
                     FROM agents.agent_runs n WHERE n.agent_id = $1 ORDER BY n.started_at DESC LIMIT 1) last) AS last_run,
                (SELECT t.tool_name || ': ' || t.error FROM agents.tool_calls t
                 WHERE t.agent_id = $1 AND t.status = 'failed' ORDER BY t.seq DESC, t.created_at DESC LIMIT 1) AS last_tool_error,
                (SELECT max(b.last_error) FROM agents.callbacks b WHERE b.agent_id = $1) AS callback_error,
                (SELECT coalesce(jsonb_agg(w), '[]') FROM ({}) w) AS requests,
                (SELECT coalesce(jsonb_agg(w), '[]') FROM ({WAITS}) w) AS wait_reasons,
                (SELECT coalesce(jsonb_agg(w), '[]') FROM ({}) w) AS warnings
         FROM (SELECT * FROM agents.agents a WHERE a.id = $1 OFFSET 0) a, agents.agent_results r, agents.agent_costs c
         WHERE r.agent_id = $1 AND c.agent_id = $1",
        requests::in_tree_sql(),
        warnings::in_tree_sql("'-infinity'")
    );
    let agent =
        db.many_lookups::<Agent>(&sql, params![id]).await?.pop().context("the agent was purged just now")?;
    if args.output.json {
        print_json(&agent.json);
        return Ok(());
    }
    describe(&agent);
    for request in &agent.requests {
        field("Waits", Style::Yellow.of(format!("{}\n{}", request.describe(), request.command())));
    }
    for wait in &agent.wait_reasons {
        field("Waits", Style::Yellow.of(format!("Because {}", wait.reason)));
    }
    if agent.status == Status::Pending && db.live_workers().await? == 0 {
        field("Note", Style::Yellow.of(follow::NO_WORKER));
    }
    Ok(())
}

fn field(label: &str, value: Span) {
    let value = value.style.of(format::hanging(&value.text, LABEL_WIDTH));
    Stream::Out.line(&[Style::Dim.of(format!("{label:LABEL_WIDTH$}")), value]);
}

fn optional(label: &str, text: Option<impl ToString>) {
    if let Some(text) = text {
        field(label, Style::Normal.of(text));
    }
}

fn describe(agent: &Agent) {
    let message = |content: &Value| (!content.is_null()).then(|| format::message(content));
    field("Agent", Style::Bold.of(agent.id));
    optional("Name", agent.name.as_ref());
    field(
        "Status",
        format::status(agent.status, agent.waiting_for.as_deref().or(agent.error_code.as_deref())),
    );
    optional("Definition", Some(&agent.definition));
    optional("Model", agent.model.as_ref());
    optional("Owner", Some(&agent.owner));
    optional("End user", agent.user_id.as_ref());
    optional("Parent", agent.parent_id);
    optional("Created", Some(&agent.created_at));
    optional("Cost", Some(spending(agent)));
    let children: Vec<_> = agent.children.iter().map(|(status, count)| format!("{count} {status}")).collect();
    optional("Children", (!children.is_empty()).then(|| children.join(", ")));
    optional("Work", agent.last_run.as_ref().map(|run| work(agent, run)));
    optional("Task", message(&agent.task));
    optional("Result", message(&agent.final_result));
    if let Some(error) = &agent.error {
        field("Error", Style::Red.of(error));
    }
    for warning in &agent.warnings {
        field("Warning", Style::Yellow.of(warning.describe(agent.id)));
    }
    optional("on_complete", agent.callback_error.as_ref());
    if agent.status != Status::Completed {
        optional("Tool error", agent.last_tool_error.as_deref().map(|error| format::excerpt(error, 500)));
        let stderr = agent.last_run.as_ref().and_then(|run| run.container_stderr.as_deref());
        let lines: Vec<_> = stderr.unwrap_or_default().lines().collect();
        optional(
            "Stderr",
            (!lines.is_empty()).then(|| lines[lines.len().saturating_sub(LAST_LINES)..].join("\n")),
        );
    }
    let code = agent.error_code.as_ref().and_then(|code| code.parse().ok());
    optional("Next", outcome::next_step(agent.id, agent.status, code).or_else(|| next_for_batch(agent)));
}

/// A batch is idle whatever its children do.
fn next_for_batch(agent: &Agent) -> Option<String> {
    let id = format::short(agent.id);
    let has =
        |statuses: [Status; 3]| statuses.into_iter().any(|it| agent.children.contains_key::<str>(it.into()));
    if agent.status != Status::Idle {
        None
    } else if has([Status::Failed, Status::TimedOut, Status::Cancelled]) {
        Some(format!(
            "`pg-agents progress {id}` groups its children's errors, and `pg-agents resume {id}` retries them."
        ))
    } else {
        has([Status::Pending, Status::Running, Status::Waiting]).then(|| {
            format!("Its children are not done. `pg-agents progress {id}` shows how far they have come.")
        })
    }
}

fn spending(agent: &Agent) -> String {
    let mut text = usd(agent.cost_usd);
    if agent.own_cost_usd != agent.cost_usd {
        text += &format!(", of which {} is its own", usd(agent.own_cost_usd));
    }
    if let (Some(budget), Some(left)) = (agent.budget_usd, agent.remaining_usd) {
        let period = agent.budget_period.as_ref().map(|period| format!(" a {period}")).unwrap_or_default();
        text += &format!("; {} is left of {}{period}", usd(left.max(Decimal::ZERO)), usd(budget));
    }
    text
}

fn work(agent: &Agent, last: &Run) -> String {
    let exit = last.container_exit_code.map(|code| format!(", exit code {code}")).unwrap_or_default();
    format!(
        "{} in {}; the last run: {}, {}{exit}",
        format::count(agent.step_count, "step"),
        format::count(agent.run_count, "run"),
        last.status,
        format::duration(last.seconds),
    )
}
