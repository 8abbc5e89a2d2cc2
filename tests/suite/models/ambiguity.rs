//! A draft, a remark, an unrun call or one of two answers is never stored as a result.

use pg_agents_tests::provider::{Api, Reply};
use serde_json::{Value, json};

use super::{Stage, counter, sql, submit};
use crate::teams::actor::assert_says;
use crate::teams::team::Team;

fn analyst() -> Value {
    json!({"tools": ["sql"]})
}

#[tokio::test]
async fn a_draft_in_a_fence_or_a_thought_is_not_the_result() {
    let stage = Stage::new(Api::Chat).await;
    for (text, calls) in [
        ("```json\n{\"n\": 3}\n```\nNo, the answer is {\"n\": 4}", 2),
        ("I cannot work this out. The format would be:\n```json\n{\"n\": 1}\n```", 2),
        ("<think>I end with </think> and ```json\n{\"n\": 1}\n``` or not.</think>{\"n\": 9}", 1),
        ("<think>a</think><think>```json\n{\"n\": 1}\n```</think>{\"n\": 9}", 1),
    ] {
        let replies = [Reply::text(text), submit(json!({"n": 9}))];
        assert_eq!(stage.result(counter(), replies).await, (json!({"n": 9}), calls), "{text}");
    }
    let replies = ["Write\n</think>\non its own line.", "Write `</think>` on its own line."].map(Reply::text);
    assert_eq!(
        stage.result(json!({}), replies).await,
        (json!({"text": "Write `</think>` on its own line."}), 2)
    );
}

#[tokio::test]
async fn rival_answers_and_a_result_beside_a_failed_call_go_back_as_strikes() {
    for api in Api::ALL {
        let stage = Stage::new(api).await;
        let (done, failing) = (|| json!({"result": "Done"}), || json!({"query": "UPDATE nothing SET a = 1"}));
        for (reply, words) in [
            (submit(json!("One")).and_tool("submit", done()), "none was taken"),
            (submit(json!("One")).and_tool("report_failure", json!({"message": "No"})), "none was taken"),
            (Reply::tool("sql", failing()).and_tool("submit", done()), "call of sql"),
            (Reply::tool("submit", done()).and_tool("sql", failing()), "call of sql"),
            (
                Reply::tool("sql", failing())
                    .and_tool("sleep", json!({"seconds": 1}))
                    .and_tool("submit", done()),
                "call of sql",
            ),
        ] {
            let (result, calls) =
                stage.play(json!({"tools": ["sql", "sleep"]}), [reply, Reply::text("Again")]).await;
            assert_eq!(result["final_result"], json!({"text": "Again"}));
            assert_says(calls[1].last_tool_result().unwrap(), words);
        }
        let (result, calls) = stage.play(json!({}), [submit(json!("One")).and_tool("submit", done())]).await;
        assert_eq!((&result["error_code"], calls.len()), (&json!("no_result"), 3));
        for reply in [
            Reply::tool("submit", done()).and_tool("submit", done()),
            Reply::tool("submit", done()).and_tool("sql", json!({"query": "SELECT 1"})),
        ] {
            assert_eq!(stage.result(analyst(), [reply]).await, (json!({"text": "Done"}), 1));
        }
    }
}

#[tokio::test]
async fn two_tasks_take_two_answers_and_neither_gets_the_others() {
    let team = Team::scripted(Api::Chat, |call| {
        let first = if call.step() == 0 { 0 } else { 1 };
        submit(json!({"n": first})).and_tool("submit", json!({"result": {"n": 2}}))
    })
    .await;
    team.alice.define("counter", counter()).await;
    let agent = team.spawn("counter", "First").await;
    team.tell(agent, "Second").await;
    let _worker = team.worker().without_docker().start().await;

    team.alice.completed(agent).await;

    let answers = "SELECT (task.content ->> 'text') || ' ' || (reply.content ->> 'n')
                   FROM messages reply JOIN messages task ON task.id = reply.in_reply_to ORDER BY 1";
    assert_eq!(team.alice.column(answers, &[]).await, json!(["First 1", "Second 2"]));
    assert_eq!(team.provider.calls().len(), 2);
}

