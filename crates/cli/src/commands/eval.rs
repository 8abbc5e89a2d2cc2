//! `eval`: runs definitions on an eval's examples, then shows its leaderboard and compares them.

use std::process::ExitCode;

use anyhow::Context;
use client::database::{Database, Row, json_array};
use client::format::{count, excerpt, parse_usd};
use client::leaderboard::{self, Comparison, EVAL_SCORES, Score, points};
use client::progress::{PROGRESS, Progress};
use client::table;
use client::table::Column::{Number, Text};
use client::terminal::{Stream, Style, print_json};
use pg::params;
use rust_decimal::Decimal;
use serde::Deserialize;
use uuid::Uuid;

use super::bar::Bar;
use super::follow::Follower;
use super::interrupt;
use super::output::Output;
use super::warnings::Warnings;

const EVALS: &str = "SELECT e.id, e.name, e.relation, (SELECT count(*) FROM agents.eval_examples x WHERE x.eval_id = e.id) AS examples
    FROM agents.evals e WHERE $1 IS NULL OR $1 IN (e.name, e.id::text)
    ORDER BY e.name, e.user_id NULLS FIRST, e.owner <> current_user";
/// Both take the eval, two hashes, the split and two models.
const COMPARISON: &str = "SELECT $2 AS a, $3 AS b, $5 AS model_a, $6 AS model_b, c.*
    FROM agents.compare_definitions($1::text, $2, $3, $4, $5, $6) c";
const DIFFERENCES: &str = "SELECT d.input::text, coalesce(d.result_a::text, d.feedback_a, '') AS a, coalesce(d.result_b::text, d.feedback_b, '') AS b,
        d.score_a, d.score_b
    FROM agents.eval_differences($1::text, $2, $3, $4, $5, $6) d LIMIT 10";

#[derive(clap::Args)]
#[command(
    after_help = "Exit codes: 0 each example has a score, 1 the command failed, 2 bad usage, 3 some have none, 130 Ctrl-C"
)]
pub struct Args {
    /// An eval that create_eval made. With none, they are listed
    name: Option<String>,
    /// The definitions to run. Each is compared with the first. With none, the scores so far are shown
    definitions: Vec<String>,
    /// Run each definition on this model (repeats) [default: its own]
    #[arg(short, long = "model", value_name = "MODEL", requires = "definitions")]
    models: Vec<String>,
    /// The split to run, or the only one to show [default: valid; all]
    #[arg(long)]
    split: Option<String>,
    /// Runs of each example
    #[arg(long, default_value_t = 1, requires = "definitions")]
    repeats: i32,
    /// For each definition and model [default: 1]
    #[arg(short, long, value_name = "USD", value_parser = parse_usd, requires = "definitions")]
    budget: Option<Decimal>,
    #[command(flatten)]
    output: Output,
}

#[derive(Deserialize)]
struct Eval {
    id: Uuid,
    name: String,
    relation: String,
    examples: u64,
}

#[derive(Deserialize)]
struct Run {
    batch_id: Uuid,
    definition_id: String,
    model: Option<String>,
    bought: i64,
}

#[derive(Deserialize)]
struct Difference {
    input: String,
    a: String,
    b: String,
    score_a: f64,
    score_b: f64,
}

pub async fn run(db: &Database, args: Args) -> anyhow::Result<ExitCode> {
    let evals = db.rows::<Eval>(EVALS, params![args.name]).await?;
    let Some(name) = &args.name else {
        args.output
            .list(&evals, Some("There is no eval. create_eval makes one from a table."), || list(&evals));
        return Ok(ExitCode::SUCCESS);
    };
    let missing = || format!("there is no eval \"{}\". `pg-agents eval` lists them.", excerpt(name, 100));
    let eval = evals.first().with_context(missing)?.id;
    let split = args.split.as_deref().or(args.definitions.first().map(|_| "valid"));
    let split = split.map(|split| split.trim().to_lowercase());

    let runs = start(db, eval, &args, split.as_deref()).await?;
    if !commit_and_follow(db, &runs).await? {
        return Ok(ExitCode::from(interrupt::INTERRUPTED));
    }
    let mut scores = db.rows::<Score>(EVAL_SCORES, params![eval]).await?;
    scores.retain(|score| split.as_ref().is_none_or(|split| *split == score.split));
    let score_of = |run: &Row<Run>| {
        scores.iter().find(|it| {
            (&it.definition_id, &it.model) == (&run.definition_id, &run.model) && it.score.is_some()
        })
    };
    let scored: Vec<_> = runs.iter().filter_map(score_of).collect();
    report(db, eval, &scores, &scored, args.output).await?;
    let is_whole =
        scored.len() == runs.len() && scored.iter().all(|it| it.missing == 0 && it.error.is_none());
    Ok(ExitCode::from(if is_whole { 0 } else { 3 }))
}

fn list(evals: &[Row<Eval>]) {
    let row = |eval: &Row<Eval>| {
        [Style::Normal.of(&eval.name), Style::Normal.of(eval.examples), Style::Normal.of(&eval.relation)]
    };
    table::print([Text("NAME"), Number("EXAMPLES"), Text("TABLE")], evals.iter().map(row));
}

