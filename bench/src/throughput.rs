//! Agents of each shape, enqueued and finished, in turn with awa's jobs and DBOS's workflows.

use crate::Size;
use crate::awa::Awa;
use crate::dbos::{TunedDbos, Workflow};
use crate::figure::Target::{AtLeast, AtMost};
use crate::figure::{Figure, Findings, median};
use crate::floor::{COMMITS_AN_AGENT, Floor};
use crate::shapes::{Batches, Lap, Shape};

fn rounds(size: Size) -> usize {
    size.pick(3, 1)
}

fn rate(shape: Shape, ours: &Lap, peer: &str, rates: &[f64], target: f64) -> Figure {
    let name = format!("{} (a second)", shape.name());
    Figure::new(&name, ours.rate, (peer, median(rates.to_vec())), AtLeast(target))
}

pub async fn one_call(size: Size) -> Findings {
    let shape = Shape::OneCall;
    let (mut batches, mut singly) =
        (Batches::of(shape, size).await, Batches::of(Shape::SpawnedSingly, size).await);
    let floor = Floor::of(&batches.rig.db, size).await;
    let (awa, dbos) = (Awa::tuned(size).await, TunedDbos::new(Workflow::OneCall, size).await);
    let (mut jobs, mut workflows) = (Vec::new(), Vec::new());
    for _ in 0..rounds(size) {
        batches.run().await;
        jobs.push(awa.rate().await);
        singly.run().await;
        workflows.push(dbos.rate().await);
    }
    let ours = batches.medians().await;
    let figures = vec![
        rate(shape, &ours, "awa", &jobs, 2.0).with_floor(floor.commits_a_second / COMMITS_AN_AGENT),
        rate(Shape::SpawnedSingly, &singly.medians().await, "DBOS", &workflows, 5.0),
        Figure::new("A one-call agent's WAL (KB)", ours.wal_kb, ("the limit", 4.5), AtMost(1.0)),
        Figure::new("A one-call agent's tables (KB)", ours.tables_kb, ("the limit", 2.75), AtMost(1.0)),
    ];
    Findings { figures, notes: vec![ours.note(shape), awa.note, dbos.note, floor.note()] }
}

pub async fn against_awa(shape: Shape, target: f64, size: Size) -> Findings {
    let (mut batches, awa, mut jobs) = (Batches::of(shape, size).await, Awa::tuned(size).await, Vec::new());
    for _ in 0..rounds(size) {
        batches.run().await;
        jobs.push(awa.rate().await);
    }
    let ours = batches.medians().await;
    Findings {
        figures: vec![rate(shape, &ours, "awa", &jobs, target)],
        notes: vec![ours.note(shape), awa.note],
    }
}

/// Both kinds of step, against workflows with two calls and a transaction.
pub async fn one_step(size: Size) -> Findings {
    let dbos = TunedDbos::new(Workflow::OneStep, size).await;
    let (mut sides, mut workflows) = (Vec::new(), Vec::new());
    for shape in [Shape::SqlStep, Shape::FunctionStep] {
        sides.push((shape, Batches::of(shape, size).await));
    }
    for _ in 0..rounds(size) {
        for (_, batches) in &mut sides {
            batches.run().await;
        }
        workflows.push(dbos.rate().await);
    }
    let mut findings = Findings { figures: Vec::new(), notes: vec![dbos.note] };
    for (shape, batches) in sides {
        let ours = batches.medians().await;
        findings.figures.push(rate(shape, &ours, "DBOS", &workflows, 2.0));
        findings.notes.push(ours.note(shape));
    }
    findings
}

/// Agents with `on_complete`, against the same agents without it.
pub async fn callbacks(size: Size) -> Findings {
    let shape = Shape::OnComplete;
    let (mut plain, mut kept) = (Batches::of(Shape::OneCall, size).await, Batches::of(shape, size).await);
    for _ in 0..rounds(size) {
        plain.run().await;
        kept.run().await;
    }
    let figure = rate(shape, &kept.medians().await, "without it", &[plain.medians().await.rate], 0.5);
    Findings { figures: vec![figure], notes: Vec::new() }
}
