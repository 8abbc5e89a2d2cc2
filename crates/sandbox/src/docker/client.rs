//! Connecting to Docker, and putting its errors into words.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow};
use backon::{ConstantBuilder, Retryable};
use bollard::Docker;
use bollard::errors::Error;
use serde_json::Value;

pub const UNREACHABLE: &str = "the worker can't reach Docker; start Docker, and check DOCKER_HOST or Docker's context, and that the worker's user may use it";

/// Connects where the `docker` command would, so that rootless Docker is found.
pub async fn connect() -> anyhow::Result<Docker> {
    let client = match context_socket()? {
        Some(socket) => Docker::connect_with_host(&socket),
        None => Docker::connect_with_defaults(),
    };
    client.map_err(explain)?.negotiate_version().await.map_err(explain)
}

/// The socket of the current context, unless `DOCKER_HOST` is set. Another machine's Docker could not mount the link.
fn context_socket() -> anyhow::Result<Option<String>> {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let folder = variable("DOCKER_CONFIG").or(variable("HOME").map(|home| home + "/.docker"));
    let read = |file: &str, pointer| {
        let json: Value =
            serde_json::from_slice(&fs::read(Path::new(folder.as_ref()?).join(file)).ok()?).ok()?;
        Some(json.pointer(pointer)?.as_str()?.to_owned())
    };
    let name =
        variable("DOCKER_CONTEXT").or_else(|| read("config.json", "/currentContext")).unwrap_or_default();
    if variable("DOCKER_HOST").is_some() || ["", "default"].contains(&name.as_str()) {
        return Ok(None);
    }
    let file = format!("contexts/meta/{}/meta.json", runtime::workspace::hash(name.as_bytes()));
    let host = read(&file, "/Endpoints/docker/Host").with_context(|| {
        format!("Docker has no context {name:?}; see `docker context ls`, or set DOCKER_HOST")
    })?;
    Ok(host.starts_with("unix://").then_some(host))
}

pub fn has_status(error: &Error, status: u16) -> bool {
    matches!(error, Error::DockerResponseServerError { status_code, .. } if *status_code == status)
}

/// For a call that returns containers' states. Podman passes through some that Docker's API lacks and bollard can't
/// parse, such as `stopped` between a container's exit and its clean-up.
pub async fn read_states<T, F: Future<Output = Result<T, Error>>>(call: impl Fn() -> F) -> anyhow::Result<T> {
    let backoff = ConstantBuilder::new().with_delay(Duration::from_millis(100)).with_max_times(100);
    call.retry(backoff).when(|error| matches!(error, Error::JsonDataError { .. })).await.map_err(explain)
}

pub fn explain(error: Error) -> anyhow::Error {
    match error {
        Error::DockerResponseServerError { message, .. } => anyhow!("Docker says: {message}"),
        Error::DockerStreamError { error } => anyhow!("Docker says: {error}"),
        error => anyhow::Error::from(error).context(UNREACHABLE),
    }
}
