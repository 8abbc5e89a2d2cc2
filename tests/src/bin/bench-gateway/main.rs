//! Measures our gateway beside LiteLLM's proxy, in one run and on one provider. `bench/run` starts it.
//!
//! Usage: `bench-gateway LITELLM [--check]`. With `--check` it makes a few calls to each, and measures nothing.

mod load;
mod servers;

use std::path::Path;
use std::process::ExitCode;

use pg_agents_tests::{Postgres, Session, Worker};
use serde_json::{Value, json};

use load::{Load, MODEL, Target};
use servers::{Server, peak_memory_mb};

const CLIENTS: usize = 32;

struct Figures {
    median_ms: f64,
    calls_a_second: f64,
    memory_mb: f64,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (litellm, load) = match &arguments[..] {
        [litellm] => (Path::new(litellm), Load::Timed),
        [litellm, flag] if flag == "--check" => (Path::new(litellm), Load::Brief),
        _ => {
            eprintln!("usage: bench-gateway LITELLM [--check]");
            return ExitCode::from(2);
        }
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let provider = Server::provider().await;

    eprintln!("Calling the provider directly");
    let direct = measure(&provider, load).await;
    eprintln!("Calling through pg_agents");
    let (ours, shared_budget_rate) = measure_ours(&provider, load).await;
    eprintln!("Calling through LiteLLM, with 1 process and with {cores}");
    let one = measure(&Server::litellm(litellm, &provider, 1).await, load).await;
    let many = measure(&Server::litellm(litellm, &provider, cores).await, load).await;
    if load == Load::Brief {
        println!("Every call was answered, and each of ours is in the ledger.");
        return ExitCode::SUCCESS;
    }

    // LiteLLM is given the better of its two set-ups in each figure.
    let rate = one.calls_a_second.max(many.calls_a_second);
    let added = one.median_ms.min(many.median_ms) - direct.median_ms;
    let our_added = ours.median_ms - direct.median_ms;
    let rows = [
        ("Calls a second, 32 budgets", ours.calls_a_second, rate, ours.calls_a_second / rate, 20.0),
        ("Calls a second, one shared budget", shared_budget_rate, rate, shared_budget_rate / rate, 20.0),
        ("Median latency added, 1 client (ms)", our_added, added, added / our_added, 5.0),
        ("Peak memory (MB)", ours.memory_mb, one.memory_mb, one.memory_mb / ours.memory_mb, 10.0),
    ];
    println!("\n2 KB Chat Completions calls, {CLIENTS} clients, {cores} cores shared by all processes.");
    println!(
        "pg_agents has its ledger and budgets on, with fsync; its memory is the worker's, without Postgres."
    );
    println!("LiteLLM has no database. It served {:.0} calls a second with 1 process.", one.calls_a_second);
    println!(
        "The provider alone: {:.0} calls a second, {:.2} ms.\n",
        direct.calls_a_second, direct.median_ms
    );
    println!("{:<37}{:>10}{:>10}{:>9}{:>8}", "", "pg_agents", "LiteLLM", "ratio", "target");
    for (name, ours, theirs, ratio, target) in rows {
        let verdict = if ratio >= target { "met" } else { "MISSED" };
        println!("{name:<37}{ours:>10.1}{theirs:>10.1}{ratio:>8.1}x{target:>7}x  {verdict}");
    }
    if rows.iter().all(|(.., ratio, target)| ratio >= target) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

async fn measure(server: &Server, load: Load) -> Figures {
    let target = Target::new(&server.origin, servers::KEY);
    Figures {
        median_ms: load.median_ms(&target).await,
        calls_a_second: load.calls_a_second(&[&target; CLIENTS]).await,
        memory_mb: peak_memory_mb(server.pid()),
    }
}

/// Our figures, and the calls a second when all clients share one budget.
async fn measure_ours(provider: &Server, load: Load) -> (Figures, f64) {
    // The tests' servers trade these defaults for a quick start.
    let db = Postgres::options().setting("fsync", "on").setting("shared_buffers", "128MB").start().await;
    let worker = Worker::on(&db).openai(&format!("{}/v1", provider.origin), servers::KEY).start().await;
    db.admin().await.rows("SELECT register_model($1, 'chat', 0.1, 0.5)", &[&MODEL]).await;
    let owner = db.owner("bench").await;
    owner.define("client", json!({"sandbox": "external", "model": MODEL, "timeout_seconds": 0})).await;

    let separate = agents(&owner, &worker, json!({"budget_usd": 10})).await;
    let batch = owner.spawn(json!({"budget_usd": 20})).await;
    let sharing = agents(&owner, &worker, json!({"parent_id": batch})).await;
    let median_ms = load.median_ms(&separate[0]).await;
    let calls_a_second = load.calls_a_second(&Vec::from_iter(&separate)).await;
    let shared_budget_rate = load.calls_a_second(&Vec::from_iter(&sharing)).await;

    owner.until("SELECT bool_and(reserved_usd = 0) FROM agent_costs", &[]).await;
    let billed =
        "SELECT count(*) FROM llm_requests WHERE status_code = 200 AND cost_usd > 0 AND NOT estimated";
    let made: u64 = separate.iter().chain(&sharing).map(Target::calls_made).sum();
    assert_eq!(owner.value(billed, &[]).await, made, "the ledger does not have every call");
    (Figures { median_ms, calls_a_second, memory_mb: peak_memory_mb(worker.pid()) }, shared_budget_rate)
}

/// One live agent for each client.
async fn agents(owner: &Session, worker: &Worker, mut arguments: Value) -> Vec<Target> {
    arguments["definition"] = json!("client");
    arguments["prompt"] = json!("Call the model");
    let mut targets = Vec::new();
    for _ in 0..CLIENTS {
        let run = owner.row("CALL start_external_run($1)", &[&owner.spawn(arguments.clone()).await]).await;
        targets.push(Target::new(&worker.url(""), run["password"].as_str().expect("a key")));
    }
    targets
}
