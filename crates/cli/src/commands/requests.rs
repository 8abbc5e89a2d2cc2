//! `answer` and `approve`: the questions and tool calls that wait for a person.

use anyhow::{bail, ensure};
use client::database::{Database, Row};
use client::format::{self, hanging, short};
use client::terminal::{Stream, Style, print_json};
use pg::params;
use serde::Deserialize;
use serde_json::value::RawValue;
use uuid::Uuid;

use super::keyboard::text_of;
use super::lookup::{self, TREE};
use super::output::Output;

const ALL: &str = "
    SELECT w.*, (SELECT a.name FROM agents.agents a WHERE a.id = w.agent_id) AS agent_name
    FROM (SELECT 'question' AS kind, q.id, q.agent_id, q.text, NULL AS tool_name, NULL AS args, q.created_at, q.deadline
          FROM agents.questions q
          UNION ALL
          SELECT 'approval', p.id, p.agent_id, NULL, p.tool_name, p.args, p.created_at, p.deadline
          FROM agents.approvals p) w";

#[derive(clap::Args)]
pub struct AnswerArgs {
    /// The start of a question's id, or an agent in whose tree one question waits
    #[arg(requires = "text")]
    question: Option<String>,
    /// The answer, or - for stdin
    #[arg(allow_negative_numbers = true)]
    text: Option<String>,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
pub struct ApproveArgs {
    /// The start of an approval's id, or an agent in whose tree one approval waits
    approval: Option<String>,
    /// Refuse the call
    #[arg(long, requires = "approval")]
    deny: bool,
    /// Why, for the agent and the record
    #[arg(long, requires = "approval")]
    reason: Option<String>,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Copy, PartialEq, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
enum Kind {
    Question,
    Approval,
}

#[derive(Deserialize)]
pub struct Request {
    kind: Kind,
    pub id: Uuid,
    agent_id: Uuid,
    agent_name: Option<String>,
    /// A question's.
    text: Option<String>,
    /// An approval's.
    tool_name: Option<String>,
    args: Option<Box<RawValue>>,
}

impl Request {
    /// Never cut short: a person must see all that they approve.
    pub fn describe(&self) -> String {
        let agent = self.agent_name.clone().unwrap_or_else(|| short(self.agent_id));
        match &self.tool_name {
            Some(tool) => format!(
                "{agent} wants to call {tool} with {}",
                self.args.as_deref().map_or("{}", RawValue::get)
            ),
            None => format!("{agent} asks: {}", hanging(self.text.as_deref().unwrap_or_default(), 4)),
        }
    }

    pub fn command(&self) -> String {
        match self.kind {
            Kind::Approval => format!("pg-agents approve {} [--deny]", short(self.id)),
            Kind::Question => format!("pg-agents answer {} TEXT", short(self.id)),
        }
    }

    pub fn prompt(&self) -> &'static str {
        if self.kind == Kind::Approval { "Approve? (yes, or no and a reason) " } else { "Answer: " }
    }

    /// Takes a typed line as the answer or the decision. A line that is neither leaves the request waiting.
    pub async fn resolve(&self, db: &Database, line: &str) -> anyhow::Result<()> {
        let line = line.trim();
        ensure!(!line.is_empty(), "That was an empty line.");
        if self.kind == Kind::Question {
            return self.answer(db, line).await;
        }
        let Some((is_approved, reason)) = decision_in(line) else { bail!("Say yes or no.") };
        self.decide(db, is_approved, reason).await
    }

    /// Whether a typed line is meant for this request. In a chat, any other line is a message.
    pub fn takes(&self, line: &str) -> bool {
        let line = line.trim();
        self.kind == Kind::Question || line.is_empty() || decision_in(line).is_some()
    }

    async fn answer(&self, db: &Database, text: &str) -> anyhow::Result<()> {
        db.execute("SELECT agents.answer($1, $2)", params![self.id, text]).await
    }