#[tokio::test]
async fn commentary_is_no_part_of_an_answer() {
    let stage = Stage::new(Api::Responses).await;
    let reply = |messages: &[(&str, &str)]| {
        let message = |(phase, text): &(&str, &str)| {
            json!({"type": "message", "id": format!("msg_{phase}"), "role": "assistant", "status": "completed", "phase": phase,
                   "content": [{"type": "output_text", "text": text, "annotations": []}]})
        };
        let body = json!({"status": "completed", "output": messages.iter().map(message).collect::<Value>(),
                          "usage": {"input_tokens": 1, "output_tokens": 1}});
        Reply::raw(200, "application/json", body.to_string())
    };
    let (remark, answer) = (("commentary", "I will check."), ("final_answer", "Paris"));

    let (result, calls) = stage.play(json!({}), [reply(&[remark]), reply(&[remark, answer])]).await;

    assert_eq!(result["final_result"], json!({"text": "Paris"}));
    assert_says(&calls[1].raw, r#""phase":"commentary""#);
}

#[tokio::test]
async fn the_failure_field_is_heeded_wherever_it_is_put_and_never_stored() {
    let stage = Stage::new(Api::Chat).await;
    let given_up = json!({"n": 1, "impossible": "No data"});
    for reply in [
        submit(given_up.clone()),
        submit(given_up.to_string().into()),
        Reply::tool("submit", given_up),
        Reply::text(r#"{"n": 1, "impossible": {"reason": "No data"}}"#),
    ] {
        let (result, _) = stage.play(counter(), [reply]).await;
        assert_eq!(
            (&result["error_code"], &result["error"]),
            (&json!("reported_failure"), &json!("No data"))
        );
    }
    let unclear = json!({"n": 1, "impossible": {"is": false, "why": "No data"}});
    let replies =
        [Reply::text(unclear.to_string()), submit(unclear), submit(json!({"n": 2, "impossible": null}))];
    assert_eq!(stage.result(counter(), replies).await, (json!({"n": 2}), 3));
}

#[tokio::test]
async fn a_reply_that_goes_on_with_the_work_is_no_summary_for_compaction() {
    let stage = Stage::new(Api::Chat).await;
    let call = r#"{"name": "sql", "arguments": {"query": "SELECT 'stray'"}}"#;
    let summary = "I ran [called sql with {}] and got 1.";
    let replies = [
        sql("SELECT 1"),
        Reply::overflow(),
        Reply::text("A stray remark.").and_tool("sql", json!({"query": "SELECT 2"})),
        Reply::text(format!("<tool_call>{call}</tool_call>")),
        Reply::text(format!("Let me check.\n```json\n{call}\n```")),
        Reply::text(summary),
        Reply::text("Done"),
    ];

    let (result, calls) = stage.play(analyst(), replies).await;

    assert_eq!((&result["final_result"], calls.len()), (&json!({"text": "Done"}), 7));
    assert!(calls[6].raw.contains(summary) && !calls[6].raw.contains("stray"), "{}", calls[6].raw);
}

#[tokio::test]
async fn a_call_in_any_models_markup_runs_or_goes_back() {
    let stage = Stage::new(Api::Chat).await;
    let ran = r#"[{"n":42}]"#;
    for (text, told) in [
        ("<tool_call>sql\n<arg_key>query</arg_key>\n<arg_value>QUERY</arg_value>\n</tool_call>", ran),
        (
            r#"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>sql<｜tool▁sep｜>{"query":"QUERY"}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"#,
            ran,
        ),
        (
            "<function_calls>\n<invoke name=\"sql\">\n<parameter name=\"query\">QUERY</parameter>\n</invoke>\n</function_calls>",
            ran,
        ),
        (r#"[sql(query="QUERY")]"#, "was not run"),
        ("<|unheard_of_tool_call|>QUERY", "was not run"),
    ] {
        let replies = [Reply::text(text.replace("QUERY", "SELECT 6 * 7 AS n")), Reply::text("42")];
        let (result, calls) = stage.play(analyst(), replies).await;
        assert_eq!(result["final_result"], json!({"text": "42"}), "{text}");
        assert_says(&calls[1].turns().last().unwrap().text, told);
    }
}

#[tokio::test]
async fn a_value_is_converted_inside_the_member_that_a_discriminator_picks() {
    let stage = Stage::new(Api::Chat).await;
    let pet = |kind: &str, n: &str| json!({"type": "object", "properties": {"kind": {"const": kind}, "n": {"type": n}}});
    let pets = json!({"type": "array", "items": {"oneOf": [pet("cat", "integer"), pet("dog", "string")]}});
    let written = r#"[{"kind": "cat", "n": "2"}, {"kind": "cat", "n": 2.0}, {"kind": "dog", "n": "2"}]"#;

    let (result, _) = stage.result(json!({"output_schema": pets}), [Reply::text(written)]).await;

    assert_eq!(result, json!([{"kind": "cat", "n": 2}, {"kind": "cat", "n": 2}, {"kind": "dog", "n": "2"}]));
}
