//! The official SDKs work through the gateway unchanged, as custom programs in a sandbox.

use pg_agents_tests::docker::TEST_IMAGE;
use pg_agents_tests::provider::{Api, Call, Reply};
use serde_json::json;

use super::rig::{Rig, model};

fn forecaster(call: &Call) -> Reply {
    match call.last_tool_result() {
        None => Reply::tool("weather", json!({"city": "New York"})).reasoning("I should look"),
        Some(result) => Reply::text(format!("Expect {result}")),
    }
}

/// Runs a Python program as an agent, and returns the lines that it printed.
async fn printed_by(rig: &Rig, program: &str, api: Api, budget_usd: f64) -> Vec<String> {
    let spec = json!({"image": TEST_IMAGE, "command": ["python3", "-c", program], "model": model(api)});
    rig.alice.define("program", spec).await;
    let agent =
        rig.alice.spawn(json!({"definition": "program", "prompt": "Go", "budget_usd": budget_usd})).await;
    rig.alice.completed(agent).await["text"].as_str().expect("stdout").lines().map(str::to_owned).collect()
}

async fn assert_forecasts(program: &str, api: Api, runs: usize) {
    let rig = Rig::start(forecaster).await;
    assert_eq!(printed_by(&rig, program, api, 1.0).await, vec!["Expect rain in New York"; runs]);
    assert_eq!(rig.provider.calls().iter().filter(|call| call.streamed()).count(), runs);
    rig.assert_ledger_matches_provider().await;
}

#[tokio::test]
async fn the_openai_sdk_works_with_tools_and_streams() {
    assert_forecasts(include_str!("../../programs/openai_sdk.py"), Api::Responses, 4).await;
}

#[tokio::test]
async fn the_anthropic_sdk_works_with_tools_and_streams() {
    assert_forecasts(include_str!("../../programs/anthropic_sdk.py"), Api::Messages, 2).await;
}

#[tokio::test]
async fn the_openai_agents_sdk_works_with_tools_streams_and_a_model_that_reasons() {
    assert_forecasts(include_str!("../../programs/agents_sdk.py"), Api::Responses, 2).await;
}

#[tokio::test]
async fn each_sdk_sends_a_call_that_the_budget_refuses_only_once() {
    let rig = Rig::start(|_| Reply::text("On and on").whole_cap()).await;
    let printed =
        printed_by(&rig, include_str!("../../programs/refused_sdks.py"), Api::Responses, 0.02).await;
    assert_eq!(printed, ["1 True"; 3]);
    assert_eq!(rig.provider.calls().len(), 1);
}
