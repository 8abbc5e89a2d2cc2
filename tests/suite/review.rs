//! A whole story: a parent has a critic's work graded, with SQL alone.

use pg_agents_tests::Postgres;
use pg_agents_tests::provider::{Call, Provider, Reply};
use serde_json::json;

use crate::scripted;

/// The grader's own message names no agent, so it finds the critic through the critique.
const READ_THE_CRITIC: &str = "SELECT t.content FROM messages m, read_transcript(m.created_by_agent_id) t
                               WHERE m.schema_type = 'structured_critique' AND t.role = 'user'";

fn critic_and_grader(call: &Call) -> Reply {
    let submit = |result| Reply::tool("submit", json!({"result": result}));
    if call.system().contains("Criticise") {
        submit(json!({"issues": [], "notes_md": "The parser leaks"}))
    } else if call.step().is_multiple_of(2) {
        Reply::tool("sql", json!({"query": READ_THE_CRITIC}))
    } else {
        submit(json!({"recall": 0.75, "precision": 1}))
    }
}

#[tokio::test]
async fn a_parent_passes_a_critique_by_id_and_lends_the_grader_its_reading_for_a_while() {
    let db = Postgres::start().await;
    let provider = Provider::start(critic_and_grader).await;
    let _worker = scripted::worker(&db, &provider, "responses").await.start().await;
    let alice = db.owner("alice").await;
    alice
        .define("critic", json!({"instructions": "Criticise", "output_schema": "structured_critique"}))
        .await;
    alice
        .define(
            "grader",
            json!({"instructions": "Grade", "tools": ["sql"], "output_schema": "structured_grade"}),
        )
        .await;
    let command = ["python3", "-c", include_str!("../programs/review.py")];
    let spec =
        json!({"command": command, "can_spawn": ["critic", "grader"], "output_schema": "structured_grade"});
    alice.define("parent", spec).await;

    let parent = alice.spawn(json!({"definition": "parent", "prompt": "Have it reviewed"})).await;

    assert_eq!(alice.completed(parent).await, json!({"recall": 0.75, "precision": 1}));
    let result = "SELECT m.schema_type FROM get_status($1) r JOIN messages m ON m.id = r.result_message_id";
    assert_eq!(alice.value(result, &[&parent]).await, "structured_grade");

    // There is one critique: the grader was shown that very message.
    let critique =
        alice.value("SELECT id FROM messages WHERE schema_type = 'structured_critique'", &[]).await;
    let grading = provider.calls().pop().unwrap();
    let shown = grading.first_user_text();
    assert!(shown.contains(critique.as_str().unwrap()) && shown.contains("The parser leaks"), "{shown}");

    let results = grading.tool_results();
    assert!(results[0].text.contains("Review parser.c"), "{results:?}");
    let refused = "SELECT error IS NOT NULL FROM tool_calls WHERE tool_name = 'sql' ORDER BY created_at";
    assert_eq!(alice.column(refused, &[]).await, json!([false, true]), "{results:?}");

    let costs =
        "SELECT cost_usd > 0 AND cost_usd = (SELECT sum(cost_usd) FROM llm_requests) FROM get_status($1)";
    assert_eq!(alice.value(costs, &[&parent]).await, true);
}
