//! Overlays that a root worker mounts on the host, for Docker to bind into a container.
//!
//! They are there only while the container starts, which keeps its own mounts of them. They are made in the link's
//! folder, so those of a worker that dies meanwhile are removed with that.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::Context;
use runtime::entry::{MOUNT_OVERLAY, UNMOUNT_OVERLAYS};

use crate::blueprint::Blueprint;

const FOLDER: &str = "overlays";

/// Holds the merged folder and the upper layer of a sandbox's overlay.
pub fn place_of(link: &Path, index: usize) -> PathBuf {
    link.join(FOLDER).join(index.to_string())
}

/// The caller must `unmount` them, even if this fails.
pub async fn mount(agentctl: &Path, link: &Path, blueprint: &Blueprint<'_>) -> anyhow::Result<()> {
    for (index, overlay) in blueprint.overlays.iter().enumerate() {
        DirBuilder::new().mode(0o700).recursive(true).create(link.join(FOLDER))?;
        let (place, size_mb) = (place_of(link, index), blueprint.shape.disk_mb.max(1).to_string());
        let arguments = [overlay.lower.as_os_str(), place.as_os_str(), size_mb.as_ref()];
        let mounted = crate::agentctl::run(agentctl, MOUNT_OVERLAY, &arguments, Stdio::null()).await;
        mounted.context("could not mount a volume")?;
    }
    Ok(())
}

pub async fn unmount(agentctl: &Path, link: &Path) -> anyhow::Result<()> {
    let folder = link.join(FOLDER);
    if !folder.exists() {
        return Ok(());
    }
    crate::agentctl::run(agentctl, UNMOUNT_OVERLAYS, &[folder.as_os_str()], Stdio::null()).await
}
