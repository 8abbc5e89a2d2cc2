//! An agent with an output schema and no tools is held to the schema by its provider.

use pg_agents_tests::provider::{Api, Call, Reply};
use serde_json::{Value, json};

use super::{Stage, counter, submit};
use crate::teams::actor::assert_says;

fn schema_in(call: &Call) -> &Value {
    match call.api {
        Api::Chat => &call.body["response_format"]["json_schema"]["schema"],
        Api::Responses => &call.body["text"]["format"]["schema"],
        Api::Messages => &call.body["output_config"]["format"]["schema"],
    }
}

async fn stage_with_formats(api: Api) -> Stage {
    let stage = Stage::new(api).await;
    let register =
        r#"SELECT register_model('scripted', $1, 1, 2, '{"default": true, "structured_output": true}')"#;
    stage.team.db.admin().await.rows(register, &[&api.name()]).await;
    stage
}

#[tokio::test]
async fn the_request_has_a_format_and_no_tool_or_id_and_the_agent_can_still_fail_or_submit() {
    for api in Api::ALL {
        let stage = stage_with_formats(api).await;
        let (result, calls) = stage.play(counter(), [Reply::text(r#"{"n": 3, "impossible": null}"#)]).await;
        assert_eq!(result["final_result"], json!({"n": 3}));
        let held_to = schema_in(&calls[0]);
        assert_says(held_to, "impossible");
        let n = &(if api == Api::Chat { &held_to["anyOf"][0] } else { held_to })["properties"]["n"];
        assert_eq!(n["type"], "integer");
        assert_eq!(n["minimum"].is_null(), api != Api::Chat);
        assert_says(calls[0].system(), r#""minimum":1"#);
        assert_eq!((calls[0].tool_names().len(), calls[0].user_texts()), (0, vec!["Go".to_owned()]));

        let replies = [Reply::text(r#"{"n": 0}"#), submit(json!({"n": -1})), submit(json!({"n": 3}))];
        assert_eq!(stage.result(counter(), replies).await, (json!({"n": 3}), 3));
        for failure in [
            Reply::text(r#"{"n": 1, "impossible": "Nothing to count"}"#),
            Reply::text(r#"{"impossible": "Nothing to count"}"#),
            Reply::tool("report_failure", json!({"message": "Nothing to count"})),
        ] {
            let (result, _) = stage.play(counter(), [failure]).await;
            assert_eq!(
                (&result["error_code"], &result["error"]),
                (&json!("reported_failure"), &json!("Nothing to count"))
            );
        }
    }
}

#[tokio::test]
async fn submit_serves_where_the_server_or_the_schema_allows_no_format() {
    let stage = stage_with_formats(Api::Chat).await;
    let refusal = Reply::error(400, "This response_format type is unavailable now");
    let (result, calls) = stage.play(counter(), [refusal, submit(json!({"n": 3}))]).await;
    assert_eq!(result["final_result"], json!({"n": 3}));
    assert!(schema_in(&calls[1]).is_null() && calls[1].tool_names().contains(&"submit".into()));

    let own_field = json!({"output_schema": {"properties": {"impossible": {"type": "string"}}}});
    let kept = json!({"impossible": "A square circle"});
    assert_eq!(stage.result(own_field, [Reply::text(kept.to_string())]).await, (kept, 1));

    let (_, calls) = stage.play(json!({"output_schema": {"type": "array"}}), [submit(json!([]))]).await;
    assert!(schema_in(&calls[0]).is_null() && calls[0].tool_names().contains(&"submit".into()));
}

#[tokio::test]
async fn the_format_joins_a_definitions_own_settings_and_is_strict_only_if_the_schema_allows() {
    let stage = stage_with_formats(Api::Responses).await;
    let mut spec = counter();
    spec["model_params"] = json!({"text": {"verbosity": "low"}});
    for is_strict in [true, false] {
        let (_, calls) = stage.play(spec.clone(), [Reply::text(r#"{"n": 3}"#)]).await;
        let text = &calls[0].body["text"];
        assert_eq!((&text["verbosity"], &text["format"]["strict"]), (&json!("low"), &json!(is_strict)));
        spec["output_schema"]["properties"]["optional"] = json!({"type": "string"});
    }
}

#[tokio::test]
async fn openais_own_models_get_a_strict_format_on_chat_too() {
    let stage = Stage::new(Api::Chat).await;
    stage.team.db.admin().await.execute("SELECT register_model('gpt-5-test', 'chat', 1, 2)").await;
    let mut spec = counter();
    spec["model"] = "gpt-5-test".into();

    let (result, calls) = stage.play(spec, [Reply::text(r#"{"n": 3, "impossible": "None"}"#)]).await;

    assert_eq!(result["final_result"], json!({"n": 3}));
    assert_eq!(calls[0].body["response_format"]["json_schema"]["strict"], true);
}
