//! Which agent runs next: priority, `run_at`, and fair turns between owners.

use pg_agents_tests::provider::{Api, Gate, Reply};
use serde_json::json;

use super::team::Team;

#[tokio::test]
async fn higher_priority_goes_first_then_the_oldest_and_nothing_before_its_time() {
    let team = Team::new(Api::Chat).await;
    let (alice, admin) = (&team.alice, team.db.admin().await);
    let _worker = team.worker().flag("--max-running", 1).start().await;
    admin.rows("SELECT set_owner_limits('alice', $1)", &[&json!({"max_running": 0})]).await;
    let mut agents = Vec::new();
    for (name, priority) in [("low", -1), ("older", 0), ("high", 5), ("newer", 0)] {
        let options = json!({"priority": priority});
        agents.push(alice.spawn(json!({"prompt": "Say hi", "name": name, "options": options})).await);
    }
    let distant =
        alice.spawn(json!({"prompt": "Say hi", "options": {"priority": 9, "run_at": "2999-01-01"}})).await;

    // Alice is paused, and Bob is not.
    assert_eq!(team.db.owner("bob").await.run(json!({"prompt": "Say hi"})).await["status"], "completed");
    assert_eq!(alice.value("SELECT count(*) FROM agent_runs", &[]).await, 0);
    admin.rows("SELECT set_owner_limits('alice', $1)", &[&json!({"max_running": null})]).await;

    alice.rows("CALL wait_for($1, 80)", &[&agents]).await;
    let order = "SELECT a.name FROM agent_runs r JOIN agents a ON a.id = r.agent_id ORDER BY r.started_at";
    assert_eq!(alice.column(order, &[]).await, json!(["high", "older", "newer", "low"]));

    let time = alice.value("SELECT (now() + '2 seconds')::text", &[]).await;
    let soon = alice.spawn(json!({"prompt": "Say hi", "options": {"run_at": time}})).await;
    alice.completed(soon).await;
    let on_time = "SELECT started_at >= $2 FROM agent_runs WHERE agent_id = $1";
    assert_eq!(alice.value(on_time, &[&soon, &time]).await, true);
    assert_eq!(alice.status(distant).await["status"], "pending");
    alice.refused_spawn(json!({"prompt": "Say hi", "options": {"run_at": "teatime"}})).await.is("22023");
}

async fn one_spawn_gets_its_turn_behind(thousands: usize) {
    let gate = Gate::new();
    let reply = Reply::text("Done").held_by(&gate);
    let team = Team::scripted(Api::Chat, move |_| reply.clone()).await;
    let _worker = team.worker().flag("--max-running", 4).start().await;
    let (alice, bob) = (&team.alice, team.db.owner("bob").await);
    let batch = alice.spawn(json!({"budget_usd": 40})).await;
    // Priority orders an owner's own agents, and is no way past another owner.
    let flood = r#"SELECT count(spawn_agent('Row', parent_id => $1, timeout_seconds => 0, options => '{"priority": 1000}'))
                   FROM generate_series(1, 1000)"#;
    for _ in 0..thousands {
        alice.rows(flood, &[&batch]).await;
    }
    gate.reached_by(4).await;

    let bobs = bob.spawn(json!({"prompt": "Just one"})).await;
    gate.open();

    bob.completed(bobs).await;
    alice.rows("SELECT cancel_agent($1)", &[&batch]).await;
    let ahead = "SELECT count(*) FROM agent_runs WHERE started_at < (SELECT started_at FROM agent_runs WHERE agent_id = $1)";
    let ahead = team.db.admin().await.value(ahead, &[&bobs]).await;
    assert!(ahead.as_u64() <= Some(8), "{ahead} of Alice's went first, and only 4 were running");
    assert_eq!(alice.result(batch).await["status"], "cancelled");
}

#[tokio::test]
async fn one_owners_flood_does_not_starve_anothers_one_spawn() {
    one_spawn_gets_its_turn_behind(2).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn one_owners_hundred_thousand_spawns_do_not_starve_anothers_one() {
    one_spawn_gets_its_turn_behind(100).await;
}

#[tokio::test]
async fn a_running_parents_child_does_not_wait_behind_a_backlog() {
    let team = Team::scripted(Api::Chat, |_| Reply::text("Done")).await;
    let alice = &team.alice;
    alice.define("remote", json!({"sandbox": "external", "can_spawn": ["basic"]})).await;
    let parent = alice.start_run(&team.db, team.spawn("remote", "Ask a child").await).await;
    let child = parent.session.spawn(json!({"prompt": "Say hi"})).await;
    let flood =
        r#"SELECT count(spawn_agent('Row', options => '{"priority": 1000}')) FROM generate_series(1, 1500)"#;
    alice.rows(flood, &[]).await;

    let _worker = team.worker().flag("--max-running", 600).start().await;

    alice.completed(child).await;
    let ahead = "SELECT count(*) FROM agent_runs WHERE started_at < (SELECT started_at FROM agent_runs WHERE agent_id = $1)";
    let ahead = alice.value(ahead, &[&child]).await;
    assert!(ahead.as_u64() < Some(600), "{ahead} went first, so the child waited for a slot");
}
