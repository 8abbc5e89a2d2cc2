//! `chat`: lines in, replies out. A question from anywhere in the tree takes the next line, and an approval a yes or a no.

use std::process::ExitCode;

use client::database::Database;
use client::format::{hanging, short, usd};
use client::terminal::{Stream, Style, clear_status_and_echo, has_status, print_json};
use pg::params;
use serde::Deserialize;
use uuid::Uuid;

use super::draft::{Draft, DraftView};
use super::follow::Follower;
use super::interrupt::{self, INTERRUPTED};
use super::keyboard::Keyboard;
use super::lookup::{self, TREE};
use super::outcome;
use super::output::Output;
use super::spawn::{Spawn, Task};
use super::warnings::Warnings;

/// How many earlier messages a terminal shows when a chat is continued.
const HISTORY: usize = 10;

#[derive(clap::Args)]
pub struct Args {
    /// The agent to continue with: a name, or the start of an id [default: a new one]
    #[arg(conflicts_with_all = ["definition", "spawn"])]
    agent: Option<String>,
    /// A definition's name or hash
    #[arg(short, long, value_name = "NAME", default_value = "orchestrator")]
    definition: String,
    #[command(flatten)]
    spawn: Spawn,
    #[command(flatten)]
    output: Output,
}

#[derive(Deserialize)]
struct Message {
    id: Uuid,
    role: Role,
    kind: Kind,
    text: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Role {
    User,
    Assistant,
    Staff,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Question,
    Approval,
    Error,
    #[serde(other)]
    Text,
}

struct Chat<'a> {
    db: &'a Database,
    agent: Uuid,
    output: Output,
    keyboard: Keyboard,
    follower: Follower,
    warnings: Warnings,
    draft: DraftView,
    /// By id, since a message that commits late may sort before one that has been shown.
    seen: Vec<Uuid>,
    has_prompt: bool,
}

pub async fn run(db: &Database, args: Args) -> anyhow::Result<ExitCode> {
    let agent = match &args.agent {
        Some(agent) => lookup::agent(db, agent).await?,
        None => {
            let agent = args.spawn.uncommitted(db, &args.definition, Task::default()).await?;
            db.script("COMMIT").await?;
            agent
        }
    };
    let mut interrupts = interrupt::listen()?;
    let (keyboard, follower) = (Keyboard::new(), Follower::new(agent));
    if keyboard.is_terminal {
        let greeting = format!("Chat {}. Ctrl-D leaves; Ctrl-C also cancels its work.", short(agent));
        Style::Dim.eprint(greeting);
    }
    let warnings = Warnings::from_now(db, agent).await?;
    let mut chat = Chat {
        db,
        agent,
        output: args.output,
        keyboard,
        follower,
        warnings,
        draft: DraftView::default(),
        seen: Vec::new(),
        has_prompt: false,
    };
    let was_interrupted = tokio::select! {
        ended = chat.converse() => { ended?; false }
        _ = interrupts.recv() => { interrupt::cancel(db, agent, &mut interrupts).await?; true }
    };
    if was_interrupted && Stream::Err.is_terminal() {
        // What was said until the stop takes the draft's place.
        chat.has_prompt = false;
        chat.print_new_messages(None).await?;
    }
    let outcome = db.outcome(agent).await?;
    let summary =
        format!("It has cost {}. `pg-agents chat {}` continues it.", usd(outcome.cost_usd), short(agent));
    Style::Dim.eprint(summary);
    Ok(match (was_interrupted, outcome.is_final()) {
        (true, _) => INTERRUPTED.into(),
        (false, true) => outcome::exit_code(&outcome),
        (false, false) => ExitCode::SUCCESS,
    })
}

