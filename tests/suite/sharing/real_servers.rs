//! Servers of the official Python SDK, in each revision of MCP.

use std::process::Stdio;

use axum::response::{IntoResponse, Redirect};
use pg_agents_tests::provider::Api;
use pg_agents_tests::{Site, tool};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use super::{hire_with, tries};
use crate::teams::actor::{Actor, assert_says};
use crate::teams::team::Team;

/// Returns its address too.
async fn sdk_server(revisions: &str) -> (Child, String) {
    let mut python = Command::new(tool("test-python") + "/python");
    python.args(["-c", include_str!("../../programs/sdk_server.py"), revisions]);
    let mut server = python.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let port = BufReader::new(server.stdout.take().unwrap()).lines().next_line().await.unwrap().unwrap();
    (server, format!("127.0.0.1:{port}"))
}

async fn is_offered(agent: &Actor, tool: &str) -> bool {
    agent.model.peek().await.tool_names().iter().any(|name| *name == tool)
}

async fn use_the_shop(revisions: &str) {
    let team = Team::new(Api::Chat).await;
    let (_server, address) = sdk_server(revisions).await;
    let _worker = team.worker().flag("--allow-host", &address).without_docker().start().await;
    // The SDK redirects /mcp/ to /mcp.
    team.define("clerk", json!({"mcp_servers": {"shop": {"url": format!("http://{address}/mcp/")}}})).await;
    let clerk = team.hire("clerk", "clerk").await;

    assert_eq!(tries(&clerk, "shop__orders", json!({})).await, "Found 2 orders.\n{\"orders\":[7001,7002]}");
    assert_eq!(tries(&clerk, "shop__stock", json!({})).await.matches("4711").count(), 1);
    assert_eq!(tries(&clerk, "shop__colours", json!({})).await, "black\nwhite");
    assert_eq!(tries(&clerk, "shop__greet", json!({"region": "north"})).await, "Hello, north");

    assert!(!is_offered(&clerk, "shop__refund").await);
    assert_eq!(tries(&clerk, "shop__log_in", json!({})).await, "Welcome");
    // The word of a change comes on a connection of its own, and so may miss a step.
    while !is_offered(&clerk, "shop__refund").await {
        assert!(team.provider.calls().len() < 20, "the new tool never came");
        tries(&clerk, "shop__stock", json!({})).await;
    }
    assert!(!is_offered(&clerk, "shop__log_in").await);
    assert_eq!(tries(&clerk, "shop__refund", json!({})).await, "Refunded");
    assert_eq!(team.alice.column("SELECT text FROM warnings", &[]).await, json!([]));
    team.assert_provider_accepted_all();
}

#[tokio::test]
async fn a_server_of_the_newest_revision_is_followed_through_a_redirect_and_a_change_of_tools() {
    use_the_shop("newest").await;
}

#[tokio::test]
async fn a_server_of_an_older_revision_is_followed_through_a_redirect_and_a_change_of_tools() {
    use_the_shop("older").await;
}

#[tokio::test]
async fn a_change_of_tools_reaches_an_agent_on_another_worker_than_the_servers() {
    let team = Team::new(Api::Chat).await;
    let (_server, address) = sdk_server("both").await;
    let start =
        || team.worker().flag("--allow-host", &address).flag("--max-running", 1).without_docker().start();
    let spec = json!({"name": "shop", "url": format!("http://{address}/mcp")});
    let shop = pg_agents_tests::uuid(&team.alice.value("SELECT spawn_mcp_server($1)", &[&spec]).await);
    let _first = start().await;
    let host = hire_with(&team, "member", "host", &[shop]).await;
    assert!(is_offered(&host, "shop__log_in").await);

    let _second = start().await;
    let guest = hire_with(&team, "member", "guest", &[shop]).await;
    assert_eq!(tries(&guest, "shop__log_in", json!({})).await, "Welcome");
    while !is_offered(&guest, "shop__refund").await {
        assert!(team.provider.calls().len() < 20, "the new tool never came");
        tries(&guest, "shop__stock", json!({})).await;
    }
    assert_eq!(team.alice.value("SELECT count(DISTINCT worker_id) FROM agent_runs", &[]).await, 2);
}

#[tokio::test]
async fn a_redirect_to_another_origin_is_not_followed_and_the_owner_is_warned() {
    let team = Team::new(Api::Chat).await;
    let elsewhere = Site::start(|_| Some(().into_response())).await;
    let target = elsewhere.url("/mcp");
    let moved = Site::start(move |_| Some(Redirect::temporary(&target).into_response())).await;
    let hosts = format!("{},{}", moved.address, elsewhere.address);
    let _worker = team.worker().flag("--allow-host", hosts).without_docker().start().await;
    team.define("clerk", json!({"mcp_servers": {"shop": {"url": moved.url("/mcp")}}})).await;

    assert!(is_offered(&team.hire("clerk", "clerk").await, "shop__unavailable").await);
    assert_says(team.alice.value("SELECT text FROM warnings", &[]).await, "307");
    assert!(elsewhere.visits().is_empty());
}
