//! A runtime server, which agents on any worker share.

use pg_agents_tests::provider::Api;
use pg_agents_tests::{Backend, eventually, uuid};
use serde_json::json;

use crate::sharing::{hire_with, texts, tries};
use crate::teams::actor::{Actor, assert_says, shell};
use crate::teams::team::Team;

async fn runs(agent: &Actor, script: &str) -> String {
    tries(agent, "runtime__exec", shell(script)).await
}

pub async fn a_runtime_is_shared_across_workers_until_it_is_revoked_and_outlives_its_worker(
    backend: Backend,
) {
    let team = Team::new(Api::Chat).await;
    let alice = &team.alice;
    let mut first = backend.choose(team.mortal_worker()).flag("--max-running", 1).start().await;
    let tools =
        json!({"tools": ["spawn_mcp_server", "spawn_subagent", "revoke_access"], "can_spawn": ["member"]});
    team.define("parent", tools).await;
    let parent = team.hire("parent", "parent").await;
    parent.uses("spawn_mcp_server", json!({"spec": {"type": "runtime"}})).await;
    let runtime = uuid(&alice.value("SELECT id FROM resources", &[]).await);
    assert_says(runs(&parent, "echo dolly > sheep; echo molly > /tmp/lamb").await, "exited with code 0");

    let child = json!({"prompt": "You are child", "definition": "member", "resources": [runtime]});
    let child = team.cast.actor("child", uuid(&parent.uses("spawn_subagent", child).await["agent_id"]));
    assert_says(runs(&child, "cat sheep /tmp/lamb").await, "dolly\nmolly");
    parent.uses("revoke_access", json!({"target": runtime, "grantee": child.id, "capability": "use"})).await;
    assert_says(runs(&child, "cat sheep").await, "no right");

    // The first worker is full, so the second one runs the guest.
    let state = first.state_dir();
    let _second = backend
        .choose(team.mortal_worker())
        .flag("--spare-sandboxes", 0)
        .flag("--state-dir", state.display())
        .start()
        .await;
    let guest = hire_with(&team, "member", "guest", &[runtime]).await;
    assert_says(runs(&guest, "cat /tmp/lamb").await, "molly");
    assert_eq!(alice.value("SELECT count(DISTINCT worker_id) FROM agent_runs", &[]).await, 2);

    first.kill().await;
    assert_says(runs(&guest, "cat sheep; test ! -e /tmp/lamb").await, "exited with code 0\n[stdout]\ndolly");
    assert_eq!(texts(alice, runtime).await, json!({"sheep": "dolly\n"}));

    alice.rows("SELECT terminate_agent($1)", &[&parent.id]).await;
    eventually("no sandbox is left", async || {
        !backend.keeps_something_of(runtime)
            && std::fs::read_dir(state.join("link")).unwrap().next().is_none()
    })
    .await;
    team.db.superuser().await.until("SELECT count(*) = 0 FROM agents_private.chunks", &[]).await;
}

pub async fn a_server_on_stdio_keeps_its_state_between_calls(backend: Backend) {
    let team = Team::new(Api::Chat).await;
    let _worker = backend.choose(team.worker()).start().await;
    let command = json!(["python3", "-c", include_str!("../../programs/moody_server.py")]);
    team.define("keeper", json!({"mcp_servers": {"moody": {"command": command}}})).await;
    let keeper = team.hire("keeper", "keeper").await;

    for words in ["call 1, with SQL: False", "call 2"] {
        assert_says(tries(&keeper, "moody__count", json!({})).await, words);
    }
}
