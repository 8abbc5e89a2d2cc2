//! A model that gets nowhere is stopped after three replies.

use pg_agents_tests::provider::{Api, Reply};
use serde_json::json;

use super::{Stage, counter, sql, submit};
use crate::teams::actor::assert_says;

#[tokio::test]
async fn bad_results_and_repeats_of_a_failing_call_end_a_task_but_new_attempts_do_not() {
    let stage = Stage::new(Api::Chat).await;
    let check = "CREATE FUNCTION never(agent_id uuid, result jsonb) RETURNS text RETURN 'not good enough'";
    stage.team.alice.execute(check).await;
    let analyst = || json!({"tools": ["sql"]});
    let taking_turns = (0..20).map(|turn| sql(["SELECT nothing", "SELECT 1 / 0"][turn % 2]));

    for (spec, replies, code, words, most_calls) in [
        (counter(), vec![submit(json!({"n": 0}))], "no_result", "minimum", 3),
        (counter(), vec![Reply::text("Three"), Reply::raw_tool("submit", "{")], "no_result", "JSON", 3),
        (
            json!({"completion_check": "never"}),
            vec![submit(json!("Done"))],
            "check_failed",
            "not good enough",
            3,
        ),
        (analyst(), vec![sql("SELECT nothing")], "no_result", "nothing", 4),
        (analyst(), taking_turns.collect(), "no_result", "sql", 5),
        (json!({}), vec![Reply::tool("teleport", json!({}))], "no_result", "teleport", 4),
    ] {
        let (result, calls) = stage.play(spec, replies).await;
        assert_eq!((&result["error_code"], calls.len()), (&json!(code), most_calls), "{result}");
        assert_says(&result["error"], words);
    }

    let attempts = (0..5).map(|attempt| sql(&format!("SELECT wrong_{attempt}")));
    let retries = (0..10).map(|turn| sql(["SELECT nothing", "SELECT 1"][turn % 2]));
    let replies = attempts.chain(retries).chain([Reply::text("Done")]);
    assert_eq!(stage.result(analyst(), replies).await, (json!({"text": "Done"}), 16));
}