impl Chat<'_> {
    async fn converse(&mut self) -> anyhow::Result<()> {
        let mut history = Some(if self.keyboard.is_terminal { HISTORY } else { 0 });
        // A message was sent while an approval waits, which is shown again after the reply.
        let mut is_request_set_aside = false;
        loop {
            // Before the messages, so that the last of them is not missed.
            let (is_thinking, is_tree_busy) = self.activity().await?;
            self.print_new_messages(history.take()).await?;
            is_request_set_aside &= is_thinking;
            let request = match is_request_set_aside {
                true => None,
                false => self.follower.current_request(self.db, &mut self.keyboard).await?,
            };
            if request.is_some() {
                self.has_prompt = false;
            } else if !is_thinking && !std::mem::replace(&mut self.has_prompt, true) {
                self.keyboard.prompt("> ");
            }
            if is_thinking && request.is_none() && !self.output.json {
                self.show_draft().await?;
            }
            // A piped line is read only when the agents are idle or ask something, as if a person had waited.
            let takes_line = self.keyboard.is_terminal || request.is_some() || !is_tree_busy;
            let line = tokio::select! {
                line = self.keyboard.line(), if takes_line => line?,
                paused = self.follower.pause(self.db) => { paused?; continue }
            };
            let Some(line) = line else {
                self.keyboard.prompt("\n");
                return Ok(());
            };
            self.has_prompt = false;
            if has_status() && self.keyboard.is_terminal {
                // It was typed over a draft.
                clear_status_and_echo();
                Style::Dim.eprint(format!("> {line}"));
            }
            match request {
                Some(request) if request.takes(&line) => {
                    self.follower.resolve(self.db, &request, &line).await
                }
                None if line.trim().is_empty() => {}
                _ => {
                    self.db.execute("SELECT agents.send_text($1, $2)", params![self.agent, line]).await?;
                    is_request_set_aside |= request.is_some();
                    self.follower.show_request_again();
                }
            }
        }
    }

    async fn show_draft(&mut self) -> anyhow::Result<()> {
        let draft = Draft::read(self.db, self.agent).await?;
        if draft.is_some() && std::mem::take(&mut self.has_prompt) {
            self.keyboard.prompt("\n");
        }
        self.draft.show(draft);
        Ok(())
    }

    /// Whether the agent itself is at work, and whether any agent of its tree is.
    async fn activity(&self) -> anyhow::Result<(bool, bool)> {
        let sql = format!(
            "{TREE} SELECT min(tree.depth + (a.status = 'waiting')::int) AS nearest
             FROM tree, LATERAL (SELECT a.status FROM agents.agents a WHERE a.id = tree.id OFFSET 0) a
             WHERE a.status IN ('pending', 'running', 'waiting')"
        );
        let rows = self.db.many_lookups::<serde_json::Value>(&sql, params![self.agent]).await?;
        let nearest = rows.first().and_then(|row| row["nearest"].as_i64());
        Ok((nearest == Some(0), nearest.is_some()))
    }

    /// On the first call, `history` is how many of the earlier messages to show.
    async fn print_new_messages(&mut self, history: Option<usize>) -> anyhow::Result<()> {
        let sql =
            "SELECT * FROM agents.chat_messages m WHERE m.chat_id = $1 AND m.id <> ALL ($2) ORDER BY m.seq";
        let messages = self.db.rows::<Message>(sql, params![self.agent, self.seen]).await?;
        if !messages.is_empty() {
            self.warnings.print_new(self.db).await?;
        }
        self.seen.extend(messages.iter().map(|message| message.id));
        for message in &messages[history.map_or(0, |count| messages.len().saturating_sub(count))..] {
            let text = message.text.as_deref().unwrap_or_default();
            let line = match (&message.role, &message.kind) {
                _ if self.output.json => {
                    print_json(&message.json);
                    continue;
                }
                (Role::User, _) if history.is_some() => Style::Dim.of(format!("> {}", hanging(text, 2))),
                (Role::Staff, _) => Style::Dim.of(format!("Staff: {}", hanging(text, 2))),
                // The user's message is on the screen already. Questions and approvals are shown as requests.
                (Role::User, _) | (_, Kind::Question | Kind::Approval) => continue,
                (_, Kind::Error) => Style::Red.of(format!("It failed: {}", hanging(text, 2))),
                _ => Style::Normal.of(text.trim_end()),
            };
            if std::mem::take(&mut self.has_prompt) {
                self.keyboard.prompt("\n");
            }
            Stream::Out.line(&[line]);
        }
        Ok(())
    }
}
