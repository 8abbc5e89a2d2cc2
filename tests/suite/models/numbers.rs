//! Numbers keep every digit on every path.

use axum::response::IntoResponse;
use pg_agents_tests::provider::{Api, Reply};
use pg_agents_tests::{Site, eventually, http};
use serde_json::{Value, json};

use super::{Stage, submit};
use crate::cli::program::Cli;
use crate::dashboard::visitor::{Visitor, give_password, serve};
use crate::teams::actor::{assert_says, order};
use crate::teams::team::Team;

const BIG: &str = "25000000000000000001";
const FINE: &str = "1234567890.123456789";

fn parsed(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

fn numbers() -> Value {
    parsed(&format!(r#"{{"big": {BIG}, "fine": {FINE}}}"#))
}

#[track_caller]
fn assert_exact(text: impl ToString) {
    assert_says(text.to_string(), BIG);
    assert_says(text, FINE);
}

/// A server whose one tool, `echo`, returns its arguments.
async fn mcp_server() -> Site {
    Site::start(|visit| {
        let request: Value = serde_json::from_str(&visit.body).unwrap_or_default();
        let result = match request["method"].as_str() {
            Some("initialize") => json!({"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
                                         "serverInfo": {"name": "echo", "version": "1"}}),
            Some("tools/list") => json!({"tools": [{"name": "echo", "inputSchema": {"type": "object"}}]}),
            Some("tools/call") => json!({"content": [], "structuredContent": request["params"]["arguments"]}),
            _ if request["id"].is_null() => return Some(axum::http::StatusCode::ACCEPTED.into_response()),
            _ => {
                let error = json!({"code": -32601, "message": "no such method"});
                return Some(
                    axum::Json(json!({"jsonrpc": "2.0", "id": request["id"], "error": error}))
                        .into_response(),
                );
            }
        };
        Some(axum::Json(json!({"jsonrpc": "2.0", "id": request["id"], "result": result})).into_response())
    })
    .await
}

#[tokio::test]
async fn numbers_reach_each_kind_of_tool_and_come_back_unchanged() {
    let team = Team::new(Api::Messages).await;
    let (site, server) =
        (Site::start(|visit| Some(json!(visit).to_string().into_response())).await, mcp_server().await);
    let _worker =
        team.worker().flag("--allow-host", &site.address).flag("--allow-host", &server.address).start().await;
    let alice = &team.alice;
    alice
        .execute("CREATE FUNCTION pay(big numeric, fine numeric) RETURNS numeric[] RETURN ARRAY[big, fine]")
        .await;
    let parameters =
        json!({"type": "object", "properties": {"big": {"type": "integer"}, "fine": {"type": "number"}}});
    for (name, spec) in [
        ("pay", json!({"function": "pay"})),
        ("get", json!({"parameters": parameters, "http": {"url": site.url("/")}})),
        ("post", json!({"parameters": parameters, "http": {"url": site.url("/"), "method": "POST"}})),
    ] {
        alice.rows("SELECT define_tool($1, $2)", &[&name, &spec]).await;
    }
    let spec = json!({"tools": ["pay", "get", "post"], "mcp_servers": {"s": {"url": server.url("/")}}});
    alice.define("payer", spec.clone()).await;
    let mut isolated = spec;
    isolated["sandbox"] = "isolated".into();
    alice.define("isolated", isolated).await;

    for (definition, tool) in
        [("payer", "pay"), ("payer", "get"), ("payer", "post"), ("payer", "s__echo"), ("isolated", "pay")]
    {
        assert_exact(alice.completed(team.spawn(definition, &order(tool, numbers())).await).await);
    }
}

#[tokio::test]
async fn a_result_is_exact_wherever_it_is_read() {
    let team = Team::new(Api::Chat).await;
    let receiver = Site::start(|_| Some(().into_response())).await;
    give_password(&team.db, "alice").await;
    let (worker, url) = serve(team.worker().flag("--allow-host", &receiver.address)).await;
    let (alice, cli) = (&team.alice, Cli::of(&team.db, "alice"));
    alice.rows("SELECT create_webhook('app', $1, '{task.completed}')", &[&receiver.url("/")]).await;
    let schema = format!("{{properties: {{big: {{const: {BIG}}}, fine: {{maximum: {FINE}}}}}}}");
    cli.write(
        "agents.yaml",
        format!("definitions:\n  exact: {{description: café, output_schema: {schema}}}\n"),
    );
    cli.text(&["apply", "agents.yaml"]).await;

    let prompt = order("submit", json!({"result": numbers()}));
    let ran = cli.json(&["run", "--definition", "exact", "--name", "counter", &prompt]).await;

    assert_exact(&ran["final_result"]);
    assert_exact(&cli.json(&["show", "counter"]).await["final_result"]);
    assert_exact(cli.text(&["run", "--definition", "exact", &prompt]).await);
    let logs = cli.text(&["logs", "counter"]).await;
    assert_exact(logs.rsplit_once("submit").unwrap().1);
    let agent = ran["agent_id"].as_str().unwrap();
    let page = Visitor::logged_in(&url, "alice").await.page(&format!("/agents/{agent}")).await.text();
    assert_says(&page, format!("Result big {BIG} fine {FINE}"));
    eventually("the webhook is called", async || !receiver.visits().is_empty()).await;
    assert_exact(&receiver.visits()[0].body);

    let program = json!({"command": ["agentctl", "submit", numbers().to_string()], "output_schema": "json"});
    alice.define("program", program).await;
    assert_eq!(alice.completed(team.spawn("program", "Go").await).await, numbers());

    let run = alice.live_agent(&team.db, json!({"output_schema": "json"}), json!({})).await;
    let post = async |session: Option<&str>, mut message: Value| {
        message["jsonrpc"] = "2.0".into();
        let mut request = http().post(worker.url("/mcp")).bearer_auth(&run.key).body(message.to_string());
        request = request
            .header("content-type", "application/json")
            .header("accept", "application/json, text/event-stream");
        session
            .into_iter()
            .fold(request, |request, id| request.header("mcp-session-id", id))
            .send()
            .await
            .unwrap()
    };
    let hello = json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}});
    let greeted = post(None, json!({"id": 1, "method": "initialize", "params": hello})).await;
    let session = greeted.headers().get("mcp-session-id").map(|id| id.to_str().unwrap());
    post(session, json!({"method": "notifications/initialized"})).await;
    let call = json!({"name": "submit", "arguments": {"result": numbers()}});
    post(session, json!({"id": 2, "method": "tools/call", "params": call})).await.text().await.unwrap();
    assert_eq!(
        run.session.value("SELECT content FROM messages WHERE in_reply_to IS NOT NULL", &[]).await,
        numbers()
    );
}

#[tokio::test]
async fn the_validator_tells_apart_numbers_that_are_one_float() {
    let stage = Stage::new(Api::Chat).await;
    for (schema, wrong, right) in [
        (format!(r#"{{"const": {BIG}}}"#), "25000000000000000000", BIG),
        (format!(r#"{{"type": "number", "maximum": {FINE}}}"#), "1234567890.123456790", FINE),
        (r#"{"type": "integer"}"#.to_owned(), "25000000000000000001.5", BIG),
        (r#"{"type": "number", "multipleOf": 0.01}"#.to_owned(), "19.990000000000000001", "19.99"),
        (r#"{"type": "number"}"#.to_owned(), "1e999999", "1"),
    ] {
        let replies = [submit(parsed(wrong)), Reply::text(right)];
        assert_eq!(
            stage.result(json!({"output_schema": parsed(&schema)}), replies).await,
            (parsed(right), 2),
            "{schema}"
        );
    }
}
