//! `optimize`: searches for better instructions on an eval, and prints each candidate as it is decided.

use std::process::ExitCode;

use client::database::{Database, Row};
use client::format::{self, excerpt, percent, usd};
use client::rows::Outcome;
use client::terminal::{Stream, Style, show_status};
use pg::params;
use rust_decimal::Decimal;
use serde::Deserialize;
use serde_json::{Value, json};
use uuid::Uuid;

use super::follow::Follower;
use super::interrupt;
use super::outcome;
use super::output::Output;

const SEARCH: &str = "SELECT * FROM agents.optimizations s WHERE s.agent_id = $1";
const DECIDED: &str = "SELECT * FROM agents.optimization_candidates c
    WHERE c.agent_id = $1 AND c.number > $2 AND c.calls IS NOT NULL ORDER BY c.number";

#[derive(clap::Args)]
#[command(
    after_help = "Exit codes: 0 the search ended, 1 the command failed, 2 bad usage, 3 the search failed, \
                        6 cancelled elsewhere, 130 Ctrl-C"
)]
pub struct Args {
    /// The eval, which needs the splits train and valid
    eval: String,
    /// The name or hash of the definition to start from
    definition: String,
    /// The most model calls that it may make, with the proposer's
    #[arg(long, value_name = "COUNT", default_value_t = 400)]
    max_calls: i32,
    /// The most that it may spend [default: 1.00]
    #[arg(short, long, value_name = "USD", alias = "budget-usd", value_parser = format::parse_usd)]
    budget: Option<Decimal>,
    /// The model that the candidates run on [default: the definition's, or the default model]
    #[arg(short, long)]
    model: Option<String>,
    /// The model that proposes instructions [default: the candidates']
    #[arg(long, value_name = "MODEL")]
    proposer_model: Option<String>,
    /// What the proposer should keep in mind
    #[arg(long, value_name = "TEXT")]
    advice: Option<String>,
    /// The most worked examples in a prompt [default: 32]
    #[arg(long, value_name = "COUNT")]
    max_examples: Option<u32>,
    /// Decides the order in which it takes the examples [default: 0]
    #[arg(long, value_name = "NUMBER")]
    seed: Option<i64>,
    /// Give the best definition this name
    #[arg(long, value_name = "NAME", conflicts_with = "detach")]
    save_as: Option<String>,
    /// Print the search's id, and leave it running
    #[arg(long)]
    detach: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(Deserialize)]
struct Search {
    calls: i32,
    max_calls: i32,
    cost_usd: Decimal,
    stopped_by: Option<String>,
    best_definition_id: String,
}

#[derive(Deserialize)]
struct Candidate {
    number: i32,
    parent: i32,
    change: String,
    state: String,
    worked_examples: i64,
    rival: Option<i32>,
    examples: Option<i64>,
    score: Option<f64>,
    rival_score: Option<f64>,
    has_led: bool,
    calls: i32,
    error: Option<String>,
}

impl Search {
    fn spent(&self) -> String {
        format!("{} of {} calls, {}", self.calls, self.max_calls, usd(self.cost_usd))
    }

    fn ending(&self) -> &'static str {
        match self.stopped_by.as_deref() {
            Some("budget") => ", when its budget ran out",
            Some("no_failures") => ", with no failure left on train",
            Some("no_proposals") => ", when no more proposals came",
            _ => "",
        }
    }
}

impl Candidate {
    fn print(&self) {
        let change = match self.change.as_str() {
            "examples" if self.worked_examples > 0 => format::count(self.worked_examples, "worked example"),
            "examples" => "worked examples".to_owned(),
            _ => "new instructions".to_owned(),
        };
        let race = self.rival.zip(self.examples).zip(self.score.zip(self.rival_score));
        let verdict = match (race, self.state.as_str()) {
            (Some(((rival, examples), (score, rival_score))), _) => format!(
                "{} against #{rival}'s {} on {}{}",
                percent(score),
                percent(rival_score),
                format::count(examples, "example"),
                if self.has_led { ", and takes the lead" } else { "" }
            ),
            (_, "rejected") => "no better on the failures that it was made from".to_owned(),
            (_, "unchanged") => "nothing new".to_owned(),
            (_, "failed") => {
                format!("the proposer failed: {}", excerpt(self.error.as_deref().unwrap_or_default(), 200))
            }
            (_, state) => state.to_owned(),
        };
        let style = if self.has_led { Style::Green } else { Style::Normal };
        Stream::Err.line(&[
            Style::Dim.of(format!("{:5} calls  ", self.calls)),
            style.of(format!("#{}, #{} with {change}: {verdict}", self.number, self.parent)),
        ]);
    }
}

