//! Every public operation at a usual size and at ten times that, with stale, missing and fresh statistics.
//! `GROWTH_ONLY` holds texts, separated by `|`: then only the lines that have one are timed, and no figure is given.

mod coverage;
mod mcp;
mod operations;
mod site;

use std::fmt;
use std::time::{Duration, Instant};

use operations::{Interface, Kind, Operation};
use site::{Sample, Site};

use crate::Size;
use crate::figure::{Figure, Findings, Target, rounded};
use crate::rig::timed;

/// Each state of the statistics, and the statement that leads to it from the one before.
const STATISTICS: [(&str, &str); 3] = [
    ("stale", "CHECKPOINT"),
    (
        "no",
        "WITH ours AS (UPDATE pg_class SET relpages = 0, reltuples = -1
                       WHERE relnamespace IN ('agents_private'::regnamespace, 'public'::regnamespace) AND relkind IN ('r', 'i')
                       RETURNING oid)
         DELETE FROM pg_statistic WHERE starelid IN (TABLE ours)",
    ),
    ("fresh", "VACUUM ANALYZE"),
];

/// An operation gets more rounds while it seems to miss its target, since noise only ever adds time.
const FEWEST_ROUNDS: usize = 3;
const MOST_ROUNDS: usize = 12;
const TIME_FOR_ROUNDS: Duration = Duration::from_secs(3);
const NOTED: usize = 10;

struct Timing<'a> {
    operation: &'a Operation,
    statistics: &'static str,
    /// The quickest at each size.
    usual: Sample,
    large: Sample,
}

impl Timing<'_> {
    fn ratio(&self) -> f64 {
        self.large.ms / self.usual.ms
    }

    fn share_of_limit(&self) -> f64 {
        self.ratio() / self.operation.kind.limit()
    }
}

impl fmt::Display for Timing<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { operation, statistics, usual, large } = self;
        let [ratio, usual_ms, large_ms] = [self.ratio(), usual.ms, large.ms].map(rounded);
        write!(out, "{ratio} times, {statistics} statistics: {usual_ms} to {large_ms} ms, ")?;
        write!(out, "{} to {} pages, ", usual.pages, large.pages)?;
        write!(out, "{} to {} bytes: {operation}", usual.answer_bytes, large.answer_bytes)
    }
}

async fn compare<'a>(
    operation: &'a Operation,
    statistics: &'static str,
    [usual, large]: &mut [Site; 2],
    size: Size,
) -> Result<Timing<'a>, String> {
    let began = Instant::now();
    let mut timing = Timing {
        operation,
        statistics,
        usual: usual.sample(operation).await?,
        large: large.sample(operation).await?,
    };
    for round in 1..size.pick(MOST_ROUNDS, 1) {
        if round > 1 && began.elapsed() > TIME_FOR_ROUNDS
            || round >= FEWEST_ROUNDS && timing.share_of_limit() < 0.8
        {
            break;
        }
        for (site, best) in [(&mut *usual, &mut timing.usual), (&mut *large, &mut timing.large)] {
            let sample = site.sample(operation).await?;
            if sample.ms < best.ms {
                *best = sample;
            }
        }
    }
    Ok(timing)
}

fn findings(mut timings: Vec<Timing>) -> Findings {
    timings.sort_by(|a, b| b.share_of_limit().total_cmp(&a.share_of_limit()));
    let mut figures = Vec::new();
    for interface in Interface::ALL {
        for (is_same, words) in [(true, "the same answer"), (false, "ten times the rows")] {
            let fits = |it: &&Timing| {
                it.operation.interface == interface && (it.operation.kind == Kind::Same) == is_same
            };
            figures.extend(timings.iter().find(fits).map(|worst| {
                let name = format!("Worst {} with {words}, on ten times the data (ms)", interface.noun());
                let target = Target::AtMost(worst.operation.kind.limit());
                Figure::new(&name, worst.large.ms, ("the usual size", worst.usual.ms), target)
            }));
        }
    }
    let misses = timings.iter().filter(|it| it.share_of_limit() > 1.0).count();
    let mut notes = vec![format!("{misses} of {} timings missed their target.", timings.len())];
    notes.extend(timings.iter().take(NOTED).map(|it| format!("Among the worst: {it}")));
    timings.sort_by(|a, b| b.usual.ms.total_cmp(&a.usual.ms));
    notes.extend(
        timings
            .iter()
            .filter(|it| it.statistics == "fresh")
            .take(NOTED / 2)
            .map(|it| format!("Among the slowest: {it}")),
    );
    Findings { figures, notes }
}

pub async fn run(size: Size) -> Findings {
    let (list, only) = (operations::read(), std::env::var("GROWTH_ONLY").ok());
    let is_wanted = |it: &&Operation| {
        only.as_ref().is_none_or(|only| only.split('|').any(|text| it.to_string().contains(text)))
    };
    let (usual, large) = size.pick((10, 100), (1, 2));
    let mut sites: [Site; 2] = tokio::join!(Site::start(usual), Site::start(large)).into();
    coverage::assert_whole(&list, &mut sites[0]).await;

    let mut timings = Vec::new();
    for (statistics, statement) in STATISTICS.into_iter().take(size.pick(STATISTICS.len(), 1)) {
        for site in &sites {
            timed(&site.rig.superuser, statement).await;
        }
        let mut failures = Vec::new();
        for operation in list.timed.iter().filter(is_wanted) {
            match compare(operation, statistics, &mut sites, size).await {
                Ok(timing) if size == Size::Full => {
                    eprintln!("{timing}");
                    timings.push(timing);
                }
                Ok(_) => {}
                Err(error) => failures.push(format!("{operation}\n  {error}")),
            }
        }
        assert!(failures.is_empty(), "These failed:\n{}", failures.join("\n"));
    }
    let all = findings(timings);
    if only.is_some() { Findings { figures: Vec::new(), ..all } } else { all }
}
