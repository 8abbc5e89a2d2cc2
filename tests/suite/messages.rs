//! Typed messages, tasks and replies.

use pg_agents_tests::{Postgres, uuid};
use serde_json::{Value, json};
use uuid::Uuid;

#[tokio::test]
async fn a_message_is_validated_against_its_owners_schema_and_never_changes() {
    let db = Postgres::start().await;
    let (alice, bob) = (db.owner("alice").await, db.owner("bob").await);
    let register = "SELECT register_message_schema('order', $1, 'What to ship')";
    let line = json!({"type": "object", "required": ["count"], "properties": {"count": {"type": "integer"}}});
    let schema = json!({"type": "object", "properties": {"lines": {"type": "array", "items": line}}});
    alice.rows(register, &[&schema]).await;
    let upsert = "SELECT upsert_message('order', $1, id => $2)";
    let (order, id) = (json!({"lines": [{"count": 2}]}), Uuid::new_v4());

    let wrong = json!({"lines": [{"count": 2}, {"count": "many"}]});
    alice.refused(upsert, &[&wrong, &id]).await.is("22023").mentions("lines").mentions("count");

    for _ in 0..2 {
        assert_eq!(alice.value(upsert, &[&order, &id]).await, json!(id));
    }
    assert!(!alice.refused(upsert, &[&json!({"lines": []}), &id]).await.hint.is_empty());
    assert_eq!(
        alice.row("SELECT id, schema_type, content, created_by_agent_id FROM messages", &[]).await,
        json!({"id": id, "schema_type": "order", "content": order, "created_by_agent_id": null})
    );

    alice.rows(register, &[&schema]).await;
    alice.refused(register, &[&json!({"type": "string"})]).await.is("55000");

    assert!(!bob.refused(upsert, &[&order, &Uuid::new_v4()]).await.hint.is_empty());
    bob.rows(register, &[&json!({"type": "string"})]).await;
    bob.rows(upsert, &[&"two of each", &Uuid::new_v4()]).await;

    for (built_in, good, bad) in [
        ("plaintext", json!({"text": "Hello"}), json!({"text": 1})),
        ("structured_critique", json!({"issues": [], "notes_md": "Fine"}), json!({"notes_md": "Fine"})),
        (
            "structured_grade",
            json!({"recall": 0.5, "precision": 1}),
            json!({"recall": "half", "precision": 1}),
        ),
    ] {
        bob.rows("SELECT upsert_message($1, $2)", &[&built_in, &good]).await;
        bob.refused("SELECT upsert_message($1, $2)", &[&built_in, &bad]).await.is("22023");
    }
}

#[tokio::test]
async fn an_agent_answers_its_tasks_oldest_first_and_each_reply_fits_its_schema() {
    let db = Postgres::start().await;
    let alice = db.owner("alice").await;
    alice.define("grader", json!({"sandbox": "external", "output_schema": "structured_grade"})).await;
    let grader = alice.spawn(json!({"definition": "grader"})).await;
    let first = alice.value("SELECT send_text($1, 'Grade essay one')", &[&grader]).await;
    let second = alice.value("SELECT upsert_message('plaintext', $1)", &[&json!({"text": "And two"})]).await;
    alice.rows("SELECT send_message($1, $2)", &[&grader, &second]).await;
    let run = alice.start_run(&db, grader).await;
    let (agent, inbox) = (&run.session, "SELECT content FROM inbox ORDER BY content ->> 'text'");
    assert_eq!(agent.column(inbox, &[]).await, json!([{"text": "And two"}, {"text": "Grade essay one"}]));
    assert_eq!(alice.value("SELECT id FROM await_reply($1, 0)", &[&first]).await, Value::Null);

    agent.refused("SELECT submit($1)", &[&json!({"recall": 1})]).await.is("22023").mentions("precision");
    let grade = json!({"recall": 1, "precision": 0.5});
    let reply = agent.value("SELECT submit($1)", &[&grade]).await;
    assert_eq!(agent.column(inbox, &[]).await, json!([{"text": "And two"}]));

    let by_hand = "SELECT upsert_message($1, $2, in_reply_to => $3)";
    agent.refused(by_hand, &[&"plaintext", &json!({"text": "B+"}), &second]).await.is("22023");
    let other =
        agent.value(by_hand, &[&"structured_grade", &json!({"recall": 0, "precision": 0}), &second]).await;
    agent.refused("SELECT submit($1)", &[&grade]).await.is("55000");
    alice.end_run(&run, 0).await;

    assert_eq!(
        alice
            .row(
                "SELECT id, schema_type, content, created_by_agent_id, in_reply_to FROM await_reply($1)",
                &[&first]
            )
            .await,
        json!({"id": reply, "schema_type": "structured_grade", "content": grade, "created_by_agent_id": grader,
               "in_reply_to": first})
    );
    assert_eq!(
        json!(alice.rows("SELECT status, reply_id FROM tasks ORDER BY created_at", &[]).await),
        json!([{"status": "success", "reply_id": reply}, {"status": "success", "reply_id": other}])
    );
    assert!(!alice.refused("SELECT submit($1)", &[&grade]).await.hint.is_empty());
}

#[tokio::test]
async fn a_reported_failure_fails_the_task_and_a_reply_is_never_a_task() {
    let db = Postgres::start().await;
    let alice = db.owner("alice").await;
    let parent = alice.live_agent(&db, json!({}), json!({})).await;
    let mut children = Vec::new();
    for prompt in ["Find the key", "Find the lock"] {
        children.push(parent.session.spawn(json!({"definition": "live", "prompt": prompt})).await);
    }
    alice.end_run(&parent, 0).await;

    let unlucky = alice.start_run(&db, children[0]).await;
    let task = unlucky.session.row("SELECT message_id, sender_agent_id FROM inbox", &[]).await;
    assert_eq!(uuid(&task["sender_agent_id"]), parent.agent_id);
    unlucky.session.execute("SELECT report_failure('There is no key')").await;
    alice.end_run(&unlucky, 0).await;
    let lucky = alice.start_run(&db, children[1]).await;
    lucky.session.rows("SELECT submit($1)", &[&json!({"text": "On the door"})]).await;
    alice.end_run(&lucky, 0).await;

    let failure = alice.row("SELECT status, error_code, error FROM get_status($1)", &[&children[0]]).await;
    assert_eq!(
        failure,
        json!({"status": "failed", "error_code": "reported_failure", "error": "There is no key"})
    );
    let no_reply = alice.refused("SELECT * FROM await_reply($1)", &[&task["message_id"]]).await;
    no_reply.is("55000").mentions("There is no key");
    assert_eq!(alice.completed(children[1]).await, json!({"text": "On the door"}));
    assert_eq!(alice.status(parent.agent_id).await["status"], "completed");
    assert_eq!(alice.value("SELECT count(*) FROM tasks WHERE agent_id = $1", &[&parent.agent_id]).await, 1);
}
