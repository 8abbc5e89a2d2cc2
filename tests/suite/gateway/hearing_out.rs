//! A call whose run is stopped is read to its end, and charged what it used.

use nix::sys::signal::Signal;
use pg_agents_tests::docker::{containers_of, docker};
use pg_agents_tests::eventually;
use pg_agents_tests::provider::{Api, Gate, Reply, in_order};
use serde_json::{Value, json};
use uuid::Uuid;

use super::caps::{outcomes, spawn_batch};
use super::rig::{Rates, Rig, model, usd};
use crate::teams::team::Team;

/// The first reply waits for the gate.
async fn slow_then_quick(gate: &Gate) -> Rig {
    Rig::start(in_order([Reply::text("Slow").held_by(gate), Reply::text("Quick")])).await
}

async fn spawn(rig: &Rig) -> Uuid {
    rig.alice.spawn(json!({"prompt": "Go", "model": model(Api::Chat)})).await
}

async fn said(rig: &Rig, agent: Uuid) -> Value {
    rig.alice.column("SELECT content FROM read_transcript($1) WHERE role = 'assistant'", &[&agent]).await
}

#[tokio::test]
async fn a_batch_that_is_cancelled_and_resumed_is_charged_what_it_used() {
    let gate = Gate::new();
    let reply = Reply::text("Done").usage(300, 300).held_by(&gate);
    let rig = Rig::start(move |_| reply.clone()).await;
    let batch = spawn_batch(&rig, 20).await;
    gate.reached_by(10).await;

    rig.alice.rows("SELECT cancel_agent($1)", &[&batch]).await;
    rig.alice.until("SELECT bool_and(ended_at IS NOT NULL) FROM agent_runs", &[]).await;
    rig.alice.rows("SELECT resume_agent($1)", &[&batch]).await;
    let are_put_off = "SELECT count(*) >= 10 FROM agents_private.queue WHERE not_before IS NOT NULL";
    rig.db.superuser().await.until(are_put_off, &[]).await;
    gate.open();
    assert_eq!(outcomes(&rig, batch).await, json!({"completed": 20}));
    assert_eq!(rig.provider.bills().len(), 20, "a row was paid for twice");
    rig.assert_ledger_matches_provider().await;
}

#[tokio::test]
async fn an_agent_whose_sandbox_dies_during_a_call_goes_on_from_that_reply() {
    let gate = Gate::new();
    let reply = Reply::text("Done").held_by(&gate);
    let team = Team::scripted(Api::Chat, move |_| reply.clone()).await;
    let _worker = team.worker().start().await;
    team.alice.define("boxed", json!({"tools": ["exec"]})).await;
    let agent = team.spawn("boxed", "Go").await;
    gate.reached_by(1).await;

    docker(&["kill", &containers_of(agent)[0]]);

    let is_put_off = "SELECT count(*) = 1 FROM agents_private.queue q, agents_private.runs r
                      WHERE r.status = 'lost' AND q.not_before > r.ended_at + interval '3 seconds'";
    team.db.superuser().await.until(is_put_off, &[]).await;
    gate.open();
    assert_eq!(
        (team.alice.completed(agent).await, team.provider.calls().len()),
        (json!({"text": "Done"}), 1)
    );
}

#[tokio::test]
async fn a_resume_waits_for_a_reply_only_so_long_and_a_later_one_stays_out_of_the_transcript() {
    let gate = Gate::new();
    let rig = slow_then_quick(&gate).await;
    let agent = spawn(&rig).await;
    gate.reached_by(1).await;
    rig.alice.rows("SELECT cancel_agent($1)", &[&agent]).await;
    rig.alice.rows("SELECT resume_agent($1)", &[&agent]).await;
    let a_minute_passes = "UPDATE agents_private.tasks SET created_at = created_at - interval '1 minute'";
    rig.db.superuser().await.execute(a_minute_passes).await;
    rig.alice.completed(agent).await;

    gate.open();
    rig.assert_ledger_matches_provider().await;
    assert_eq!((rig.provider.bills().len(), said(&rig, agent).await), (2, json!(["Quick"])));
    let rows = rig.ledger(agent).await;
    let [first, second] = [0, 1].map(|row| rows[row]["response_body"].to_string());
    assert!(first.contains("Slow") && second.contains("Quick"), "{rows:?}");
}

#[tokio::test]
async fn a_call_that_costs_nothing_is_hung_up_on_and_is_not_logged_as_a_failure() {
    let mut rig = Rig::start(|_| Reply::hang()).await;
    let zero = usd("0");
    let free = Rates { input: zero, cache_read: zero, cache_write: zero, output: zero };
    rig.register(&model(Api::Chat), Api::Chat, free, json!({})).await;
    let agent = spawn(&rig).await;
    rig.provider.wait_for_calls(1).await;
    rig.alice.rows("SELECT cancel_agent($1)", &[&agent]).await;
    eventually("the server is free", async || rig.provider.in_flight() == 0).await;
    rig.worker.stop().await;
    let log = rig.worker.log();
    assert!(!log.contains("a model call failed"), "{log}");
}

