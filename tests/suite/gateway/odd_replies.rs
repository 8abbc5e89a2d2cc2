//! Replies whose status or usage does not fit what they hold.

use pg_agents_tests::provider::{Api, Reply, in_order};
use serde_json::{Value, json};

use super::rig::{Rig, model};

fn plain(body: &Value) -> Reply {
    Reply::raw(200, "application/json", body.to_string())
}

fn stream(events: &[Value], last: &str) -> Reply {
    let events: String = events.iter().map(|event| format!("data: {event}\n\n")).collect();
    Reply::raw(200, "text/event-stream", events + last)
}

fn chat_usage(input: u64, output: u64) -> Value {
    json!({"prompt_tokens": input, "completion_tokens": output})
}

fn chat(text: &str, reason: Value, usage: Value) -> Value {
    json!({"choices": [{"message": {"role": "assistant", "content": text}, "finish_reason": reason}], "usage": usage})
}

fn message_start() -> [Value; 2] {
    [
        json!({"type": "message_start", "message": {"content": [], "usage": {"input_tokens": 9, "output_tokens": 1}}}),
        json!({"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}),
    ]
}

#[tokio::test]
async fn half_a_reply_is_never_a_result_whatever_its_status_says() {
    let message =
        |reason: Value| json!({"content": [{"type": "text", "text": "Half"}], "stop_reason": reason});
    let item = json!({"type": "message", "role": "assistant", "status": "incomplete",
                      "content": [{"type": "output_text", "text": "Half"}]});
    let routed = |native: &str| {
        let mut reply = chat("Half", json!("stop"), chat_usage(9, 5));
        reply["choices"][0]["native_finish_reason"] = native.into();
        reply
    };
    let halves = [
        (Api::Responses, json!({"status": "completed", "output": [item]})),
        (Api::Messages, message(json!(null))),
        (Api::Messages, message(json!("tool_use"))),
        (Api::Chat, chat("Half", json!("tool_calls"), chat_usage(9, 5))),
        (Api::Chat, chat("Half", json!(null), chat_usage(9, 8_192))),
        (Api::Chat, routed("MAX_TOKENS")),
    ];
    let last = [plain(&chat("Whole", json!(null), chat_usage(9, 5))), plain(&routed("refusal"))];
    let replies = halves.iter().flat_map(|(_, half)| [plain(half), Reply::text("Whole")]).chain(last);
    let rig = Rig::start(in_order(replies.collect::<Vec<_>>())).await;
    let run = async |api| rig.alice.run(json!({"model": model(api), "prompt": "Go"})).await;

    for (api, half) in &halves {
        assert_eq!(run(*api).await["final_result"], json!({"text": "Whole"}), "{half}");
    }
    assert_eq!(run(Api::Chat).await["final_result"], json!({"text": "Whole"}));
    assert_eq!(run(Api::Chat).await["error_code"], "refused");
}

#[tokio::test]
async fn a_count_that_cannot_cover_the_call_is_charged_as_it_was_reserved() {
    let words = "word ".repeat(900);
    let chunk = |text: &str, usage: Value| json!({"choices": [{"delta": {"content": text}}], "usage": usage});
    let stop = json!({"choices": [{"delta": {}, "finish_reason": "stop"}]});
    let [start, block] = message_start();
    let text =
        json!({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": words}});
    let end =
        json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 0}});
    let early = [chunk("A few", chat_usage(9, 2)), chunk(&words, json!(null)), stop];
    let cases = [
        (Api::Chat, stream(&early, "data: [DONE]\n\n"), json!(null)),
        (Api::Chat, plain(&chat(&words, json!("stop"), chat_usage(9, 0))), json!(null)),
        (Api::Chat, plain(&chat(&words, json!("stop"), chat_usage(9, 1))), json!(null)),
        (Api::Messages, stream(&[start, block, text, end], ""), json!(null)),
        (Api::Chat, plain(&chat(&words, json!("stop"), chat_usage(0, 900))), json!(900)),
    ];
    let rig = Rig::start(in_order(cases.clone().map(|(_, reply, _)| reply))).await;
    for (api, _, output_tokens) in cases {
        let caller = rig.caller(api, json!({})).await;
        caller
            .prepare(caller.request("Hi", json!({"stream": true})))
            .send()
            .await
            .unwrap()
            .bytes()
            .await
            .unwrap();
        let entry = rig.entry(caller.agent).await;
        assert_eq!((&entry["estimated"], &entry["output_tokens"]), (&json!(true), &output_tokens), "{entry}");
    }
}

#[tokio::test]
async fn an_error_in_a_stream_that_has_only_been_opened_costs_no_output() {
    let overloaded =
        "data: {\"type\": \"error\", \"error\": {\"type\": \"overloaded_error\", \"message\": \"Busy\"}}\n\n";
    let too_long = "error: {\"code\": 400, \"message\": \"the request exceeds the available context size\"}\n\ndata: [DONE]\n\n";
    let rig = Rig::start(in_order([stream(&message_start(), overloaded), stream(&[], too_long)])).await;

    let caller = rig.caller(Api::Messages, json!({})).await;
    caller
        .prepare(caller.request("Hi", json!({"stream": true})))
        .send()
        .await
        .unwrap()
        .bytes()
        .await
        .unwrap();
    let entry = rig.entry(caller.agent).await;
    assert_eq!((&entry["input_tokens"], &entry["output_tokens"]), (&json!(9), &json!(0)), "{entry}");

    let caller = rig.caller(Api::Chat, json!({})).await;
    caller.send(caller.request("Hi", json!({"stream": true}))).await.refused(400, "context size");
    assert_eq!(rig.entry(caller.agent).await["cost_usd"].as_f64(), Some(0.0));
}
