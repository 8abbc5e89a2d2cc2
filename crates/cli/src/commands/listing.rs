//! `ls` and `tree`.

use std::collections::HashMap;

use client::database::{Database, Row};
use client::status::{Status, agent_statuses};
use client::table::Column::{Number, Text};
use client::terminal::{Span, Style};
use client::{format, newest, table};
use pg::params;
use rust_decimal::Decimal;
use serde::Deserialize;
use uuid::Uuid;

use super::lookup::{self, DEFINITION, TREE};
use super::output::{AgentArgs, Output};

#[derive(clap::Args)]
pub struct LsArgs {
    /// List descendants too, not only roots
    #[arg(short, long)]
    all: bool,
    /// Only agents with this status, wherever they are in a tree (repeats)
    #[arg(short, long, value_delimiter = ',', value_parser = agent_statuses())]
    status: Vec<String>,
    /// How many agents to list at most
    #[arg(short = 'n', long, value_name = "N", default_value_t = 20)]
    limit: u32,
    #[command(flatten)]
    output: Output,
}

#[derive(Deserialize)]
struct Agent {
    id: Uuid,
    name: Option<String>,
    parent_id: Option<Uuid>,
    definition: String,
    status: Status,
    waiting_for: Option<String>,
    error_code: Option<String>,
    step_count: i64,
    cost_usd: Decimal,
    /// The start of its first task.
    task: Option<String>,
    /// The start of its input, which tells apart agents that have one prompt.
    input: Option<String>,
    age_seconds: f64,
}

/// The `SELECT` for a query whose `WITH` clause `source` holds the agents' ids.
fn describe(source: &str, order: &str) -> String {
    format!(
        "SELECT a.id, a.name, a.parent_id, a.owner, a.user_id, {DEFINITION} AS definition, a.model, a.status,
                a.waiting_for, r.error_code, a.step_count, r.cost_usd, a.budget_usd, a.labels, a.created_at,
                (SELECT left(coalesce(m.content ->> 'text', m.content::text), 200) FROM agents.messages m
                 WHERE m.id = a.first_message_id) AS task, left(r.input::text, 200) AS input,
                round(extract(epoch FROM now() - a.created_at)) AS age_seconds
         FROM {source}, LATERAL (SELECT * FROM agents.agents a WHERE a.id = {source}.id OFFSET 0) a,
              LATERAL (SELECT * FROM agents.agent_results r WHERE r.agent_id = a.id OFFSET 0) r
         ORDER BY {order}"
    )
}

pub async fn ls(db: &Database, args: LsArgs) -> anyhow::Result<()> {
    let statuses: Vec<_> = args.status.iter().map(String::as_str).collect();
    let newest = match (statuses.is_empty(), args.all) {
        (false, _) => newest::with_status("$2", "ALL", "$1"),
        (true, true) => newest::agents("true", "$1"),
        (true, false) => newest::agents("a.parent_id IS NULL", "$1"),
    };
    let sql = format!("WITH newest AS ({newest}) {}", describe("newest", "a.created_at DESC"));
    let limit = args.limit as usize;
    let mut agents = db.many_lookups::<Agent>(&sql, params![i64::from(args.limit) + 1, statuses]).await?;
    let has_more = agents.len() > limit;
    agents.truncate(limit);
    let if_empty = (!has_more).then_some("There are no such agents. `pg-agents run \"PROMPT\"` starts one.");
    args.output.list(&agents, if_empty, || print(agents.iter().map(|agent| (String::new(), agent))));
    if has_more {
        Style::Dim.eprint(format!("These are the newest {limit}; --limit shows more."));
    }
    Ok(())
}

pub async fn tree(db: &Database, args: AgentArgs) -> anyhow::Result<()> {
    let top = lookup::agent(db, &args.agent).await?;
    let sql = format!("{TREE} {}", describe("tree", "tree.depth, a.created_at"));
    let agents = db.many_lookups::<Agent>(&sql, params![top]).await?;
    args.output.list(&agents, None, || print_tree(&agents));
    Ok(())
}

fn print_tree(agents: &[Row<Agent>]) {
    let mut children: HashMap<_, Vec<_>> = HashMap::new();
    for agent in agents {
        children.entry(agent.parent_id).or_default().push(agent);
    }
    // Each entry has the branch that leads to the agent, and what goes before its children's.
    let mut stack = Vec::from_iter(agents.first().map(|top| (String::new(), String::new(), top)));
    print(std::iter::from_fn(|| {
        let (branch, indent, agent) = stack.pop()?;
        for (from_end, child) in children.get(&Some(agent.id)).into_iter().flatten().rev().enumerate() {
            let (branch, trunk) = if from_end == 0 { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            stack.push((format!("{indent}{branch}"), format!("{indent}{trunk}"), *child));
        }
        Some((branch, agent))
    }));
}

fn print<'a>(agents: impl Iterator<Item = (String, &'a Row<Agent>)>) {
    let columns = [
        Text("ID"),
        Text("STATUS"),
        Number("STEPS"),
        Number("COST"),
        Number("AGE"),
        Text("DEFINITION"),
        Text("AGENT"),
    ];
    table::print(columns, agents.map(|(branch, agent)| cells(&branch, agent)));
}

fn cells(branch: &str, agent: &Agent) -> [Span; 7] {
    let task = agent.task.as_ref().map(|task| format!("\"{}\"", format::excerpt(task, 40)));
    let title = agent.name.clone().or(agent.input.as_ref().map(|input| format::excerpt(input, 40))).or(task);
    [
        Style::Dim.of(format::short(agent.id)),
        format::status(agent.status, agent.waiting_for.as_deref().or(agent.error_code.as_deref())),
        Style::Normal.of(agent.step_count),
        Style::Normal.of(format::usd(agent.cost_usd)),
        Style::Normal.of(format::duration(agent.age_seconds)),
        Style::Normal.of(format::excerpt(&agent.definition, 24)),
        Style::Normal.of(format!("{branch}{}", title.as_deref().unwrap_or("-"))),
    ]
}
