//! How a pod is locked down. It passes the `restricted` Pod Security level.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use k8s_openapi::api::core::v1::{Pod, Secret};
use runtime::entry::NOBODY;
use runtime::link::{ADDRESS_VARIABLE, CANARY_VARIABLE, KEY_VARIABLE, WORKSPACE};
use serde_json::{Value, json};

use super::images::PodImage;
use super::settings::Settings;
use crate::blueprint::{Blueprint, Shape};
use crate::folder::LinkFolder;
use crate::image_config::ImageConfig;
use crate::spec::{AGENT_LABEL, INSTALL_LABEL, MOUNT_POINT, RUN_LABEL};

/// The names of a pod's two containers.
pub const INIT: &str = "agentctl";
pub const SANDBOX: &str = "sandbox";
/// An agent mostly waits for its model, so a pod requests a tenth of its `cpus`.
const REQUESTED_CPU_SHARE: f64 = 0.1;

/// What all of one worker's pods have in common.
pub struct Template {
    pub settings: Settings,
    pub init_image: PodImage,
    /// In the form that a label's value allows.
    pub install: String,
    pub link_address: String,
    pub canary: SocketAddr,
}

impl Template {
    /// `config` is empty unless the worker has read it from the image's registry.
    pub fn pod(
        &self,
        name: &str,
        blueprint: &Blueprint<'_>,
        image: &PodImage,
        config: &ImageConfig,
    ) -> serde_json::Result<Pod> {
        let Blueprint { id, agent, shape, .. } = *blueprint;
        let agentctl = format!("{MOUNT_POINT}/{}", LinkFolder::AGENTCTL);
        let scratch = shape.scratch_folders(config);
        let mut disks = vec![json!({"name": "agentctl", "emptyDir": {}})];
        let mut mounts = vec![json!({"name": "agentctl", "mountPath": MOUNT_POINT, "readOnly": true})];
        let mut init_mounts = vec![json!({"name": "agentctl", "mountPath": MOUNT_POINT})];
        let mut prepare =
            ["agentctl", "set-up-pod", env!("CARGO_PKG_VERSION"), &agentctl].map(String::from).to_vec();
        for (index, folder) in scratch.iter().enumerate() {
            let (name, size) = (format!("scratch-{index}"), format!("{}Mi", shape.disk_mb.max(1)));
            disks.push(json!({"name": name, "emptyDir": {"medium": "Memory", "sizeLimit": size}}));
            mounts.push(json!({"name": name, "mountPath": folder, "subPath": "own"}));
            init_mounts.push(json!({"name": name, "mountPath": format!("/{name}")}));
            prepare.push(format!("/{name}/own"));
        }
        let init = container(
            shape,
            INIT,
            &self.init_image,
            json!({"command": prepare, "volumeMounts": init_mounts}),
        );
        // The program's own variables come over the link.
        let sandbox = container(
            shape,
            SANDBOX,
            image,
            json!({
                "command": [agentctl, blueprint.subcommand()],
                "workingDir": WORKSPACE,
                "env": [
                    {"name": ADDRESS_VARIABLE, "value": self.link_address},
                    {"name": CANARY_VARIABLE, "value": self.canary},
                    {"name": KEY_VARIABLE, "valueFrom": {"secretKeyRef": {"name": name, "key": "key"}}},
                ],
                "volumeMounts": mounts,
            }),
        );
        let pull_secrets: Vec<_> =
            self.settings.kubernetes_pull_secret.iter().map(|name| json!({"name": name})).collect();
        serde_json::from_value(json!({
            "metadata": {
                "name": name,
                "labels": {RUN_LABEL: id.to_string(), AGENT_LABEL: agent, INSTALL_LABEL: self.install},
            },
            "spec": {
                "restartPolicy": "Never",
                "terminationGracePeriodSeconds": 1,
                "automountServiceAccountToken": false,
                "enableServiceLinks": false,
                "hostname": "sandbox",
                "dnsPolicy": "None",
                "dnsConfig": {"nameservers": ["127.0.0.1"]},
                "runtimeClassName": self.settings.kubernetes_runtime_class,
                "nodeSelector": BTreeMap::from_iter(self.settings.kubernetes_node_selector.clone()),
                "tolerations": self.settings.kubernetes_toleration,
                "imagePullSecrets": pull_secrets,
                "securityContext": {"runAsNonRoot": true, "runAsUser": NOBODY, "runAsGroup": NOBODY,
                                    "seccompProfile": {"type": "RuntimeDefault"}},
                "volumes": disks,
                "initContainers": [init],
                "containers": [sandbox],
            },
        }))
    }
}

fn container(shape: &Shape, name: &str, image: &PodImage, mut container: Value) -> Value {
    let memory = format!("{}Mi", shape.memory_mb);
    let cpu = |share: f64| format!("{}m", (shape.cpus * share * 1000.0).ceil());
    container["name"] = name.into();
    container["image"] = image.name.as_str().into();
    // Left to itself, Kubernetes looks for a newer `latest` each time.
    container["imagePullPolicy"] = json!((!image.may_pull).then_some("Never"));
    container["terminationMessagePolicy"] = "FallbackToLogsOnError".into();
    container["resources"] = json!({"requests": {"cpu": cpu(REQUESTED_CPU_SHARE), "memory": memory},
                                    "limits": {"cpu": cpu(1.0), "memory": memory}});
    container["securityContext"] = json!({"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true,
                                          "capabilities": {"drop": ["ALL"]}});
    container
}

/// The link's key. The pod owns it, so it goes with the pod, and the worker needs no right to read or delete Secrets.
pub fn secret(pod: &Pod, link: &LinkFolder) -> serde_json::Result<Secret> {
    let owner =
        json!({"apiVersion": "v1", "kind": "Pod", "name": pod.metadata.name, "uid": pod.metadata.uid});
    serde_json::from_value(json!({
        "metadata": {"name": pod.metadata.name, "ownerReferences": [owner]},
        "immutable": true,
        "stringData": {"key": link.key.expose()},
    }))
}
