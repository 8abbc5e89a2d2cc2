//! Which back end a worker uses, and what it says when one falls short.

use std::fs;

use pg_agents_tests::{Backend, Image, Postgres, Session, Worker};
use serde_json::{Value, json};

use super::has_cgroup;
use super::isolation::look_around;
use crate::programs::spawn_script;

async fn hostname_in(alice: &Session, image: &str) -> Value {
    alice.completed(spawn_script(alice, "uname -n", json!({"image": image})).await).await["text"].take()
}

#[tokio::test]
async fn auto_takes_docker_but_for_an_image_that_only_bubblewrap_has() {
    let image = Image::derived(Backend::Bubblewrap, json!([]), json!([]), "A=1", "/data");
    let entry = image.folder().join(image.name.replace('/', "+"));
    std::os::unix::fs::symlink(entry, image.folder().join("pg-agents+agent:latest")).unwrap();
    let db = Postgres::start().await;
    let _worker = Worker::on(&db).flag("--images-dir", image.folder().display()).start().await;
    let alice = db.owner("alice").await;

    assert_ne!(hostname_in(&alice, "pg-agents/agent").await, "sandbox");
    assert_eq!(hostname_in(&alice, &image.name).await, "sandbox");
}

#[tokio::test]
async fn with_no_docker_and_no_root_a_sandbox_is_as_tight_and_the_worker_says_what_it_cannot_enforce() {
    let db = Postgres::start().await;
    let worker = Worker::on(&db).docker_stopped().unprivileged().flag("--max-memory-mb", 256).start().await;
    let alice = db.owner("alice").await;

    assert_eq!(worker.log().contains("cpus is not enforced"), !has_cgroup(&worker, "cpu"));
    look_around(&alice, &worker).await;
    let glutton = spawn_script(&alice, "python3 -c 'b\"x\" * (512 << 20)'", json!({})).await;
    assert_eq!(alice.result(glutton).await["status"], "failed");
}

#[tokio::test]
async fn a_worker_that_is_told_to_use_bubblewrap_and_cannot_says_what_to_do() {
    let db = Postgres::start().await;
    let worker = || Backend::Bubblewrap.worker(&db);

    for (worker, words) in [
        (worker().without_docker(), "make agent-image"),
        (worker().env("PATH", "/nowhere"), "install bubblewrap"),
    ] {
        let log = worker.refused().await;
        assert!(log.contains(words), "{log}");
    }
}

#[tokio::test]
async fn the_hosts_own_root_is_refused_as_an_image() {
    let images = tempfile::tempdir().unwrap();
    fs::create_dir(images.path().join("host:latest")).unwrap();
    std::os::unix::fs::symlink("/", images.path().join("host:latest/rootfs")).unwrap();
    let db = Postgres::start().await;
    let _worker = Backend::Bubblewrap.worker(&db).flag("--images-dir", images.path().display()).start().await;
    let alice = db.owner("alice").await;

    let result = alice.result(spawn_script(&alice, "true", json!({"image": "host"})).await).await;

    assert!(result["error"].to_string().contains("the host's own"), "{result}");
}
