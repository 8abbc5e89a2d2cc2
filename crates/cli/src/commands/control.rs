//! `send`, `cancel` and `resume`.

use std::process::ExitCode;

use client::database::Database;
use client::format::{self, short};
use client::status::Status;
use pg::params;
use rust_decimal::Decimal;
use serde_json::json;
use uuid::Uuid;

use super::attach::Attach;
use super::feed::Feed;
use super::follow::Follower;
use super::output::{AgentArgs, Output};
use super::warnings::Warnings;
use super::{keyboard, lookup, outcome};

#[derive(clap::Args)]
pub struct SendArgs {
    /// A name, or the start of an id
    agent: String,
    /// The task, or - for stdin
    text: String,
    #[command(flatten)]
    attach: Attach,
    /// Show its steps and print its result, as run does. Ctrl-C leaves it running
    #[arg(short, long)]
    wait: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
pub struct ResumeArgs {
    /// A name, or the start of an id
    agent: String,
    /// First set its budget to this, which includes what it has spent
    #[arg(short, long, value_name = "USD", alias = "budget-usd", value_parser = format::parse_usd)]
    budget: Option<Decimal>,
    #[command(flatten)]
    output: Output,
}

pub async fn send(db: &Database, args: SendArgs) -> anyhow::Result<ExitCode> {
    let text = keyboard::text_of(args.text)?;
    let agent = lookup::agent(db, &args.agent).await?;
    let mut feed = Feed::new(agent, true);
    if args.wait {
        feed.skip_past(db).await?;
    }
    let mut warnings = Warnings::from_now(db, agent).await?;
    let attachments = args.attach.upload(db).await?;
    let message: Uuid =
        db.value("SELECT agents.send_text($1, $2, $3)", params![agent, text, attachments]).await?;
    if !args.wait {
        let text = format!("Sent. `pg-agents logs -f {}` follows it.", short(agent));
        args.output.print(json!({"agent_id": agent, "message_id": message}), text);
        return Ok(ExitCode::SUCCESS);
    }
    let outcome = Follower::new(agent).until_done(db, Some(feed)).await?;
    warnings.print_new(db).await?;
    outcome::report(&outcome, None, args.output);
    Ok(outcome::exit_code(&outcome))
}

pub async fn cancel(db: &Database, args: AgentArgs) -> anyhow::Result<()> {
    let agent = lookup::agent(db, &args.agent).await?;
    db.cancel(agent).await?;
    let status = db.outcome(agent).await?.status;
    let text = match status {
        Status::Cancelled => format!("Cancelled {}, and all that is under it.", short(agent)),
        _ => format!("{} was {status} already. Any work under it is cancelled.", short(agent)),
    };
    args.output.print(json!({"agent_id": agent, "status": status}), text);
    Ok(())
}

pub async fn resume(db: &Database, args: ResumeArgs) -> anyhow::Result<()> {
    let agent = lookup::agent(db, &args.agent).await?;
    db.script("BEGIN").await?;
    if let Some(budget) = args.budget {
        db.execute("SELECT agents.set_budget($1, $2)", params![agent, budget]).await?;
    }
    let reopened: i64 = db.value("SELECT agents.resume_agent($1)", params![agent]).await?;
    db.script("COMMIT").await?;
    let text = format!("Reopened {} in and under {}.", format::count(reopened, "task"), short(agent));
    args.output.print(json!({"agent_id": agent, "reopened_tasks": reopened}), text);
    Ok(())
}
