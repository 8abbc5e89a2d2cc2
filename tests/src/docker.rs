//! Docker's own view of the containers that a test's workers made.

use std::path::Path;
use std::process::Command;

use serde_json::Value;
use uuid::Uuid;

use crate::postgres::succeed;

/// The default image with more Python SDKs in it, built by `make test`.
pub const TEST_IMAGE: &str = "pg-agents/test";

/// Runs the `docker` command, and returns what it printed.
pub fn docker(arguments: &[&str]) -> String {
    succeed(Command::new("docker").args(arguments))
}

/// The ids of an agent's containers, running or not.
pub fn containers_of(agent: Uuid) -> Vec<String> {
    containers_named(&agent.to_string())
}

/// The ids of the containers, running or not, whose names hold `words`.
pub fn containers_named(words: &str) -> Vec<String> {
    let filter = format!("name={words}");
    docker(&["ps", "--all", "--quiet", "--filter", &filter]).lines().map(str::to_owned).collect()
}

pub fn inspect(container: &str) -> Value {
    serde_json::from_str(&docker(&["inspect", "--format", "{{json .}}", container])).expect("JSON")
}

/// Removes the sandboxes that mount anything under `folder`. It runs in drops, so it never panics.
pub(crate) fn remove_sandboxes_under(folder: &Path) {
    let list =
        ["ps", "--all", "--no-trunc", "--filter", "label=pg_agents.run", "--format", "{{.ID}} {{.Mounts}}"];
    let Ok(listed) = Command::new("docker").args(list).output() else { return };
    for line in String::from_utf8_lossy(&listed.stdout).lines() {
        if let Some((id, mounts)) = line.split_once(' ')
            && mounts.contains(&*folder.to_string_lossy())
        {
            let _ = Command::new("docker").args(["rm", "--force", id]).output();
        }
    }
}
