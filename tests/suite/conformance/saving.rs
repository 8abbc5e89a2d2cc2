//! Files that could not be saved, or mounted.

use pg_agents_tests::{Backend, Postgres};
use serde_json::json;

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
