//! A program that calls so often that the worker answers first, settles in groups and forgets old questions.

use futures_util::future::join_all;
use pg_agents_tests::provider::{Api, Reply};
use serde_json::json;

use super::caller::Caller;
use super::rig::Rig;

#[tokio::test]
async fn a_busy_programs_calls_keep_their_limit_and_are_all_answered_and_stored_whole() {
    let rig = Rig::start(|call| Reply::text(format!("The answer to {}", call.last_user_text()))).await;
    let worker = rig.another_worker().flag("--max-calls-per-run", 8).start().await;
    let caller = Caller { origin: worker.url(""), ..rig.caller(Api::Messages, json!({})).await };
    let ask = async |n: usize| {
        let request = caller.request(&format!("question {n}"), json!({"stream": n.is_multiple_of(2)}));
        assert_eq!(caller.send(request).await.text(), format!("The answer to question {n}"));
    };
    join_all((0..20).map(async |client| {
        for n in 0..10 {
            ask(10 * n + client * 100).await;
            ask(10 * n + client * 100 + 1).await;
        }
    }))
    .await;
    // By now the worker has forgotten this question's item.
    ask(0).await;

    assert!(rig.provider.peak_in_flight() <= 8, "{} calls were in flight", rig.provider.peak_in_flight());
    rig.assert_ledger_matches_provider().await;
    let whole = "SELECT count(*) FROM llm_requests
                 WHERE response_body #>> '{content,0,text}' = 'The answer to ' || (request_body #>> '{messages,0,content}')";
    assert_eq!(rig.alice.value(whole, &[]).await, 401);
}
