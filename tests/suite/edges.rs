//! Where two features meet.

use pg_agents_tests::Postgres;
use pg_agents_tests::provider::{Gate, Provider, Reply};
use serde_json::json;

use crate::scripted;

#[tokio::test]
async fn an_owner_cannot_leave_its_limits_behind_by_becoming_the_group_role() {
    let db = Postgres::start().await;
    let alice = db.owner("alice").await;
    alice.execute("SET ROLE agents_user").await;
    alice.refused_spawn(json!({"prompt": "Spend"})).await.is("42501");
}

#[tokio::test]
async fn a_purge_leaves_alone_a_tree_that_is_being_given_work() {
    let db = Postgres::start().await;
    let (alice, purger) = (db.owner("alice").await, db.owner("alice").await);
    let (batch, chat) = (alice.spawn(json!({})).await, alice.spawn(json!({})).await);
    alice.spawn(json!({})).await;

    alice.execute("BEGIN").await;
    alice.spawn(json!({"prompt": "Late", "parent_id": batch})).await;
    alice.rows("SELECT send_text($1, 'Late')", &[&chat]).await;

    assert_eq!(purger.value("SELECT purge_agents('0')", &[]).await, 1);
}

#[tokio::test]
async fn a_run_keeps_the_output_schema_that_it_began_with() {
    let (db, gate) = (Postgres::start().await, Gate::new());
    let provider = Provider::play([Reply::text("Prose").held_by(&gate), Reply::text("7")]).await;
    let _worker = scripted::worker(&db, &provider, "chat").await.start().await;
    let alice = db.owner("alice").await;
    alice.define("counter", json!({"output_schema": {"type": "integer"}})).await;
    let agent = alice.spawn(json!({"prompt": "Talk"})).await;
    gate.reached_by(1).await;

    alice.rows("SELECT set_definition($1, 'counter')", &[&agent]).await;
    gate.open();

    assert_eq!(alice.completed(agent).await, json!({"text": "Prose"}));
    alice.rows("SELECT send_text($1, 'Count')", &[&agent]).await;
    assert_eq!(alice.completed(agent).await, 7);
}

#[tokio::test]
async fn an_agent_cannot_shape_what_its_owners_callback_trusts() {
    let db = Postgres::start().await;
    let alice = db.owner("alice").await;
    alice.execute("CREATE FUNCTION keep(r agents.agent_result) RETURNS int RETURN 1").await;
    alice.define("kept", json!({"on_complete": "keep", "output_schema": {"type": "integer"}})).await;
    let spec = json!({"on_complete": "keep", "can_spawn": ["kept"]});
    let parent = alice.live_agent(&db, spec, json!({})).await;

    let reshaped = json!({"definition": "kept", "prompt": "Work", "output_schema": {"type": "string"}});
    parent.session.refused_spawn(reshaped).await.is("42501");
    let helper = parent.session.spawn(json!({"definition": "live", "input": {"row": 2}})).await;
    alice.end_run(&alice.start_run(&db, helper).await, 0).await;
    alice.end_run(&parent, 0).await;

    assert_eq!(alice.column("SELECT agent_id FROM callbacks", &[]).await, json!([parent.agent_id]));
}

#[tokio::test]
async fn requests_keep_clear_of_what_real_servers_choke_on() {
    for api in ["chat", "responses"] {
        let db = Postgres::start().await;
        let critique = json!({"result": {"issues": []}});
        let provider =
            Provider::play([Reply::raw_tool("submit", r#"{"torn"#), Reply::tool("submit", critique)]).await;
        let _worker = scripted::worker(&db, &provider, api).await.start().await;
        let alice = db.owner("alice").await;

        // Its schema has an array with no `items`.
        let critic = alice.spawn(json!({"prompt": "Review", "output_schema": "structured_critique"})).await;

        alice.completed(critic).await;
        assert!(!provider.calls()[1].raw.contains("torn"));
        let kept = "SELECT args FROM tool_calls WHERE status = 'failed'";
        assert_eq!(alice.value(kept, &[]).await, r#"{"torn"#);
    }
}

#[tokio::test]
async fn a_token_in_a_tool_call_does_not_undo_a_revocation() {
    let (db, gate) = (Postgres::start().await, Gate::new());
    let held = gate.clone();
    let provider = Provider::start(move |call| {
        let look = Reply::tool("get_status", json!({"agent": call.first_user_text().lines().next()}));
        [look.clone(), look.held_by(&held), Reply::text("Done")][call.step()].clone()
    })
    .await;
    let _worker = scripted::worker(&db, &provider, "chat").await.start().await;
    let alice = db.owner("alice").await;
    alice.define("bearer", json!({"tools": ["get_status"]})).await;
    let target = alice.spawn(json!({})).await;
    let token = alice.value("SELECT create_token($1)", &[&target]).await;
    let bearer = alice.spawn(json!({"definition": "bearer", "prompt": token})).await;
    gate.reached_by(1).await;

    alice.rows("SELECT revoke_access($1, $2, 'read_transcript')", &[&target, &bearer]).await;
    gate.open();

    alice.completed(bearer).await;
    let statuses = alice.column("SELECT status FROM tool_calls ORDER BY created_at", &[]).await;
    assert_eq!(statuses, json!(["success", "failed"]));
}
