//! The scripted provider does enforce the real providers' rules, so that passing it means something.

use pg_agents_tests::provider::{API_KEY, Api, Call, Gate, Options, Provider, Reply, in_order};
use serde_json::{Value, json};

use super::caller::{Answer, Caller, merged};
use super::unbounded;

fn direct(provider: &Provider, api: Api) -> Caller {
    Caller::new(provider.origin(), api, "any-model", API_KEY)
}

/// A request that keeps the rules, with `fields` on top.
fn request(caller: &Caller, prompt: &str, fields: Value) -> Value {
    let base = match caller.api {
        Api::Responses => json!({"store": false, "include": ["reasoning.encrypted_content"]}),
        _ => json!({}),
    };
    caller.request(prompt, merged(base, fields))
}

fn thinker(_: &Call) -> Reply {
    Reply::text("Looking").and_tool("weather", json!({"city": "Oslo"})).reasoning("I wonder")
}

/// An accepted second request: a prompt, a reply with reasoning and a tool call, and its result.
async fn second_request(caller: &Caller, fields: Value) -> Value {
    let mut request =
        request(caller, "The weather?", merged(json!({"tools": [caller.tool("weather")]}), fields));
    let reply = caller.send(&request).await.ok().json();
    caller.follow_up(&mut request, &reply, caller.tool_result(&reply, "Rain"));
    request
}

fn changed(request: &Value, pointer: &str, change: impl FnOnce(&mut Value)) -> Value {
    let mut request = request.clone();
    change(request.pointer_mut(pointer).expect("a value to change"));
    request
}

fn without(request: &Value, pointer: &str, index: usize) -> Value {
    changed(request, pointer, |items| drop(items.as_array_mut().expect("an array").remove(index)))
}

#[tokio::test]
async fn it_rejects_a_wrong_key() {
    let provider = Provider::start(thinker).await;
    for api in Api::ALL {
        let caller = Caller { key: "sk-wrong".into(), ..direct(&provider, api) };
        caller.send(request(&caller, "Hi", json!({}))).await.refused(401, "API key");
    }
    assert_eq!((provider.rejections().len(), provider.bills().len()), (3, 0));
}

#[tokio::test]
async fn it_rejects_a_call_without_its_result_and_a_result_without_its_call() {
    let provider = Provider::start(thinker).await;
    for api in Api::ALL {
        let caller = direct(&provider, api);
        let good = second_request(&caller, json!({})).await;
        caller.send(&good).await.ok();

        let items = format!("/{}", caller.conversation());
        let last = good[caller.conversation()].as_array().expect("items").len() - 1;
        let moved_on = |result: &mut Value| *result = json!({"role": "user", "content": "Never mind"});
        caller
            .send(changed(&good, &format!("{items}/{last}"), moved_on))
            .await
            .refused(400, "no tool result");
        caller.send(without(&good, &items, last - 1)).await.refused(400, "no tool call");
    }
}

#[tokio::test]
async fn it_rejects_reasoning_items_that_are_missing_altered_or_were_never_asked_for() {
    let provider = Provider::start(thinker).await;
    let caller = direct(&provider, Api::Responses);
    let good = second_request(&caller, json!({})).await;

    caller.send(without(&good, "/input", 1)).await.refused(400, "without its reasoning item");
    let altered = changed(&good, "/input/1/encrypted_content", |content| *content = json!("gAAAA"));
    caller.send(altered).await.refused(400, "could not be verified");
    caller.send(changed(&good, "/input/2/phase", |phase| *phase = Value::Null)).await.refused(400, "phase");
    let never_included = second_request(&caller, json!({"include": []})).await;
    caller.send(never_included).await.refused(404, "reasoning.encrypted_content");
}

#[tokio::test]
async fn it_rejects_thinking_that_is_missing_altered_or_follows_a_changed_prefix() {
    let provider = Provider::start(thinker).await;
    let caller = direct(&provider, Api::Messages);
    let good = second_request(&caller, json!({"system": "Be brief"})).await;
    let reword = |text: &mut Value| *text = json!("other_words");

    caller.send(without(&good, "/messages/1/content", 0)).await.refused(400, "without its thinking block");
    caller
        .send(changed(&good, "/messages/1/content/0/thinking", reword))
        .await
        .refused(400, "invalid signature");
    for pointer in ["/system", "/tools/0/name", "/messages/0/content"] {
        let moved = changed(&good, pointer, reword);
        caller.send(&moved).await.refused(400, "changed ahead of a thinking block");
        caller.send(without(&moved, "/messages/1/content", 0)).await.ok();
    }
}

#[tokio::test]
async fn it_rejects_state_at_the_provider_and_cost_beyond_the_bytes() {
    let provider = Provider::start(thinker).await;
    for api in Api::ALL {
        let caller = direct(&provider, api);
        for (name, fields) in unbounded::cases(api) {
            caller.send(request(&caller, "Hi", fields)).await.refused(400, name);
        }
    }
    direct(&provider, Api::Responses).ask("Hi").await.refused(400, "store is on by default");
}

