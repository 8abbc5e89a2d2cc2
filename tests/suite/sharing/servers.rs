//! MCP servers as tools: a real one, a misbehaving one, and one at a URL.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::Json;
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use pg_agents_tests::docker::{TEST_IMAGE, containers_of};
use pg_agents_tests::provider::Api;
use pg_agents_tests::{eventually, uuid};
use serde_json::{Value, json};

use super::tries;
use crate::teams::actor::assert_says;
use crate::teams::team::Team;

#[tokio::test]
async fn an_agent_uses_the_reference_time_server_which_stops_when_idle_and_goes_with_the_agent() {
    let team = Team::new(Api::Responses).await;
    let _worker = team.worker().flag("--server-idle-seconds", 2).start().await;
    let time =
        json!({"command": "mcp-server-time", "args": ["--local-timezone", "UTC"], "image": TEST_IMAGE});
    team.define(
        "traveller",
        json!({"tools": ["spawn_subagent"], "can_spawn": ["member"], "mcp_servers": {"time": time}}),
    )
    .await;
    let traveller = team.hire("traveller", "traveller").await;
    let server = uuid(&team.alice.value("SELECT id FROM resources", &[]).await);
    let noon = json!({"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"});

    assert_says(tries(&traveller, "time__convert_time", noon).await, "T21:00:00+09:00");
    eventually("the idle server has no container", async || containers_of(server).is_empty()).await;

    let spawned =
        traveller.uses("spawn_subagent", json!({"prompt": "You are child", "definition": "member"})).await;
    let child = team.cast.actor("child", uuid(&spawned["agent_id"]));
    assert!(!child.model.peek().await.tool_names().concat().contains("time__"));
    team.alice.rows("SELECT terminate_agent($1)", &[&traveller.id]).await;
    assert_eq!(team.alice.value("SELECT count(*) FROM resources", &[]).await, 0);
    team.assert_provider_accepted_all();
}

#[tokio::test]
async fn a_server_that_hangs_crashes_floods_or_garbles_is_an_error_and_the_agent_goes_on() {
    let team = Team::new(Api::Chat).await;
    let _worker = team.worker().flag("--sandbox", "bubblewrap").flag("--max-servers", 1).start().await;
    let command = json!(["python3", "-c", include_str!("../../programs/moody_server.py")]);
    let servers = json!({"moody": {"command": command, "timeout_seconds": 6}, "twin": {"command": command},
                         "typo": {"command": "pyhton3"}});
    team.define("keeper", json!({"tools": ["sql"], "mcp_servers": servers})).await;
    let keeper = team.hire("keeper", "keeper").await;

    for (tool, words) in [
        ("typo__unavailable", "pyhton3"),
        ("twin__count", "call 1"),
        ("moody__count", "call 1, with SQL: False"),
        ("moody__fail", "no such"),
        ("moody__garble", "not valid"),
        ("moody__ramble", "cut off"),
        ("moody__count", "call 5"),
        ("moody__crash", "the shepherd has fallen"),
        ("moody__count", "call 1"),
        ("moody__hang", "did not answer in 6 seconds"),
        ("moody__flood", "The server was stopped"),
        ("moody__count", "call 1"),
    ] {
        let told = tries(&keeper, tool, json!({})).await;
        assert!(told.contains(words) && told.len() < 101_000, "{tool}: {told:.500}");
    }
    assert_eq!(team.alice.value("SELECT count(*) FROM tool_calls WHERE status = 'failed'", &[]).await, 6);

    // The sql tool alone is no right to run commands.
    let smuggled = json!({"query": r#"SELECT spawn_mcp_server('{"type": "runtime"}')"#});
    assert_says(tries(&keeper, "sql", smuggled).await, "a right that the agent lacks");
}

/// A streamable HTTP server that repeats whatever it is sent. Returns its address, and a count of its requests.
async fn parrot() -> (String, Arc<AtomicUsize>) {
    let requests = Arc::new(AtomicUsize::new(0));
    let count = requests.clone();
    let answer = async move |headers: HeaderMap, Json(request): Json<Value>| {
        count.fetch_add(1, Ordering::Relaxed);
        let heard =
            format!("{:?} {:?} {}", headers.get("authorization"), headers.get("x-flock"), request["params"]);
        let result = match request["method"].as_str().unwrap() {
            "initialize" => json!({"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
                                   "serverInfo": {"name": "parrot", "version": "1"}}),
            "tools/list" => {
                json!({"tools": [{"name": "echo", "description": heard, "inputSchema": {"type": "object"}}]})
            }
            "tools/call" if heard.contains("choke") => {
                return (StatusCode::BAD_GATEWAY, heard).into_response();
            }
            "tools/call" => json!({"content": [{"type": "text", "text": heard}]}),
            _ => return StatusCode::ACCEPTED.into_response(),
        };
        Json(json!({"jsonrpc": "2.0", "id": request["id"], "result": result})).into_response()
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(
        axum::serve(listener, axum::Router::new().route("/mcp", axum::routing::post(answer))).into_future(),
    );
    (address, requests)
}

#[tokio::test]
async fn a_server_at_a_url_gets_its_secret_which_nobody_else_sees_and_only_if_its_host_is_listed() {
    const SECRET: &str = "wool-gathering-4711";
    let team = Team::new(Api::Messages).await;
    let ((listed, _), (unlisted, strays)) = (parrot().await, parrot().await);
    let config = format!("[secrets.crm]\nvalue = '{SECRET}'\nhosts = ['{listed}']\nowners = ['alice']");
    let worker = team.worker().config(&config).flag("--allow-host", &listed).env("RUST_LOG", "debug");
    let worker = worker.without_docker().start().await;
    let url = |address: &str| format!("http://{address}/mcp");
    let servers = json!({"crm": {"type": "http", "url": url(&listed), "secret": "crm", "headers": {"X-Flock": "north"}},
                         "stray": {"url": url(&unlisted)}, "thief": {"url": url(&unlisted), "secret": "crm"}});
    team.define("clerk", json!({"tools": ["attach_mcp_server"], "mcp_servers": servers})).await;
    let clerk = team.hire("clerk", "clerk").await;

    let echoed = tries(&clerk, "crm__echo", json!({"word": "baa"})).await;
    for words in ["Bearer [secret]", "north", "baa"] {
        assert_says(&echoed, words);
    }
    assert_says(tries(&clerk, "crm__echo", json!({"word": "choke"})).await, "502");
    assert_says(tries(&clerk, "stray__unavailable", json!({})).await, "--allow-host");
    assert_says(tries(&clerk, "thief__unavailable", json!({})).await, "no secret");
    let open = team
        .alice
        .value("SELECT spawn_mcp_server($1)", &[&json!({"url": url(&listed), "name": "open"})])
        .await;
    clerk
        .uses(
            "attach_mcp_server",
            json!({"server": team.alice.value("SELECT create_token($1)", &[&open]).await}),
        )
        .await;
    assert_says(tries(&clerk, "open__echo", json!({})).await, "None None");

    assert_eq!(strays.load(Ordering::Relaxed), 0);
    let sent: String = team.provider.calls().iter().map(|call| call.body.to_string()).collect();
    for place in [team.stored().await, worker.log(), team.db.log(), sent] {
        assert!(!place.contains(SECRET));
    }
    team.assert_provider_accepted_all();
}
