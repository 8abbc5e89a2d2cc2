//! Sandboxes that are started ahead, which Docker and bubblewrap have.

use std::path::Path;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use pg_agents_tests::docker::{containers_named, containers_of, docker, inspect};
use pg_agents_tests::provider::Provider;
use pg_agents_tests::{Backend, Image, Postgres, Session, Spare, eventually};
use serde_json::{Value, json};

use super::isolation::{has_folder_named, look_around};
use crate::programs::{HOLD, let_go, spawn_script, until_printed};
use crate::scripted;

/// Shell that prints the name of the spare that it runs in, or `cold`.
const WHERE: &str = "echo $(grep -o -m 1 'spare-[0-9a-f-]*' /proc/self/mountinfo || echo cold)";

async fn output(owner: &Session, script: &str, spec: Value) -> String {
    let result = owner.completed(spawn_script(owner, script, spec).await).await;
    result["text"].as_str().expect("its output").to_owned()
}

/// Two starts of one shape, after which a worker keeps a spare for it.
async fn make_demand(owner: &Session, spec: Value) {
    for _ in 0..2 {
        assert_eq!(output(owner, WHERE, spec.clone()).await, "cold");
    }
}

fn is_gone(state_dir: &Path, spare: &Spare) -> bool {
    !has_folder_named(state_dir, &spare.name)
        && !Path::new(&format!("/proc/{}/root", spare.pid)).exists()
        && !has_folder_named(Path::new("/sys/fs/cgroup"), &spare.name)
        && containers_named(&spare.name).is_empty()
}

pub async fn a_spare_is_locked_down_as_a_new_sandbox_is_and_serves_only_a_run_of_its_shape(backend: Backend) {
    let db = Postgres::start().await;
    let provider = Provider::play([]).await;
    let worker = backend.choose(scripted::worker(&db, &provider, "chat").await);
    let worker = worker.flag("--max-memory-mb", 256).start().await;
    let alice = db.owner("alice").await;
    let shape = json!({"memory_mb": 256, "cpus": 0.5, "disk_mb": 16});
    make_demand(&alice, shape.clone()).await;
    let spare = worker.spares(1).await.remove(0);

    for (limit, value) in [("memory_mb", 255), ("cpus", 1), ("disk_mb", 17)] {
        let mut other = shape.clone();
        other[limit] = value.into();
        assert_eq!(output(&alice, WHERE, other).await, "cold", "with another {limit}");
    }
    let volume = alice.value("SELECT create_shared_volume('/data')", &[]).await;
    let options = json!({"resources": [volume]});
    let mut with_volume = shape;
    with_volume["command"] = json!(["sh", "-c", WHERE]);
    let definition = alice.define("reader", with_volume).await;
    let reader = alice.spawn(json!({"definition": definition, "prompt": "Go", "options": options})).await;
    assert_eq!(alice.completed(reader).await["text"], "cold");
    assert_eq!(
        worker.spares(1).await,
        std::slice::from_ref(&spare),
        "a shape that was used once got a spare"
    );

    let (agent, environment) = look_around(&alice, &worker).await;

    assert_eq!((&environment["AGENT_ID"], &environment["LANG"]), (&json!(agent), &json!("C.UTF-8")));
    eventually("the spare has gone with its run", async || is_gone(&worker.state_dir(), &spare)).await;
}

pub async fn a_spare_serves_one_run_and_has_nothing_of_any_other(backend: Backend) {
    let db = Postgres::start().await;
    let worker = backend.worker(&db).start().await;
    let (alice, bob) = (db.owner("alice").await, db.owner("bob").await);
    make_demand(&alice, json!({})).await;
    let first = worker.spares(1).await.remove(0);
    let litter = format!("touch /workspace/a /tmp/b /dev/shm/c; {WHERE}; echo $PGPASSWORD; {HOLD}");
    let litterer = spawn_script(&alice, &litter, json!({"env": {"PRIVATE": "of alice"}})).await;
    until_printed(&alice, litterer, &first.name).await;
    let second = worker.spares(2).await.into_iter().find(|spare| *spare != first).unwrap();
    let containers = match backend {
        Backend::Docker => vec![inspect(&containers_of(litterer)[0]), inspect(&second.container())],
        _ => Vec::new(),
    };

    let look = format!("{WHERE}; find /workspace /tmp /dev/shm -mindepth 1; echo ${{PRIVATE:-nothing}}");
    assert_eq!(output(&bob, &look, json!({})).await, format!("{}\nnothing", second.name));

    let_go(&alice).await;
    let result = alice.completed(litterer).await;
    let key = result["text"].as_str().unwrap().lines().nth(1).expect("the run's key");
    for container in containers.iter().map(Value::to_string) {
        assert!(!container.contains(key) && !container.contains("alice"), "{container}");
    }
}

