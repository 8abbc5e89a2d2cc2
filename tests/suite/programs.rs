//! A user's own program as the agent: how its run is judged, and what is kept of it.

use pg_agents_tests::docker::{containers_of, docker};
use pg_agents_tests::{Postgres, Session, Worker};
use serde_json::{Value, json};
use uuid::Uuid;

/// Shell that waits until `let_go` is called.
pub const HOLD: &str = "until [ -e go ]; do sleep 0.05; done";

pub fn let_go(agent: Uuid) {
    // Detached, because the container may be gone before `touch` has reported back.
    docker(&["exec", "--detach", &containers_of(agent)[0], "touch", "/workspace/go"]);
}

/// Spawns an agent that is this shell script, with `spec` as the rest of its definition.
pub async fn spawn_script(owner: &Session, script: &str, mut spec: Value) -> Uuid {
    spec["command"] = json!(["sh", "-c", script]);
    owner.spawn(json!({"definition": owner.define("script", spec).await, "prompt": "Count the sheep"})).await
}

/// Waits until the agent's live run has printed `words`.
pub async fn until_printed(owner: &Session, agent: Uuid, words: &str) {
    let printed =
        "SELECT strpos(container_stdout, $2) > 0 FROM agent_runs WHERE agent_id = $1 AND status = 'running'";
    owner.until(printed, &[&agent, &words]).await;
}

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

#[tokio::test]
async fn each_way_of_ending_gets_the_right_status() {
    let db = Postgres::start().await;
    let _worker = Worker::on(&db).start().await;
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
    assert_eq!(outcome(&alice, glutton).await, json!(["failed", "out_of_memory", "failed", 137]));
    assert_eq!(alice.completed(survivor).await, json!({"text": "fine"}));
    assert_eq!(outcome(&alice, prose).await, json!(["failed", "no_result", "failed", 0]));
    assert_eq!(alice.completed(typed).await, 12);
    let gave_up = alice.result(quitter).await;
    assert_eq!((&gave_up["error_code"], &gave_up["error"]), (&json!("reported_failure"), &json!("No sheep")));
    assert_eq!(alice.completed(forker).await, json!({"text": "ok"}));
}

#[tokio::test]
async fn logs_are_readable_during_the_run_bounded_and_cleaned_of_bytes_that_are_no_text() {
    let db = Postgres::start().await;
    let _worker = Worker::on(&db).start().await;
    let alice = db.owner("alice").await;

    let chatty =
        spawn_script(&alice, &format!("echo early >&2; echo begun; {HOLD}; echo ended"), json!({})).await;
    until_printed(&alice, chatty, "begun").await;
    alice.until("SELECT container_stderr = E'early\\n' FROM agent_runs", &[]).await;
    let_go(chatty);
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

#[tokio::test]
async fn an_exit_settles_only_the_tasks_that_were_open_when_the_run_began() {
    let db = Postgres::start().await;
    let _worker = Worker::on(&db).start().await;
    let alice = db.owner("alice").await;
    let script = format!("agentctl task; agentctl task | grep -q goats || {HOLD}");
    let agent = spawn_script(&alice, &script, json!({})).await;
    until_printed(&alice, agent, "Count the sheep").await;

    alice.rows("SELECT send_text($1, 'Now the goats')", &[&agent]).await;
    let_go(agent);

    let second = alice.completed(agent).await.to_string();
    assert!(second.contains("Now the goats") && !second.contains("sheep"), "{second}");
    assert_eq!(alice.column("SELECT status FROM tasks", &[]).await, json!(["success", "success"]));
    assert_eq!(alice.value("SELECT count(*) FROM agent_runs", &[]).await, 2);
}

#[tokio::test]
async fn a_missing_image_or_command_is_reported_in_words_that_say_what_to_do() {
    let db = Postgres::start().await;
    let _worker = Worker::on(&db).start().await;
    let alice = db.owner("alice").await;
    // An id has no registry, so nothing can try to pull it.
    let image = format!("sha256:{}", "0".repeat(64));

    let no_image = alice.result(spawn_script(&alice, "true", json!({"image": image})).await).await;
    alice.define("typo", json!({"command": ["pyhton3"]})).await;
    let no_command = alice.run(json!({"definition": "typo", "prompt": "Go"})).await;

    assert_eq!(no_image["error_code"], "start_failed", "{no_image}");
    let words = no_image["error"].to_string().to_lowercase();
    assert!(words.contains(&image) && words.contains("build"), "{words}");
    assert_eq!(no_command["status"], "failed");
    assert!(no_command["error"].to_string().contains("pyhton3"), "{no_command}");
}
