//! A tree of agents does its work while workers, containers and Postgres are killed at seeded moments.
//!
//! `PG_AGENTS_TEST_SEEDS` sets how many seeds the long form tries, and `PG_AGENTS_TEST_FIRST_SEED` where it begins.

mod faults;
mod work;

use std::sync::Arc;
use std::time::Duration;

use pg_agents_tests::eventually;
use pg_agents_tests::provider::Api;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use super::team::Team;
use faults::{Fault, containers, start_worker};
use work::Work;

async fn survive(agents: usize, rounds: usize, seed: u64) {
    let random = &mut StdRng::seed_from_u64(seed);
    let mut faults = Fault::ALL.repeat(rounds);
    faults.shuffle(random);
    println!("seed {seed}: {faults:?}");
    let work = Arc::new(Work::new(agents, faults.len(), random));
    let model = Arc::clone(&work);
    let mut team = Team::scripted(Api::ALL[seed as usize % 3], move |call| model.reply_to(call)).await;
    let mut workers = [start_worker(&team).await, start_worker(&team).await];
    let mut dead = Vec::new();
    let roots = work.begin(&team).await;

    for (fault, gate) in faults.into_iter().zip(&work.gates) {
        gate.reached_by(1).await;
        gate.open();
        // The work is in full flow again by the time that the fault strikes.
        tokio::time::sleep(Duration::from_millis(random.random_range(0..150))).await;
        fault.strike(&mut team, &mut workers[random.random_range(0..2)], &mut dead).await;
    }
    work.let_finish();

    assert_eq!(team.alice.completed(roots.tree).await["text"], agents.to_string());
    team.alice.completed(roots.busy).await;
    team.alice.result(roots.gluttons).await;
    team.until_nothing_is_held().await;
    let runs = team.alice.column("SELECT id FROM agent_runs", &[]).await;
    eventually("the containers are gone", async || containers(&runs, "--all").is_empty()).await;
    assert!(workers.iter_mut().all(|worker| worker.is_running()), "a worker gave up");

    let ends =
        "SELECT status, error_code, count(*) FROM agent_results JOIN (SELECT id, root_id FROM agents) a
                ON a.id = agent_id WHERE root_id = $1 AND status <> 'idle' GROUP BY 1, 2";
    assert_eq!(
        team.alice.rows(ends, &[&roots.tree]).await,
        [json!({"status": "completed", "error_code": null, "count": agents})]
    );
    assert_eq!(team.alice.row(ends, &[&roots.gluttons]).await["error_code"], "budget_exceeded");
    assert_eq!(team.notes().await, json!(work.notes()));
    assert_no_call_was_bought_twice(&team, &roots).await;
    assert_no_budget_was_passed(&team).await;
    team.assert_provider_accepted_all();

    let toll = "SELECT count(*) FILTER (WHERE status = 'lost') AS lost_runs, count(*) AS runs,
                       (SELECT count(*) FROM llm_requests WHERE estimated) AS estimated_calls FROM agent_runs";
    let toll = team.alice.row(toll, &[]).await;
    assert_ne!(toll["lost_runs"], 0, "no fault hit anything");
    println!("seed {seed}: {agents} agents finished, with {toll}");
}

/// Each reply in the ledger is one step of a transcript. Only a call whose reply died with a worker is made again.
async fn assert_no_call_was_bought_twice(team: &Team, roots: &work::Roots) {
    let uneven = "SELECT * FROM (
                      SELECT a.id, (SELECT count(*) FROM read_transcript(a.id) WHERE role = 'assistant') AS steps,
                             (SELECT count(*) FROM llm_requests r
                              WHERE r.agent_id = a.id AND r.status_code = 200 AND NOT r.estimated) AS replies
                      FROM agents a WHERE a.root_id <> $1) counts
                  WHERE steps <> replies";
    assert_eq!(json!(team.alice.rows(uneven, &[&roots.gluttons]).await), json!([]));
    let recorded = team.alice.value("SELECT count(*) FROM llm_requests", &[]).await;
    assert!(Some(team.provider.calls().len() as u64) <= recorded.as_u64(), "a call is not in the ledger");
}

async fn assert_no_budget_was_passed(team: &Team) {
    let passed = "SELECT * FROM agent_costs WHERE tree_cost_usd > budget_usd";
    assert_eq!(json!(team.alice.rows(passed, &[]).await), json!([]));
    let served = team.provider.served();
    let covered = "SELECT sum(cost_usd) * 1e6 >= $1
                      AND sum(cost_usd) = (SELECT sum(own_cost_usd) FROM agent_costs) FROM llm_requests";
    assert_eq!(team.alice.value(covered, &[&(served.input + 2 * served.output)]).await, true);
}

#[tokio::test]
async fn a_small_tree_survives_each_kind_of_fault() {
    survive(40, 1, 0).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn two_hundred_agents_survive_many_faults_with_each_of_many_seeds() {
    let setting = |name, default| std::env::var(name).map_or(default, |value| value.parse().expect(name));
    let first: u64 = setting("PG_AGENTS_TEST_FIRST_SEED", 1);
    for seed in first..first + setting("PG_AGENTS_TEST_SEEDS", 20) {
        survive(200, 2, seed).await;
    }
}
