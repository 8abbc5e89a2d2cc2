//! All that a back end is told of a sandbox. Whatever else a run has goes in over the link.

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use base::ids::{AgentId, RunId};
use runtime::link::WORKSPACE;
use uuid::Uuid;

use crate::image_config::ImageConfig;
use crate::spec::{Limits, Spec, needs_mount_point};

const SPARE_PREFIX: &str = "spare-";

/// Names a sandbox's container, cgroup and link folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SandboxId {
    Run(RunId),
    Spare(Uuid),
}

impl fmt::Display for SandboxId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            SandboxId::Run(run) => run.fmt(formatter),
            SandboxId::Spare(spare) => write!(formatter, "{SPARE_PREFIX}{spare}"),
        }
    }
}

impl FromStr for SandboxId {
    type Err = uuid::Error;

    fn from_str(text: &str) -> Result<SandboxId, uuid::Error> {
        match text.strip_prefix(SPARE_PREFIX) {
            Some(spare) => spare.parse().map(SandboxId::Spare),
            None => text.parse().map(RunId).map(SandboxId::Run),
        }
    }
}

/// Two sandboxes of one shape are alike until they are sent their jobs.
#[derive(Clone, PartialEq)]
pub struct Shape {
    pub image: String,
    pub memory_mb: u64,
    pub cpus: f64,
    pub disk_mb: u64,
    /// The folders that the back end makes writable, besides those that every sandbox has.
    pub mount_points: Vec<String>,
}

impl Shape {
    pub fn of(spec: &Spec) -> Shape {
        let mount_points = spec.access.mounts.iter().filter(|path| needs_mount_point(path)).cloned();
        let Spec { memory_mb, cpus, disk_mb, .. } = *spec;
        Shape { image: spec.image.clone(), memory_mb, cpus, disk_mb, mount_points: mount_points.collect() }
    }

    pub(crate) fn limits(&self) -> Limits {
        let cores = std::thread::available_parallelism().map_or(1, usize::from) as f64;
        Limits {
            memory_bytes: i64::try_from(self.memory_mb.saturating_mul(1 << 20)).unwrap_or(i64::MAX),
            // The kernel refuses less than a hundredth, and under cgroup 1 more than the worker has.
            cpus: self.cpus.clamp(0.01, cores),
        }
    }

    /// Each gets a tmpfs. That includes an image's VOLUMEs, which would otherwise be unlimited space on the host's disk.
    pub fn scratch_folders(&self, image: &ImageConfig) -> BTreeSet<String> {
        let mount_points = self.mount_points.iter().map(String::as_str);
        let folders = image.volumes().chain([WORKSPACE, "/tmp"]).chain(mount_points);
        folders.map(|folder| format!("/{}", folder.trim_matches('/'))).collect()
    }
}

/// A volume to mount at `path`, on a folder that other sandboxes share and none may change.
pub struct Overlay {
    pub path: String,
    pub lower: PathBuf,
}

#[derive(Clone, Copy)]
pub struct Blueprint<'a> {
    pub id: SandboxId,
    /// For labels only. A spare has none.
    pub agent: Option<AgentId>,
    pub shape: &'a Shape,
    pub overlays: &'a [Overlay],
    /// If not, a back end for which that is slow may leave `Started::command` empty.
    pub needs_image_command: bool,
}

impl Blueprint<'_> {
    /// For a sandbox that serves no agent yet.
    pub fn vacant(id: SandboxId, shape: &Shape) -> Blueprint<'_> {
        Blueprint { id, agent: None, shape, overlays: &[], needs_image_command: true }
    }

    /// The subcommand of `agentctl` that is PID 1.
    pub fn subcommand(&self) -> &'static str {
        match self.id {
            SandboxId::Run(_) => "init",
            SandboxId::Spare(_) => runtime::link::STAND_BY,
        }
    }
}
