//! A reply is read as the model plainly meant it, and goes back if it could mean two things.

use pg_agents_tests::provider::{Api, Reply};
use serde_json::json;

use super::{Stage, counter, sql, submit};
use crate::teams::actor::assert_says;

const QUERY: &str = r#"{"name": "sql", "arguments": {"query": "SELECT 6 * 7 AS n"}}"#;

#[tokio::test]
async fn a_result_is_found_behind_a_thought_in_a_fence_or_in_a_string() {
    let stage = Stage::new(Api::Chat).await;
    for reply in [
        Reply::text("<think>\nIs it {\"n\": 2}?\n</think>\n\n{\"n\": 3}"),
        Reply::text("Here it is:\n```JSON\n{\"n\": 3.0}\n```\nAnything else?"),
        submit(json!(r#"{"n": "3"}"#)),
        Reply::tool("submit", json!({"n": 3})),
        Reply::raw_tool("submit", &json!(r#"{"result": {"n": 3}}"#).to_string()),
    ] {
        assert_eq!(stage.result(counter(), [reply]).await, (json!({"n": 3}), 1));
    }
    let two = Reply::text("```json\n{\"n\": 1}\n```\nor\n```json\n{\"n\": 2}\n```");
    assert_eq!(stage.result(counter(), [two, submit(json!({"n": 3}))]).await, (json!({"n": 3}), 2));
    let replies = [Reply::text("<think>Teal, or"), Reply::text("<think>Yes</think> Teal")];
    assert_eq!(stage.result(json!({}), replies).await, (json!({"text": "Teal"}), 2));
}

#[tokio::test]
async fn a_call_that_is_written_as_text_runs_unless_it_may_only_be_quoted() {
    for api in Api::ALL {
        let stage = Stage::new(api).await;
        let analyst = || json!({"tools": ["sql"]});
        for text in [QUERY.to_owned(), format!("I will look.\n<tool_call>\n{QUERY}\n</tool_call>")] {
            let (result, calls) =
                stage.play(analyst(), [Reply::text(text).reasoning("Hm"), Reply::text("42")]).await;
            assert_eq!(result["final_result"], json!({"text": "42"}));
            assert_says(&calls[1].turns().last().unwrap().text, r#"[{"n":42}]"#);
        }
        let (result, calls) =
            stage.play(analyst(), [Reply::text(format!("The note says {QUERY}, oddly."))]).await;
        assert_eq!(result["error_code"], "no_result");
        assert_says(calls[1].last_user_text(), "was not run");
        let made = stage.team.alice.column("SELECT tool_name || ' ' || status FROM tool_calls", &[]).await;
        assert_eq!(made, json!(["sql success", "sql success"]));
    }
}

#[tokio::test]
async fn calls_without_ids_or_arguments_run_and_go_back_whole() {
    let stage = Stage::new(Api::Chat).await;
    let alice = &stage.team.alice;
    alice
        .execute(
            r#"CREATE FUNCTION total(v int[] = '{41}') RETURNS int RETURN (SELECT sum(x) FROM unnest(v) x);
               SELECT define_tool('total', '{"function": "total"}')"#,
        )
        .await;
    let call = |id: Option<&str>, arguments: &str| json!({"id": id, "type": "function", "function": {"name": "total", "arguments": arguments}, "signature": "kept"});
    let made = [
        call(Some(""), ""),
        call(None, "null"),
        call(Some("same"), r#"{"v": "[1, 2.0]"}"#),
        call(Some("same"), r#"{"v": ["5"]}"#),
    ];
    let body = json!({"choices": [{"message": {"role": "assistant", "tool_calls": made}, "finish_reason": "stop"}],
                      "usage": {"prompt_tokens": 1, "completion_tokens": 1}});
    let replies = [Reply::raw(200, "application/json", body.to_string()), Reply::text("Done")];

    let (_, calls) = stage.play(json!({"tools": ["total"]}), replies).await;

    let results: Vec<_> = calls[1].tool_results().into_iter().map(|result| result.text).collect();
    assert_eq!(results, ["41", "41", "3", "5"]);
    assert_eq!(calls[1].raw.matches(r#""signature":"kept""#).count(), 4);
    let listed = "SELECT count(DISTINCT call_id) FROM tool_calls WHERE call_id <> '' AND status = 'success'";
    assert_eq!(alice.value(listed, &[]).await, 4);
}

#[tokio::test]
async fn a_models_result_without_a_schema_is_always_text() {
    let stage = Stage::new(Api::Chat).await;
    for (given, text) in [
        (json!(4), "4"),
        (json!({"text": true}), "true"),
        (json!({"summary": "fine"}), r#"{"summary": "fine"}"#),
        (json!([1, "a"]), r#"[1, "a"]"#),
        (json!({"text": "a", "more": 1}), r#"{"more": 1, "text": "a"}"#),
        (json!(null), "Again"),
        (json!({"text": null}), "Again"),
    ] {
        let (result, _) = stage.result(json!({}), [submit(given), submit(json!("Again"))]).await;
        assert_eq!(result, json!({"text": text}));
    }
    assert_eq!(stage.result(json!({}), [Reply::text("[1]")]).await.0, json!({"text": "[1]"}));
    let (result, _) = stage.result(json!({"tools": ["sql"]}), [sql("SELECT agents.submit('[1]')")]).await;
    assert_eq!(result, json!({"text": "[1]"}));
}

#[tokio::test]
async fn a_result_in_the_wrong_format_goes_back() {
    let stage = Stage::new(Api::Chat).await;
    for (format, wrong, right) in [
        ("date", "2027-02-30", "2027-02-28"),
        ("date-time", "tomorrow", "2027-02-28T10:00:00Z"),
        ("email", "nobody", "ada@example.com"),
        ("uuid", "1234", "6f9619ff-8b86-d011-b42d-00c04fc964ff"),
        ("uri", "no scheme", "https://example.com/a"),
    ] {
        let spec = json!({"output_schema": {"type": "string", "format": format}});
        assert_eq!(stage.result(spec, [submit(json!(wrong)), submit(json!(right))]).await, (json!(right), 2));
    }
}
