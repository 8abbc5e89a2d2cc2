//! A user's own program as the agent: how its run is judged, and what is kept of it.

use pg_agents_tests::{Backend, Postgres, Session};
use serde_json::{Value, json};
use uuid::Uuid;

use super::has_cgroup;
use crate::programs::{HOLD, let_go, spawn_script, until_printed};

/// The agent's status and error code, then its run's status and exit code.
async fn outcome(owner: &Session, agent: Uuid) -> Value {
    let result = owner.result(agent).await;
    let run = owner.row("SELECT * FROM agent_runs WHERE agent_id = $1", &[&agent]).await;
    json!([result["status"], result["error_code"], run["status"], run["container_exit_code"]])
}

async fn logs(owner: &Session, agent: Uuid) -> [String; 2] {
    let run = owner.row("SELECT * FROM agent_runs WHERE agent_id = $1", &[&agent]).await;
    ["container_stdout", "container_stderr"].map(|log| run[log].as_str().unwrap_or_default().to_owned())
}

pub async fn each_way_of_ending_gets_the_right_status(backend: Backend) {
    let db = Postgres::start().await;
    let worker = backend.worker(&db).start().await;
    let alice = db.owner("alice").await;
    let number = json!({"output_schema": {"type": "integer"}});
    let spawn = async |script: &str, spec: &Value| spawn_script(&alice, script, spec.clone()).await;

    let success = spawn("echo twelve; echo counted >&2", &json!({})).await;
    let failure = spawn("echo 'lost count' >&2; exit 1", &json!({})).await;
    let sleeper = spawn("trap '' TERM; sleep 600", &json!({"timeout_seconds": 2})).await;
    let glutton = spawn("exec python3 -c 'b\"x\" * (256 << 20)'", &json!({"memory_mb": 64})).await;
    let survivor = spawn("python3 -c 'b\"x\" * (256 << 20)'; echo fine", &json!({"memory_mb": 64})).await;
    let prose = spawn("echo 'About a dozen'", &number).await;
    let typed = spawn("agentctl submit '\"twelve\"' || agentctl submit 12", &number).await;
    let quitter = spawn("agentctl fail 'No sheep'", &json!({})).await;
    let forker = spawn("sleep 600 & echo ok", &json!({})).await;

    assert_eq!(outcome(&alice, success).await, json!(["completed", null, "completed", 0]));
    assert_eq!(alice.completed(success).await, json!({"text": "twelve"}));
    assert_eq!(logs(&alice, success).await, ["twelve\n", "counted\n"]);
    assert_eq!(outcome(&alice, failure).await, json!(["failed", "exit_code", "failed", 1]));
    assert_eq!(logs(&alice, failure).await, ["", "lost count\n"]);
    assert_eq!(outcome(&alice, sleeper).await, json!(["timed_out", null, "timed_out", -1]));
    // Under an rlimit the allocation fails, and nothing is killed.
    let (error, code) = if has_cgroup(&worker, "memory") { ("out_of_memory", 137) } else { ("exit_code", 1) };
    assert_eq!(outcome(&alice, glutton).await, json!(["failed", error, "failed", code]));
    assert_eq!(alice.completed(survivor).await, json!({"text": "fine"}));
    assert_eq!(outcome(&alice, prose).await, json!(["failed", "no_result", "failed", 0]));
    assert_eq!(alice.completed(typed).await, 12);
    let gave_up = alice.result(quitter).await;
    assert_eq!((&gave_up["error_code"], &gave_up["error"]), (&json!("reported_failure"), &json!("No sheep")));
    assert_eq!(alice.completed(forker).await, json!({"text": "ok"}));
}

pub async fn logs_are_readable_during_the_run_bounded_and_cleaned_of_bytes_that_are_no_text(
    backend: Backend,
) {
    let db = Postgres::start().await;
    let _worker = backend.worker(&db).start().await;
    let alice = db.owner("alice").await;

    let chatty =
        spawn_script(&alice, &format!("echo early >&2; echo begun; {HOLD}; echo ended"), json!({})).await;
    until_printed(&alice, chatty, "begun").await;
    alice.until("SELECT container_stderr = E'early\\n' FROM agent_runs", &[]).await;
    let_go(&alice).await;
    assert_eq!(alice.completed(chatty).await, json!({"text": "begun\nended"}));

    let binary = spawn_script(&alice, r"printf 'a\000b\377c' | tee /dev/stderr", json!({})).await;
    assert_eq!(alice.completed(binary).await, json!({"text": "a\u{FFFD}b\u{FFFD}c"}));
    assert_eq!(logs(&alice, binary).await, ["a\u{FFFD}b\u{FFFD}c"; 2]);

    let flood = "flood() { echo first; yes | head -c $1; echo last; }; flood 1000000000; flood 5000000 >&2";
    let flooder = spawn_script(&alice, flood, json!({"memory_mb": 64})).await;
    alice.completed(flooder).await;
    for log in logs(&alice, flooder).await {
        assert!(log.starts_with("first\n") && log.ends_with("last\n"));
        assert!((500 * 1024..513 * 1024).contains(&log.len()), "{} bytes were kept", log.len());
    }
}

pub async fn an_exit_settles_only_the_tasks_that_were_open_when_the_run_began(backend: Backend) {
    let db = Postgres::start().await;
    let _worker = backend.worker(&db).start().await;
    let alice = db.owner("alice").await;
    let script = format!("agentctl task; agentctl task | grep -q goats || {HOLD}");
    let agent = spawn_script(&alice, &script, json!({})).await;
    until_printed(&alice, agent, "Count the sheep").await;

    alice.rows("SELECT send_text($1, 'Now the goats')", &[&agent]).await;
    let_go(&alice).await;

    let second = alice.completed(agent).await.to_string();
    assert!(second.contains("Now the goats") && !second.contains("sheep"), "{second}");
    assert_eq!(alice.column("SELECT status FROM tasks", &[]).await, json!(["success", "success"]));
    assert_eq!(alice.value("SELECT count(*) FROM agent_runs", &[]).await, 2);
}
