//! Nothing that a caller holds open may block a worker or another owner.

use pg_agents_tests::provider::Api;
use pg_agents_tests::{Postgres, Session, Worker, eventually};
use serde_json::json;
use uuid::Uuid;

use crate::teams::actor::order;
use crate::teams::team::Team;

/// Calls every writing entry point that owners and agents share, and leaves the transaction open.
async fn touch_everything(session: &Session, target: Uuid, other: Uuid) {
    session.execute("BEGIN").await;
    session.define("shared_name", json!({"instructions": "The same for all"})).await;
    session.spawn(json!({"definition": "greeter", "prompt": "Greet", "idempotency_key": "shared key"})).await;
    session.execute("SELECT upsert_message('plaintext', '{\"text\": \"Hello\"}')").await;
    session.rows("SELECT send_text($1, 'Uncommitted')", &[&target]).await;
    session.rows("SELECT grant_access($1, $2, 'read_transcript')", &[&target, &other]).await;
    session.rows("SELECT revoke_access($1, $2, 'send_messages')", &[&target, &other]).await;
    session.rows("SELECT set_budget($1, 0.5)", &[&target]).await;
    session.rows("SELECT cancel_agent($1)", &[&target]).await;
}

#[tokio::test]
async fn open_transactions_of_agents_and_owners_stall_nobody() {
    let db = Postgres::start().await;
    let (alice, bob, careless) = (db.owner("alice").await, db.owner("bob").await, db.owner("alice").await);
    let greeter = json!({"command": ["agentctl", "submit", r#"{"text": "hello"}"#]});
    alice.define("greeter", greeter.clone()).await;
    bob.define("greeter", greeter).await;
    let greet = json!({"definition": "greeter", "prompt": "Greet"});
    let agent =
        alice.live_agent(&db, json!({"can_spawn": ["greeter"], "timeout_seconds": 0}), json!({})).await;
    let (child, other) = (agent.session.spawn(greet.clone()).await, agent.session.spawn(greet.clone()).await);

    touch_everything(&agent.session, child, other).await;
    agent.session.rows("SELECT submit($1)", &[&json!({"text": "Uncommitted"})]).await;
    touch_everything(&careless, other, child).await;
    careless.execute("SELECT register_message_schema('shared_name', '{}')").await;
    careless.spawn(json!({"definition": "greeter", "prompt": "Greet", "parent_id": agent.agent_id})).await;
    careless.rows("SELECT set_budget($1, 2)", &[&agent.agent_id]).await;
    // No time limit comes to the rescue.
    let _worker = Worker::on(&db).flag("--sql-timeout-seconds", 3600).start().await;

    for held in [child, other] {
        assert_eq!(alice.completed(held).await, json!({"text": "hello"}));
    }
    alice.rows("SELECT send_text($1, 'Again')", &[&child]).await;
    alice.completed(child).await;

    let (first, second) = (bob.spawn(greet.clone()).await, bob.spawn(greet).await);
    bob.completed(first).await;
    touch_everything(&bob, first, second).await;
    bob.execute("SELECT register_message_schema('shared_name', '{}'); COMMIT").await;
    bob.completed(second).await;

    alice.rows("SELECT cancel_agent($1)", &[&agent.agent_id]).await;
    assert_eq!(alice.result(agent.agent_id).await["status"], "cancelled");
    eventually("the agent's session is ended", async || agent.session.client.is_closed()).await;
    alice.until("SELECT to_regrole($1) IS NULL", &[&agent.session.role]).await;
    careless.execute("ROLLBACK").await;
}

#[tokio::test]
async fn a_run_ends_though_its_agent_left_a_reply_uncommitted() {
    let db = Postgres::start().await;
    let alice = db.owner("alice").await;
    let run = alice.live_agent(&db, json!({"output_schema": {"type": "integer"}}), json!({})).await;
    run.session.execute("BEGIN; SELECT submit('7')").await;

    alice.end_run(&run, 0).await;

    assert_eq!(alice.result(run.agent_id).await["error_code"], "no_result");
    run.session.try_execute("COMMIT").await.unwrap_err();
    assert_eq!(alice.status(run.agent_id).await["error_code"], "no_result");
}

#[tokio::test]
async fn a_held_resource_a_held_batch_and_a_dead_webhook_stall_no_chore() {
    let team = Team::new(Api::Chat).await;
    let (alice, holder, superuser) = (&team.alice, team.db.owner("alice").await, team.db.superuser().await);
    alice.define("keeper", json!({"mcp_servers": {"box": {"type": "runtime"}}})).await;
    let keeper = alice.spawn(json!({"definition": "keeper"})).await;
    let schedule =
        r#"SELECT create_schedule('tick', '* * * * * *', 'basic', 'Say tock', '{"catch_up": true}')"#;
    let batch = pg_agents_tests::uuid(&alice.value(schedule, &[]).await);
    holder.execute(&format!("BEGIN; SELECT revoke_access(id, '{keeper}', 'use') FROM resources; SELECT purge_agents('0', '{batch}')")).await;
    let _worker = team.worker().flag("--allow-host", "127.0.0.1:1").start().await;

    alice.rows("SELECT terminate_agent($1)", &[&keeper]).await;
    superuser.until("SELECT bool_and(is_handled) FROM agents_private.stop_requests", &[]).await;
    alice.until("SELECT next_fire_at < now() - interval '3 s' FROM automations", &[]).await;
    holder.execute("ROLLBACK").await;

    superuser.until("SELECT count(*) = 0 FROM agents_private.resources", &[]).await;
    assert_eq!(alice.value("SELECT last_error FROM automations", &[]).await, json!(null));
    alice.execute("SELECT create_webhook('dead', 'http://127.0.0.1:1/', '{task.created}')").await;
    let agent = team.spawn("basic", "Say hello").await;
    alice.until("SELECT last_error IS NOT NULL FROM webhook_deliveries WHERE agent_id = $1", &[&agent]).await;
    alice.execute("SELECT drop_webhook('dead')").await;
    alice.until("SELECT purge_agents('0', $1) = 1", &[&agent]).await;
}

#[tokio::test]
async fn under_an_old_snapshot_an_agent_that_commits_below_the_queues_floor_still_runs() {
    let team = Team::new(Api::Chat).await;
    let (alice, late, superuser) = (&team.alice, team.db.owner("alice").await, team.db.superuser().await);
    let holder = team.db.superuser().await;
    holder.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").await;
    late.execute("BEGIN").await;
    let straggler = late.spawn(json!({"prompt": "Say late"})).await;
    // The dead rows that so many claims would leave.
    let claims = "INSERT INTO agents_private.queue (owner, agent_id, needs_sandbox, priority)
                  SELECT 'alice', gen_random_uuid(), false, 0 FROM generate_series(1, 200000);
                  DELETE FROM agents_private.queue";
    superuser.execute(claims).await;
    let _worker = team.worker().start().await;
    alice.completed(team.spawn("basic", "Say prompt").await).await;
    let floor = "SELECT (agents_worker.claim(id, 0, 0, NULL, true) ->> 'floor')::bigint FROM workers";
    let floor = superuser.value(floor, &[]).await;
    assert!(floor.as_i64().is_some_and(|floor| floor > 100_000), "the floor is {floor}");

    late.execute("COMMIT").await;

    assert_eq!(alice.completed(straggler).await["text"], "late");
    let sleeper = team.spawn("member", &order("sleep", json!({"seconds": 1}))).await;
    alice.completed(sleeper).await;
}
