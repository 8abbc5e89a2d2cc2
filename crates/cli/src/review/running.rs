//! `pg-agents review run`, `search` and `optimize`: start the agents, follow them, and show the results.

use anyhow::{bail, ensure};
use client::database::Database;
use client::format::parse_usd;
use client::terminal::Stream;
use pg::params;
use rust_decimal::Decimal;
use uuid::Uuid;

use super::snapshots::SPLITS;
use super::{progress, report};
use crate::commands::optimize as searching;

#[derive(Debug, clap::Args)]
pub struct RunArgs {
    /// The critic: a definition's name or hash
    #[arg(long, default_value = "review_critic")]
    definition: String,
    /// Only this split [default: train and valid]
    #[arg(long, value_parser = SPLITS)]
    split: Option<String>,
    /// Only this snapshot
    #[arg(long, value_name = "SLUG")]
    snapshot: Option<String>,
    /// Only this file of the snapshot (repeats)
    #[arg(long = "file", value_name = "PATH", requires = "snapshot")]
    files: Vec<String>,
    /// Run on each file set from which a known issue can be found, and not on whole snapshots
    #[arg(long, conflicts_with = "files")]
    scopes: bool,
    /// Runs of each example
    #[arg(long, default_value_t = 1)]
    repeats: i32,
    /// The critic's model [default: its definition's]
    #[arg(long)]
    model: Option<String>,
    /// For all the critics together [default: 1 for each]
    #[arg(long, value_name = "USD", value_parser = parse_usd)]
    budget: Option<Decimal>,
    #[command(flatten)]
    graders: Graders,
}

/// What `search` and `optimize` share.
#[derive(Debug, clap::Args)]
struct Goal {
    /// Anything that it should know or try
    advice: Option<String>,
    /// The critic to start from
    #[arg(long, value_name = "DEFINITION", default_value = "review_critic")]
    critic: String,
    /// Give the best critic this name
    #[arg(long, value_name = "NAME")]
    save_as: Option<String>,
}

#[derive(Debug, clap::Args)]
pub struct SearchArgs {
    #[command(flatten)]
    goal: Goal,
    /// The most runs of a critic and proposals, together
    #[arg(long, value_name = "COUNT", default_value_t = 100)]
    max_calls: i32,
    /// For the proposer and the critics together [default: 10]
    #[arg(long, value_name = "USD", value_parser = parse_usd)]
    budget: Option<Decimal>,
    /// The proposer's model [default: the critics']
    #[arg(long)]
    model: Option<String>,
    /// The model of every critic [default: its definition's]
    #[arg(long, value_name = "MODEL")]
    critic_model: Option<String>,
    #[command(flatten)]
    graders: Graders,
}

#[derive(Debug, clap::Args)]
pub struct OptimizeArgs {
    #[command(flatten)]
    goal: Goal,
    /// For the optimizer and its critics together [default: its definition's, 10]
    #[arg(long, value_name = "USD", value_parser = parse_usd)]
    budget: Option<Decimal>,
    /// The optimizer's model [default: its definition's]
    #[arg(long)]
    model: Option<String>,
    /// The model of every critic [default: the optimizer's choice]
    #[arg(long, value_name = "MODEL")]
    critic_model: Option<String>,
    /// How many critics it may run on the valid split
    #[arg(long, value_name = "COUNT", default_value_t = 100)]
    valid_runs: i32,
    /// The optimizer's own definition
    #[arg(long, value_name = "DEFINITION", default_value = "review_optimizer")]
    optimizer: String,
    #[command(flatten)]
    graders: Graders,
}

/// A snapshot's daemon keeps each of these until it is given again.
#[derive(Debug, clap::Args)]
struct Graders {
    /// The graders' definition [default: review_grader]
    #[arg(long, value_name = "DEFINITION")]
    grader: Option<String>,
    /// The graders' model [default: their definition's]
    #[arg(long, value_name = "MODEL")]
    grader_model: Option<String>,
    /// For each snapshot's grader, a day [default: 5]
    #[arg(long, value_name = "USD", value_parser = parse_usd)]
    grader_budget: Option<Decimal>,
}

