//! The container: how it is locked down, and what its one link to the worker allows.

use std::process::Command;

use pg_agents_tests::docker::{containers_of, docker, inspect};
use pg_agents_tests::provider::{API_KEY, Provider, Reply};
use pg_agents_tests::{Postgres, Worker};
use serde_json::json;
use uuid::Uuid;

use crate::programs::{HOLD, let_go, spawn_script, until_printed};
use crate::scripted;

#[tokio::test]
async fn a_container_has_no_network_no_privileges_and_none_of_the_workers_secrets() {
    let db = Postgres::start().await;
    let provider = Provider::play([]).await;
    let _worker = scripted::worker(&db, &provider, "chat").await.flag("--max-memory-mb", 256).start().await;
    let alice = db.owner("alice").await;
    let env = json!({"PROGRAM": include_str!("../programs/look_around.py")});
    let spec = json!({"env": env, "output_schema": "json", "memory_mb": 4096, "cpus": 0.5, "disk_mb": 16});
    let agent = spawn_script(&alice, &format!("echo up; {HOLD}; python3 -c \"$PROGRAM\""), spec).await;

    until_printed(&alice, agent, "up").await;
    let container = inspect(&containers_of(agent)[0]);
    let_go(agent);
    let mut inside = alice.completed(agent).await;

    let environment = inside["environment"].take();
    assert_eq!(
        inside,
        json!({"interfaces_up": ["lo"], "routes_out": [], "is_root": false, "capabilities": 0,
               "no_new_privileges": true, "root_is_read_only": true, "cwd": "/workspace", "workspace_mb": 16,
               "init": "agentctl", "environment": null})
    );
    let host = &container["HostConfig"];
    assert_eq!((&host["Memory"], &host["NanoCpus"]), (&json!(256 << 20), &json!(500_000_000)));
    assert!(host["PidsLimit"].as_i64() > Some(0));
    assert!(
        container["Mounts"].as_array().unwrap().iter().all(|mount| mount["RW"] == false),
        "{container:#}"
    );

    for secret in [API_KEY, db.worker_password()] {
        assert!(!format!("{environment}{container}").contains(secret));
    }
    let run = alice.value("SELECT id FROM agent_runs", &[]).await;
    assert_eq!((&environment["AGENT_ID"], &environment["AGENT_RUN_ID"]), (&json!(agent), &run));
    for model in ["MODEL", "OPENAI_DEFAULT_MODEL"] {
        assert_eq!(environment[model], "scripted");
    }
    for name in
        ["PGHOST", "PGPORT", "PGUSER", "PGPASSWORD", "PGDATABASE", "OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"]
    {
        assert!(environment[name].is_string(), "{name} is not set");
    }
    for key in ["OPENAI_API_KEY", "ANTHROPIC_API_KEY"] {
        assert_eq!(environment[key], environment["PGPASSWORD"]);
    }
}

#[tokio::test]
async fn a_container_logs_in_only_as_itself_even_when_the_server_trusts_everyone() {
    let db = Postgres::options().hba("host all all 127.0.0.1/32 trust").start().await;
    let _worker = Worker::on(&db).start().await;
    let alice = db.owner("alice").await;
    let other = alice.live_agent(&db, json!({}), json!({})).await;
    let spec = json!({"env": {"OTHER_AGENT": other.session.role}});

    let agent = spawn_script(&alice, include_str!("../programs/logins.sh"), spec).await;

    let result = alice.completed(agent).await;
    let answers: Vec<_> = result["text"].as_str().unwrap().lines().collect();
    let itself =
        "SELECT 'agent_' || replace(id::text, '-', '') || ' in app' FROM agent_runs WHERE agent_id = $1";
    let itself = alice.value(itself, &[&agent]).await;
    let [own, others @ .., wrong_password] = &answers[..] else { panic!("{answers:?}") };
    assert_eq!((json!(own), others.len(), *wrong_password), (itself, 4, "refused"));
    assert!(others.iter().all(|answer| [own, &"refused"].contains(&answer)), "{answers:?}");
}

#[tokio::test]
async fn a_drivers_cancel_request_reaches_the_server() {
    let db = Postgres::start().await;
    let _worker = Worker::on(&db).start().await;
    let alice = db.owner("alice").await;
    alice
        .define(
            "impatient",
            json!({"command": ["python3", "-c", include_str!("../programs/abandon_query.py")]}),
        )
        .await;

    let agent = alice.spawn(json!({"definition": "impatient", "prompt": "Go"})).await;

    assert_eq!(alice.completed(agent).await, json!({"text": "canceling statement due to user request"}));
}

/// An image of the test's own, removed on drop.
struct Image(String);

impl Image {
    fn build(dockerfile: &str, files: &[(&str, &str)]) -> Image {
        let context = tempfile::tempdir().unwrap();
        for (name, text) in files.iter().chain([&("Dockerfile", dockerfile)]) {
            std::fs::write(context.path().join(name), text).unwrap();
        }
        let image = Image(format!("pg-agents/custom:{}", Uuid::new_v4()));
        docker(&["build", "--force-rm", "--tag", &image.0, context.path().to_str().unwrap()]);
        image
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        let _ = Command::new("docker").args(["rmi", "--force", &self.0]).output();
    }
}

#[tokio::test]
async fn the_official_sdk_and_psql_work_unchanged_in_a_custom_image() {
    let dockerfile = r#"FROM pg-agents/agent
                        COPY agent.py /app/
                        ENTRYPOINT ["sh", "-ec"]
                        CMD ["psql -XAtc 'SELECT current_agent_id()'; python3 /app/agent.py"]"#;
    let image = Image::build(dockerfile, &[("agent.py", include_str!("../programs/stock_sdk.py"))]);
    let db = Postgres::start().await;
    let provider =
        Provider::start(|call| Reply::text(call.last_user_text().to_uppercase()).usage(100, 10)).await;
    let _worker = scripted::worker(&db, &provider, "responses").await.start().await;
    let alice = db.owner("alice").await;
    alice.define("shouter", json!({"image": image.0, "loop": "image", "output_schema": "json"})).await;

    let agent = alice.spawn(json!({"definition": "shouter", "prompt": "hello there"})).await;

    assert_eq!(
        alice.completed(agent).await,
        json!({"responses": "HELLO THERE", "responses_stream": "HELLO THERE", "chat": "HELLO THERE",
               "chat_stream": "HELLO THERE", "another_model": 403})
    );
    assert_eq!(alice.value("SELECT container_stdout FROM agent_runs", &[]).await, format!("{agent}\n"));
    assert_eq!(alice.status(agent).await["cost_usd"], 0.00048);
    assert_eq!(provider.calls().len(), 4);
}

#[tokio::test]
async fn agentctl_needs_nothing_from_the_image() {
    let image = Image::build("FROM scratch\nCOPY nothing /", &[("nothing", "")]);
    let db = Postgres::start().await;
    let _worker = Worker::on(&db).start().await;
    let alice = db.owner("alice").await;
    alice
        .define("bare", json!({"image": image.0, "command": ["agentctl", "sql", "SELECT 6 * 7 AS answer"]}))
        .await;

    let printed = alice.completed(alice.spawn(json!({"definition": "bare", "prompt": "Go"})).await).await;

    assert!(printed["text"].as_str().unwrap().contains("42"), "{printed}");
}
