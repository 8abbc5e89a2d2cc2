//! awa's workers on a queue of jobs that each make one model call.

use std::cell::Cell;
use std::fmt;
use std::time::Instant;

use futures_util::future::join_all;

use crate::Size;
use crate::peer::{Database, Program, Trials};
use crate::process::cores;
use crate::rig::{Rig, number, until_none};

/// awa completes jobs in batches, and soon keeps only their count.
const COMPLETED: &str = "
      (SELECT coalesce(sum(pruned_completed_count), 0) FROM awa.queue_terminal_rollups)
    + (SELECT coalesce(sum(completed_count), 0) FROM awa.receipt_completion_batches)
    + (SELECT count(*) FROM awa.done_entries WHERE state = 'completed')";

#[derive(Clone, Copy)]
struct Tuning {
    processes: usize,
    /// For each process.
    width: usize,
}

impl fmt::Display for Tuning {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} × {} jobs at once", self.processes, self.width)
    }
}

/// It has a server and a model of its own, so that its work is not counted as ours.
pub struct Awa {
    database: Database,
    rig: Rig,
    size: Size,
    jobs: Cell<usize>,
    tuning: Tuning,
    pub note: String,
}

impl Awa {
    pub async fn tuned(size: Size) -> Self {
        let rig = Rig::start().await;
        let database = Database::create(&rig, "awa").await;
        // Each process has a pool of 10, and the server 100 connections.
        let most = cores().min(8);
        let tunings =
            [(1, 1_024), (most, 256), (most, 512)].map(|(processes, width)| Tuning { processes, width });
        let awa = Self { database, rig, size, jobs: 0.into(), tuning: tunings[0], note: String::new() };
        let trials = Trials::run(size, &tunings, async |tuning| awa.rate_with(tuning).await).await;
        Self { tuning: trials.best(), note: trials.note("awa"), ..awa }
    }

    /// Jobs a second, from their enqueuing until the last is completed, on new workers.
    pub async fn rate(&self) -> f64 {
        self.rate_with(self.tuning).await
    }

    async fn rate_with(&self, tuning: Tuning) -> f64 {
        // The warm-up opens every connection to the model.
        let (warm_up, count) = self.size.pick((tuning.processes * tuning.width, 5_000), (2, 20));
        let mut workers = Vec::new();
        for _ in 0..tuning.processes {
            let arguments = ["bench/awa_worker.py", &tuning.width.to_string()];
            workers.push(Program::start(&self.rig, &self.database, &arguments).await);
        }
        self.run(&mut workers[0], warm_up).await;
        let began = Instant::now();
        self.run(&mut workers[0], count).await;
        let rate = count as f64 / began.elapsed().as_secs_f64();
        join_all(workers.into_iter().map(Program::stop)).await;

        let jobs = self.jobs.get();
        assert_eq!(number(&self.database.session, COMPLETED).await, jobs as f64, "jobs that were completed");
        assert_eq!(self.rig.model.tally().answers, jobs, "answers that the model gave");
        rate
    }

    async fn run(&self, worker: &mut Program, count: usize) {
        self.jobs.update(|jobs| jobs + count);
        assert_eq!(worker.ask(&count.to_string()).await, count.to_string(), "jobs that were enqueued");
        self.rig.model.answered(self.jobs.get()).await;
        until_none(&self.database.session, &format!("SELECT 1 WHERE {COMPLETED} < {}", self.jobs.get()))
            .await;
    }
}
