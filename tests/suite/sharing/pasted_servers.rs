//! `mcpServers` as desktop clients write it.

use pg_agents_tests::Postgres;
use pg_agents_tests::provider::Api;
use serde_json::json;

use super::tries;
use crate::teams::team::Team;

const DEFINE: &str = "SELECT define_agent('a', jsonb_build_object('mcp_servers', $1::jsonb))";
const STORED: &str = "SELECT spec -> 'mcp_servers' FROM agent_definitions WHERE name = 'a'";

#[tokio::test]
async fn each_clients_spelling_is_stored_in_one_form() {
    let db = Postgres::start().await;
    let alice = db.owner("alice").await;
    let (time, url) = (json!({"time": {"command": "t", "args": [], "env": {}}}), "https://example.com/mcp");
    for (pasted, stored) in [
        (time.clone(), time.clone()),
        (json!({"mcpServers": time, "globalShortcut": "", "preferences": {"theme": "dark"}}), time.clone()),
        (json!({"servers": time, "inputs": []}), time.clone()),
        (
            json!({"servers": {"w": {"type": "http", "url": url, "gallery": "https://example.com", "version": "1.0.0"}}}),
            json!({"w": {"type": "http", "url": url}}),
        ),
        (json!({"mcp": {"servers": time}}), time.clone()),
        (json!({"servers": {"command": ["t"]}}), json!({"servers": {"command": ["t"]}})),
        (
            json!({"github.com/acme/servers/tree/main/src/time": {"command": "t", "disabled": false, "autoApprove": ["now"],
                                                                  "timeout": 3600, "transportType": "stdio"},
                   "Old One": {"command": "o", "disabled": true}}),
            json!({"_acme_servers_tree_main_src_time": {"command": "t", "timeout_seconds": 300, "type": "stdio"}}),
        ),
        (
            json!({"a.b": {"httpUrl": url, "timeout": 30000, "trust": true, "excludeTools": ["wipe"], "env": {}, "args": null}}),
            json!({"a_b": {"url": url, "timeout_seconds": 30, "exclude_tools": ["wipe"]}}),
        ),
        (
            json!({"w": {"serverUrl": url, "transport": "streamable_http"}}),
            json!({"w": {"url": url, "type": "streamable_http"}}),
        ),
        (
            json!({"c": {"type": "local", "command": "sh", "args": ["-c", "${X}"], "tools": ["*"], "env": {"X": 1, "Y": true}}}),
            json!({"c": {"type": "stdio", "command": "sh", "args": ["-c", "${X}"], "env": {"X": "1", "Y": "true"}}}),
        ),
    ] {
        alice.rows(DEFINE, &[&pasted]).await;
        assert_eq!(alice.value(STORED, &[]).await, stored);
    }
    alice.define("a", json!({"mcpServers": time})).await;
    assert_eq!(alice.value(STORED, &[]).await, time);
    let id =
        alice.value("SELECT spawn_mcp_server($1)", &[&json!({"serverUrl": url, "disabled": false})]).await;
    assert_eq!(alice.value("SELECT spec -> 'url' FROM resources WHERE id = $1", &[&id]).await, url);

    for (server, words) in [
        (json!({"url": url, "headers": {"Authorization": "Bearer ${input:token}"}}), "${input:token}"),
        (json!({"command": "t", "env": {"KEY": "${API_KEY}"}}), "${API_KEY}"),
        (json!({"command": "t", "args": ["${workspaceFolder}"]}), "${workspaceFolder}"),
        (json!({"command": "t", "env": {"VERSION": 1.1}}), "VERSION"),
        (json!({"command": "t", "envFile": ".env"}), "envFile"),
        (json!({"url": url, "serverUrl": "https://example.org"}), "differ"),
        (json!({"command": "t", "disabled": "true"}), "disabled"),
        (json!({"command": "t", "timeout": "1m"}), "timeout_seconds"),
        (json!({"url": url, "cwd": "/tmp"}), "does not go with"),
    ] {
        alice.refused(DEFINE, &[&json!({"s": server})]).await.is("22023").mentions(words);
    }
    let plain = json!({"command": "t"});
    alice.refused(DEFINE, &[&json!({"a.b": plain, "a b": plain})]).await.is("22023").mentions("a_b__TOOL");
    let ungated = json!({"mcp_servers": {"a.b": plain}, "require_approval": ["a.b__wipe"]});
    alice.refused("SELECT define_agent('a', $1)", &[&ungated]).await.is("22023").mentions("a_b__TOOL");
    alice
        .refused(r#"SELECT spawn_mcp_server('{"command": "t", "disabled": true}')"#, &[])
        .await
        .mentions("switched off");
}

#[tokio::test]
async fn a_pasted_server_of_the_newest_revision_runs_in_its_folder_without_its_disabled_tools() {
    let team = Team::new(Api::Chat).await;
    let _worker = team.worker().flag("--sandbox", "bubblewrap").start().await;
    let server = json!({"command": "python3", "args": ["-c", include_str!("../../programs/newest_server.py")],
                        "cwd": "/tmp", "env": {"PORT": 80}, "disabledTools": ["wipe"]});
    team.define("clerk", json!({"tools": [], "mcp_servers": {"mcpServers": {"acme.new": server}}})).await;
    let clerk = team.hire("clerk", "clerk").await;

    assert!(!clerk.model.peek().await.tool_names().concat().contains("wipe"));
    assert_eq!(tries(&clerk, "acme_new__where", json!({})).await, "/tmp on port 80");
}