pub async fn a_spare_is_passed_over_if_it_has_died_or_hangs_or_its_image_has_changed(backend: Backend) {
    let [image, newer] =
        ["AGE=old", "AGE=new"].map(|it| Image::derived(backend, json!([]), json!([]), it, "/data"));
    let db = Postgres::start().await;
    let worker = backend.worker(&db).flag("--images-dir", image.folder().display()).start().await;
    let alice = db.owner("alice").await;
    let (spec, script) = (json!({"image": image.name}), format!("{WHERE}; echo $AGE"));
    make_demand(&alice, spec.clone()).await;

    for (command, signal) in [("kill", Signal::SIGKILL), ("pause", Signal::SIGSTOP)] {
        let spare = worker.spares(1).await.remove(0);
        match backend {
            Backend::Docker => _ = docker(&[command, &spare.container()]),
            _ => kill(Pid::from_raw(spare.pid), signal).unwrap(),
        }
        assert_eq!(output(&alice, &script, spec.clone()).await, "cold\nold", "after a {command}");
        eventually("it is removed", async || is_gone(&worker.state_dir(), &spare)).await;
    }
    worker.spares(1).await;
    image.swap(&newer);

    assert_eq!(output(&alice, &script, spec.clone()).await, "cold\nnew");
    let fresh = worker.spares(1).await.remove(0);
    assert_eq!(output(&alice, &script, spec).await, format!("{}\nnew", fresh.name));
    assert_eq!(alice.value("SELECT count(*) FROM agent_runs WHERE status <> 'completed'", &[]).await, 0);
}

pub async fn spares_are_bounded_shared_among_shapes_and_removed_at_shutdown(backend: Backend) {
    let db = Postgres::start().await;
    let mut worker = backend.worker(&db).flag("--spare-sandboxes", 2).start().await;
    let alice = db.owner("alice").await;
    assert_eq!(worker.spare_folders(), [""; 0]);
    alice.define("quick", json!({"command": ["true"]})).await;

    let burst = "SELECT json_agg(spawn_agent('Go', 'quick')) FROM generate_series(1, 4)";
    for agent in alice.value(burst, &[]).await.as_array().unwrap() {
        alice.completed(pg_agents_tests::uuid(agent)).await;
    }
    make_demand(&alice, json!({"disk_mb": 1})).await;
    assert_ne!(output(&alice, WHERE, json!({"disk_mb": 1})).await, "cold");

    let spares = worker.spares(2).await;
    assert!(worker.stop().await.success());
    assert_eq!(worker.spare_folders(), [""; 0]);
    assert!(spares.iter().all(|spare| is_gone(&worker.state_dir(), spare)));
}

pub async fn a_spare_expires_and_those_of_a_killed_worker_are_removed_but_no_live_ones(backend: Backend) {
    let db = Postgres::start().await;
    let options = || backend.worker(&db).flag("--lease-seconds", 2);
    let mut doomed = options().start().await;
    let (alice, state) = (db.owner("alice").await, doomed.state_dir());
    make_demand(&alice, json!({})).await;
    let taken = doomed.spares(1).await.remove(0);
    let agent = spawn_script(&alice, &format!("{WHERE}; sleep 600"), json!({})).await;
    until_printed(&alice, agent, &taken.name).await;
    let spares = doomed.spares(2).await;

    // A sweep has passed once it has removed a folder that no worker holds.
    let decoy = state.join(format!("link/spare-{}", uuid::Uuid::new_v4()));
    std::fs::create_dir(&decoy).unwrap();
    std::fs::copy(state.join("link").join(&taken.name).join("install"), decoy.join("install")).unwrap();
    let _heir =
        options().flag("--state-dir", state.display()).flag("--spare-sandbox-seconds", 3).start().await;
    eventually("a sweep has passed", async || !decoy.exists()).await;
    assert!(doomed.spares(2).await.iter().all(|spare| spares.contains(spare)));
    doomed.kill().await;

    assert_eq!(alice.result(agent).await["error_code"], "lost");
    eventually("nothing is left", async || {
        spares.iter().all(|spare| is_gone(&state, spare)) && !backend.keeps_something_of(agent)
    })
    .await;

    // The heir's spares are in the same folder.
    eventually("the heir keeps a spare", async || {
        output(&alice, WHERE, json!({})).await;
        !doomed.spare_folders().is_empty()
    })
    .await;
    eventually("it has expired", async || doomed.spare_folders().is_empty()).await;
}
