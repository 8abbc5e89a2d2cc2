//! `run`: spawns an agent, shows its steps, and prints its result.

use std::process::ExitCode;
use std::time::Instant;

use client::database::Database;
use client::format;
use client::terminal::Style;
use serde::de::IgnoredAny;
use serde_json::json;

use super::attach::Attach;
use super::feed::Feed;
use super::follow::Follower;
use super::output::Output;
use super::spawn::{Spawn, Task};
use super::{interrupt, keyboard, outcome};

#[derive(clap::Args)]
#[command(after_help = "Exit codes: 0 completed, 1 the command failed, 2 bad usage, 3 the agent failed, \
                        4 out of budget, 5 timed out, 6 cancelled elsewhere, 130 Ctrl-C")]
pub struct Args {
    /// The task, or - for stdin
    #[arg(required_unless_present_any = ["input", "attach"])]
    prompt: Option<String>,
    /// A definition's name or hash
    #[arg(short, long, value_name = "NAME", default_value = "general")]
    definition: String,
    #[command(flatten)]
    spawn: Spawn,
    /// Print the agent's id, and leave it running
    #[arg(long)]
    detach: bool,
    /// Show no steps
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    attach: Attach,
    /// Input for the task
    #[arg(long, value_name = "JSON", value_parser = json)]
    input: Option<String>,
    /// A JSON Schema for the result, or the name of a message schema
    #[arg(long, value_name = "SCHEMA", value_parser = schema)]
    output_schema: Option<String>,
}

fn json(text: &str) -> anyhow::Result<String> {
    serde_json::from_str::<IgnoredAny>(text).map_err(|error| anyhow::anyhow!("it is not JSON: {error}"))?;
    Ok(text.to_owned())
}

fn schema(text: &str) -> anyhow::Result<String> {
    if text.trim_start().starts_with(['{', '"']) { json(text) } else { Ok(json!(text).to_string()) }
}

pub async fn run(db: &Database, args: Args) -> anyhow::Result<ExitCode> {
    let prompt = args.prompt.map(keyboard::text_of).transpose()?;
    let task = Task { prompt, input: args.input, output_schema: args.output_schema, attach: args.attach };
    let agent = args.spawn.uncommitted(db, &args.definition, task).await?;
    let mut interrupts = interrupt::listen()?;
    db.script("COMMIT").await?;
    if args.detach {
        args.output.print(json!({"agent_id": agent}), agent);
        return Ok(ExitCode::SUCCESS);
    }

    let (started, id) = (Instant::now(), format::short(agent));
    if !args.quiet {
        Style::Dim.eprint(format!("Agent {id} has the task. Ctrl-C cancels it."));
    }
    let feed = (!args.quiet).then(|| Feed::new(agent, true));
    let watch = Follower::new(agent).until_done(db, feed);
    let (outcome, exit_code) = interrupt::watch_or_cancel(db, agent, watch, &mut interrupts).await?;
    let took = format::duration(started.elapsed().as_secs_f64());
    let summary = format!(" after {took}, for {}", format::usd(outcome.cost_usd));
    outcome::report(&outcome, Some(summary).filter(|_| !args.quiet), args.output);
    Ok(exit_code)
}
