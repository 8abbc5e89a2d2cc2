//! The proxy to the hosts that are allowed.

use std::net::TcpListener;
use std::process::Command;

use axum::extract::Path;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::{get, post};
use pg_agents_tests::provider::Provider;
use pg_agents_tests::{Backend, Postgres};
use serde_json::json;
use tempfile::TempDir;

use crate::programs::spawn_script;
use crate::scripted;
use crate::teams::actor::assert_says;

/// Serves `/echo`, and a git repository at `/repo`. Returns its address.
async fn site() -> String {
    let folder = TempDir::new().unwrap();
    let fill = "git init -q; echo dolly > sheep; git add sheep; git -c user.name=test -c user.email=test@localhost commit -qm Add
                git update-server-info";
    assert!(Command::new("sh").args(["-ec", fill]).current_dir(&folder).status().unwrap().success());
    let folder = std::sync::Arc::new(folder);
    let file = async move |Path(path): Path<String>| {
        std::fs::read(folder.path().join(".git").join(path)).map_err(|_| StatusCode::NOT_FOUND)
    };
    let echo =
        async |headers: HeaderMap, body: String| format!("{body} to {}", headers["host"].to_str().unwrap());
    let routes = axum::Router::new().route("/echo", post(echo)).route("/repo/{*path}", get(file));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(axum::serve(listener, routes).into_future());
    address
}

pub async fn a_sandbox_reaches_only_the_hosts_that_both_lists_allow_and_each_try_is_audited(
    backend: Backend,
) {
    let (db, provider, allowed) = (Postgres::start().await, Provider::play([]).await, site().await);
    let traps = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [not_the_operators, not_its_own] =
        traps.each_ref().map(|trap| trap.local_addr().unwrap().to_string());
    let worker = backend.choose(scripted::worker(&db, &provider, "chat").await);
    let _worker = worker.flag("--allow-host", &allowed).flag("--allow-host", &not_its_own).start().await;
    let alice = db.owner("alice").await;
    let script = format!(
        r#"git clone -q http://{allowed}/repo && grep -q dolly repo/sheep &&
           python3 -c "$PROGRAM" {allowed} {not_the_operators} {not_its_own} | agentctl submit -"#
    );
    let spec = json!({"allow_hosts": [allowed, not_the_operators], "output_schema": "json",
                      "env": {"PROGRAM": include_str!("../../programs/reach_out.py")}});

    let tries = alice.completed(spawn_script(&alice, &script, spec).await).await;

    let expected =
        [&format!("baa to {allowed}"), "baa to", "--allow-host", "403", "allow_hosts", "403", "scripted"];
    for (index, words) in expected.into_iter().enumerate() {
        assert_says(&tries[index], words);
    }
    for trap in traps {
        trap.set_nonblocking(true).unwrap();
        assert!(trap.accept().is_err(), "a host that is not listed was reached");
    }
    let audited = "SELECT jsonb_object_agg(detail, actions) FROM (
                       SELECT detail, string_agg(DISTINCT action, ' ') || ' ' || least(count(*), 3) FROM audit_log GROUP BY 1) a(detail, actions)";
    assert_eq!(
        alice.value(audited, &[]).await,
        json!({allowed: "connect 3", not_the_operators: "refuse_connection 2", not_its_own: "refuse_connection 2"})
    );
}
