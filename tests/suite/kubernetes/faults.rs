//! Whatever goes wrong in the cluster ends in a retry or in words that say what it was.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pg_agents_tests::kubernetes::{apply, kubeconfig, kubectl, namespace, node, pods_of, registry};
use pg_agents_tests::{Backend, Postgres, Session, eventually};
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};

use crate::programs::{HOLD, let_go, spawn_script, until_printed};
use crate::teams::actor::assert_says;

async fn why_it_did_not_start(owner: &Session, spec: Value) -> Value {
    let result = owner.result(spawn_script(owner, "true", spec).await).await;
    assert_eq!(result["error_code"], "start_failed", "{result}");
    result["error"].clone()
}

fn allow_pods(namespace: &str, count: u32) {
    let spec = json!({"hard": {"pods": count.to_string()}});
    apply(
        namespace,
        json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "few"}, "spec": spec}),
    );
    kubectl(&format!("wait --namespace {namespace} quota/few --for jsonpath={{.status.hard.pods}}={count}"));
}

#[tokio::test]
#[ignore = "make test-kubernetes"]
async fn a_pod_that_cannot_be_pulled_scheduled_or_admitted_is_a_start_that_failed() {
    let (db, namespace) = (Postgres::start().await, namespace());
    let worker = Backend::Kubernetes
        .worker(&db)
        .flag("--kubernetes-namespace", &namespace)
        .flag("--max-memory-mb", 9_000_000);
    // Long enough for a busy node to have tried a pull.
    let _worker =
        worker.flag("--kubernetes-start-seconds", 25).flag("--allow-image", "127.0.0.1:1/*").start().await;
    let alice = db.owner("alice").await;

    let missing = why_it_did_not_start(&alice, json!({"image": "pg-agents/missing"})).await;
    assert_says(missing, format!("{}/pg-agents/missing", registry()));
    assert_says(
        why_it_did_not_start(&alice, json!({"image": "127.0.0.1:1/down"})).await,
        "could not be pulled",
    );
    assert_says(why_it_did_not_start(&alice, json!({"image": "python"})).await, "--allow-image");
    assert_says(why_it_did_not_start(&alice, json!({"memory_mb": 9_000_000})).await, "Insufficient memory");
    let unread = alice.define("unread", json!({"image": "127.0.0.1:1/down", "loop": "image"})).await;
    assert_says(
        &alice.run(json!({"definition": unread, "prompt": "Go"})).await["error"],
        "--kubernetes-start-seconds",
    );
    allow_pods(&namespace, 0);
    assert_says(why_it_did_not_start(&alice, json!({})).await, "exceeded quota");
    assert_eq!(kubectl(&format!("get pods --output name --namespace {namespace}")), "");
}

#[tokio::test]
#[ignore = "make test-kubernetes"]
async fn agents_take_turns_under_a_quota_and_one_that_is_evicted_runs_again() {
    let (db, namespace) = (Postgres::start().await, namespace());
    allow_pods(&namespace, 1);
    let _worker = Backend::Kubernetes.worker(&db).flag("--kubernetes-namespace", &namespace).start().await;
    let alice = db.owner("alice").await;
    let first = spawn_script(&alice, &format!("echo up; {HOLD}"), json!({"max_attempts": 2})).await;
    until_printed(&alice, first, "up").await;
    let second = spawn_script(&alice, "echo done", json!({})).await;
    alice.until("SELECT status = 'running' FROM get_status($1)", &[&second]).await;

    let pod = pods_of(first)[0]["metadata"]["name"].as_str().unwrap().to_owned();
    let eviction = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &eviction,
        json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}).to_string(),
    )
    .unwrap();
    kubectl(&format!(
        "create --raw /api/v1/namespaces/{namespace}/pods/{pod}/eviction -f {}",
        eviction.path().display()
    ));
    alice.until("SELECT status = 'lost' FROM agent_runs WHERE agent_id = $1", &[&first]).await;
    let_go(&alice).await;

    assert_eq!(alice.completed(first).await, json!({"text": "up"}));
    assert_eq!(alice.completed(second).await, json!({"text": "done"}));
}

/// A way to the API server that can be cut. Returns a kubeconfig that takes it.
async fn detour(is_open: Arc<AtomicBool>) -> tempfile::NamedTempFile {
    let listener = TcpListener::bind((node(), 0)).await.unwrap();
    let config = tempfile::NamedTempFile::new().unwrap();
    let (direct, around) = (format!("{}:6443", node()), listener.local_addr().unwrap().to_string());
    std::fs::write(&config, std::fs::read_to_string(kubeconfig()).unwrap().replace(&direct, &around))
        .unwrap();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let (mut server, is_open) = (TcpStream::connect(&direct).await.unwrap(), is_open.clone());
            tokio::spawn(async move {
                let cut = async {
                    while is_open.load(Ordering::Relaxed) {
                        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
                    }
                };
                tokio::select! { biased; () = cut => {}, _ = tokio::io::copy_bidirectional(&mut client, &mut server) => {} }
            });
        }
    });
    config
}

#[tokio::test]
#[ignore = "make test-kubernetes"]
async fn while_the_api_server_is_away_running_agents_go_on_and_new_ones_fail_to_start() {
    let (db, is_open) = (Postgres::start().await, Arc::new(AtomicBool::new(false)));
    let config = detour(is_open.clone()).await;
    let worker = || Backend::Kubernetes.worker(&db).env("KUBECONFIG", config.path().display());
    assert_says(worker().refused().await, "can't reach the Kubernetes API server");
    is_open.store(true, Ordering::Relaxed);
    let _worker = worker().flag("--kubernetes-start-seconds", 20).start().await;
    let alice = db.owner("alice").await;
    let running = spawn_script(&alice, &format!("echo up; {HOLD}"), json!({})).await;
    until_printed(&alice, running, "up").await;

    is_open.store(false, Ordering::Relaxed);
    assert_says(why_it_did_not_start(&alice, json!({})).await, "can't reach the Kubernetes API server");
    let_go(&alice).await;
    alice.completed(running).await;
    let waiting = spawn_script(&alice, "echo done", json!({})).await;
    alice.until("SELECT status = 'running' FROM get_status($1)", &[&waiting]).await;
    is_open.store(true, Ordering::Relaxed);

    alice.completed(waiting).await;
    eventually("the orphan is removed", async || pods_of(running).is_empty()).await;
}

#[tokio::test]
#[ignore = "make test-kubernetes"]
async fn a_program_that_has_not_begun_loses_no_attempt_to_a_deleted_pod_or_a_stopped_worker() {
    let db = Postgres::start().await;
    let worker = || Backend::Kubernetes.worker(&db).flag("--drain-seconds", 0);
    let mut generous = worker().flag("--max-memory-mb", 9_000_000).start().await;
    let alice = db.owner("alice").await;
    let agent = spawn_script(&alice, "echo done", json!({"memory_mb": 9_000_000})).await;
    eventually("it has a pod", async || pods_of(agent).len() == 1).await;

    kubectl(&format!("delete pods --all-namespaces --selector pg_agents.agent={agent}"));
    eventually("it has another", async || pods_of(agent).len() == 1).await;
    generous.stop().await;

    let mut heir = worker().start().await;
    assert_eq!(alice.completed(agent).await, json!({"text": "done"}));
    heir.stop().await;
    let _misled = worker().flag("--kubernetes-runtime-class", "missing").start().await;
    assert_says(why_it_did_not_start(&alice, json!({})).await, "RuntimeClass");
}
