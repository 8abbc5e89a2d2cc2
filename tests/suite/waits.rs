//! `run_agent` and the waits.

use pg_agents_tests::{Postgres, Worker};
use serde_json::{Value, json};

#[tokio::test]
async fn run_agent_commits_waits_and_returns_the_result() {
    let db = Postgres::start().await;
    let _worker = Worker::on(&db).start().await;
    let alice = db.owner("alice").await;
    alice.define("greeter", json!({"command": ["echo", "hello"]})).await;

    let mut result = alice.row("CALL run_agent('Greet', 'greeter')", &[]).await;

    assert_eq!(result["agent_id"].take(), alice.value("SELECT id FROM agents", &[]).await);
    assert_eq!(
        result,
        json!({"agent_id": null, "status": "completed", "final_result": {"text": "hello"}, "error": null})
    );
}

#[tokio::test]
async fn waits_return_results_in_the_order_given_or_the_present_status_when_time_runs_out() {
    let db = Postgres::start().await;
    let (alice, waiter) = (db.owner("alice").await, db.owner("alice").await);
    let quick = alice.live_agent(&db, json!({}), json!({})).await;
    let slow = alice.live_agent(&db, json!({}), json!({})).await;
    let ids = [slow.agent_id, quick.agent_id];
    let reply = quick.session.value("SELECT submit($1)", &[&json!({"text": "quick"})]).await;
    alice.end_run(&quick, 0).await;

    let early = alice.rows("SELECT agent_id, status, error_code FROM await_many($1, 1)", &[&ids]).await;
    assert_eq!(
        json!(early),
        json!([{"agent_id": slow.agent_id, "status": "running", "error_code": "await_timeout"},
               {"agent_id": quick.agent_id, "status": "completed", "error_code": null}])
    );
    let result = alice.result(quick.agent_id).await;
    assert_eq!((&result["result_message_id"], &result["cost_usd"]), (&reply, &json!(0)));
    assert_eq!(
        alice.row("SELECT * FROM agent_results WHERE agent_id = $1", &[&quick.agent_id]).await,
        result
    );

    let finish_meanwhile = async {
        let waiting = "SELECT query LIKE 'SELECT status FROM await_many%' AND wait_event_type <> 'Client' FROM pg_stat_activity";
        alice.until(waiting, &[]).await;
        alice.end_run(&slow, 1).await;
    };
    let wait = async { waiter.column("SELECT status FROM await_many($1)", &[&ids]).await };
    assert_eq!(tokio::join!(wait, finish_meanwhile).0, json!(["failed", "completed"]));
    assert!(alice.rows("SELECT * FROM await_many('{}')", &[]).await.is_empty());

    alice.rows("SELECT send_text($1, 'One more thing')", &[&quick.agent_id]).await;
    let after = alice.row("SELECT * FROM await_completion($1, 0)", &[&quick.agent_id]).await;
    assert_eq!((&after["status"], &after["final_result"]), (&json!("pending"), &Value::Null));
}

#[tokio::test]
async fn a_wait_that_could_never_end_raises_at_once() {
    let db = Postgres::start().await;
    let alice = db.owner("alice").await;
    alice.define("clerk", json!({"sandbox": "external"})).await;

    let uncommitted = "SELECT * FROM await_completion(spawn_agent('Hi', 'clerk'))";
    alice.refused(uncommitted, &[]).await.is("55000");

    alice.execute("BEGIN; SAVEPOINT inner_work").await;
    let id = alice.spawn(json!({"definition": "clerk", "prompt": "Hi"})).await;
    alice.execute("RELEASE inner_work").await;
    alice.refused("SELECT * FROM await_many($1)", &[&[id]]).await.is("55000");
    alice.execute("ROLLBACK").await;

    let id = alice.spawn(json!({"definition": "clerk", "prompt": "Hi"})).await;
    alice.refused("SELECT * FROM await_reply(send_text($1, 'Hello?'))", &[&id]).await.is("55000");
    for level in ["REPEATABLE READ", "SERIALIZABLE"] {
        alice.execute(&format!("BEGIN ISOLATION LEVEL {level}")).await;
        alice.refused("SELECT * FROM await_completion($1)", &[&id]).await.is("55000");
        alice.execute("ROLLBACK").await;
    }
}

#[tokio::test]
async fn wait_for_holds_no_snapshot_while_it_waits() {
    let db = Postgres::start().await;
    let (alice, waiter, observer) = (db.owner("alice").await, db.owner("alice").await, db.superuser().await);
    let run = alice.live_agent(&db, json!({}), json!({})).await;

    let watch = async {
        let in_the_call = "query LIKE 'CALL wait_for%' AND wait_event_type <> 'Client'";
        observer.until(&format!("SELECT {in_the_call} FROM pg_stat_activity"), &[]).await;
        let later = observer.value("SELECT pg_current_xact_id()::xid::text", &[]).await;
        let released = format!(
            "SELECT backend_xmin IS NULL OR age(backend_xmin) < age($1::xid) FROM pg_stat_activity WHERE {in_the_call}"
        );
        observer.until(&released, &[&later]).await;
        alice.end_run(&run, 0).await;
    };
    let wait = async {
        waiter.rows("CALL wait_for($1)", &[&[run.agent_id]]).await;
        waiter.status(run.agent_id).await
    };

    assert_eq!(tokio::join!(wait, watch).0["status"], "completed");
}

#[tokio::test]
async fn a_message_that_commits_late_is_never_answered_with_the_result_from_before_it() {
    let db = Postgres::start().await;
    let (alice, slow) = (db.owner("alice").await, db.owner("alice").await);
    alice.define("echo", json!({"sandbox": "external"})).await;
    let agent = alice.spawn(json!({"definition": "echo"})).await;
    let echo = async || {
        let run = alice.start_run(&db, agent).await;
        run.session.execute("SELECT submit(content) FROM inbox").await;
        alice.end_run(&run, 0).await;
        alice.completed(agent).await
    };

    slow.execute("BEGIN").await;
    slow.rows("SELECT send_text($1, 'late')", &[&agent]).await;
    alice.rows("SELECT send_text($1, 'prompt')", &[&agent]).await;
    assert_eq!(echo().await, json!({"text": "prompt"}));
    slow.execute("COMMIT").await;

    assert_eq!(echo().await, json!({"text": "late"}));
}
