//! What a pod's status says of its sandbox.

use serde_json::Value;

use super::pod::{INIT, SANDBOX};
use crate::backend::{SIGKILLED, Termination};

/// The kubelet has one reason for every failed pull, so only its message shows that waiting is useless.
const NO_SUCH_IMAGE: [&str; 4] = ["not found", "does not exist", "manifest unknown", "name unknown"];

pub enum State {
    /// With what it waits for.
    Pending(String),
    CannotStart(String),
    Running,
    Exited(Termination),
    /// Deleted, evicted, or rejected by its node.
    Removed(Termination),
}

/// An admission webhook may add containers of its own, so ours need not be the first.
fn named<'a>(containers: &'a Value, name: &str) -> &'a Value {
    containers.as_array().into_iter().flatten().find(|it| it["name"] == name).unwrap_or(&Value::Null)
}

/// `pod` is null once it has been deleted.
pub fn state_of(pod: &Value) -> State {
    let status = &pod["status"];
    let (init, sandbox) =
        (named(&status["initContainerStatuses"], INIT), named(&status["containerStatuses"], SANDBOX));
    let text = |value: &Value| value.as_str().unwrap_or_default().trim().to_owned();
    let killed = |message| State::Removed(Termination { code: SIGKILLED, ran_out_of_memory: false, message });

    if pod.is_null() || !pod["metadata"]["deletionTimestamp"].is_null() {
        return killed("its pod was deleted".to_owned());
    } else if status["phase"] == "Failed" && status["reason"].is_string() {
        return killed(format!("{}: {}", text(&status["reason"]), text(&status["message"])));
    }
    let failed_init = init["state"].get("terminated").filter(|end| end["exitCode"] != 0);
    if let Some(end) =
        [sandbox["state"].get("terminated"), failed_init].into_iter().flatten().find(|end| end.is_object())
    {
        let (code, ran_out_of_memory) =
            (end["exitCode"].as_i64().unwrap_or(-1) as i32, end["reason"] == "OOMKilled");
        return State::Exited(Termination { code, ran_out_of_memory, message: text(&end["message"]) });
    } else if sandbox["state"]["running"].is_object() {
        return State::Running;
    }
    for container in [init, sandbox] {
        let (waiting, image) = (&container["state"]["waiting"], text(&container["image"]));
        let message = text(&waiting["message"]);
        let unpulled =
            format!("the image {image} could not be pulled ({message}); build it and push it to a registry");
        match waiting["reason"].as_str() {
            Some("ErrImageNeverPull") => {
                return State::CannotStart(format!(
                    "the image {image} is not on the node; build it, push it, and name its place with --kubernetes-registry"
                ));
            }
            Some("InvalidImageName") => return State::CannotStart(unpulled),
            Some("ErrImagePull" | "ImagePullBackOff")
                if NO_SUCH_IMAGE.iter().any(|phrase| message.contains(phrase)) =>
            {
                return State::CannotStart(unpulled);
            }
            Some("ErrImagePull" | "ImagePullBackOff") => return State::Pending(unpulled),
            _ if !message.is_empty() => return State::Pending(message),
            _ => {}
        }
    }
    let mut conditions = status["conditions"].as_array().into_iter().flatten();
    State::Pending(match conditions.find(|it| it["type"] == "PodScheduled" && it["status"] == "False") {
        Some(condition) => format!("it can't be scheduled: {}", text(&condition["message"])),
        None => "its node has not started it, and may still be pulling its image".to_owned(),
    })
}

/// The digest of the image that it runs.
pub fn image_id(pod: &Value) -> Option<String> {
    let id = named(&pod["status"]["containerStatuses"], SANDBOX)["imageID"].as_str()?;
    Some(id[id.find("sha256:")?..].to_owned())
}
