//! Files that could not be saved or mounted, and those of a program that is stopped.

use pg_agents_tests::{Backend, Postgres};
use serde_json::json;

use crate::programs::until_printed;
use crate::teams::actor::assert_says;

pub async fn a_program_whose_files_could_not_be_saved_fails_whatever_it_answered(backend: Backend) {
    let db = Postgres::start().await;
    let _worker = backend.worker(&db).flag("--max-workspace-mb", 1).start().await;
    let alice = db.owner("alice").await;
    let volume = alice.value("SELECT create_shared_volume('/data', '{}', 'rw', max_mb => 1)", &[]).await;
    let run = async |script: &str| {
        let script = format!("heap() {{ head -c 2000000 /dev/urandom >$1; }}; {script}");
        let definition = alice.define("script", json!({"command": ["sh", "-c", script]})).await;
        alice.run(json!({"definition": definition, "prompt": "Go", "options": {"resources": [volume]}})).await
    };

    for (script, code, words) in [
        ("heap report; echo done", "files_not_saved", "/workspace were not saved"),
        (
            r#"agentctl submit '{"text": "done"}'; heap /data/report"#,
            "files_not_saved",
            "/data were not saved",
        ),
        ("heap report; exit 3", "exit_code", "/workspace were not saved"),
    ] {
        let result = run(script).await;
        assert_eq!(
            (&result["error_code"], &result["final_result"]),
            (&json!(code), &json!(null)),
            "{result}"
        );
        assert_says(&result["error"], words);
    }
    assert_eq!(run("heap /tmp/scratch; echo 1 | tee report /data/report").await["status"], "completed");
}

pub async fn a_program_that_is_cancelled_or_times_out_keeps_its_files_and_one_that_is_terminated_does_not(
    backend: Backend,
) {
    let db = Postgres::start().await;
    let _worker = backend.worker(&db).flag("--max-workspace-mb", 1).start().await;
    let alice = db.owner("alice").await;
    let volume = alice.value("SELECT create_shared_volume('/data', '{}', 'rw')", &[]).await;
    let start = async |name: &str, first: &str, timeout_seconds: u32| {
        let script = format!(
            "trap '' TERM; cat notes && exit; {first}; echo {name} | tee notes >/data/{name}; echo up; sleep 600"
        );
        let spec = json!({"command": ["sh", "-c", script], "timeout_seconds": timeout_seconds});
        let definition = alice.define(name, spec).await;
        alice
            .spawn(json!({"definition": definition, "prompt": "Go", "options": {"resources": [volume]}}))
            .await
    };
    let cancelled = start("cancelled", "true", 0).await;
    let terminated = start("terminated", "true", 0).await;
    let hoarder = start("hoarder", "head -c 2000000 /dev/urandom >heap", 0).await;
    for (agent, stop) in [(cancelled, "cancel"), (terminated, "terminate"), (hoarder, "cancel")] {
        until_printed(&alice, agent, "up").await;
        alice.rows(&format!("SELECT {stop}_agent($1)"), &[&agent]).await;
    }
    let late = start("late", "true", 3).await;

    assert_eq!(alice.result(late).await["status"], "timed_out");
    alice.until("SELECT count(*) = 3 FROM agent_runs WHERE status = 'cancelled'", &[]).await;
    let paths = "SELECT path FROM list_files($1) ORDER BY path";
    assert_eq!(alice.column(paths, &[&volume]).await, json!(["cancelled", "hoarder", "late"]));
    assert_eq!(alice.column(paths, &[&terminated]).await, json!([]));
    let warning = alice.row("SELECT agent_id, text FROM warnings", &[]).await;
    assert_eq!(warning["agent_id"], json!(hoarder));
    assert_says(&warning["text"], "/workspace were not saved");
    for (agent, notes) in [(cancelled, "cancelled"), (late, "late")] {
        alice.rows("SELECT resume_agent($1)", &[&agent]).await;
        assert_eq!(alice.completed(agent).await["text"], notes);
    }
}

#[tokio::test]
async fn the_owner_is_warned_of_a_volume_that_another_keeps_from_being_mounted() {
    let db = Postgres::start().await;
    let _worker = Backend::Bubblewrap.worker(&db).start().await;
    let alice = db.owner("alice").await;
    let older = alice.value("SELECT create_shared_volume('/data')", &[]).await;
    let hidden = alice.value("SELECT create_shared_volume('/data/inner')", &[]).await;
    alice.define("idler", json!({"command": ["true"]})).await;

    alice
        .run(json!({"definition": "idler", "prompt": "Go", "options": {"resources": [older, hidden]}}))
        .await;

    assert_says(alice.value("SELECT text FROM warnings", &[]).await, "is not mounted at /data/inner");
}