#[tokio::test]
async fn a_deploy_waits_past_the_drain_for_a_reply_and_keeps_it() {
    let gate = Gate::new();
    let mut rig = slow_then_quick(&gate).await;
    rig.worker.stop().await;
    rig.worker =
        rig.another_worker().flag("--drain-seconds", 0).flag("--call-drain-seconds", 600).start().await;
    let agent = spawn(&rig).await;
    gate.reached_by(1).await;

    rig.worker.signal(Signal::SIGTERM);
    eventually("the drain is over", async || rig.worker.log().contains("model calls in flight")).await;
    gate.open();
    assert!(rig.worker.exit_status().await.success());
    rig.worker = rig.another_worker().start().await;
    assert_eq!(rig.alice.completed(agent).await["text"], "Slow");
    rig.assert_ledger_matches_provider().await;
}

#[tokio::test]
async fn a_deploy_hands_on_an_agent_whose_reply_is_very_late_and_still_hears_that_out() {
    let gate = Gate::new();
    let mut rig = slow_then_quick(&gate).await;
    rig.worker.stop().await;
    let mut leaving =
        rig.another_worker().flag("--drain-seconds", 0).flag("--call-drain-seconds", 10).start().await;
    let agent = spawn(&rig).await;
    gate.reached_by(1).await;
    rig.worker = rig.another_worker().start().await;

    leaving.signal(Signal::SIGTERM);
    rig.provider.wait_for_calls(2).await;
    gate.open();
    assert!(leaving.exit_status().await.success());
    assert_eq!(rig.alice.completed(agent).await["text"], "Quick");
    rig.assert_ledger_matches_provider().await;
}

#[tokio::test]
async fn a_second_signal_gives_up_on_a_programs_stream_which_is_charged_its_reservation() {
    let gate = Gate::new();
    let mut rig = Rig::start(in_order([Reply::text("Once upon a time").paused_by(&gate)])).await;
    rig.worker.stop().await;
    rig.worker =
        rig.another_worker().flag("--drain-seconds", 0).flag("--call-drain-seconds", 600).start().await;
    let caller = rig.caller(Api::Chat, json!({})).await;
    let _stream = caller.open(caller.request("Tell", json!({"stream": true}))).await;

    rig.worker.signal(Signal::SIGTERM);
    eventually("the drain is over", async || rig.worker.log().contains("model calls in flight")).await;
    assert!(rig.worker.stop().await.success());
    assert_eq!(rig.entry(caller.agent).await["estimated"], true);
}

#[tokio::test]
async fn a_reply_that_was_heard_out_before_a_resume_is_used_and_not_bought_again() {
    for api in Api::ALL {
        let gate = Gate::new();
        let query = Reply::tool("sql", json!({"query": "SELECT 6 * 7"})).reasoning("Hmm").held_by(&gate);
        let second_gate = Gate::new();
        let rig = Rig::start(in_order([query, Reply::text("It is 42").held_by(&second_gate)])).await;
        rig.alice.define("counter", json!({"tools": ["sql"], "model": model(api)})).await;
        let agent = rig.alice.spawn(json!({"definition": "counter", "prompt": "Count"})).await;
        for gate in [gate, second_gate] {
            gate.reached_by(1).await;
            rig.alice.rows("SELECT cancel_agent($1)", &[&agent]).await;
            rig.alice.until("SELECT bool_and(ended_at IS NOT NULL) FROM agent_runs", &[]).await;
            gate.open();
            rig.settled().await;
            rig.alice.rows("SELECT resume_agent($1)", &[&agent]).await;
        }
        assert_eq!(rig.alice.completed(agent).await["text"], "It is 42");
        let calls = rig.provider.calls();
        assert_eq!(calls.len(), 2);
        assert!(calls[1].last_tool_result().is_some_and(|result| result.contains("42")), "{}", calls[1].raw);
        rig.assert_ledger_matches_provider().await;
    }
}

#[tokio::test]
async fn a_reply_that_comes_during_the_next_run_leaves_that_runs_items_alone() {
    let (late, next) = (Gate::new(), Gate::new());
    let rig =
        Rig::start(in_order([Reply::text("Slow").held_by(&late), Reply::text("Quick").held_by(&next)])).await;
    let agent = spawn(&rig).await;
    late.reached_by(1).await;
    rig.alice.rows("SELECT cancel_agent($1)", &[&agent]).await;
    rig.alice.until("SELECT bool_and(ended_at IS NOT NULL) FROM agent_runs", &[]).await;
    rig.alice.rows("SELECT send_text($1, 'Never mind')", &[&agent]).await;
    next.reached_by(1).await;
    late.open();
    rig.alice.until("SELECT count(*) = 1 FROM llm_requests", &[]).await;
    next.open();
    assert_eq!(rig.alice.completed(agent).await["text"], "Quick");
    assert_eq!(said(&rig, agent).await, json!(["Quick"]));
}
