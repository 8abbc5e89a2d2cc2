//! The trait that Docker, bubblewrap and Kubernetes implement. Everything else goes over the link.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{bail, ensure};
use async_trait::async_trait;
use base::ids::{AgentId, RunId};
use bytes::Bytes;
use runtime::link::Confinement;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::blueprint::{Blueprint, SandboxId, Shape};
use crate::folder::LinkFolder;
use crate::image_config::ImageConfig;

/// The exit code of a process that SIGKILL ended.
pub const SIGKILLED: i32 = 137;
const NO_SPARES: &str = "this back end keeps no spares";

/// What the back end adds to the `Launch` that `agentctl` is sent.
#[derive(Default)]
pub struct Started {
    /// The image's own entry point and command.
    pub command: Vec<String>,
    /// The image's variables, unless PID 1 has them already.
    pub env: BTreeMap<String, String>,
    pub confinement: Confinement,
    /// The image's id, where it has one.
    pub image_id: Option<String>,
    /// As `Backend::image_version` gives it. A back end that keeps no spares leaves it out.
    pub image_version: Option<String>,
}

/// An image that another is to be built on.
pub struct BaseImage {
    pub id: Option<String>,
    pub config: ImageConfig,
    pub layers: usize,
}

/// How a sandbox's PID 1 ended, as seen from outside.
#[derive(Clone)]
pub struct Termination {
    pub code: i32,
    /// Some process in it was killed for lack of memory, not necessarily PID 1.
    pub ran_out_of_memory: bool,
    /// Its last output, or the back end's reason. It may be empty.
    pub message: String,
}

/// Errors are shown to the agent's owner, so they say what to do.
#[async_trait]
pub trait Backend: Send + Sync {
    /// If not, `start` is given no overlays.
    fn mounts_overlays(&self) -> bool {
        false
    }

    /// If it mounts any: whether this volume is to be one, and not a copy.
    async fn takes_overlay(&self, _path: &str, _bytes: u64) -> bool {
        true
    }

    /// Starts `agentctl` as PID 1. `stop` interrupts only the steps that leave nothing behind.
    async fn start(
        &self,
        blueprint: &Blueprint<'_>,
        link: &LinkFolder,
        stop: &CancellationToken,
    ) -> anyhow::Result<Started>;

    /// Changes whenever `start` would use other files or settings of the image.
    async fn image_version(&self, _shape: &Shape) -> anyhow::Result<String> {
        bail!(NO_SPARES)
    }

    /// After this, the spare goes by the run's id.
    async fn assign(&self, _spare: SandboxId, _run: RunId, _agent: AgentId) -> anyhow::Result<()> {
        bail!(NO_SPARES)
    }

    /// `None` while the sandbox runs.
    async fn termination(&self, run: RunId) -> anyhow::Result<Option<Termination>>;

    /// Kills and removes the sandbox, if there is one.
    async fn stop(&self, id: SandboxId) -> anyhow::Result<()>;

    async fn describe(&self, image: &str) -> anyhow::Result<BaseImage>;

    /// Sends one of the layers that `describe` counted, as a tar archive.
    async fn export(&self, image: &str, layer: usize, to: mpsc::Sender<Bytes>) -> anyhow::Result<()>;

    /// This install's sandboxes, running or not. Of the spares, only those that their workers have left behind.
    async fn list(&self) -> anyhow::Result<Vec<SandboxId>>;
}

pub async fn wait_for_end(
    backend: &dyn Backend,
    run: RunId,
    interval: Duration,
) -> anyhow::Result<Termination> {
    loop {
        tokio::time::sleep(interval).await;
        if let Some(termination) = backend.termination(run).await? {
            return Ok(termination);
        }
    }
}

/// Refuses a back end that can't enforce a limit, or only warns if the operator has allowed that.
pub fn refuse_unenforced(problem: &str, is_allowed: bool) -> anyhow::Result<()> {
    ensure!(
        is_allowed,
        "{problem}. To run sandboxes anyway, start the worker with --allow-unenforced-limits"
    );
    tracing::warn!("{problem}");
    Ok(())
}
