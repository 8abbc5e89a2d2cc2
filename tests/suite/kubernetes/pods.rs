//! What a sandbox's pod holds, and what it does not.

use base64::Engine;
use pg_agents_tests::kubernetes::{apply, get, namespace, pods_of};
use pg_agents_tests::{Backend, Postgres, eventually};
use serde_json::json;

use crate::programs::{HOLD, spawn_script, until_printed};

#[tokio::test]
#[ignore = "make test-kubernetes"]
async fn a_pod_has_no_token_and_no_key_in_its_spec_and_goes_with_its_secret_when_it_is_cancelled() {
    let (db, namespace) = (Postgres::start().await, namespace());
    let class = json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "plain"}, "handler": "runc"});
    apply(&namespace, class);
    let worker = Backend::Kubernetes.worker(&db).flag("--kubernetes-namespace", &namespace);
    let _worker = worker.flag("--kubernetes-runtime-class", "plain").start().await;
    let alice = db.owner("alice").await;
    let script = format!(
        "test ! -e /var/run/secrets && ! head -c 80000000 /dev/zero >/dev/termination-log && echo $PGPASSWORD up; {HOLD}"
    );
    let agent = spawn_script(&alice, &script, json!({"env": {"OWN": "classified"}, "disk_mb": 8})).await;
    until_printed(&alice, agent, "up").await;

    let printed = alice.value("SELECT container_stdout FROM agent_runs", &[]).await;
    let key = printed.as_str().unwrap().split(' ').next().unwrap();
    let [pod] = &pods_of(agent)[..] else { panic!("not one pod") };
    assert!(!pod.to_string().contains(key) && !pod.to_string().contains("classified"), "{pod}");
    assert_eq!(pod["spec"]["runtimeClassName"], "plain");
    assert!(pod["spec"]["containers"][0]["env"][0]["value"].as_str().unwrap().starts_with("tls://"));
    let secrets = || get(&format!("secrets --namespace {namespace}"));
    let link_key =
        base64::engine::general_purpose::STANDARD.decode(secrets()[0]["data"]["key"].as_str().unwrap());
    let link_key = String::from_utf8(link_key.unwrap()).unwrap();
    assert!(link_key != key && !pod.to_string().contains(&link_key), "{pod}");

    alice.rows("SELECT cancel_agent($1)", &[&agent]).await;
    eventually("both are gone", async || pods_of(agent).is_empty() && secrets().is_empty()).await;
}
