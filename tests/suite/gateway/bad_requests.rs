//! A request that is broken, or not the run's to make, gets the API's own error and is not forwarded.

use pg_agents_tests::provider::{Api, Reply};
use pg_agents_tests::{eventually, http};
use serde_json::json;

use super::caller::{Answer, Caller};
use super::rig::{Rates, Rig};

async fn rig() -> Rig {
    Rig::start(|_| Reply::text("Hello")).await
}

#[tokio::test]
async fn a_body_that_is_no_request_is_a_400() {
    let rig = rig().await;
    for api in Api::ALL {
        let caller = rig.caller(api, json!({})).await;
        let good = caller.capped("Hi", 100).to_string();
        let deep = format!("{}{}", "[".repeat(100_000), "]".repeat(100_000));
        let bodies = [
            String::new(),
            "[]".into(),
            "null".into(),
            good[..good.len() - 1].into(),
            format!("{good} trailing"),
            good.replace(r#""Hi""#, &deep),
            good.replace("100", "-100"),
            good.replace("100", "1e400"),
            good.replace("100", r#""many""#),
            caller.request("Hi", json!({caller.conversation(): 7})).to_string(),
        ];
        for body in bodies {
            println!("{api:?}: {body:.120}");
            caller.send(body).await.refused(400, "");
        }
        let not_utf8 = caller.prepare("").body(b"{\"model\": \"\xff\"}".to_vec()).send().await;
        Answer::read(api, not_utf8.expect("a response")).await.refused(400, "");
    }
    assert_eq!(rig.provider.calls().len(), 0);
}

#[tokio::test]
async fn a_request_that_begins_like_the_last_one_is_checked_and_kept_like_any_other() {
    let rig = rig().await;
    for api in Api::ALL {
        let caller = rig.caller(api, json!({})).await;
        let (model, list) = (&caller.model, caller.conversation());
        let turns = r#"{"role":"user","content":"é one"} , {"role":"assistant","content":"two"},"#;
        let with = |end: &str| format!(r#"{{"model":"{model}","{list}":[ {turns}{end}"#);
        let good = [
            with(r#"{"role":"user","content":"three"}]}"#),
            with(r#"{"role":"user","content":"thrée, grown"}],"temperature":1}"#),
            with(
                r#"{"role":"user","content":"3"},{"role":"assistant","content":"4"},{"role":"user","content":"5"}]}"#,
            ),
            with(r#"{"role":"user","content":"three"}]}"#).replace("one", "uno"),
        ];
        let (cut, doubled) = (with(r#"{"role":"user""#), format!(r#"{{"role":"user"}}],"{list}":[]}}"#));
        let bad = [
            (with("]}"), "not a JSON request".to_owned()),
            (cut.clone(), format!("column {}", cut.len())),
            (with(&doubled), "repeated".to_owned()),
            (with(r#"{"role":"user","content":[{"type":"text","file_id":"f"}]}]}"#), "file_id".to_owned()),
        ];

        for body in &good {
            caller.send(body).await.ok();
        }
        rig.settled().await;
        let conversation = |body: &serde_json::Value| body[list].clone();
        let sent = good.each_ref().map(|body| conversation(&serde_json::from_str(body).unwrap()));
        let ledger = rig.ledger(caller.agent).await;
        assert_eq!(Vec::from_iter(ledger.iter().map(|row| conversation(&row["request_body"]))), sent);
        let calls = rig.provider.calls();
        assert_eq!(
            Vec::from_iter(calls[calls.len() - 4..].iter().map(|call| conversation(&call.body))),
            sent
        );
        for (body, words) in bad {
            caller.send(&good[0]).await.ok();
            caller.send(body).await.refused(400, &words);
        }
    }
}

#[tokio::test]
async fn a_body_past_32_mib_is_a_413() {
    let rig = rig().await;
    for api in Api::ALL {
        let caller = rig.caller(api, json!({})).await;
        caller.ask(&"x".repeat(32 << 20)).await.refused(413, "32");
    }
    assert_eq!(rig.provider.calls().len(), 0);
}

#[tokio::test]
async fn a_missing_or_unknown_key_is_a_401() {
    let rig = rig().await;
    for api in Api::ALL {
        let caller = rig.caller(api, json!({})).await;
        for key in ["", "sk-made-up", &caller.key[1..]] {
            Caller { key: key.into(), ..caller.clone() }.ask("Hi").await.refused(401, "");
        }
    }
    let listed = http().get(rig.worker.url("/v1/models")).send().await.expect("a response");
    Answer::read(Api::Chat, listed).await.refused(401, "");
    assert_eq!(rig.provider.calls().len(), 0);
}

#[tokio::test]
async fn a_key_dies_with_its_run() {
    let rig = rig().await;
    for api in Api::ALL {
        let caller = rig.caller(api, json!({})).await;
        caller.ask("Hi").await.ok();
        rig.alice.rows("CALL end_external_run($1)", &[&caller.agent]).await;
        caller.ask("Hi again").await.refused(401, "");
    }
    assert_eq!(rig.provider.calls().len(), 3);
}

#[tokio::test]
async fn a_cancelled_agent_can_spend_no_more() {
    let rig = rig().await;
    let caller = rig.caller(Api::Chat, json!({})).await;
    caller.ask("Hi").await.ok();
    rig.alice.rows("SELECT cancel_agent($1)", &[&caller.agent]).await;
    eventually("it is cancelled", async || rig.alice.status(caller.agent).await["status"] == "cancelled")
        .await;
    rig.alice.until("SELECT ended_at IS NOT NULL FROM agent_runs", &[]).await;

    caller.ask("Hi again").await.refused(401, "");
    assert_eq!(rig.provider.calls().len(), 1);
}

#[tokio::test]
async fn another_model_is_a_403_that_names_the_runs_own() {
    let rig = rig().await;
    for api in Api::ALL {
        rig.register("dearer", api, Rates::standard(), json!({})).await;
        let caller = rig.caller(api, json!({})).await;
        for model in ["dearer", "never-registered"] {
            caller.send(caller.request("Hi", json!({"model": model}))).await.refused(403, &caller.model);
        }
    }
    assert_eq!(rig.provider.calls().len(), 0);
}

#[tokio::test]
async fn a_repeated_field_is_never_read_one_way_here_and_another_upstream() {
    let rig = Rig::start(|_| Reply::text("Hello").whole_cap()).await;
    let caller = rig.caller(Api::Chat, json!({"budget_usd": 0.01})).await;
    let good = caller.capped("Hi", 100).to_string();
    for field in [r#""model":"dearer""#, r#""max_completion_tokens":99999"#, r#""mod\u0065l":"dearer""#] {
        let inner = &good[1..good.len() - 1];
        for body in [format!("{{{field},{inner}}}"), format!("{{{inner},{field}}}")] {
            let answer = caller.send(body).await;
            assert!(answer.status < 500, "{answer:?}");
        }
    }
    for call in rig.provider.calls() {
        assert!(!call.raw.contains("dearer") && !call.raw.contains("99999"), "{}", call.raw);
    }
}

#[tokio::test]
async fn a_prompt_that_postgres_cannot_hold_as_it_is_still_leaves_a_readable_row() {
    let rig = rig().await;
    for api in Api::ALL {
        let caller = rig.caller(api, json!({})).await;
        caller.ask("before\0after").await.ok();
        assert_eq!(rig.provider.calls().pop().expect("a call").last_user_text(), "before\0after");
        let stored = rig.entry(caller.agent).await["request_body"].to_string();
        assert!(stored.contains("before\u{FFFD}after"), "{stored}");
    }
}
