//! `pg-agents review cluster`: runs clusterers until each new finding is in a cluster.

use anyhow::bail;
use client::database::Database;
use client::format::{count, parse_usd, short};
use client::terminal::Stream;
use pg::params;
use rust_decimal::Decimal;
use uuid::Uuid;

use super::snapshots::SPLITS;
use super::{findings, progress};
use crate::commands::interrupt;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Only this split [default: train and valid]
    #[arg(long, value_parser = SPLITS)]
    split: Option<String>,
    /// Only this snapshot
    #[arg(long, value_name = "SLUG")]
    snapshot: Option<String>,
    /// The clusterer: a definition's name or hash
    #[arg(long, default_value = "review_clusterer")]
    definition: String,
    /// Its model [default: its definition's]
    #[arg(long)]
    model: Option<String>,
    /// For each clusterer, which takes up to 100 findings [default: its definition's, 1]
    #[arg(long, value_name = "USD", value_parser = parse_usd)]
    budget: Option<Decimal>,
}

pub async fn run(db: &Database, args: Args) -> anyhow::Result<()> {
    let Args { split, snapshot, definition, model, budget } = args;
    let start = "SELECT ARRAY(SELECT review.cluster_findings($1, $2, $3, $4, $5))";
    let mut interrupts = interrupt::listen()?;
    loop {
        let clusterers: Vec<Uuid> =
            db.value(start, params![split, snapshot, definition, model, budget]).await?;
        if clusterers.is_empty() {
            break;
        }
        let started = count(i64::try_from(clusterers.len())?, "clusterer");
        Stream::Err.say(format!("Started {started}. Ctrl-C cancels."));
        tokio::select! {
            outcome = wait(db, &clusterers) => outcome?,
            _ = interrupts.recv() => {
                for clusterer in &clusterers {
                    interrupt::cancel(db, *clusterer, &mut interrupts).await?;
                }
                bail!("cancelled. The clusters so far are kept.")
            }
        }
    }
    if findings::print_clusters(db, split.as_deref(), snapshot.as_deref()).await? == 0 {
        Stream::Out
            .say("There is no cluster: each graded report matches a known issue, or is being clustered.");
    }
    Ok(())
}

async fn wait(db: &Database, clusterers: &[Uuid]) -> anyhow::Result<()> {
    progress::warn_if_no_worker(db).await?;
    let is_at_work =
        "SELECT EXISTS (SELECT FROM review.cluster_members WHERE clusterer_id = $1 AND cluster_id IS NULL)";
    for &clusterer in clusterers {
        while db.value::<bool>(is_at_work, params![clusterer]).await? {
            tokio::time::sleep(progress::PAUSE).await;
        }
        let outcome = db.outcome(clusterer).await?;
        if outcome.result().is_null() {
            bail!("the clusterer {} gave no clusters: {}", short(clusterer), outcome.reason());
        }
    }
    Ok(())
}
