//! Follows the critiques under a batch or an optimizer, with a line for each one that ends.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::bail;
use client::database::Database;
use client::format::{excerpt, short, usd};
use client::terminal::Stream;
use pg::params;
use rust_decimal::Decimal;
use uuid::Uuid;

use crate::commands::follow::NO_WORKER;
use crate::commands::interrupt;

pub const PAUSE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq, serde::Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
enum CritiqueStatus {
    Running,
    Grading,
    Graded,
    Failed,
    Cancelled,
    Outdated,
}

#[derive(serde::Deserialize)]
struct Critique {
    critique_id: Uuid,
    snapshot: String,
    files: Option<Vec<String>>,
    definition: String,
    status: CritiqueStatus,
    error: Option<String>,
    credit: f64,
    occurrences: u64,
    cost_usd: Decimal,
    /// Why its snapshot's grading has stalled.
    stall: Option<String>,
}

impl Critique {
    fn example(&self) -> String {
        match &self.files {
            Some(files) => format!("{} ({})", self.snapshot, files.join(", ")),
            None => self.snapshot.clone(),
        }
    }

    fn outcome(&self) -> String {
        match (self.status, &self.error) {
            (CritiqueStatus::Graded, _) => format!("found {:.2} of {}", self.credit, self.occurrences),
            (status, Some(error)) => {
                format!("{status} ({}): {}", short(self.critique_id), excerpt(error, 200))
            }
            (status, None) => status.to_string(),
        }
    }
}

/// Commits the spawn, and returns how many were graded. From the commit on, Ctrl-C cancels the tree.
pub async fn start_and_follow(db: &Database, what: &str, parent: Uuid) -> anyhow::Result<usize> {
    let mut interrupts = interrupt::listen()?;
    db.script("COMMIT").await?;
    Stream::Err.say(format!("Started the {what} {parent}. Ctrl-C cancels it."));
    tokio::select! {
        graded = follow(db, parent) => graded,
        _ = interrupts.recv() => {
            interrupt::cancel(db, parent, &mut interrupts).await?;
            bail!("cancelled. `pg-agents resume {parent}` continues from here.")
        }
    }
}

pub async fn warn_if_no_worker(db: &Database) -> anyhow::Result<()> {
    if db.live_workers().await? == 0 {
        Stream::Err.say(NO_WORKER);
    }
    Ok(())
}

async fn follow(db: &Database, parent: Uuid) -> anyhow::Result<usize> {
    warn_if_no_worker(db).await?;
    let is_working = "SELECT status IN ('pending', 'running', 'waiting') FROM agents.get_status($1)";
    // Those that have ended are left out, since scoring them again would slow each poll.
    let unfinished = "SELECT c.*, CASE WHEN c.status = 'grading' THEN (
                    SELECT s.error FROM review.stalled_grading s WHERE (s.owner, s.snapshot) = (c.owner, c.snapshot)) END AS stall
                FROM review.critique_scores c WHERE c.parent_id = $1 AND c.critique_id <> ALL ($2) ORDER BY c.created_at";
    let (mut ended, mut graded) = (HashSet::new(), 0);
    loop {
        // Asked first, so that no critique can start between the two answers and be missed.
        let may_start_more: bool = db.value(is_working, params![parent]).await?;
        let known: Vec<Uuid> = ended.iter().copied().collect();
        let critiques = db.rows::<Critique>(unfinished, params![parent, known]).await?;
        let total = ended.len() + critiques.len();
        let (open, over): (Vec<_>, Vec<_>) = critiques
            .iter()
            .partition(|it| matches!(it.status, CritiqueStatus::Running | CritiqueStatus::Grading));
        for critique in over {
            ended.insert(critique.critique_id);
            graded += usize::from(critique.status == CritiqueStatus::Graded);
            let (definition, example) =
                (excerpt(&critique.definition, 40), excerpt(&critique.example(), 120));
            let (count, cost) = (ended.len(), usd(critique.cost_usd));
            Stream::Err
                .say(format!("[{count}/{total}] {definition} on {example}, {cost}: {}", critique.outcome()));
        }
        if !may_start_more && open.iter().all(|it| it.stall.is_some()) {
            let Some(Critique { snapshot, stall: Some(stall), .. }) = open.first().map(|it| &it.value) else {
                return Ok(graded);
            };
            bail!(
                "the grading of {snapshot} has stalled: {stall}\n\
                 The critiques are kept, and `pg-agents review report` scores them once they are graded."
            );
        }
        tokio::time::sleep(PAUSE).await;
    }
}
