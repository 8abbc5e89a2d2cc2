//! Signed deliveries, through an outbox.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::http::StatusCode;
use axum::response::IntoResponse;
use pg_agents_tests::provider::Api;
use pg_agents_tests::{Site, Visit, tool};
use serde_json::{Value, json};

use crate::teams::actor::{give_up, order};
use crate::teams::team::Team;

const EVENTS: [&str; 7] = [
    "budget.exceeded",
    "message.created",
    "task.completed",
    "task.created",
    "task.failed",
    "task.waiting",
    "tool.called",
];

/// The payloads, as the reference library returns them once it has checked each signature.
pub async fn verified(secret: &Value, visits: &[Visit]) -> Vec<Value> {
    let script = "import json, sys, standardwebhooks
print(json.dumps([standardwebhooks.Webhook(sys.argv[1]).verify(v['body'], v['headers']) for v in json.loads(sys.argv[2])]))";
    let mut python = tokio::process::Command::new(tool("test-python") + "/python");
    let ran = python
        .args(["-c", script, secret.as_str().unwrap(), &json!(visits).to_string()])
        .output()
        .await
        .unwrap();
    assert!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr));
    serde_json::from_slice(&ran.stdout).unwrap()
}

#[tokio::test]
async fn every_event_is_signed_and_reaches_a_receiver_that_was_down_while_a_dead_one_delays_nothing() {
    let team = Team::new(Api::Chat).await;
    let is_up = Arc::new(AtomicBool::new(false));
    let up = is_up.clone();
    let status = move || {
        if up.load(Ordering::SeqCst) { StatusCode::NO_CONTENT } else { StatusCode::SERVICE_UNAVAILABLE }
    };
    let (receiver, dead) =
        tokio::join!(Site::start(move |_| Some(status().into_response())), Site::start(|_| None));
    let _worker = team
        .worker()
        .flag("--allow-host", &receiver.address)
        .flag("--allow-host", &dead.address)
        .start()
        .await;
    let (alice, bob) = (&team.alice, team.db.owner("bob").await);
    let creation = "SELECT create_webhook($1, $2, $3)";
    alice.rows(creation, &[&"dead", &dead.url("/"), &EVENTS]).await;
    let secret = alice.value(creation, &[&"app", &receiver.url("/hook"), &EVENTS]).await;
    for (url, event, words) in [
        ("http://127.0.0.1:9/", "task.failed", "--allow-host 127.0.0.1:9"),
        ("ftp://example.com", "task.failed", "http or https"),
        (&receiver.url("/"), "task.faild", "Did you mean \"task.failed\""),
    ] {
        alice.refused(creation, &[&"bad", &url, &[event]]).await.is("22023").mentions(words);
    }

    alice.execute("BEGIN; SELECT spawn_agent('Say rolled back'); ROLLBACK").await;
    bob.run(json!({"prompt": "Say it is bob's"})).await;
    team.define("asker", json!({"tools": ["ask_user"]})).await;
    let asker = team.spawn("asker", &order("ask_user", json!({"question": "Tea? ☕"}))).await;
    team.until_asleep(asker, "user").await;
    alice.execute("SELECT answer(id, 'Yes') FROM questions").await;
    alice.completed(asker).await;
    alice.run(json!({"prompt": give_up()})).await;
    alice.run(json!({"prompt": "Say too dear", "budget_usd": 0})).await;
    let log = "FROM webhook_deliveries WHERE webhook = 'app'";
    alice
        .until(&format!("SELECT bool_and(status = 'pending') AND max(last_status_code) = 503 {log}"), &[])
        .await;
    is_up.store(true, Ordering::SeqCst);
    alice.until(&format!("SELECT bool_and(status = 'delivered') AND max(attempts) > 1 {log}"), &[]).await;

    let visits = receiver.visits();
    let payloads = verified(&secret, &visits).await;
    let types: BTreeSet<_> = payloads.iter().map(|payload| payload["type"].as_str().unwrap()).collect();
    assert_eq!(Vec::from_iter(types), EVENTS);
    let ids: BTreeSet<_> = visits.iter().map(|visit| &visit.headers["webhook-id"]).collect();
    assert_eq!(alice.column(&format!("SELECT id {log} ORDER BY id"), &[]).await, json!(ids));
    assert_eq!(ids.len(), 13);
    let data = |event| &payloads.iter().find(|payload| payload["type"] == event).unwrap()["data"];
    assert_eq!(
        (&data("task.waiting")["text"], &data("task.waiting")["agent_id"]),
        (&json!("Tea? ☕"), &json!(asker))
    );
    assert_eq!(
        (&data("tool.called")["tool_name"], &data("tool.called")["result"]),
        (&json!("ask_user"), &json!({"answer": "Yes"}))
    );
    assert!(
        !dead.visits().is_empty()
            && visits.iter().all(|it| !it.body.contains("bob") && !it.body.contains("rolled"))
    );
    assert!(!alice.value("SELECT json_agg(w) FROM webhooks w", &[]).await.to_string().contains("whsec"));
    alice.execute("SELECT drop_webhook('dead')").await;
    assert_eq!(alice.column("SELECT DISTINCT webhook FROM webhook_deliveries", &[]).await, json!(["app"]));
}