#[tokio::test]
async fn it_rejects_bad_caps_and_parameters() {
    let provider = Provider::start(thinker).await;
    let tool = direct(&provider, Api::Chat).tool("weather");
    let breaches = [
        (Api::Responses, json!({"max_output_tokens": 15}), "at least 16"),
        (Api::Chat, json!({"max_tokens": 9, "max_completion_tokens": 9}), "both"),
        (Api::Chat, json!({"stream_options": {"include_usage": true}}), "only for a stream"),
        (Api::Chat, json!({"reasoning_effort": "high", "tools": [tool]}), "only on /v1/responses"),
        (Api::Messages, json!({"max_tokens": null}), "max_tokens is required"),
        (Api::Messages, json!({"thinking": {"type": "enabled", "budget_tokens": 1_024}}), "greater than"),
    ];
    for (api, fields, words) in breaches {
        let caller = direct(&provider, api);
        caller.send(request(&caller, "Hi", fields)).await.refused(400, words);
    }

    let caller = direct(&provider, Api::Messages);
    let warm = caller.request("Hi", json!({"temperature": 1}));
    caller.send(&warm).await.ok();
    for (header, value, words) in
        [("anthropic-version", "2026-10-21", "temperature"), ("anthropic-beta", "x", "beta")]
    {
        let mut post = caller.prepare(&warm).build().expect("a request");
        post.headers_mut().insert(header, value.parse().expect("a header"));
        Answer::read(Api::Messages, caller.client.execute(post).await.expect("a response"))
            .await
            .refused(400, words);
    }
}

#[tokio::test]
async fn it_rejects_bad_tool_names_and_strictness_that_is_unsaid_or_untrue() {
    let provider = Provider::start(thinker).await;
    for api in Api::ALL {
        let caller = direct(&provider, api);
        for name in ["", "files.read", &"x".repeat(65)] {
            caller
                .send(request(&caller, "Hi", json!({"tools": [caller.tool(name)]})))
                .await
                .refused(400, "pattern");
        }
    }
    for (api, function) in [(Api::Responses, "/tools/0"), (Api::Chat, "/tools/0/function")] {
        let caller = direct(&provider, api);
        let good = request(&caller, "Hi", json!({"tools": [caller.tool("weather")]}));
        let with =
            |fields: Value| changed(&good, function, |function| *function = merged(function.take(), fields));
        caller.send(with(json!({"strict": null}))).await.refused(400, "explicitly");
        caller.send(with(json!({"strict": true}))).await.refused(400, "additionalProperties");

        let strict = |city: Value, required: Value| {
            let closed = json!({"type": "object", "additionalProperties": false});
            let parameters = merged(closed, json!({"properties": {"city": city}, "required": required}));
            with(json!({"strict": true, "parameters": parameters}))
        };
        caller.send(strict(json!({"type": "string"}), json!([]))).await.refused(400, "required");
        caller.send(strict(json!({"allOf": []}), json!(["city"]))).await.refused(400, "allOf");
        caller.send(strict(json!({"type": "string"}), json!(["city"]))).await.ok();
    }
}

#[tokio::test]
async fn it_rejects_an_input_past_the_context_window_in_each_providers_words() {
    let provider = Provider::start_with(Options { context_window: 100, ..Options::default() }, thinker).await;
    for api in Api::ALL {
        let caller = direct(&provider, api);
        let answer = caller.send(request(&caller, &"x".repeat(500), json!({}))).await;
        let words = if api == Api::Messages { "prompt is too long" } else { "context_length_exceeded" };
        assert!(answer.status == 400 && answer.body.contains(words), "{answer:?}");
    }
}

#[tokio::test]
async fn its_chat_streams_have_usage_only_when_asked() {
    let provider = Provider::start(thinker).await;
    let caller = direct(&provider, Api::Chat);
    for asked in [false, true] {
        let fields = json!({"stream": true, "stream_options": {"include_usage": asked}});
        assert_eq!(
            caller.send(caller.request("Hi", fields)).await.ok().body.contains("prompt_tokens"),
            asked
        );
    }
}

#[tokio::test]
async fn openais_cache_is_counted_in_the_input_and_needs_the_same_model_key_and_key_order() {
    let provider = Provider::start(|_| Reply::text("Hello")).await;
    let (caller, long) = (direct(&provider, Api::Responses), "word ".repeat(1_000));
    let usage =
        async |fields| caller.send(request(&caller, &long, fields)).await.ok().json()["usage"].clone();

    let first = usage(json!({})).await;
    assert_eq!(first["input_tokens_details"]["cache_write_tokens"], first["input_tokens"]);
    assert_eq!(usage(json!({})).await["input_tokens_details"]["cached_tokens"], first["input_tokens"]);
    let reordered = json!({"input": [{"content": long, "role": "user"}]});
    for change in [json!({"model": "another"}), json!({"prompt_cache_key": "another"}), reordered] {
        assert_eq!(usage(change).await["input_tokens_details"]["cached_tokens"], 0);
    }
}

#[tokio::test]
async fn anthropics_cache_is_counted_apart_needs_cache_control_and_fills_once_a_response_begins() {
    let (gate, hello) = (Gate::new(), Reply::text("Hello"));
    let replies = [hello.clone(), hello.clone().held_by(&gate), hello.clone(), hello];
    let provider = Provider::start(in_order(replies)).await;
    let (caller, long) = (direct(&provider, Api::Messages), "word ".repeat(1_000));
    let marked = caller.request(&long, json!({"cache_control": {"type": "ephemeral"}}));
    let counts = |answer: Answer| {
        ["input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"]
            .map(|count| answer.ok().json()["usage"][count].as_u64().expect("a count"))
    };

    let [tokens, 0, 0] = counts(caller.ask(&long).await) else { panic!("cached without being asked") };
    let _not_begun = caller.begin(marked.clone());
    gate.reached_by(1).await;
    assert_eq!(counts(caller.send(&marked).await), [0, tokens, 0]);
    assert_eq!(counts(caller.send(&marked).await), [0, 0, tokens]);
}
