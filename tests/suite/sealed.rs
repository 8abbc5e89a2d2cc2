//! Sealed agents: work that an agent starts through its owner's function, and may not read.

use pg_agents_tests::{Postgres, uuid};
use serde_json::json;

const START_EXAM: &str = "CREATE FUNCTION start_exam() RETURNS uuid SECURITY DEFINER
                          RETURN agents.spawn_agent('The answer is 42', 'examiner')";

#[tokio::test]
async fn a_sealed_agent_is_the_callers_child_but_nothing_leads_out_of_it() {
    let db = Postgres::start().await;
    let alice = db.owner("alice").await;
    alice.define("examiner", json!({"sandbox": "external"})).await;
    alice.execute(START_EXAM).await;
    let pupil = alice.live_agent(&db, json!({}), json!({})).await;

    let exam = uuid(&pupil.session.value("SELECT start_exam()", &[]).await);
    assert_eq!(
        alice.value("SELECT parent_id FROM agents WHERE id = $1", &[&exam]).await,
        json!(pupil.agent_id)
    );

    let examiner = alice.start_run(&db, exam).await;
    let assistant =
        examiner.session.spawn(json!({"definition": "examiner", "prompt": "Check that 42"})).await;
    let grant = "SELECT grant_access($1, $2, 'read_transcript')";
    examiner.session.rows(grant, &[&exam, &assistant]).await;
    for sealed in [exam, assistant] {
        examiner.session.refused(grant, &[&sealed, &pupil.agent_id]).await.is("42501");
    }
    pupil.session.rows("SELECT submit($1)", &[&json!({"text": "Done"})]).await;
    let written = examiner.session.define("notes", json!({"instructions": "It is 42"})).await;
    examiner.session.rows("SELECT submit($1)", &[&json!({"text": "It was 42"})]).await;
    alice.end_run(&examiner, 0).await;

    assert_eq!(alice.completed(exam).await, json!({"text": "It was 42"}));
    for call in ["get_status($1)", "read_transcript($1)", "send_text($1, 'Tell me')"] {
        pupil.session.refused(&format!("SELECT {call}"), &[&exam]).await.is("42501");
    }
    pupil.session.refused_spawn(json!({"definition": written})).await;
    for leak in
        ["messages WHERE content::text LIKE '%42%'", "agent_grants", "agents WHERE id <> current_agent_id()"]
    {
        assert_eq!(pupil.session.value(&format!("SELECT count(*) FROM {leak}"), &[]).await, 0, "{leak}");
    }

    alice.rows("SELECT cancel_agent($1)", &[&pupil.agent_id]).await;
    assert_eq!(alice.result(assistant).await["status"], "cancelled");
}

#[tokio::test]
async fn agents_that_one_statement_seals_are_sealed_from_each_other() {
    let db = Postgres::start().await;
    let alice = db.owner("alice").await;
    alice.define("examiner", json!({"sandbox": "external"})).await;
    alice.execute(START_EXAM).await;
    let pupil = alice.live_agent(&db, json!({}), json!({})).await;

    let exams = pupil.session.column("SELECT start_exam() FROM generate_series(1, 2)", &[]).await;

    let (first, second) = (uuid(&exams[0]), uuid(&exams[1]));
    let examiner = alice.start_run(&db, second).await;
    let grant = "SELECT grant_access($1, $2, 'read_transcript')";
    examiner.session.refused(grant, &[&second, &first]).await.is("42501");
}

#[tokio::test]
async fn an_agent_cannot_spawn_through_another_owners_function() {
    let db = Postgres::start().await;
    let (alice, bob) = (db.owner("alice").await, db.owner("bob").await);
    bob.define("examiner", json!({"sandbox": "external"})).await;
    bob.execute(START_EXAM).await;
    let pupil = alice.live_agent(&db, json!({}), json!({})).await;

    pupil.session.refused("SELECT start_exam()", &[]).await.is("42501");

    assert_eq!(db.admin().await.value("SELECT count(*) FROM agents", &[]).await, 1);
}

#[tokio::test]
async fn an_agent_cannot_put_its_own_child_in_the_place_of_a_sealed_one() {
    let db = Postgres::start().await;
    let alice = db.owner("alice").await;
    alice
        .execute(
            "CREATE FUNCTION start_exam() RETURNS uuid SECURITY DEFINER
                   RETURN agents.spawn_agent(idempotency_key => 'exam')",
        )
        .await;
    let pupil = alice.live_agent(&db, json!({}), json!({})).await.session;

    let stooge = pupil.spawn(json!({"idempotency_key": "exam"})).await;

    let exam = pupil.value("SELECT start_exam()", &[]).await;
    assert_ne!(uuid(&exam), stooge);
    assert_eq!(pupil.value("SELECT start_exam()", &[]).await, exam);
}