    async fn decide(&self, db: &Database, is_approved: bool, reason: Option<&str>) -> anyhow::Result<()> {
        db.execute("SELECT agents.decide_approval($1, $2, $3)", params![self.id, is_approved, reason]).await
    }
}

/// Whether a line approves, and its reason.
fn decision_in(line: &str) -> Option<(bool, Option<&str>)> {
    let (word, reason) =
        line.split_once([' ', ',']).map_or((line, None), |(word, rest)| (word, Some(rest.trim())));
    match (word.to_lowercase().as_str(), reason) {
        // "Yes, but only half" does not approve the call as it stands.
        ("y" | "yes", None) => Some((true, None)),
        ("n" | "no", _) => Some((false, reason)),
        _ => None,
    }
}

/// The pending requests of the agent `$1` and its descendants, oldest first.
pub fn in_tree_sql() -> String {
    format!("{TREE} {ALL} WHERE w.agent_id = ANY (ARRAY(SELECT id FROM tree)) ORDER BY w.created_at, w.id")
}

pub async fn in_tree(db: &Database, top: Uuid) -> anyhow::Result<Vec<Row<Request>>> {
    db.many_lookups(&in_tree_sql(), params![top]).await
}

pub async fn answer(db: &Database, args: AnswerArgs) -> anyhow::Result<()> {
    let (Some(reference), Some(text)) = (args.question, args.text) else {
        return list(db, Kind::Question, args.output).await;
    };
    let text = text_of(text)?;
    let question = find(db, Kind::Question, &reference).await?;
    question.answer(db, &text).await?;
    confirm("Answered", &question, args.output);
    Ok(())
}

pub async fn approve(db: &Database, args: ApproveArgs) -> anyhow::Result<()> {
    let Some(reference) = args.approval else { return list(db, Kind::Approval, args.output).await };
    let approval = find(db, Kind::Approval, &reference).await?;
    approval.decide(db, !args.deny, args.reason.as_deref()).await?;
    confirm(if args.deny { "Denied" } else { "Approved" }, &approval, args.output);
    Ok(())
}

fn confirm(verdict: &str, request: &Row<Request>, output: Output) {
    if output.json {
        print_json(&request.json);
    } else {
        Stream::Out.line(&[Style::Bold.of(verdict), Style::Normal.of(format!(". {}", request.describe()))]);
    }
}

async fn list(db: &Database, kind: Kind, output: Output) -> anyhow::Result<()> {
    let sql = format!("{ALL} WHERE w.kind = $1 ORDER BY w.created_at, w.id");
    let waiting = db.many_lookups::<Request>(&sql, params![kind.to_string()]).await?;
    output.list(&waiting, Some(&format!("No {kind} waits for you.")), || {
        for request in &waiting {
            let text = format!("  {}", request.describe());
            Stream::Out.line(&[Style::Bold.of(short(request.id)), Style::Normal.of(text)]);
        }
    });
    Ok(())
}

async fn find(db: &Database, kind: Kind, reference: &str) -> anyhow::Result<Row<Request>> {
    let mut found = Vec::new();
    if let Some((first, last)) = lookup::id_range(reference) {
        let sql = format!("{ALL} WHERE w.kind = $1 AND w.id BETWEEN $2 AND $3");
        found = db.rows::<Request>(&sql, params![kind.to_string(), first, last]).await?;
    }
    if found.is_empty()
        && let Some(agent) = lookup::optional_agent(db, reference).await?
    {
        let sql = format!("SELECT * FROM ({}) w WHERE w.kind = $2", in_tree_sql());
        found = db.many_lookups(&sql, params![agent, kind.to_string()]).await?;
    }
    let reference = format::excerpt(reference, 100);
    ensure!(
        !found.is_empty(),
        "no {kind} waits for you under \"{reference}\"\n  It may be settled already. With no arguments, this \
         command lists those that wait."
    );
    if found.len() > 1 {
        let lines: String = found.iter().map(|it| format!("\n  {}  {}", it.id, it.describe())).collect();
        bail!("\"{reference}\" matches more than one {kind}; give one of these ids:{lines}");
    }
    Ok(found.remove(0))
}
