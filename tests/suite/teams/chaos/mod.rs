//! A tree of agents does its work while workers, containers and Postgres fail at seeded moments.
//!
//! `PG_AGENTS_TEST_SEEDS` sets how many seeds the long form tries, and `PG_AGENTS_TEST_FIRST_SEED` where it begins.

mod faults;
mod work;

use std::sync::Arc;

use faults::{Fault, Victim, containers};
use pg_agents_tests::eventually;
use pg_agents_tests::provider::Api;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use serde_json::json;
use work::Work;

use super::outages::Disk;
use super::team::Team;

async fn survive(agents: usize, kinds: &[Fault], count: usize, seed: u64) {
    let random = &mut StdRng::seed_from_u64(seed);
    let mut faults = kinds.to_vec();
    faults.shuffle(random);
    faults.truncate(count);
    println!("seed {seed}: {faults:?}");
    let work = Arc::new(Work::new(agents, faults.len(), random));
    let model = Arc::clone(&work);
    let mut team = Team::scripted(Api::ALL[seed as usize % 3], move |call| model.reply_to(call)).await;
    Disk::install(&team.db.superuser().await).await;
    let mut workers = [Victim::start(&team).await, Victim::start(&team).await];
    let mut dead = Vec::new();
    let roots = work.begin(&team).await;

    for (fault, gate) in faults.iter().zip(&work.gates) {
        gate.reached_by(1).await;
        let victim = &mut workers[random.random_range(0..2)];
        fault.strike(gate, &mut team, victim, &mut dead, random).await;
    }
    work.let_finish();

    let finished = team.alice.completed(roots.tree).await;
    let failures =
        "SELECT agent_id, error_code, error FROM agent_results WHERE error_code <> 'budget_exceeded'";
    assert_eq!(finished["text"], agents.to_string(), "{:?}", team.alice.rows(failures, &[]).await);
    team.alice.completed(roots.busy).await;
    team.alice.result(roots.gluttons).await;
    team.until_nothing_is_held().await;
    let runs = team.alice.column("SELECT id FROM agent_runs", &[]).await;
    eventually("the containers are gone", async || containers(&runs, "--all").is_empty()).await;
    assert!(workers.iter_mut().all(|victim| victim.worker.is_running()), "a worker gave up");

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
    assert_all_that_is_stored_is_whole(&team).await;
    if !faults.iter().any(|fault| fault.loses_commits()) {
        assert_every_call_was_charged(&team).await;
    }
    team.assert_provider_accepted_all();

    let toll = "SELECT count(*) FILTER (WHERE status = 'lost') AS lost_runs,
                       count(*) FILTER (WHERE status = 'moved') AS moved_runs, count(*) AS runs,
                       (SELECT count(*) FROM llm_requests WHERE estimated) AS estimated_calls FROM agent_runs";
    let toll = team.alice.row(toll, &[]).await;
    if faults.contains(&Fault::KillContainers) {
        assert_ne!(
            (&toll["lost_runs"], &toll["moved_runs"]),
            (&json!(0), &json!(0)),
            "no fault hit anything"
        );
    }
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
}

/// No transcript has a gap or lacks an item, and each request reads back as the provider got it.
pub(super) async fn assert_all_that_is_stored_is_whole(team: &Team) {
    let superuser = team.db.superuser().await;
    for broken in [
        "SELECT agent_id FROM agents_private.events GROUP BY 1 HAVING count(*) <> max(seq) + 1",
        "SELECT e.agent_id, e.seq FROM agents_private.events e, unnest(agents_private.item_ids(e.item_ranges)) item
         WHERE NOT EXISTS (SELECT FROM agents_private.items i WHERE i.id = item AND i.agent_id = e.agent_id)",
        "SELECT id FROM agents_private.reservations",
    ] {
        assert_eq!(json!(superuser.rows(broken, &[]).await), json!([]), "{broken}");
    }
    let sent: Vec<_> = team.provider.calls().iter().map(|call| call.raw.to_string()).collect();
    let garbled = "SELECT request_body FROM llm_requests WHERE status_code = 200
                   EXCEPT SELECT sent::jsonb FROM jsonb_array_elements_text($1) sent";
    assert_eq!(json!(team.alice.rows(garbled, &[&json!(sent)]).await), json!([]));
}

async fn assert_no_budget_was_passed(team: &Team) {
    let passed = "SELECT * FROM agent_costs WHERE tree_cost_usd > budget_usd";
    assert_eq!(json!(team.alice.rows(passed, &[]).await), json!([]));
}

async fn assert_every_call_was_charged(team: &Team) {
    let recorded = team.alice.value("SELECT count(*) FROM llm_requests", &[]).await;
    assert!(Some(team.provider.calls().len() as u64) <= recorded.as_u64(), "a call is not in the ledger");
    let served = team.provider.served();
    let covered = "SELECT sum(cost_usd) * 1e6 >= $1
                      AND sum(cost_usd) = (SELECT sum(own_cost_usd) FROM agent_costs) FROM llm_requests";
    assert_eq!(team.alice.value(covered, &[&(served.input + 2 * served.output)]).await, true);
}

#[tokio::test]
async fn a_small_tree_survives_the_death_of_each_kind_of_process() {
    survive(40, &Fault::OF_PROCESSES, Fault::OF_PROCESSES.len(), 0).await;
}

#[tokio::test]
async fn a_small_tree_survives_each_fault_of_the_database() {
    survive(40, &Fault::OF_THE_DATABASE, Fault::OF_THE_DATABASE.len(), 0).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn a_hundred_agents_survive_six_faults_with_each_of_many_seeds() {
    let setting = |name, default| std::env::var(name).map_or(default, |value| value.parse().expect(name));
    let first: u64 = setting("PG_AGENTS_TEST_FIRST_SEED", 1);
    for seed in first..first + setting("PG_AGENTS_TEST_SEEDS", 20) {
        survive(100, &[&Fault::OF_PROCESSES[..], &Fault::OF_THE_DATABASE].concat(), 6, seed).await;
    }
}
