//! Calls to Messages, in turn with LiteLLM's Rust path, which serves no other API.

use super::CLIENTS;
use super::load::{Api, Load, Target};
use super::ours::Gateway;
use super::servers::{KEY, Server};
use crate::Size;
use crate::figure::Target::AtLeast;
use crate::figure::{Figure, Findings, median, rounded};
use crate::peer::Trials;
use crate::process::{cores, cpu_ms};
use crate::rig::postmaster;

/// To warm up, and to count.
const SECONDS: [u64; 2] = [1, 3];

async fn litellm_rate(litellm: &Server, api: Api, load: Load) -> f64 {
    let target = Target::new(&litellm.origin, KEY).expecting("x-litellm-gateway: rust");
    load.calls_a_second(api, &[&target; CLIENTS], SECONDS).await
}

/// Calls a second, and a call's milliseconds of CPU time in the worker and in Postgres.
async fn our_rate(gateway: &Gateway, api: Api, targets: &[&Target], load: Load) -> [f64; 3] {
    let pids = [gateway.worker.pid(), postmaster(&gateway.db.superuser().await).await];
    let (before, calls) = (pids.map(cpu_ms), gateway.calls_made());
    let rate = load.calls_a_second(api, targets, SECONDS).await;
    let [worker, postgres] =
        [0, 1].map(|n| (cpu_ms(pids[n]) - before[n]) / (gateway.calls_made() - calls) as f64);
    [rate, worker, postgres]
}

pub async fn compare(provider: &Server, size: Size) -> Findings {
    let load = size.pick(Load::Timed, Load::Brief);
    let trials = Trials::run(size, &[1, cores()], async |processes| {
        litellm_rate(&Server::litellm(Api::Messages, provider, processes).await, Api::Messages, load).await
    })
    .await;
    let litellm = Server::litellm(Api::Messages, provider, trials.best()).await;
    let gateway = Gateway::start(Api::Messages, provider).await;
    let (each, one) = (Vec::from_iter(&gateway.separate), vec![&gateway.separate[0]; CLIENTS]);
    let cases = [
        ("32 keys", Api::Messages, &each),
        ("32 keys, streamed", Api::StreamedMessages, &each),
        ("one key", Api::Messages, &one),
    ];

    let mut rounds = cases.map(|_| Vec::new());
    for _ in 0..size.pick(3, 1) {
        for (&(_, api, targets), rounds) in cases.iter().zip(&mut rounds) {
            let [rate, worker, postgres] = our_rate(&gateway, api, targets, load).await;
            rounds.push([rate, worker, postgres, litellm_rate(&litellm, api, load).await]);
        }
    }
    gateway.assert_billed().await;

    let mut findings = Findings { figures: Vec::new(), notes: vec![trials.note("The Rust path")] };
    for ((case, ..), rounds) in cases.iter().zip(rounds) {
        let [ours, worker, postgres, theirs] =
            [0, 1, 2, 3].map(|n| median(rounds.iter().map(|round| round[n]).collect()));
        let name = format!("Messages calls, {case} (a second)");
        findings.figures.push(Figure::new(&name, ours, ("LiteLLM's Rust path", theirs), AtLeast(3.0)));
        let [worker, postgres] = [worker, postgres].map(rounded);
        findings.notes.push(format!(
            "With {case}, a call took {worker} ms of the worker's CPU and {postgres} ms of Postgres's."
        ));
    }
    findings
}
