//! Starts and removes a sandbox together with its link folder, for a run or as a spare.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use tokio::net::UnixListener;
use tokio_util::sync::CancellationToken;

use crate::backend::{Backend, Started};
use crate::blueprint::{Blueprint, SandboxId};
use crate::folder::{LinkFolder, LinkFolders};
use crate::host_overlays;

#[derive(Clone)]
pub struct Provisioner {
    pub backend: Arc<dyn Backend>,
    pub folders: LinkFolders,
    pub agentctl: PathBuf,
}

/// A sandbox that has started, and has yet to be sent its job.
pub struct Vacant {
    pub folder: LinkFolder,
    pub listener: UnixListener,
    pub started: Started,
}

impl Provisioner {
    /// The caller must `remove` it, even if this fails.
    pub async fn start(&self, blueprint: &Blueprint<'_>, stop: &CancellationToken) -> anyhow::Result<Vacant> {
        let (folders, id, agentctl) = (self.folders.clone(), blueprint.id, self.agentctl.clone());
        let made = tokio::task::spawn_blocking(move || folders.make(id, &agentctl)).await?;
        let (folder, listener) =
            made.context("could not make the sandbox's link; check the worker's --state-dir")?;
        let started = self.backend.start(blueprint, &folder, stop).await?;
        Ok(Vacant { folder, listener, started })
    }

    /// What can't be removed now stays listed, for a later sweep.
    pub async fn remove(&self, id: SandboxId) {
        if let Err(error) = self.backend.stop(id).await {
            tracing::warn!(sandbox = %id, "could not remove a sandbox: {error:#}");
        }
        match host_overlays::unmount(&self.agentctl, &self.folders.path_of(id)).await {
            Ok(()) => self.folders.discard(id),
            Err(error) => tracing::warn!(sandbox = %id, "could not unmount a volume: {error:#}"),
        }
    }
}
