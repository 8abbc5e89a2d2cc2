//! The proxy to the hosts that are allowed.

use std::net::TcpListener;
use std::process::Command;

use axum::extract::Path;
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use pg_agents_tests::provider::{Api, Provider};
use pg_agents_tests::{Backend, Postgres, Site};
use serde_json::json;
use tempfile::TempDir;

use crate::programs::spawn_script;
use crate::scripted;
use crate::sharing::tries;
use crate::teams::actor::assert_says;
use crate::teams::team::Team;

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

#[tokio::test]
async fn no_way_out_takes_a_listed_name_to_loopback_unless_that_address_is_listed_too() {
    let team = Team::new(Api::Chat).await;
    let start = || Site::start(|_| Some("baa".into_response()));
    let (hidden, listed) = (start().await, start().await);
    let [to_hidden, to_listed] =
        [&hidden, &listed].map(|site| site.address.replace("127.0.0.1", "shop.test"));
    let names = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&names, "127.0.0.1 shop.test\n").unwrap();
    let secret = format!("[secrets.key]\nvalue = 'long enough'\nhosts = ['{to_hidden}']\nowners = ['alice']");
    let worker = team
        .worker()
        .config(&secret)
        .flag("--allow-host", format!("shop.test,{to_hidden},{to_listed},{}", listed.address));
    let _worker = worker
        .env("LD_PRELOAD", "libnss_wrapper.so")
        .env("NSS_WRAPPER_HOSTS", names.path().display())
        .start()
        .await;
    let alice = &team.alice;
    const REFUSAL: &str = "leads to 127.0.0.1, a loopback or link-local address";

    let hook = "SELECT create_webhook($1, $2, '{task.completed}')";
    alice.rows(hook, &[&"hook", &format!("http://{to_hidden}/")]).await;
    let other_port =
        alice.refused("SELECT create_webhook('odd', 'http://shop.test:9/', '{task.completed}')", &[]).await;
    assert_says(other_port.hint, "--allow-host shop.test:9");

    for (name, http) in [
        ("hidden", json!({"url": format!("http://{to_hidden}/")})),
        ("keyed", json!({"url": format!("http://{to_hidden}/"), "secret": "key"})),
        ("listed", json!({"url": format!("http://{to_listed}/")})),
        ("other_port", json!({"url": "http://shop.test:9/"})),
    ] {
        alice
            .rows("SELECT define_tool($1, $2)", &[&name, &json!({"description": "Asks", "http": http})])
            .await;
    }
    let servers = json!({"crm": {"url": format!("http://{to_hidden}/mcp")}});
    team.define(
        "asker",
        json!({"tools": ["hidden", "keyed", "listed", "other_port"], "mcp_servers": servers}),
    )
    .await;
    let asker = team.hire("asker", "asker").await;
    for (tool, words) in [
        ("listed", "baa"),
        ("hidden", REFUSAL),
        ("keyed", REFUSAL),
        ("crm__unavailable", REFUSAL),
        ("other_port", "--allow-host shop.test:9"),
    ] {
        assert_says(tries(&asker, tool, json!({})).await, words);
    }

    // The operator has listed that address, and so must the definition.
    let program = include_str!("../../programs/proxy_statuses.py");
    for (hosts, statuses) in [
        (json!([to_hidden, to_listed, hidden.address, listed.address]), "403 403 200 200"),
        (json!([to_hidden, to_listed]), "403 403 403 403"),
        (json!(["shop.test", "127.0.0.1"]), "403 403 403 403"),
    ] {
        let spec = json!({"allow_hosts": hosts, "command": ["python3", "-c", program, to_hidden, to_listed]});
        let agent =
            alice.spawn(json!({"definition": alice.define("prober", spec).await, "prompt": "Go"})).await;
        assert_eq!(alice.completed(agent).await["text"], statuses, "{hosts}");
    }
    let refusals = "SELECT count(*) FROM audit_log WHERE action = 'refuse_connection'";
    assert_eq!(alice.value(refusals, &[]).await, 10);

    alice.until("SELECT bool_or(strpos(last_error, $1) > 0) FROM webhook_deliveries", &[&REFUSAL]).await;
    assert!(hidden.visits().is_empty());
}
