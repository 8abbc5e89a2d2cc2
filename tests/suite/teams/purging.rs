//! Deleting trees that are at rest, by hand and by the worker's retention setting.

use pg_agents_tests::provider::Api;
use pg_agents_tests::uuid;
use serde_json::json;

use super::actor::{assert_says, nap};
use super::team::Team;

#[tokio::test]
async fn a_purge_keeps_what_a_live_fork_needs_and_then_leaves_no_trace_of_the_tree() {
    let team = Team::new(Api::Chat).await;
    let _worker = team.worker().start().await;
    let mason = team.hire("builder", "mason").await;
    mason.runs("echo HEIRLOOM | tee file").await;
    let helper = mason.uses("run_subagent", json!({"definition": "member", "prompt": "Say HEIRLOOM"})).await;
    mason.uses("define_agent", json!({"spec": {"instructions": "HEIRLOOM"}})).await;
    let forked = mason.uses("fork_and_continue", json!({"continuations": ["You are twin"]})).await;
    let twin = team.cast.actor("twin", uuid(&forked["agent_ids"][0]));
    twin.begins("sleep", json!({"seconds": 86_400})).await;
    mason.says("Done").await;
    team.until_asleep(twin.id, "timer").await;
    team.alice.completed(mason.id).await;

    assert_eq!(team.alice.value("SELECT purge_agents('0')", &[]).await, 0);

    team.tell(twin.id, "Wake up").await;
    assert_says(twin.model.peek().await.raw, "HEIRLOOM");
    assert_eq!(twin.runs("cat file").await, "HEIRLOOM\n");
    twin.says("Slept").await;
    twin.says("Awake").await;
    team.until_nothing_is_held().await;

    assert_eq!(team.alice.value("SELECT purge_agents('0')", &[]).await, 3);

    let stored = team.stored().await;
    let ids = [mason.id, twin.id, uuid(&helper["agent_id"])].map(|id| id.to_string());
    let is_trace = |row: &&str| row.contains("HEIRLOOM") || ids.iter().any(|id| row.contains(id));
    assert_eq!(stored.lines().filter(is_trace).collect::<Vec<_>>(), [""; 0]);
}

#[tokio::test]
async fn a_purge_takes_only_the_callers_trees_that_it_names_and_refunds_nothing() {
    let team = Team::new(Api::Chat).await;
    let _worker = team.worker().start().await;
    let (alice, bob) = (&team.alice, team.db.owner("bob").await);
    let mut roots = Vec::new();
    for end_user in ["carol", "dave", "erin"] {
        alice.execute(&format!("SET agents.user_id = '{end_user}'")).await;
        roots.push(alice.run(json!({"prompt": "Say hi"})).await["agent_id"].clone());
    }
    alice.execute("RESET agents.user_id; SET agents.all_users = on").await;
    let child = alice.spawn(json!({"parent_id": roots[0]})).await;
    let bobs = uuid(&bob.run(json!({"prompt": "Say hi"})).await["agent_id"]);
    team.until_nothing_is_held().await;
    let spent = alice.value("SELECT sum(cost_usd) FROM llm_requests", &[]).await;

    alice.refused("SELECT purge_agents('0', $1)", &[&child]).await.is("22023");
    alice.refused("SELECT purge_agents('-1 day')", &[]).await.is("22023");
    assert_eq!(alice.value("SELECT purge_agents('1 hour')", &[]).await, 0);
    assert_eq!(alice.value("SELECT purge_agents('0', $1)", &[&roots[0]]).await, 2);
    assert_eq!(alice.value("SELECT purge_agents('0', user_id => 'dave')", &[]).await, 1);
    assert_eq!(alice.column("SELECT user_id FROM agents", &[]).await, json!(["erin"]));
    assert_eq!(alice.value("SELECT purge_agents('0')", &[]).await, 1);
    assert_eq!(bob.completed(bobs).await["text"], "hi");

    let limit = json!({"daily_budget_usd": spent});
    team.db.admin().await.rows("SELECT set_owner_limits('alice', $1)", &[&limit]).await;
    assert_eq!(alice.run(json!({"prompt": "Say hi"})).await["error_code"], "budget_exceeded");
}

#[tokio::test]
async fn a_worker_with_a_retention_setting_deletes_old_trees_at_rest() {
    let team = Team::new(Api::Chat).await;
    let mut keeper = team.worker().start().await;
    let asleep = team.spawn("member", &nap()).await;
    let (old, young) = (team.spawn("member", "Say old").await, team.spawn("member", "Say young").await);
    team.alice.rows("CALL wait_for($1, 80)", &[&[old, young]]).await;
    team.until_asleep(asleep, "timer").await;
    keeper.stop().await;
    // A test can't move the server's clock, so it dates the records back.
    let superuser = team.db.superuser().await;
    for change in [
        "agents SET created_at = created_at - interval '31 days' WHERE id <> $1",
        "tasks SET created_at = created_at - interval '31 days', closed_at = closed_at - interval '31 days'
         WHERE agent_id <> $1",
        "runs SET ended_at = ended_at - interval '31 days' WHERE agent_id <> $1",
    ] {
        superuser.rows(&format!("UPDATE agents_private.{change}"), &[&young]).await;
    }

    let _purger = team.worker().flag("--retention-days", 30).start().await;

    team.alice.until("SELECT count(*) = 0 FROM agents WHERE id = $1", &[&old]).await;
    assert_eq!(team.alice.status(young).await["status"], "completed");
    assert_eq!(team.alice.status(asleep).await["status"], "waiting");
}
