//! `on_complete` and `completion_check`: the owner's functions, called for an agent.

use pg_agents_tests::provider::{Provider, Reply};
use pg_agents_tests::{Postgres, uuid};
use serde_json::json;

use crate::programs::spawn_script;
use crate::scripted;

const OUTCOMES: &str = "
    CREATE TABLE outcomes (agent uuid, status text, result jsonb, input jsonb,
                           ran_as name DEFAULT current_user,
                           for_agent uuid DEFAULT agents.current_agent_id(),
                           end_user text DEFAULT agents.current_end_user());
    CREATE FUNCTION keep(r agents.agent_result) RETURNS void LANGUAGE sql AS
        'INSERT INTO public.outcomes VALUES (r.agent_id, r.status, r.final_result, r.input)'";

async fn obliging_model() -> Provider {
    Provider::start(|call| match call.last_user_text() {
        task if task.contains("Refuse") => Reply::tool("report_failure", json!({"message": "No"})),
        task if task.contains("Hang") => Reply::hang(),
        _ => Reply::text("Done"),
    })
    .await
}

#[tokio::test]
async fn on_complete_is_called_once_a_task_as_its_owner_whatever_the_outcome() {
    let db = Postgres::start().await;
    let provider = obliging_model().await;
    let _first = scripted::worker(&db, &provider, "chat").await.start().await;
    let _second = scripted::worker(&db, &provider, "chat").await.start().await;
    let alice = db.owner("alice").await;
    alice.execute(OUTCOMES).await;
    alice.define("kept", json!({"on_complete": "keep"})).await;
    alice.execute("SET agents.user_id = 'carol'").await;

    let done = alice.spawn(json!({"input": {"row": 7}, "options": {"on_complete": "keep"}})).await;
    alice.until("SELECT count(*) = 1 FROM outcomes", &[]).await;
    assert_eq!(
        alice.row("SELECT * FROM outcomes", &[]).await,
        json!({"agent": done, "status": "completed", "result": {"text": "Done"}, "input": {"row": 7},
               "ran_as": "alice", "for_agent": done, "end_user": "carol"})
    );

    alice.rows("SELECT send_text($1, 'Refuse')", &[&done]).await;
    alice.spawn(json!({"definition": "kept", "prompt": "Hang", "timeout_seconds": 1})).await;
    let unwanted = alice.spawn(json!({"definition": "kept", "prompt": "Hang"})).await;
    alice.rows("SELECT cancel_agent($1)", &[&unwanted]).await;

    alice.until("SELECT count(*) >= 4 AND NOT EXISTS (SELECT FROM callbacks) FROM outcomes", &[]).await;
    let statuses = alice.column("SELECT status FROM outcomes ORDER BY 1", &[]).await;
    assert_eq!(statuses, json!(["cancelled", "completed", "failed", "timed_out"]));
}

#[tokio::test]
async fn a_callback_that_raises_hangs_or_oversteps_is_recorded_and_holds_nothing_up() {
    let db = Postgres::start().await;
    let provider = obliging_model().await;
    let _worker =
        scripted::worker(&db, &provider, "chat").await.flag("--sql-timeout-seconds", 2).start().await;
    let (alice, bob) = (db.owner("alice").await, db.owner("bob").await);
    alice.execute(OUTCOMES).await;
    let with_callback = async |name: &str, body: &str| {
        let signature = format!("{name}(r agents.agent_result) RETURNS void");
        alice
            .execute(&format!("CREATE FUNCTION {signature} LANGUAGE plpgsql AS $$ BEGIN {body}; END $$"))
            .await;
        let agent = alice.spawn(json!({"prompt": "Work", "options": {"on_complete": name}})).await;
        alice.completed(agent).await;
        agent
    };
    let failed_with = "SELECT attempts > 0 AND last_error LIKE $2 FROM callbacks WHERE agent_id = $1";

    alice.execute("ALTER TABLE outcomes ADD CONSTRAINT not_yet CHECK (false)").await;
    let early = with_callback("early", "PERFORM public.keep(r)").await;
    alice.until(failed_with, &[&early, &"%not_yet%"]).await;
    alice.execute("ALTER TABLE outcomes DROP CONSTRAINT not_yet").await;
    alice.until("SELECT count(*) = 0 FROM callbacks", &[]).await;
    assert_eq!(alice.value("SELECT agent FROM outcomes", &[]).await, json!(early));

    let climber = with_callback("climb", "RESET ROLE; SET ROLE worker").await;
    alice.until(failed_with, &[&climber, &"%role%"]).await;
    let swallow = "LOOP BEGIN PERFORM pg_sleep(600); EXCEPTION WHEN query_canceled THEN NULL; END; END LOOP";
    let stubborn = with_callback("stubborn", swallow).await;
    alice.until(failed_with, &[&stubborn, &"%"]).await;

    let chained = with_callback("chain", "PERFORM agents.spawn_agent('Follow up')").await;
    alice.until("SELECT status = 'completed' FROM agents WHERE parent_id = $1", &[&chained]).await;

    // The right to execute is checked when the function is named, and again at each call.
    let borrowed = json!({"options": {"on_complete": "keep"}});
    let bobs = bob.spawn(borrowed.clone()).await;
    alice.execute("REVOKE EXECUTE ON FUNCTION keep FROM PUBLIC; GRANT INSERT ON outcomes TO bob").await;
    bob.refused_spawn(borrowed).await.is("42501");
    bob.rows("SELECT send_text($1, 'Work')", &[&bobs]).await;
    bob.until(failed_with, &[&bobs, &"%keep%"]).await;
    assert_eq!(alice.value("SELECT count(*) FROM outcomes", &[]).await, 1);
}

