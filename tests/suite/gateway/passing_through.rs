//! Calls reach the provider, and answers reach the program, on each API.

use pg_agents_tests::provider::{API_KEY, Api, Gate, Provider, Reply};
use pg_agents_tests::{http, promptly};
use serde_json::{Value, json};

use super::caller::Answer;
use super::rig::{Rates, Rig, model};

#[tokio::test]
async fn each_api_answers_plain_and_streamed_and_every_call_is_billed() {
    let rig = Rig::start(|call| Reply::text(format!("You said: {}", call.last_user_text()))).await;
    for api in Api::ALL {
        let caller = rig.caller(api, json!({})).await;
        for stream in [false, true] {
            let answer = caller.send(caller.request("héllo \"you\" 🐘", json!({"stream": stream}))).await;
            assert_eq!(answer.text(), "You said: héllo \"you\" 🐘");
        }
        assert_eq!(rig.ledger(caller.agent).await.len(), 2);
    }
    rig.assert_ledger_matches_provider().await;
}

#[tokio::test]
async fn a_stream_reaches_the_program_while_the_provider_is_still_writing() {
    for api in Api::ALL {
        let gate = Gate::new();
        let reply = Reply::text("First, second").paused_by(&gate);
        let rig = Rig::start(move |_| reply.clone()).await;
        let caller = rig.caller(api, json!({})).await;

        let mut response = caller.open(caller.request("Count", json!({"stream": true}))).await;
        let mut early = String::new();
        while !early.contains("First, ") {
            let chunk =
                promptly("the first word", response.chunk()).await.expect("a stream").expect("a chunk");
            early += &String::from_utf8_lossy(&chunk);
        }
        gate.open();
        assert_eq!(Answer::read(api, response).await.text(), "second");
    }
}

#[tokio::test]
async fn a_chat_stream_carries_usage_only_for_a_program_that_asked_but_is_always_billed_exactly() {
    let rig = Rig::start(|_| Reply::text("Hello there")).await;
    let caller = rig.caller(Api::Chat, json!({})).await;
    for asked in [None, Some(false), Some(true)] {
        let mut request = caller.request("Hi", json!({"stream": true}));
        if let Some(asked) = asked {
            request["stream_options"] = json!({"include_usage": asked});
        }
        let answer = caller.send(request).await;
        // A program that did not ask reads `choices[0]` of every chunk.
        let usage_chunks = answer.events().iter().filter(|chunk| chunk["choices"] == json!([])).count();
        assert_eq!(usage_chunks, usize::from(asked == Some(true)), "{answer:?}");
        assert!(answer.body.ends_with("data: [DONE]\n\n"), "{answer:?}");
    }
    rig.assert_ledger_matches_provider().await;
}

#[tokio::test]
async fn the_provider_gets_its_own_key_and_never_the_runs() {
    let rig = Rig::start(|_| Reply::text("Hello")).await;
    for api in Api::ALL {
        let caller = rig.caller(api, json!({})).await;
        let post =
            caller.prepare(caller.request("Hi", json!({}))).header("openai-project", "another-project");
        let answer = Answer::read(api, post.send().await.expect("a response")).await;
        assert!(!format!("{:?}", answer.ok()).contains(API_KEY));

        let forwarded = rig.provider.calls().pop().expect("a call");
        assert!(!format!("{forwarded:?}").contains(&caller.key), "{forwarded:?}");
        assert_eq!(forwarded.header("openai-project"), None);
    }
}

#[tokio::test]
async fn openai_is_told_to_store_nothing_and_to_use_the_tier_that_we_price() {
    let rig = Rig::start(|_| Reply::text("Hello")).await;
    for api in [Api::Responses, Api::Chat] {
        rig.caller(api, json!({})).await.ask("Hi").await.ok();
    }
    let calls = rig.provider.calls();
    assert_eq!(calls[0].body["store"], false);
    assert_eq!([&calls[0].body["service_tier"], &calls[1].body["service_tier"]], ["default", "default"]);
}

#[tokio::test]
async fn a_call_keeps_its_own_cap_and_one_without_gets_8192() {
    let rig = Rig::start(|_| Reply::text("Hello")).await;
    for api in [Api::Responses, Api::Chat] {
        let caller = rig.caller(api, json!({})).await;
        caller.ask("Hi").await.ok();
        caller.send(caller.capped("Hi", 20_000)).await.ok();
    }
    let chat = rig.caller(Api::Chat, json!({})).await;
    chat.send(chat.request("Hi", json!({"max_tokens": 77}))).await.ok();

    let caps: Vec<_> = rig.provider.calls().iter().map(|call| call.cap().expect("a cap")).collect();
    assert_eq!(caps, [8_192, 20_000, 8_192, 20_000, 77]);
}

#[tokio::test]
async fn a_model_goes_upstream_under_its_upstream_name_and_within_its_longest_output() {
    let rig = Rig::start(|_| Reply::text("Hello")).await;
    let options = json!({"upstream_model": "vendor/quick-2026", "max_output_tokens": 500});
    rig.register("quick", Api::Chat, Rates::standard(), options).await;
    let caller = rig.caller(Api::Chat, json!({"model": "quick"})).await;

    caller.ask("Hi").await.ok();
    let call = &rig.provider.calls()[0];
    assert_eq!((call.model(), call.cap()), ("vendor/quick-2026", Some(500)));
    assert_eq!(rig.entry(caller.agent).await["model"], "quick");
}

#[tokio::test]
async fn a_program_lists_and_calls_its_own_model_and_its_extra_ones() {
    let rig = Rig::start(|call| Reply::text(call.model())).await;
    let spec = json!({"extra_models": [model(Api::Responses)]});
    let mut caller = rig.caller_of(&rig.alice, Api::Chat, spec, json!({})).await;

    let listed = http().get(rig.worker.url("/v1/models")).bearer_auth(&caller.key).send().await;
    let listed = Answer::read(Api::Chat, listed.expect("a response")).await.ok().json();
    let mut names: Vec<&Value> = listed["data"].as_array().expect("data").iter().map(|m| &m["id"]).collect();
    names.sort_by_key(|name| name.as_str());
    assert_eq!(names, ["chat-model", "responses-model"]);

    (caller.api, caller.model) = (Api::Responses, model(Api::Responses));
    assert_eq!(caller.ask("Who are you?").await.text(), "responses-model");
}

#[tokio::test]
async fn a_redirect_is_neither_followed_nor_handed_to_the_program() {
    let elsewhere = Provider::start(|_| Reply::text("Hello")).await;
    let location = format!("{}/chat/completions", elsewhere.url());
    let redirect = Reply::raw(307, "text/plain", "Moved").header("location", location);
    let rig = Rig::configured("max_retries = 0", move |_| redirect.clone()).await;

    let answer = rig.caller(Api::Chat, json!({})).await.ask("Hi").await;
    assert_ne!(answer.status, 200);
    assert_eq!((rig.provider.calls().len(), elsewhere.calls().len()), (1, 0));
}
