//! Which servers may be made, and by whom.

use pg_agents_tests::Postgres;
use serde_json::json;

use crate::catalogue::row_counts;

const SPAWN: &str = "SELECT spawn_mcp_server($1)";

#[tokio::test]
async fn a_bad_server_is_refused_and_an_agents_has_no_right_that_the_agent_lacks() {
    let db = Postgres::start().await;
    let alice = db.owner("alice").await;
    let secretive = json!({"url": "https://crm.example.com/mcp", "secret": "crm"});
    let spec =
        json!({"allow_hosts": ["*.example.org", "example.net:8080"], "mcp_servers": {"crm": secretive}});
    let agent = alice.live_agent(&db, spec, json!({})).await.session;
    let before = row_counts(&db).await;

    for (spec, words) in [
        (json!([]), "object"),
        (json!({}), "runtime"),
        (json!({"comand": "x"}), "\"command\""),
        (json!({"command": []}), "command"),
        (json!({"type": "sse", "url": "https://example.com"}), "streamable"),
        (json!({"command": "x", "url": "https://example.com"}), "does not go with"),
        (json!({"url": "file:///etc/passwd"}), "url"),
        (json!({"url": "https://a.example.org@example.com/"}), "url"),
        (json!({"url": "https://example.com", "headers": {"A": "b\r\nC: d"}}), "headers"),
        (json!({"type": "runtime", "allow_hosts": ["example.com:99999"]}), "not a host"),
    ] {
        alice.refused(SPAWN, &[&spec]).await.is("22023").mentions(words);
        alice
            .refused("SELECT define_agent('a', $1)", &[&json!({"mcp_servers": {"a": spec}})])
            .await
            .is("22023");
    }
    for spec in [
        json!({"url": "https://example.org/mcp"}),
        json!({"url": "http://example.net/mcp"}),
        json!({"url": "https://a.example.org/mcp", "secret": "crm"}),
        json!({"type": "runtime", "image": "another"}),
        json!({"command": "x", "allow_hosts": ["example.com"]}),
        json!({"command": "x", "memory_mb": 2048}),
    ] {
        agent.refused(SPAWN, &[&spec]).await.is("42501");
        agent
            .refused("SELECT define_agent('', $1)", &[&json!({"mcp_servers": {"a": spec}})])
            .await
            .is("42501");
    }
    assert_eq!(row_counts(&db).await, before);

    for spec in
        [secretive, json!({"url": "http://example.net:8080"}), json!({"url": "https://a.example.org/mcp"})]
    {
        agent.rows(SPAWN, &[&spec]).await;
    }
    let id = agent.value(SPAWN, &[&json!({"command": "uvx", "args": ["a-server"], "name": "time"})]).await;
    assert_eq!(
        agent.row("SELECT name, spec FROM resources WHERE id = $1", &[&id]).await,
        json!({"name": "time", "spec": {
            "type": "stdio", "command": ["uvx", "a-server"], "image": "pg-agents/agent", "timeout_seconds": 60,
            "allow_hosts": ["*.example.org", "example.net:8080"], "memory_mb": 1024, "cpus": 1, "disk_mb": 1024}})
    );
}