/// Leaves its transaction open. So a mistake in any definition or model starts nothing.
async fn start(db: &Database, eval: Uuid, args: &Args, split: Option<&str>) -> anyhow::Result<Vec<Row<Run>>> {
    let mut models: Vec<_> = args.models.iter().map(|model| Some(model.as_str())).collect();
    if models.is_empty() {
        models.push(None);
    }
    let mut runs = Vec::new();
    db.script("BEGIN").await?;
    for definition in &args.definitions {
        for model in &models {
            let start = "SELECT agents.run_eval($1::text, $2, $3, $4, $5, $6)";
            let batch: Uuid =
                db.value(start, params![eval, *definition, *model, split, args.repeats, args.budget]).await?;
            runs.push(db.row("SELECT * FROM agents.eval_runs WHERE batch_id = $1", params![batch]).await?);
        }
    }
    Ok(runs)
}

/// Returns false if Ctrl-C cancelled the runs.
async fn commit_and_follow(db: &Database, runs: &[Row<Run>]) -> anyhow::Result<bool> {
    let mut interrupts = interrupt::listen()?;
    db.script("COMMIT").await?;
    tokio::select! {
        followed = follow(db, runs) => followed.map(|()| true),
        _ = interrupts.recv() => {
            for run in runs {
                interrupt::cancel(db, run.batch_id, &mut interrupts).await?;
            }
            Stream::Err.say("Cancelled. The results so far are kept, and the same command buys only the rest.");
            Ok(false)
        }
    }
}

async fn follow(db: &Database, runs: &[Row<Run>]) -> anyhow::Result<()> {
    for Run { batch_id, definition_id, model, bought } in runs.iter().map(|run| &run.value) {
        let model = excerpt(model.as_deref().unwrap_or("no model"), 100);
        Stream::Err.say(format!(
            "{definition_id:.8} on {model}: {} in the batch {batch_id}",
            count(*bought, "new run")
        ));
        let (mut follower, mut bar) = (Follower::new(*batch_id), Bar::default());
        while !db.outcome(*batch_id).await?.is_final() {
            follower.announce_requests(db).await?;
            db.rows::<Progress>(PROGRESS, params![*batch_id])
                .await?
                .iter()
                .for_each(|progress| bar.show(progress));
            follower.pause(db).await?;
        }
        Warnings::all(*batch_id).print_new(db).await?;
    }
    Ok(())
}

/// `scored` are the rows of what was just run.
async fn report(
    db: &Database,
    eval: Uuid,
    scores: &[Row<Score>],
    scored: &[&Row<Score>],
    output: Output,
) -> anyhow::Result<()> {
    if !output.json {
        print_leaderboard(scores);
    }
    let mut comparisons = Vec::new();
    for b in scored.iter().skip(1) {
        let a = scored[0];
        let pair = params![eval, a.definition_id, b.definition_id, a.split, a.model, b.model];
        let comparison = db.row::<Comparison>(COMPARISON, pair).await?;
        if !output.json {
            print_comparison(a, b, &comparison, &db.rows(DIFFERENCES, pair).await?);
        }
        comparisons.push(comparison);
    }
    if output.json {
        print_json(&format!(
            r#"{{"scores": {}, "comparisons": {}}}"#,
            json_array(scores),
            json_array(&comparisons)
        ));
    }
    Ok(())
}

fn print_leaderboard(scores: &[Row<Score>]) {
    if scores.is_empty() {
        return Stream::Out.say("Nothing has been scored yet. Name a definition to run.");
    }
    leaderboard::print_table("Score", scores);
    if scores.len() > 1 {
        leaderboard::print_plots("Score", scores);
    }
}

fn print_comparison(a: &Score, b: &Score, comparison: &Comparison, differences: &[Row<Difference>]) {
    let label = |score: &Score| match &score.model {
        Some(model) if a.model != b.model => {
            format!("{} on {}", excerpt(score.name(), 30), excerpt(model, 30))
        }
        _ => excerpt(score.name(), 30),
    };
    let (a, b, Comparison { examples, difference, better, worse, .. }) = (label(a), label(b), comparison);
    Stream::Out.say(format!(
        "\nCompared with {a}, {b} is {}: {} points (95% interval {}). Of {examples} examples it wins {better} and loses {worse}.",
        comparison.verdict(),
        points(difference.unwrap_or_default()),
        comparison.interval().as_deref().unwrap_or("unknown"),
    ));
    if !differences.is_empty() {
        let cell = |result: &str, is_better: bool| {
            (if is_better { Style::Green } else { Style::Red }).of(excerpt(result, 40))
        };
        let row = |it: &Row<Difference>| {
            [
                Style::Normal.of(points(it.score_b - it.score_a)),
                cell(&it.a, it.score_a > it.score_b),
                cell(&it.b, it.score_b > it.score_a),
                Style::Normal.of(excerpt(&it.input, 80)),
            ]
        };
        table::print([Number("POINTS"), Text(&a), Text(&b), Text("INPUT")], differences.iter().map(row));
    }
}
