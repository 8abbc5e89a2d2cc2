//! Calls to Chat Completions, beside LiteLLM's Python path.

use super::CLIENTS;
use super::load::{Api, Load, Target};
use super::ours::Gateway;
use super::servers::{KEY, Server};
use crate::Size;
use crate::figure::Target::{AtLeast, AtMost};
use crate::figure::{Figure, Findings};
use crate::floor::{COMMITS_A_CALL, Floor};
use crate::process::{cores, peak_memory_mb};

/// To warm up, and to count.
const SECONDS: [u64; 2] = [3, 10];

struct Figures {
    median_ms: f64,
    calls_a_second: f64,
    memory_mb: f64,
}

pub async fn compare(provider: &Server, size: Size) -> Findings {
    let load = size.pick(Load::Timed, Load::Brief);
    eprintln!("Calling the provider directly");
    let direct = measure(provider, load).await;
    eprintln!("Calling through pg_agents");
    let gateway = Gateway::start(Api::Chat, provider).await;
    let floor = Floor::of(&gateway.db, size).await;
    let (ours, shared_rate) = measure_ours(gateway, load).await;
    eprintln!("Calling through LiteLLM, with 1 process and with {}", cores());
    let one = measure(&Server::litellm(Api::Chat, provider, 1).await, load).await;
    let many = measure(&Server::litellm(Api::Chat, provider, cores()).await, load).await;

    // LiteLLM is given the better of its two set-ups in each figure.
    let rate = ("LiteLLM", one.calls_a_second.max(many.calls_a_second));
    let added = ("LiteLLM", one.median_ms.min(many.median_ms) - direct.median_ms);
    let most_calls = floor.commits_a_second / COMMITS_A_CALL;
    let figures = vec![
        Figure::new("Gateway calls, 32 budgets (a second)", ours.calls_a_second, rate, AtLeast(20.0))
            .with_floor(most_calls),
        Figure::new("Gateway calls, one budget (a second)", shared_rate, rate, AtLeast(20.0))
            .with_floor(most_calls),
        Figure::new("Gateway's added latency (ms)", ours.median_ms - direct.median_ms, added, AtMost(0.2))
            .with_floor(floor.commit_ms * COMMITS_A_CALL),
        Figure::new("Gateway's peak memory (MB)", ours.memory_mb, ("LiteLLM", one.memory_mb), AtMost(0.1)),
    ];
    let notes = vec![
        format!("LiteLLM served {:.0} calls a second with 1 process.", one.calls_a_second),
        format!(
            "The provider alone served {:.0}, and one in {:.2} ms.",
            direct.calls_a_second, direct.median_ms
        ),
        floor.note(),
    ];
    Findings { figures, notes }
}

async fn measure(server: &Server, load: Load) -> Figures {
    let target = Target::new(&server.origin, KEY);
    Figures {
        median_ms: load.median_ms(&target).await,
        calls_a_second: load.calls_a_second(Api::Chat, &[&target; CLIENTS], SECONDS).await,
        memory_mb: peak_memory_mb(server.pid()),
    }
}

/// Our figures, and the calls a second when all clients share one budget.
async fn measure_ours(gateway: Gateway, load: Load) -> (Figures, f64) {
    let median_ms = load.median_ms(&gateway.separate[0]).await;
    let calls_a_second = load.calls_a_second(Api::Chat, &Vec::from_iter(&gateway.separate), SECONDS).await;
    let shared_budget_rate = load.calls_a_second(Api::Chat, &Vec::from_iter(&gateway.sharing), SECONDS).await;
    gateway.assert_billed().await;
    (
        Figures { median_ms, calls_a_second, memory_mb: peak_memory_mb(gateway.worker.pid()) },
        shared_budget_rate,
    )
}