impl Graders {
    /// Opens the transaction in which the rest is started, so that a mistake in a flag starts nothing.
    async fn begin(&self, db: &Database, split: Option<&str>, snapshot: Option<&str>) -> anyhow::Result<()> {
        db.script("BEGIN").await?;
        let start = "SELECT review.start_graders($1, $2, $3, $4, $5)";
        let Graders { grader, grader_model, grader_budget } = self;
        db.execute(start, params![split, snapshot, *grader, *grader_model, *grader_budget]).await
    }
}

pub async fn evaluate(db: &Database, args: RunArgs) -> anyhow::Result<()> {
    let RunArgs { definition, split, snapshot, files, scopes, repeats, model, budget, graders } = args;
    graders.begin(db, split.as_deref(), snapshot.as_deref()).await?;
    let files = (!files.is_empty()).then(|| files.iter().map(String::as_str).collect::<Vec<_>>());
    let batch: Uuid = if scopes {
        let start = "SELECT review.evaluate_scopes($1, $2, $3, $4, $5, $6)";
        db.value(start, params![definition, split, snapshot, repeats, model, budget]).await?
    } else {
        let start = "SELECT review.evaluate($1, $2, $3, $4, $5, $6, $7)";
        db.value(start, params![definition, split, snapshot, files, repeats, model, budget]).await?
    };
    let graded = progress::start_and_follow(db, "batch", batch).await?;
    report::print_leaderboard_of(db, batch).await?;
    ensure!(graded > 0, "no critic finished. `pg-agents show ID` tells more of each.");
    Ok(())
}

pub async fn search(db: &Database, args: SearchArgs) -> anyhow::Result<()> {
    let SearchArgs {
        goal: Goal { advice, critic, save_as },
        max_calls,
        budget,
        model,
        critic_model,
        graders,
    } = args;
    searching::check_name(db, save_as.as_deref()).await?;
    graders.begin(db, None, None).await?;
    let start = "SELECT review.search($1, $2, $3, $4, $5, $6)";
    let id: Uuid = db.value(start, params![critic, max_calls, budget, model, critic_model, advice]).await?;
    searching::follow(db, id).await?;
    finish(db, "search", id, save_as.as_deref()).await
}

pub async fn optimize(db: &Database, args: OptimizeArgs) -> anyhow::Result<()> {
    let OptimizeArgs {
        goal: Goal { advice, critic, save_as },
        budget,
        model,
        critic_model,
        valid_runs,
        optimizer,
        graders,
    } = args;
    searching::check_name(db, save_as.as_deref()).await?;
    graders.begin(db, None, None).await?;
    let start = "SELECT review.optimize($1, $2, $3, $4, $5, $6, $7)";
    let id: Uuid =
        db.value(start, params![critic, budget, model, critic_model, advice, valid_runs, optimizer]).await?;
    progress::start_and_follow(db, "optimizer", id).await?;
    finish(db, "optimizer", id, save_as.as_deref()).await
}

/// Shows the critics that were tried, and the one that was chosen.
async fn finish(db: &Database, what: &str, id: Uuid, save_as: Option<&str>) -> anyhow::Result<()> {
    report::print_leaderboard_of(db, id).await?;
    let outcome = db.outcome(id).await?.value;
    let (status, final_result, error) = (outcome.status, outcome.result(), outcome.error);
    let Some(best) = final_result["definition"].as_str() else {
        bail!("the {what} chose no critic, and is {status}: {}", error.unwrap_or_default());
    };
    Stream::Out.say(format!("\nThe best critic is {best}."));
    if let Some(notes) = final_result["notes_md"].as_str() {
        Stream::Out.say(notes);
    }
    if let Some(name) = save_as {
        searching::save_as(db, name, best).await?;
    }
    let name = save_as.unwrap_or(best);
    Stream::Out.say(format!(
        "To score it on held-out examples: pg-agents review run --split test --definition {name}"
    ));
    Ok(())
}
