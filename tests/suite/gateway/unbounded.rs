//! What escapes the estimate, or reaches state at the provider, is refused by name. Images are bounded.

use pg_agents_tests::provider::{Api, Gate, IMAGE_TOKENS, Options, Provider, Reply, Usage};
use serde_json::{Value, json};

use super::caller::{Answer, Caller};
use super::rig::{Rates, Rig, usd};

/// Request fields, each with the name that its refusal must give.
pub fn cases(api: Api) -> Vec<(&'static str, Value)> {
    let field = |name: &'static str, value: Value| (name, json!({name: value}));
    let conversation = if api == Api::Responses { "input" } else { "messages" };
    let part = |name, part: Value| (name, json!({conversation: [{"role": "user", "content": [part]}]}));
    let item = |name, item: Value| (name, json!({"input": [item, {"role": "user", "content": "Hi"}]}));
    let pdf = "data:application/pdf;base64,JVBERi0=";
    let for_an_hour = json!({"type": "ephemeral", "ttl": "1h"});
    match api {
        Api::Responses => vec![
            field("previous_response_id", json!("resp_1")),
            field("conversation", json!("conv_1")),
            field("prompt", json!({"id": "pmpt_1"})),
            field("background", json!(true)),
            field("store", json!(true)),
            field("service_tier", json!("priority")),
            field("prompt_cache_retention", json!("24h")),
            ("mode", json!({"reasoning": {"mode": "pro"}})),
            ("web_search", json!({"tools": [{"type": "web_search"}]})),
            (
                "code_interpreter",
                json!({"tools": [{"type": "code_interpreter", "container": {"type": "auto"}}]}),
            ),
            item("additional_tools", json!({"type": "additional_tools", "tools": [{"type": "web_search"}]})),
            item("item_reference", json!({"type": "item_reference", "id": "msg_1"})),
            item("id", json!({"id": "msg_1"})),
            part("file_id", json!({"type": "input_image", "file_id": "file_1"})),
            part("input_file", json!({"type": "input_file", "file_data": pdf})),
        ],
        Api::Chat => vec![
            field("store", json!(true)),
            field("n", json!(2)),
            field("prediction", json!({"type": "content", "content": "Hello"})),
            field("service_tier", json!("priority")),
            field("web_search_options", json!({})),
            part("file", json!({"type": "file", "file": {"file_id": "file_1"}})),
            part(
                "input_audio",
                json!({"type": "input_audio", "input_audio": {"data": "AA==", "format": "wav"}}),
            ),
        ],
        Api::Messages => vec![
            field("container", json!("container_1")),
            field("thread", json!({"id": "thread_1"})),
            field("speed", json!("fast")),
            field("inference_geo", json!("us")),
            field("fallbacks", json!([{"model": "dearer"}])),
            field("mcp_servers", json!([{"type": "url", "name": "tools", "url": "https://tools.invalid"}])),
            ("web_search", json!({"tools": [{"type": "web_search_20250305", "name": "web_search"}]})),
            ("ttl", json!({"cache_control": for_an_hour})),
            ("ttl", json!({"system": [{"type": "text", "text": "Be brief", "cache_control": for_an_hour}]})),
            part("ttl", json!({"type": "text", "text": "Hi", "cache_control": for_an_hour})),
            part("file", json!({"type": "image", "source": {"type": "file", "file_id": "file_1"}})),
            part(
                "document",
                json!({"type": "document", "source": {"type": "url", "url": "https://a.invalid"}}),
            ),
        ],
    }
}

#[tokio::test]
async fn each_field_that_escapes_the_estimate_or_reaches_shared_state_is_refused_by_name() {
    let rig = Rig::start(|_| Reply::text("Hello")).await;
    for api in Api::ALL {
        let caller = rig.caller(api, json!({})).await;
        let unknown = ("next_years_feature", json!({"next_years_feature": true}));
        for (name, fields) in cases(api).into_iter().chain([unknown]) {
            caller.send(caller.request("Hi", fields)).await.refused(400, name);
        }
    }
    assert_eq!(rig.provider.calls().len(), 0);
}

