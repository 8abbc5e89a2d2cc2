//! `run`: spawns an agent, shows its steps, and prints its result.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use client::database::{Database, Row};
use client::format;
use client::rows::Outcome;
use client::terminal::{Stream, Style};
use client::volumes::DEFAULT_MAX_MB;
use pg::params;
use rust_decimal::Decimal;
use serde::de::IgnoredAny;
use serde_json::json;
use uuid::Uuid;

use super::attach::Attach;
use super::feed::Feed;
use super::follow::Follower;
use super::keyboard::{self, INTERRUPTED};
use super::mount::{self, Mount};
use super::outcome;
use super::output::Output;
use super::volume::upload::{self, Upload};
use super::warnings::Warnings;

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

/// The options for a new agent, in `run` and `chat`.
#[derive(clap::Args)]
#[group(id = "spawn")]
pub struct Spawn {
    /// A name to find it by
    #[arg(long)]
    name: Option<String>,
    /// The model of its runs [default: the definition's, or the default model]
    #[arg(short, long)]
    model: Option<String>,
    /// The most that it and its descendants may spend [default: the definition's, or 1.00]
    #[arg(short, long, value_name = "USD", alias = "budget-usd", value_parser = format::parse_usd)]
    budget: Option<Decimal>,
    /// How long one run may take; 0 is no limit [default: the definition's]
    #[arg(long, value_name = "SECONDS", alias = "timeout-seconds")]
    timeout: Option<i32>,
    /// Show its replies while they are written [default: as its definition says]
    #[arg(long)]
    stream: bool,
    /// Give it a copy of a folder, at PATH or /workspace/NAME, read-only unless :rw follows (repeats)
    #[arg(long, value_name = "FOLDER[:PATH][:rw]", value_parser = Mount::parse)]
    mount: Vec<Mount>,
    /// The most that each copy may hold
    #[arg(long, value_name = "MB", default_value_t = DEFAULT_MAX_MB, value_parser = upload::max_mb())]
    mount_max_mb: u16,
    /// Copy this path of a mounted folder even if git ignores it or it holds secrets; . is everything (repeats)
    #[arg(long, value_name = "PATH", value_parser = upload::inner_path, requires = "mount")]
    mount_include: Vec<PathBuf>,
}

#[derive(Default)]
pub struct Task {
    prompt: Option<String>,
    input: Option<String>,
    output_schema: Option<String>,
    attach: Attach,
}

fn json(text: &str) -> anyhow::Result<String> {
    serde_json::from_str::<IgnoredAny>(text).map_err(|error| anyhow::anyhow!("it is not JSON: {error}"))?;
    Ok(text.to_owned())
}

fn schema(text: &str) -> anyhow::Result<String> {
    if text.trim_start().starts_with(['{', '"']) { json(text) } else { Ok(json!(text).to_string()) }
}

impl Spawn {
    /// Makes the volumes and the agent in a transaction that the caller commits, so that Ctrl-C leaves neither.
    pub async fn uncommitted(&self, db: &Database, definition: &str, task: Task) -> anyhow::Result<Uuid> {
        db.script("BEGIN").await?;
        let upload =
            Upload { max_mb: self.mount_max_mb, included: &self.mount_include, flag_prefix: "--mount-" };
        let volumes = mount::upload(db, &self.mount, upload).await?;
        let sql =
            "SELECT agents.spawn_agent($1, $2, $3::jsonb, $4, $5::jsonb, $6::numeric, $7, $8, options => $9)";
        let Task { prompt, input, output_schema, attach } = task;
        let mut options = json!({"resources": volumes, "attachments": attach.upload(db).await?});
        let budget = self.budget.map(|usd| usd.to_string());
        if self.stream {
            options["stream"] = true.into();
        }
        let Spawn { model, timeout, name, .. } = self;
        let params =
            params![prompt, definition, input, *model, output_schema, budget, *timeout, *name, options];
        db.value(sql, params).await
    }
}

pub async fn run(db: &Database, args: Args) -> anyhow::Result<ExitCode> {
    let prompt = args.prompt.map(keyboard::text_of).transpose()?;
    let task = Task { prompt, input: args.input, output_schema: args.output_schema, attach: args.attach };
    let agent = args.spawn.uncommitted(db, &args.definition, task).await?;
    let mut interrupts = keyboard::interrupts()?;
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
    let (outcome, exit_code) = watch_or_cancel(db, agent, watch, &mut interrupts).await?;
    let took = format::duration(started.elapsed().as_secs_f64());
    let summary = format!(" after {took}, for {}", format::usd(outcome.cost_usd));
    outcome::report(&outcome, Some(summary).filter(|_| !args.quiet), args.output);
    Ok(exit_code)
}

/// Waits for `watch`, or cancels the agent at a Ctrl-C. Then prints its warnings.
pub async fn watch_or_cancel(
    db: &Database,
    agent: Uuid,
    watch: impl Future<Output = anyhow::Result<Row<Outcome>>>,
    interrupts: &mut tokio::signal::unix::Signal,
) -> anyhow::Result<(Row<Outcome>, ExitCode)> {
    let ended = tokio::select! {
        outcome = watch => {
            let outcome = outcome?;
            let exit_code = outcome::exit_code(&outcome);
            (outcome, exit_code)
        }
        _ = interrupts.recv() => {
            cancel(db, agent, interrupts).await?;
            (db.outcome(agent).await?, INTERRUPTED.into())
        }
    };
    Warnings::all(agent).print_new(db).await?;
    Ok(ended)
}

/// After a Ctrl-C. A second one gives up on a server that does not answer.
pub async fn cancel(
    db: &Database,
    agent: Uuid,
    interrupts: &mut tokio::signal::unix::Signal,
) -> anyhow::Result<()> {
    Stream::Err.say("");
    tokio::select! {
        cancelled = db.cancel(agent) => cancelled,
        _ = interrupts.recv() => anyhow::bail!("it may still be running; stop it with `pg-agents cancel {agent}`"),
    }
}
