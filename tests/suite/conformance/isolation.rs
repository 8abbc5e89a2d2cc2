//! How a sandbox is locked down, and that it goes with its worker.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use pg_agents_tests::provider::{API_KEY, Provider};
use pg_agents_tests::{Backend, Postgres, Session, Worker, eventually};
use serde_json::{Value, json};
use uuid::Uuid;

use super::has_cgroup;
use crate::programs::{spawn_script, until_printed};
use crate::scripted;

/// Asserts all that a sandbox of this worker must be. It returns the agent and its environment.
pub async fn look_around(alice: &Session, worker: &Worker) -> (Uuid, Value) {
    let env =
        json!({"PROGRAM": include_str!("../../programs/look_around.py"), "HOST_FILE": worker.state_dir()});
    let spec = json!({"env": env, "output_schema": "json", "memory_mb": 4096, "cpus": 0.5, "disk_mb": 16});
    let agent = spawn_script(alice, r#"python3 -c "$PROGRAM""#, spec).await;
    let mut inside = alice.completed(agent).await;

    let environment = inside["environment"].take();
    // A pod has a network, which only a NetworkPolicy can close.
    if !environment["KUBERNETES_SERVICE_HOST"].is_null() {
        assert_eq!(inside["interfaces_up"], json!(["lo", "eth0"]));
        (inside["interfaces_up"], inside["routes_out"]) = (json!(["lo"]), json!([]));
    }
    assert_eq!(
        inside,
        json!({"interfaces_up": ["lo"], "routes_out": [], "localhost": "127.0.0.1", "user": 65534,
               "capabilities": 0, "no_new_privileges": true, "has_seccomp": true, "makes_user_namespaces": false,
               "root_is_read_only": true, "writable_mb": {"/workspace": 16, "/tmp": 16, "/dev/shm": 64},
               "sees_the_host": false, "cwd": "/workspace", "owns_cwd": true, "init": "agentctl", "is_held_to_512_threads": true,
               "memory_bytes": has_cgroup(worker, "memory").then_some(256 << 20),
               "cpu_quota": has_cgroup(worker, "cpu").then_some(50_000), "environment": null})
    );
    (agent, environment)
}

pub async fn a_sandbox_has_its_limits_no_network_no_privileges_and_none_of_the_workers_secrets(
    backend: Backend,
) {
    let db = Postgres::start().await;
    let provider = Provider::play([]).await;
    let worker = backend.choose(scripted::worker(&db, &provider, "chat").await);
    let worker = worker.flag("--max-memory-mb", 256).start().await;
    let alice = db.owner("alice").await;

    let (agent, environment) = look_around(&alice, &worker).await;

    for secret in [API_KEY, db.worker_password()] {
        assert!(!environment.to_string().contains(secret));
    }
    assert_eq!(environment["LANG"], "C.UTF-8", "the image's own variables are missing");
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

/// The folder in /proc of a process whose command line holds `words`.
fn process_with(words: &str) -> Option<PathBuf> {
    let mut processes = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
    processes.find(|it| fs::read_to_string(it.join("cmdline")).is_ok_and(|line| line.contains(words)))
}

pub fn has_folder_named(folder: &Path, words: &str) -> bool {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    folders.any(|it| it.file_name().to_string_lossy().contains(words) || has_folder_named(&it.path(), words))
}

pub async fn a_sandbox_dies_with_its_worker_and_the_next_one_removes_what_is_left(backend: Backend) {
    let db = Postgres::start().await;
    let mut doomed = backend.worker(&db).flag("--lease-seconds", 2).start().await;
    let alice = db.owner("alice").await;
    let mark = Uuid::new_v4().to_string();
    let agent =
        spawn_script(&alice, &format!("trap '' TERM HUP; echo up; sleep 600; : {mark}"), json!({})).await;
    until_printed(&alice, agent, "up").await;
    let run = alice.value("SELECT id FROM agent_runs", &[]).await;
    let owner = process_with(&mark).expect("the program").metadata().unwrap().uid();
    assert_ne!(owner, 0, "the host sees the program as root");

    doomed.kill().await;

    eventually("the program is dead", async || process_with(&mark).is_none()).await;
    let state = doomed.state_dir();
    let _heir =
        backend.worker(&db).flag("--state-dir", state.display()).flag("--lease-seconds", 2).start().await;
    assert_eq!(alice.result(agent).await["error_code"], "lost");
    let is_in = |folder| has_folder_named(folder, run.as_str().unwrap());
    eventually("nothing is left", async || {
        !is_in(&state) && !is_in(Path::new("/sys/fs/cgroup")) && !backend.keeps_something_of(agent)
    })
    .await;
}
