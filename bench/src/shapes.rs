//! The shapes that a small job can have, and what a batch of each costs.

use std::time::Instant;

use pg_agents_tests::Worker;
use serde_json::json;

use crate::Size;
use crate::figure::{median, rounded};
use crate::model::{LOOK_UP, TYPED};
use crate::process::cpu_ms;
use crate::rig::{Rig, number, spawn_tickets, timed, until_none};
use crate::triggers;

const KEEP: &str = "
    CREATE TABLE kept (agent_id uuid PRIMARY KEY, answer text);
    CREATE FUNCTION keep(r agents.agent_result) RETURNS void LANGUAGE sql
    AS $$ INSERT INTO public.kept VALUES (r.agent_id, r.final_result ->> 'text') $$";

const READ_NOTE: &str = r#"
    CREATE FUNCTION public.read_note(n int) RETURNS text LANGUAGE sql STABLE
    AS $$ SELECT body FROM public.notes WHERE notes.n = read_note.n $$;
    SELECT define_tool('read_note', '{"function": "public.read_note", "description": "Reads a note."}')"#;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    OneCall,
    /// With a `spawn_agent` for each. The others use `spawn_agents`.
    SpawnedSingly,
    Typed,
    OnComplete,
    Triggered,
    SqlStep,
    FunctionStep,
}

/// One batch. All but the rate are for one agent.
pub struct Lap {
    pub rate: f64,
    pub spawning_ms: f64,
    pub worker_ms: f64,
    pub postgres_ms: f64,
    pub transaction_ids: f64,
    pub wal_kb: f64,
    pub tables_kb: f64,
}

/// Batches of one shape, on a server of their own.
pub struct Batches {
    pub rig: Rig,
    shape: Shape,
    size: Size,
    laps: Vec<Lap>,
}

impl Shape {
    pub fn name(self) -> &'static str {
        match self {
            Self::OneCall => "5,000 one-call agents",
            Self::SpawnedSingly => "5,000 one-call agents, a spawn each",
            Self::Typed => "5,000 typed agents",
            Self::OnComplete => "5,000 agents with on_complete",
            Self::Triggered => "5,000 rows written by a trigger",
            Self::SqlStep => "1,000 agents with one sql step",
            Self::FunctionStep => "1,000 agents with one function step",
        }
    }

    fn count(self) -> usize {
        if matches!(self, Self::SqlStep | Self::FunctionStep) { 1_000 } else { 5_000 }
    }

    async fn define(self, rig: &Rig) {
        let (script, definition) = match self {
            Self::OneCall | Self::SpawnedSingly | Self::Triggered => return,
            Self::Typed => {
                let properties = json!({"text": {"type": "string"}, "urgent": {"type": "boolean"}});
                let schema =
                    json!({"type": "object", "properties": properties, "required": ["text", "urgent"]});
                ("", json!({"output_schema": schema}))
            }
            Self::OnComplete => (KEEP, json!({"on_complete": "keep"})),
            Self::SqlStep => ("", json!({"tools": ["sql"]})),
            Self::FunctionStep => (READ_NOTE, json!({"tools": ["read_note"]})),
        };
        rig.owner.execute(script).await;
        rig.owner.define("shaped", definition).await;
    }

    /// The statement that starts `count` agents, after `before` others.
    async fn prepare(self, rig: &Rig, before: usize, count: usize) -> String {
        let (prompt, definition) = match self {
            Self::Triggered => return triggers::prepare_backfill(rig, &table_after(before), count).await,
            Self::SpawnedSingly => return spawn_tickets(before + 1, before + count),
            Self::OneCall => ("Ticket ", "basic"),
            Self::Typed => (TYPED, "shaped"),
            Self::OnComplete => ("Ticket ", "shaped"),
            Self::SqlStep | Self::FunctionStep => (LOOK_UP, "shaped"),
        };
        format!(
            "SELECT spawn_agents(array_agg('{prompt}' || {before} + n), '{definition}') FROM generate_series(1, {count}) n"
        )
    }
}

fn table_after(agents: usize) -> String {
    format!("tickets_{agents}")
}

impl Batches {
    pub async fn of(shape: Shape, size: Size) -> Self {
        let rig = Rig::start().await;
        shape.define(&rig).await;
        Self { rig, shape, size, laps: Vec::new() }
    }

    /// Runs one more batch on a new worker, after a few agents to warm up.
    pub async fn run(&mut self) {
        let (warm_up, count) = self.size.pick((100, self.shape.count()), (2, 10));
        let mut worker = self.rig.worker().start().await;
        self.lap(&worker, warm_up).await;
        let lap = self.lap(&worker, count).await;
        worker.stop().await;
        eprintln!("{}: {:.0} a second", self.shape.name(), lap.rate);
        self.laps.push(lap);
    }

    async fn lap(&self, worker: &Worker, count: usize) -> Lap {
        let (rig, before) = (&self.rig, self.rig.model.tally().answers);
        let start = self.shape.prepare(rig, before, count).await;
        let (pids, written) = ([worker.pid(), rig.postmaster().await], rig.writes().await);
        let (cpu, began) = (pids.map(cpu_ms), Instant::now());
        let spawning = timed(&rig.owner, &start).await;
        rig.drained(before + count).await;
        until_none(&rig.superuser, "SELECT 1 FROM agents_private.callbacks ORDER BY task_id").await;
        let rate = count as f64 / began.elapsed().as_secs_f64();
        let [worker_ms, postgres_ms] = [0, 1].map(|n| (cpu_ms(pids[n]) - cpu[n]) / count as f64);
        let [transaction_ids, wal_kb, tables_kb] = rig.writes_for_each(written, count).await;
        if self.shape == Shape::Triggered {
            triggers::assert_filled(rig, &table_after(before), before, count).await;
        }
        let spawning_ms = spawning * 1e3 / count as f64;
        Lap { rate, spawning_ms, worker_ms, postgres_ms, transaction_ids, wal_kb, tables_kb }
    }

    /// Checks the work of all the batches, and returns the median of each measure.
    pub async fn medians(&self) -> Lap {
        let count = self.rig.model.tally().answers;
        if self.shape != Shape::Triggered {
            self.rig.assert_done(count).await;
        }
        if self.shape == Shape::OnComplete {
            let kept = "SELECT count(*) FROM kept k JOIN agent_results r USING (agent_id)
                        WHERE k.answer = r.final_result ->> 'text'";
            assert_eq!(number(&self.rig.owner, kept).await, count as f64, "results that were kept");
        }
        let middle = |measure: fn(&Lap) -> f64| median(self.laps.iter().map(measure).collect());
        Lap {
            rate: middle(|lap| lap.rate),
            spawning_ms: middle(|lap| lap.spawning_ms),
            worker_ms: middle(|lap| lap.worker_ms),
            postgres_ms: middle(|lap| lap.postgres_ms),
            transaction_ids: middle(|lap| lap.transaction_ids),
            wal_kb: middle(|lap| lap.wal_kb),
            tables_kb: middle(|lap| lap.tables_kb),
        }
    }
}

impl Lap {
    pub fn note(&self, shape: Shape) -> String {
        let [worker, postgres, spawning, ids, wal, tables] = [
            self.worker_ms,
            self.postgres_ms,
            self.spawning_ms,
            self.transaction_ids,
            self.wal_kb,
            self.tables_kb,
        ]
        .map(rounded);
        format!(
            "Each of {} took {worker} ms of the worker's CPU and {postgres} ms of Postgres's, {spawning} ms to start, \
             {ids} transaction ids, {wal} KB of WAL and {tables} KB of tables.",
            shape.name()
        )
    }
}