/// Shows a search's progress until it ends. Ctrl-C cancels it. This commits the transaction that started it.
pub async fn follow(db: &Database, id: Uuid) -> anyhow::Result<(Row<Outcome>, ExitCode)> {
    let mut interrupts = interrupt::listen()?;
    db.script("COMMIT").await?;
    Style::Dim.eprint(format!("Agent {} searches. Ctrl-C cancels it.", format::short(id)));
    let watch = async {
        let (mut follower, mut printed) = (Follower::new(id), 0);
        loop {
            // Before the candidates, so that the last of them is not missed.
            let outcome = db.outcome(id).await?;
            for candidate in db.rows::<Candidate>(DECIDED, params![id, printed]).await? {
                candidate.print();
                printed = candidate.number;
            }
            if outcome.is_final() {
                return anyhow::Ok(outcome);
            }
            if Stream::Err.is_terminal() {
                show_status(&[Style::Dim.of(db.row::<Search>(SEARCH, params![id]).await?.spent())]);
            }
            follower.announce_requests(db).await?;
            follower.pause(db).await?;
        }
    };
    interrupt::watch_or_cancel(db, id, watch, &mut interrupts).await
}

/// Points a name at a definition that has only a hash.
pub async fn save_as(db: &Database, name: &str, definition: &str) -> anyhow::Result<()> {
    let save = "SELECT agents.define_agent($1, d.spec) FROM (
                    SELECT d.spec FROM agents.agent_definitions d WHERE $2 IN (d.id, d.name)
                    ORDER BY d.owner = current_user DESC NULLS LAST LIMIT 1) d";
    db.execute(save, params![name, definition]).await
}

/// Fails if `save_as` would refuse the name, so that a bad one is found before anything is spent.
pub async fn check_name(db: &Database, name: Option<&str>) -> anyhow::Result<()> {
    let Some(name) = name else { return Ok(()) };
    db.script("BEGIN").await?;
    save_as(db, name, "basic").await?;
    db.script("ROLLBACK").await
}

async fn start(db: &Database, args: &Args) -> anyhow::Result<Uuid> {
    let Args { eval, definition, max_calls, model, seed, max_examples, advice, proposer_model, .. } = args;
    let options: Value = json!({"seed": seed, "max_examples": max_examples, "advice": advice, "proposer_model": proposer_model});
    let sql = "SELECT agents.optimize_definition($1, $2, $3, $4, $5, pg_catalog.jsonb_strip_nulls($6))";
    db.value(sql, params![*eval, *definition, *max_calls, args.budget, *model, options]).await
}

pub async fn run(db: &Database, args: Args) -> anyhow::Result<ExitCode> {
    if args.detach {
        let id = start(db, &args).await?;
        args.output.print(json!({"agent_id": id}), id);
        return Ok(ExitCode::SUCCESS);
    }
    check_name(db, args.save_as.as_deref()).await?;
    db.script("BEGIN").await?;
    let id = start(db, &args).await?;
    let (outcome, exit_code) = follow(db, id).await?;
    let search = db.row::<Search>(SEARCH, params![id]).await?;
    let best = search.best_definition_id.as_str();
    if outcome.final_result.is_none() {
        outcome::report(&outcome, Some(format!(" after {}", search.spent())), args.output);
        Stream::Err.say(format!("  The best definition so far is {best}."));
        return Ok(exit_code);
    }

    Stream::Err.say(format!("It ended after {}{}.", search.spent(), search.ending()));
    let leaders = "SELECT count(*) FROM agents.optimization_candidates c WHERE c.agent_id = $1 AND c.has_led";
    let name = args.save_as.as_deref().unwrap_or(best);
    if db.value::<i64>(leaders, params![id]).await? == 1 {
        Stream::Err.say(format!("No candidate beat {}.", args.definition));
    } else {
        let Args { eval, definition, .. } = &args;
        Stream::Err.say(format!(
            "It was chosen on valid, so measure it on test: pg-agents eval {eval} {definition} {name} --split test"
        ));
    }
    args.output.print(json!({"agent_id": id, "definition": best, "calls": search.calls}), best);
    if let Some(name) = &args.save_as {
        save_as(db, name, best).await?;
    }
    Ok(exit_code)
}
