//! What keeps a small model to the point in a plain chat.

use pg_agents_tests::provider::{Api, Reply};
use serde_json::json;

use super::Stage;
use crate::teams::actor::assert_says;
use crate::teams::team::Team;

#[tokio::test]
async fn a_message_id_is_shown_only_to_an_agent_that_can_use_it() {
    let stage = Stage::new(Api::Chat).await;
    for (tool, is_shown) in
        [("ask_user", false), ("send_message", true), ("upsert_message", true), ("sql", true)]
    {
        let (_, calls) = stage.play(json!({"tools": [tool]}), [Reply::text("Hello")]).await;
        assert_eq!(calls[0].last_user_text().contains("[message "), is_shown, "{tool}");
    }
}

#[tokio::test]
async fn a_message_that_still_needs_an_answer_is_quoted() {
    let team = Team::scripted(Api::Chat, |call| Reply::text(format!("Reply {}", call.step()))).await;
    let chat = team.alice.spawn(json!({"prompt": "Hello"})).await;
    let long = format!("First words {} last words", "é".repeat(2000));
    for text in ["When do you close?", &long] {
        team.alice.rows("SELECT send_text($1, $2)", &[&chat, &text]).await;
    }
    let _worker = team.worker().without_docker().start().await;

    assert_eq!(team.alice.completed(chat).await["text"], "Reply 2");
    let calls = team.provider.calls();
    assert_eq!(calls[0].user_texts(), ["Hello", "When do you close?", &long]);
    assert_says(calls[1].last_user_text(), "needs an answer of its own:\nWhen do you close?");
    let quote = calls[2].last_user_text();
    assert!(quote.contains("First words") && quote.ends_with("last words") && quote.len() < 1200, "{quote}");
}

#[tokio::test]
async fn a_live_chat_is_told_to_answer_and_may_not_hand_the_users_question_back() {
    let stage = Stage::new(Api::Chat).await;
    let replies = [Reply::tool("ask_user", json!({"question": " go? "})), Reply::text("Gone")];

    let (result, calls) = stage.play(json!({"tools": ["ask_user"], "stream": true}), replies).await;

    assert_eq!(result["final_result"]["text"], "Gone");
    assert_says(calls[1].last_tool_result().unwrap(), "Answer it yourself");
    assert_says(&calls[0].body, "You are in a chat");
    assert_says(&calls[0].body, "Leave out, unless you were given a deadline");
    let (_, calls) = stage.play(json!({"tools": ["ask_user"]}), [Reply::text("Done")]).await;
    assert!(!calls[0].body.to_string().contains("You are in a chat"));
}

#[tokio::test]
async fn a_reply_that_is_only_a_tools_name_and_its_arguments_is_that_call() {
    let stage = Stage::new(Api::Chat).await;
    let replies = [r#"Sql {"query": "SELECT 6 * 7 AS n"}"#, "Done"].map(Reply::text);

    let (result, calls) = stage.play(json!({"tools": ["sql"]}), replies).await;

    assert_eq!(result["final_result"]["text"], "Done");
    assert_says(calls[1].last_tool_result().unwrap(), "42");
}

#[tokio::test]
async fn a_call_in_brackets_is_not_a_reply_but_a_link_or_a_heading_is() {
    let stage = Stage::new(Api::Chat).await;
    let result = async |text: &str| {
        stage.result(json!({"tools": ["ask_user", "sleep"]}), [text, "Hello"].map(Reply::text)).await
    };
    for call in [
        "[report_failure 7d3f0a52-52c1-4b0e-8f0e-3f4f6f1d2c11]",
        "[report_failure]",
        "I am sorry. [report_failure: nobody answered]",
        "report_failure: nobody answered",
        "Let me ask.\nask_user {\"question\": \"Which one?\"}",
        "[sleep seconds=5]",
        "<tools>\n{\"name\": \"ask_user\", \"arguments\": {\"question\": \"Who?\"}}\n</tools>",
    ] {
        assert_eq!(result(call).await, (json!({"text": "Hello"}), 2), "{call}");
    }
    for answer in [
        "See [ask_user](chats.md).",
        "[sleep: why we need it](sleep.md)",
        "[sleep]\nhours = 8",
        "I can ask_user.",
    ] {
        assert_eq!(result(answer).await, (json!({"text": answer}), 1));
    }
}
