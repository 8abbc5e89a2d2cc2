//! The cluster that `make test-kubernetes` starts.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use serde_json::{Value, json};
use uuid::Uuid;

use crate::WorkerOptions;
use crate::docker::docker;
use crate::postgres::succeed;

fn exported(name: &str) -> String {
    std::env::var(name)
        .unwrap_or_else(|_| panic!("{name} is not set: run this test with `make test-kubernetes`"))
}

/// The address at which pods reach what a test runs.
pub fn node() -> String {
    exported("PG_AGENTS_TEST_NODE")
}

/// It has `pg-agents/agent` and `pg-agents/worker`.
pub fn registry() -> String {
    exported("PG_AGENTS_TEST_REGISTRY")
}

pub fn kubeconfig() -> String {
    exported("KUBECONFIG")
}

/// The arguments are split at spaces.
pub fn kubectl(arguments: &str) -> String {
    succeed(Command::new("kubectl").args(arguments.split(' ')).env("KUBECONFIG", kubeconfig()))
}

/// What `kubectl get` lists.
pub fn get(arguments: &str) -> Vec<Value> {
    let list: Value =
        serde_json::from_str(&kubectl(&format!("get --output json {arguments}"))).expect("JSON");
    list["items"].as_array().expect("a list").clone()
}

pub fn apply(namespace: &str, object: Value) {
    let mut kubectl = Command::new("kubectl");
    kubectl
        .args(["apply", "--namespace", namespace, "--filename", "-"])
        .stdin(Stdio::piped())
        .stdout(Stdio::null());
    let mut kubectl = kubectl.spawn().expect("kubectl starts");
    kubectl.stdin.take().expect("a pipe").write_all(object.to_string().as_bytes()).expect("kubectl reads");
    assert!(kubectl.wait().expect("its status").success(), "could not apply {object}");
}

/// A new namespace, in which only `restricted` pods may run.
pub fn namespace() -> String {
    let name = format!("test-{:.8}", Uuid::new_v4().to_string());
    let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    apply(
        "default",
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}),
    );
    kubectl(&format!("wait --for create --namespace {name} serviceaccount/default"));
    name
}

pub fn pods_of(agent: Uuid) -> Vec<Value> {
    get(&format!("pods --all-namespaces --selector pg_agents.agent={agent}"))
}

/// A worker that runs as a process, beside the cluster. Tests share its namespace, unless they pass another.
pub(crate) fn connect(worker: WorkerOptions) -> WorkerOptions {
    static SHARED: LazyLock<String> = LazyLock::new(namespace);
    let worker = worker.env("KUBECONFIG", kubeconfig()).env("PG_AGENTS_KUBERNETES_NAMESPACE", &*SHARED);
    // This cluster's network plugin enforces no policy.
    let worker = worker.env("PG_AGENTS_KUBERNETES_ALLOW_OPEN_NETWORK", true);
    worker.flag("--kubernetes-registry", registry()).flag("--link-ip", node()).flag("--link-port", 0)
}

/// Copies one of Docker's images to the registry, which Docker itself can't reach.
pub(crate) fn publish(image: &str, scratch: &Path) {
    let archive = scratch.join("image.tar").display().to_string();
    docker(&["save", "--output", &archive, image]);
    succeed(Command::new("ctr").args(["images", "import", "--no-unpack", &archive]));
    let (remote, local) = (format!("{}/{image}", registry()), format!("docker.io/{image}"));
    succeed(Command::new("ctr").args(["images", "push", "--plain-http", &remote, &local]));
}
