//! DBOS executors on a queue of workflows that each make one model call, or two with a transaction between them.

use std::cell::Cell;
use std::fmt;
use std::time::Instant;

use crate::Size;
use crate::model::{LOOK_UP, NOTES};
use crate::peer::{Database, Program, Trials};
use crate::process::cores;
use crate::rig::{Rig, number, timed, until_none};

#[derive(Clone, Copy)]
pub struct Tuning {
    pub processes: usize,
    /// For each process. With 0 there is no limit.
    pub concurrency: usize,
    pub poll_ms: u32,
}

impl fmt::Display for Tuning {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(
            out,
            "{} × {} workflows at once and a {} ms poll",
            self.processes, self.concurrency, self.poll_ms
        )
    }
}

pub struct Dbos<'a> {
    rig: &'a Rig,
    pub database: Database,
    _executors: Vec<Program>,
}

#[derive(Clone, Copy)]
pub enum Workflow {
    OneCall,
    OneStep,
}

impl Workflow {
    /// One statement, as ours is, which is DBOS's quickest way to enqueue.
    fn enqueue(self, count: usize) -> String {
        let (name, prompt) = match self {
            Self::OneCall => ("agent", "Ticket "),
            Self::OneStep => ("reader", LOOK_UP),
        };
        format!(
            "SELECT count(dbos.enqueue_workflow('{name}', 'agents', ARRAY[to_json('{prompt}' || n)]))
             FROM generate_series(1, {count}) n"
        )
    }
}

pub fn enqueue(count: usize) -> String {
    Workflow::OneCall.enqueue(count)
}

impl<'a> Dbos<'a> {
    pub async fn start(rig: &'a Rig, name: &str, tuning: Tuning) -> Self {
        let database = Database::create(rig, name).await;
        let (concurrency, poll) =
            (tuning.concurrency.to_string(), (f64::from(tuning.poll_ms) / 1e3).to_string());
        let mut executors = Vec::new();
        for _ in 0..tuning.processes {
            executors
                .push(Program::start(rig, &database, &["bench/dbos_executor.py", &concurrency, &poll]).await);
        }
        Self { rig, database, _executors: executors }
    }

    pub async fn drained(&self, answers: usize) {
        self.rig.model.answered(answers).await;
        let open = "SELECT 1 FROM dbos.workflow_status WHERE status IN ('ENQUEUED', 'PENDING')";
        until_none(&self.database.session, open).await;
    }

    /// Enqueues and finishes this many workflows, and returns how many that is a second.
    async fn rate(&self, workflow: Workflow, count: usize) -> f64 {
        let (before, began) = (self.rig.model.tally().answers, Instant::now());
        timed(&self.database.session, &workflow.enqueue(count)).await;
        self.drained(before + count).await;
        count as f64 / began.elapsed().as_secs_f64()
    }

    /// Asserts that successful workflows have recorded this many steps.
    pub async fn assert_done(&self, steps: usize) {
        let done =
            "SELECT count(*) FROM dbos.workflow_status JOIN dbos.operation_outputs USING (workflow_uuid)
                    WHERE status = 'SUCCESS'";
        assert_eq!(number(&self.database.session, done).await, steps as f64, "recorded steps");
    }
}

/// It has a server and a model of its own, so that its work is not counted as ours.
pub struct TunedDbos {
    rig: Rig,
    workflow: Workflow,
    size: Size,
    databases: Cell<usize>,
    tuning: Tuning,
    pub note: String,
}

impl TunedDbos {
    pub async fn new(workflow: Workflow, size: Size) -> Self {
        // Each process has pools of 20 and 4, and the server 100 connections.
        let most = cores().min(4);
        let tunings = [(most, 32, 10), (most, 256, 100), (most, 8, 10), (1, 64, 10)]
            .map(|(processes, concurrency, poll_ms)| Tuning { processes, concurrency, poll_ms });
        let rig = Rig::start().await;
        let dbos = Self { rig, workflow, size, databases: 0.into(), tuning: tunings[0], note: String::new() };
        let trials = Trials::run(size, &tunings, async |tuning| dbos.rate_with(tuning, 600).await).await;
        Self { tuning: trials.best(), note: trials.note("DBOS"), ..dbos }
    }

    /// Workflows a second, from their enqueuing until the last is finished, on new executors.
    pub async fn rate(&self) -> f64 {
        let count = match self.workflow {
            Workflow::OneCall => 5_000,
            Workflow::OneStep => 1_000,
        };
        self.rate_with(self.tuning, count).await
    }

    async fn rate_with(&self, tuning: Tuning, count: usize) -> f64 {
        let (warm_up, count) = self.size.pick((100, count), (2, 10));
        self.databases.update(|databases| databases + 1);
        let dbos = Dbos::start(&self.rig, &format!("dbos_{}", self.databases.get()), tuning).await;
        dbos.database.session.execute(NOTES).await;
        dbos.rate(self.workflow, warm_up).await;
        let rate = dbos.rate(self.workflow, count).await;
        let steps = match self.workflow {
            Workflow::OneCall => 1,
            Workflow::OneStep => 3,
        };
        dbos.assert_done((warm_up + count) * steps).await;
        rate
    }
}