#[tokio::test]
async fn a_beta_header_never_reaches_anthropic() {
    let rig = Rig::start(|_| Reply::text("Hello")).await;
    let caller = rig.caller(Api::Messages, json!({})).await;
    let post =
        caller.prepare(caller.request("Hi", json!({}))).header("anthropic-beta", "fast-mode-2026-02-01");
    Answer::read(Api::Messages, post.send().await.expect("a response")).await.refused(400, "anthropic-beta");
    assert_eq!(rig.provider.calls().len(), 0);
}

#[tokio::test]
async fn a_document_inside_a_tool_result_is_refused_too() {
    let rig = Rig::start(|_| Reply::tool("read", json!({}))).await;
    let caller = rig.caller(Api::Messages, json!({})).await;
    let mut request = caller.request("Read it", json!({"tools": [caller.tool("read")]}));
    let reply = caller.send(&request).await.ok().json();
    let mut result = caller.tool_result(&reply, "");
    result["content"][0]["content"] =
        json!([{"type": "document", "source": {"type": "url", "url": "https://a.invalid"}}]);
    caller.follow_up(&mut request, &reply, result);

    caller.send(request).await.refused(400, "document");
    assert_eq!(rig.provider.calls().len(), 1);
}

#[tokio::test]
async fn an_admin_lets_named_things_through_for_one_model_only() {
    let lenient = Options { enforce_rules: false, ..Options::default() };
    let rig = Rig::around(Provider::start_with(lenient, |_| Reply::text("Hello")).await, None).await;
    let allow = json!({"allow": ["web_search", "prompt_cache_retention", "input_file"]});
    rig.register("searcher", Api::Responses, Rates::standard(), allow).await;
    let searcher = rig.caller(Api::Responses, json!({"model": "searcher"})).await;
    let other = rig.caller(Api::Responses, json!({})).await;

    for (name, fields) in cases(Api::Responses) {
        let answer = searcher.send(searcher.request("Hi", fields.clone())).await;
        if ["web_search", "prompt_cache_retention", "input_file"].contains(&name) {
            assert_eq!(answer.text(), "Hello");
            assert!(rig.provider.calls().pop().expect("a call").raw.contains(name));
            other.send(other.request("Hi", fields)).await.refused(400, name);
        } else if name != "additional_tools" {
            answer.refused(400, name);
        }
    }
}

/// A request of a few bytes with `count` images, which the provider would fetch.
fn with_images(caller: &Caller, count: usize) -> Value {
    let url = "https://pictures.invalid/cat.png";
    let image = match caller.api {
        Api::Responses => json!({"type": "input_image", "image_url": url}),
        Api::Chat => json!({"type": "image_url", "image_url": {"url": url}}),
        Api::Messages => json!({"type": "image", "source": {"type": "url", "url": url}}),
    };
    let mut request = caller.capped("", 16);
    request[caller.conversation()][0]["content"] = json!(vec![image; count]);
    request
}

#[tokio::test]
async fn images_are_accepted_and_reserved_for_at_more_than_they_cost() {
    for api in Api::ALL {
        let gate = Gate::new();
        let reply = Reply::text("Three cats").held_by(&gate);
        let rig = Rig::start(move |_| reply.clone()).await;
        let caller = rig.caller(api, json!({})).await;

        let call = caller.begin(with_images(&caller, 3));
        gate.reached_by(1).await;
        let images = Usage { input: 3 * IMAGE_TOKENS, cache_write: 3 * IMAGE_TOKENS, ..Usage::default() };
        assert!(rig.costs(caller.agent, "reserved_usd").await > Rates::standard().cost(images));
        gate.open();
        assert_eq!(call.await.expect("an answer").text(), "Three cats");
        rig.assert_ledger_matches_provider().await;
    }
}

#[tokio::test]
async fn a_models_own_image_bound_decides_what_is_affordable() {
    let rig = Rig::start(|_| Reply::text("A cat")).await;
    rig.register("eyes", Api::Chat, Rates::standard(), json!({"image_tokens": 2_000})).await;
    let caller = rig.caller(Api::Chat, json!({"model": "eyes", "budget_usd": 0.01})).await;

    caller.send(with_images(&caller, 5)).await.out_of_budget(caller.agent);
    caller.send(with_images(&caller, 2)).await.ok();
    rig.settled().await;
    assert!(rig.costs(caller.agent, "own_cost_usd").await <= usd("0.01"));
}
