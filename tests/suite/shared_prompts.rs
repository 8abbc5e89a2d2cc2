//! The agents of one definition share one stored copy of its system prompt and tools.

use pg_agents_tests::provider::{API_KEY, Provider, Reply};
use pg_agents_tests::{Postgres, Session};
use serde_json::{Value, json};

use crate::scripted;

async fn copies_of(superuser: &Session, text: &str) -> Value {
    superuser.value("SELECT count(*) FROM agents_private.items WHERE strpos(body, $1) > 0", &[&text]).await
}

#[tokio::test]
async fn a_prompt_is_stored_once_and_every_request_still_reads_whole() {
    let db = Postgres::start().await;
    let own_request =
        "SELECT bool_and(strpos(request_body::text, 'House ' || 'rules') > 0) AS is_whole FROM llm_requests";
    let provider = Provider::start(move |call| match call.tool_results().pop() {
        None => Reply::tool("sql", json!({"query": own_request})),
        Some(result) => Reply::text(result.text),
    })
    .await;
    let worker = scripted::worker(&db, &provider, "chat").await;
    let _worker = worker.anthropic(&provider.origin(), API_KEY).start().await;
    let (alice, superuser) = (db.owner("alice").await, db.superuser().await);

    for api in ["chat", "responses", "messages"] {
        scripted::register_model(&db, api).await;
        let rules = format!("House rules for {api}.");
        alice.define("clerk", json!({"instructions": rules.repeat(20), "tools": ["sql"]})).await;
        let calls_before = provider.calls().len();
        let mut agents = Vec::new();
        for _ in 0..2 {
            let agent = alice.spawn(json!({"definition": "clerk", "prompt": "Read your request"})).await;
            let read = alice.completed(agent).await;
            assert!(read["text"].as_str().is_some_and(|text| text.contains("true")), "{read}");
            agents.push(agent);
        }
        assert_eq!(copies_of(&superuser, &rules).await, 1, "{api}");

        assert_eq!(alice.value("SELECT purge_agents('0', $1)", &[&agents[0]]).await, 1);
        let stored = "SELECT request_body FROM llm_requests WHERE agent_id = $1 ORDER BY created_at";
        let sent: Vec<_> =
            provider.calls()[calls_before + 2..].iter().map(|call| call.body.clone()).collect();
        assert_eq!(alice.column(stored, &[&agents[1]]).await, json!(sent), "{api}");
    }
}

#[tokio::test]
async fn a_schema_that_came_with_a_spawn_is_purged_with_its_agent() {
    let db = Postgres::start().await;
    let provider = Provider::start(|_| Reply::tool("submit", json!({"result": "ann's diagnosis"}))).await;
    let _worker = scripted::worker(&db, &provider, "chat").await.start().await;
    let (alice, superuser) = (db.owner("alice").await, db.superuser().await);

    let schema = json!({"enum": ["ann's diagnosis", "her other illness"]});
    alice.completed(alice.spawn(json!({"prompt": "Choose", "output_schema": schema})).await).await;
    assert_ne!(copies_of(&superuser, "her other illness").await, 0);

    alice.execute("SELECT purge_agents('0')").await;
    assert_eq!(copies_of(&superuser, "her other illness").await, 0);
}
