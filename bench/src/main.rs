//! The benchmarks. Each gives ratios within one run, and checks that the work was done. `make bench` starts it
//! from the top of the checkout, and `docs/performance.md` has the method.

mod awa;
mod batch;
mod bill;
mod chart;
mod children;
mod cloning;
mod crowded;
mod dbos;
mod embeddings;
mod endurance;
mod figure;
mod floor;
mod forks;
mod gateway;
mod growth;
mod installs;
mod limits;
mod model;
mod peer;
mod process;
mod reads;
mod report;
mod repositories;
mod rig;
mod shapes;
mod start;
mod steps;
mod streaming;
mod throughput;
mod triggers;
mod waiting;

use std::panic::AssertUnwindSafe;
use std::process::ExitCode;
use std::time::Instant;

use figure::Findings;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use shapes::Shape;

const USAGE: &str =
    "usage: bench [--check] [NAME...]   runs the named benchmarks, or all; --check at toy size
       bench --publish             writes the latest figures of each into docs/";

type Benchmark = (&'static str, fn(Size) -> LocalBoxFuture<'static, Findings>);

const BENCHMARKS: &[Benchmark] = &[
    ("throughput", |size| throughput::one_call(size).boxed_local()),
    ("typed", |size| throughput::against_awa(Shape::Typed, 1.8, size).boxed_local()),
    ("on_complete", |size| throughput::against_awa(Shape::OnComplete, 1.0, size).boxed_local()),
    ("triggered", |size| throughput::against_awa(Shape::Triggered, 1.0, size).boxed_local()),
    ("sql_step", |size| throughput::against_awa(Shape::SqlStep, 0.1, size).boxed_local()),
    ("function_step", |size| throughput::against_awa(Shape::FunctionStep, 0.1, size).boxed_local()),
    ("one_step", |size| throughput::one_step(size).boxed_local()),
    ("callbacks", |size| throughput::callbacks(size).boxed_local()),
    ("installs", |size| installs::run(size).boxed_local()),
    ("start", |size| start::basic(size).boxed_local()),
    ("docker", |size| start::docker(size).boxed_local()),
    ("bubblewrap", |size| start::bubblewrap(size).boxed_local()),
    ("repositories", |size| repositories::run(size).boxed_local()),
    ("steps", |size| steps::cpu(size).boxed_local()),
    ("storage", |size| steps::storage(size).boxed_local()),
    ("reads", |size| reads::run(size).boxed_local()),
    ("batch", |size| batch::run(size).boxed_local()),
    ("writers", |size| triggers::writers(size).boxed_local()),
    ("fills", |size| triggers::fills(size).boxed_local()),
    ("bill", |size| bill::run(size).boxed_local()),
    ("embeddings", |size| embeddings::run(size).boxed_local()),
    ("waiting", |size| waiting::run(size).boxed_local()),
    ("streaming", |size| streaming::run(size).boxed_local()),
    ("crowded", |size| crowded::run(size).boxed_local()),
    ("growth", |size| growth::run(size).boxed_local()),
    ("snapshot", |size| endurance::snapshot(size).boxed_local()),
    ("soak", |size| endurance::soak(size).boxed_local()),
    ("gateway", |size| gateway::run(size).boxed_local()),
    ("children", |size| children::run(size).boxed_local()),
    ("limits", |size| limits::rates::run(size).boxed_local()),
    ("outage", |size| limits::outage::run(size).boxed_local()),
    ("interruptions", |size| limits::interruptions::run(size).boxed_local()),
    ("forks", |size| forks::run(size).boxed_local()),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Size {
    Full,
    /// Enough to show that a benchmark works. Its figures are thrown away.
    Toy,
}

impl Size {
    pub fn pick<T>(self, full: T, toy: T) -> T {
        if self == Self::Full { full } else { toy }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let (flags, names): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|word| word.starts_with('-'));
    let known = Vec::from_iter(BENCHMARKS.iter().map(|&(name, _)| name));
    let refuse = |problem: String| {
        eprintln!("{problem}\n{USAGE}\nThe names: {}", known.join(" "));
        ExitCode::from(2)
    };
    if let Some(name) = names.iter().find(|name| !known.contains(&name.as_str())) {
        return refuse(format!("There is no benchmark named {name}."));
    }
    let size = match &flags[..] {
        [] => Size::Full,
        [flag] if flag == "--check" => Size::Toy,
        [flag] if flag == "--publish" && names.is_empty() => {
            return report::publish()
                .map_or_else(|error| refuse(format!("{error:#}")), |()| ExitCode::SUCCESS);
        }
        _ => return refuse(format!("{} can't be used here.", flags.join(" "))),
    };

    let (mut records, mut broken) = (Vec::new(), Vec::new());
    for &(name, run) in BENCHMARKS {
        if !names.is_empty() && !names.iter().any(|wanted| wanted == name) {
            continue;
        }
        eprintln!("== {name}");
        let began = Instant::now();
        match AssertUnwindSafe(run(size)).catch_unwind().await {
            Err(_) => broken.push(name),
            Ok(_) if size == Size::Toy => println!("{name} works ({:.0?})", began.elapsed()),
            Ok(findings) => {
                let record = report::Record::new(name, began.elapsed(), findings);
                println!("{}", report::text(&record));
                report::keep(&record, &known).expect("the figures are written");
                records.push(record);
            }
        }
    }
    if !records.is_empty() {
        println!("{}", report::summary(&records));
    }
    if !broken.is_empty() {
        println!("Did not finish: {}", broken.join(" "));
    }
    let all_met = records.iter().flat_map(|record| &record.findings.figures).all(|figure| figure.met);
    if all_met && broken.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
