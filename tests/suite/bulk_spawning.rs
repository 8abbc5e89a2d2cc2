//! `spawn_agents`, and the ids of agents that are made together.

use pg_agents_tests::Postgres;
use pg_agents_tests::provider::{Provider, Reply};
use serde_json::json;

/// All that the views show of a batch's children, less ids and times.
const CHILDREN: &str = "
    SELECT to_jsonb(a) - '{id,parent_id,root_id,created_at,last_active_at,first_message_id}'::text[] AS agent,
           t.status, m.schema_type, m.content, r.input
    FROM agents a JOIN agent_results r ON r.agent_id = a.id
    LEFT JOIN tasks t ON t.agent_id = a.id LEFT JOIN messages m ON m.id = t.message_id
    WHERE a.parent_id = $1 ORDER BY a.created_at";

#[tokio::test]
async fn spawn_agents_makes_what_spawn_agent_makes_and_each_runs_once() {
    let db = Postgres::start().await;
    let alice = db.owner("alice").await;
    alice.execute("SET agents.user_id = 'ann'").await;
    crate::scripted::register_model(&db, "chat").await;
    let (prompts, inputs) = ("ARRAY['One', NULL, 'Three', NULL]", "ARRAY[NULL, '2', '[3]', NULL]::jsonb[]");
    let shared = "budget_usd => 0.5, timeout_seconds => 9, parent_id => $1, options => $2";
    let each =
        format!("SELECT spawn_agent(p, input => i, {shared}) FROM unnest({prompts}, {inputs}) given(p, i)");
    let all = format!("SELECT spawn_agents({prompts}, inputs => {inputs}, {shared})");
    let volume = alice.value("SELECT create_shared_volume('/notes')", &[]).await;

    for options in [json!({"priority": 3, "labels": {"a": 1}}), json!({"resources": [volume]})] {
        let (one_by_one, together) = (alice.spawn(json!({})).await, alice.spawn(json!({})).await);
        alice.rows(&each, &[&one_by_one, &options]).await;
        let ids = alice.value(&all, &[&together, &options]).await;
        let children = alice.rows(CHILDREN, &[&together]).await;
        assert_eq!((children.len(), &children), (4, &alice.rows(CHILDREN, &[&one_by_one]).await));
        let in_order = "SELECT id FROM agents WHERE parent_id = $1 ORDER BY created_at";
        assert_eq!(ids, alice.column(in_order, &[&together]).await);
    }

    let provider = Provider::start(|_| Reply::text("Done")).await;
    let _worker = crate::scripted::worker(&db, &provider, "chat").await.start().await;
    alice.until("SELECT count(*) = 12 FROM agents WHERE status = 'completed'", &[]).await;
    assert_eq!(alice.value("SELECT count(*) FROM agent_runs", &[]).await, 12);

    alice
        .execute(
            r#"CREATE TABLE kept (answer jsonb);
               CREATE FUNCTION keep(r agent_result) RETURNS void LANGUAGE sql AS 'INSERT INTO public.kept VALUES (r.final_result)';
               SELECT spawn_agents('{a,b}', options => '{"on_complete": "keep"}')"#,
        )
        .await;
    alice.until("SELECT count(*) = 2 FROM kept", &[]).await;
}

#[tokio::test]
async fn one_bad_input_spawns_nothing_and_is_named() {
    let db = Postgres::start().await;
    let alice = db.owner("alice").await;
    alice.define("counter", json!({"sandbox": "external", "input_schema": {"type": "integer"}})).await;
    let spawn = "SELECT cardinality(spawn_agents(definition => 'counter',
                     inputs => array_agg(CASE n WHEN $1::int THEN '\"x\"' ELSE to_jsonb(n) END)))
                 FROM generate_series(1, $2::int) n";

    alice.refused(spawn, &[&600, &700]).await.is("22023").mentions("inputs[600]");
    let uneven = "SELECT spawn_agents('{a,b}', inputs => '{1}')";
    alice.refused(uneven, &[]).await.is("22023").mentions("2 prompts and 1 inputs");
    assert_eq!(alice.value(spawn, &[&0, &0]).await, 0);
    assert_eq!(alice.value("SELECT count(*) FROM agents", &[]).await, 0);

    assert_eq!(alice.value(spawn, &[&0, &1_001]).await, 1_001);
    let made = "SELECT count(DISTINCT input) FROM agent_results WHERE status = 'pending'";
    assert_eq!(alice.value(made, &[]).await, 1_001);
    let ids =
        "SELECT count(DISTINCT left(id::text, 2)) AS periods, count(DISTINCT left(id::text, 8)) AS short
               FROM agents";
    assert_eq!(alice.row(ids, &[]).await, json!({"periods": 1, "short": 1_001}));
}

#[tokio::test]
async fn an_agents_own_spawns_count_against_its_limits() {
    let db = Postgres::start().await;
    let alice = db.owner("alice").await;
    db.admin().await.execute(r#"SELECT set_owner_limits('alice', '{"max_descendants": 2}')"#).await;
    let root = alice.live_agent(&db, json!({}), json!({})).await;

    let refusal = root.session.refused("SELECT spawn_agents('{a,b,c}', 'live')", &[]).await;
    refusal.is("54000").mentions("max_descendants");
    root.session.execute("SELECT spawn_agents('{a,b}', 'live')").await;
    let given = "SELECT count(*) FROM tasks WHERE sender_agent_id = $1";
    assert_eq!(alice.value(given, &[&root.agent_id]).await, 2);
}