#[tokio::test]
async fn an_agent_cannot_name_a_callback_but_its_children_keep_their_definitions() {
    let db = Postgres::start().await;
    let provider = obliging_model().await;
    let _worker = scripted::worker(&db, &provider, "chat").await.start().await;
    let alice = db.owner("alice").await;
    alice.execute(OUTCOMES).await;
    alice.define("kept", json!({"on_complete": "keep"})).await;
    let agent = alice.live_agent(&db, json!({"can_spawn": ["kept"]}), json!({})).await.session;

    agent
        .refused_spawn(json!({"prompt": "Work", "options": {"on_complete": "public.keep"}}))
        .await
        .is("42501");
    agent
        .refused("SELECT define_agent('mine', $1)", &[&json!({"on_complete": "public.keep"})])
        .await
        .is("42501");
    let child = agent.spawn(json!({"definition": "kept", "prompt": "Work"})).await;

    alice.until("SELECT ran_as = 'alice' FROM outcomes WHERE agent = $1", &[&child]).await;
}

#[tokio::test]
async fn a_completion_check_decides_whether_a_result_stands() {
    let db = Postgres::start().await;
    let submit = |number: i32| Reply::tool("submit", json!({"result": number}));
    let provider = Provider::play([submit(7), submit(8)]).await;
    let _worker = scripted::worker(&db, &provider, "chat").await.start().await;
    let alice = db.owner("alice").await;
    alice
        .execute(
            "CREATE FUNCTION is_even(agent_id uuid, result jsonb) RETURNS text RETURN CASE
                 WHEN current_user <> 'alice' OR agents.current_agent_id() IS DISTINCT FROM agent_id THEN 'Who?'
                 WHEN 1 / result::int IS NOT NULL AND result::int % 2 = 1 THEN result::text || ' is odd'
             END",
        )
        .await;
    let spec = json!({"output_schema": {"type": "integer"}, "completion_check": "is_even"});
    alice.define("picker", spec.clone()).await;

    let mended = alice.spawn(json!({"definition": "picker", "prompt": "Pick a number"})).await;
    assert_eq!(alice.completed(mended).await, 8);
    assert!(provider.calls()[1].last_tool_result().unwrap().contains("7 is odd"));

    assert_eq!(alice.completed(spawn_script(&alice, "agentctl submit 4", spec.clone()).await).await, 4);
    let outside = alice.live_agent(&db, spec.clone(), json!({})).await;
    let task = uuid(&outside.session.value("SELECT message_id FROM inbox", &[]).await);
    outside.session.execute("SELECT submit('5')").await;
    assert_eq!(alice.value("SELECT id IS NULL FROM await_reply($1, 0)", &[&task]).await, true);
    alice.end_run(&outside, 0).await;

    for (agent, words) in [
        (spawn_script(&alice, "agentctl submit 3", spec.clone()).await, "3 is odd"),
        (spawn_script(&alice, "agentctl submit 0", spec).await, "division by zero"),
        (outside.agent_id, "5 is odd"),
    ] {
        let result = alice.result(agent).await;
        assert_eq!(result["error_code"], "check_failed", "{result}");
        assert!(result["final_result"].is_null() && result["error"].to_string().contains(words), "{result}");
    }
}
