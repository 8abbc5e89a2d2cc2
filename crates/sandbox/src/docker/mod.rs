//! The Docker back end.

mod client;
mod container;
mod image;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, bail};
use async_trait::async_trait;
use backon::{ConstantBuilder, Retryable};
use base::ids::{AgentId, RunId};
use bollard::models::{ContainerSummary, ContainerSummaryStateEnum, SystemInfo};
use bollard::query_parameters::{
    CreateContainerOptions, ListContainersOptions, RemoveContainerOptions, RenameContainerOptions,
};
use bytes::Bytes;
use client::{UNREACHABLE, explain, has_status, read_states};
use container::Template;
use tokio::sync::{OnceCell, mpsc};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use crate::backend::{Backend, BaseImage, Started, Termination, refuse_unenforced, wait_for_end};
use crate::blueprint::{Blueprint, Overlay, SandboxId, Shape};
use crate::folder::{LinkFolder, LinkFolders};
use crate::host_overlays;
use crate::orphans::ORPHAN_AGE;
use crate::registry::Sources;
use crate::spec::{INSTALL_LABEL, needs_mount_point};

const NAME_PREFIX: &str = "pg-agents-";
const AGENT_INFIX: &str = "-agent-";
const TOO_SLOW: &str = "Docker took too long";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
const TRIAL_TIMEOUT: Duration = Duration::from_secs(30);
const REMOVE_TIMEOUT: Duration = Duration::from_secs(60);
/// A container with an overlay can't be a spare, and copying a smaller volume into one is about as fast as a start.
const MIN_OVERLAY_BYTES: u64 = 8 << 20;

#[derive(Clone)]
pub struct Docker {
    client: bollard::Docker,
    template: Template,
    sources: Arc<Sources>,
    agentctl: PathBuf,
    folders: LinkFolders,
    may_overlay: bool,
    /// Found by a trial, when a volume first calls for one.
    can_overlay: Arc<OnceCell<bool>>,
}

/// A container's labels can't change, so only its name says which run has taken a spare.
fn name_of(id: SandboxId, agent: Option<AgentId>) -> String {
    let agent = agent.map(|agent| format!("{AGENT_INFIX}{agent}"));
    format!("{NAME_PREFIX}{id}{}", agent.unwrap_or_default())
}

fn id_of(container: &ContainerSummary) -> Option<SandboxId> {
    let name = container.names.as_ref()?.first()?.trim_start_matches('/');
    name.strip_prefix(NAME_PREFIX)?.split(AGENT_INFIX).next()?.parse().ok()
}

/// A spare exits when its worker dies, unless that happened before the spare was started.
fn is_left_behind(spare: &ContainerSummary) -> bool {
    let created = UNIX_EPOCH + Duration::from_secs(spare.created.unwrap_or_default().unsigned_abs());
    match spare.state {
        Some(ContainerSummaryStateEnum::RUNNING | ContainerSummaryStateEnum::PAUSED) => false,
        Some(ContainerSummaryStateEnum::CREATED) => created.elapsed().is_ok_and(|age| age > ORPHAN_AGE),
        _ => true,
    }
}

/// Whether a container has the worker's kernel and user ids, and so would see an overlay just as the worker made it.
fn is_native(info: &SystemInfo) -> bool {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let maps_users = |option: &String| option.contains("name=userns") || option.contains("name=rootless");
    info.kernel_version.as_deref() == Some(release.trim())
        && matches!(info.default_runtime.as_deref(), Some("runc" | "crun"))
        && !info.security_options.iter().flatten().any(maps_users)
}

impl Docker {
    pub async fn new(
        agentctl: PathBuf,
        folders: LinkFolders,
        link_volume: Option<String>,
        sources: Arc<Sources>,
        allows_unenforced: bool,
    ) -> anyhow::Result<Docker> {
        let connect = async {
            let client = client::connect().await?;
            let about = tokio::try_join!(client.info(), client.version()).map_err(explain)?;
            anyhow::Ok((client, about))
        };
        let (client, (info, version)) = timeout(CONNECT_TIMEOUT, connect).await.context(UNREACHABLE)??;
        // Docker silently drops a limit that it can't enforce, so ask beforehand.
        for (is_enforced, limit, controller) in
            [(info.memory_limit, "memory_mb", "memory"), (info.pids_limit, "the limit on processes", "pids")]
        {
            if is_enforced != Some(true) {
                let problem = format!(
                    "Docker can't enforce {limit}, because it has no {controller} cgroup; enable that controller, \
                     and delegate it if Docker is rootless"
                );
                refuse_unenforced(&problem, allows_unenforced)?;
            }
        }
        let is_podman = version.components.iter().flatten().any(|it| it.name == "Podman Engine");
        let cores = info.ncpu.map_or(f64::MAX, |cores| cores as f64);
        let may_overlay =
            nix::unistd::geteuid().is_root() && is_native(&info) && !is_podman && link_volume.is_none();
        let template = Template { install: folders.install.clone(), link_volume, is_podman, cores };
        Ok(Docker { client, template, sources, agentctl, folders, may_overlay, can_overlay: Arc::default() })
    }

    /// Starts a container as for a run, and waits for its `agentctl` to connect to the link.
    pub async fn try_container(&self, overlays: &[Overlay]) -> anyhow::Result<()> {
        let (mut docker, folders) = (self.clone(), self.folders.for_trials());
        docker.template.install.clone_from(&folders.install);
        let run = RunId(Uuid::new_v4());
        let (id, image) = (SandboxId::Run(run), image::EMPTY.to_owned());
        let shape = Shape { image, memory_mb: 64, cpus: 1.0, disk_mb: 1, mount_points: Vec::new() };
        let trial = async {
            image::import_empty(&self.client).await?;
            let (link, listener) = folders.make(id, &self.agentctl)?;
            let blueprint = Blueprint { overlays, ..Blueprint::vacant(id, &shape) };
            docker.start(&blueprint, &link, &CancellationToken::new()).await?;
            tokio::select! {
                biased;
                connected = listener.accept() => Ok(connected.map(drop)?),
                ended = wait_for_end(&docker, run, Duration::from_millis(250)) => bail!(
                    "it exited with code {} before it reached the worker; a worker in a container needs --link-volume",
                    ended?.code
                ),
            }
        };
        let outcome = timeout(TRIAL_TIMEOUT, trial).await.context("it took too long").flatten();
        let unmounted = host_overlays::unmount(&self.agentctl, &folders.path_of(id)).await;
        let removed = docker.stop(id).await.and(unmounted).and(folders.remove(id).map_err(Into::into));
        outcome.and(removed).context("a trial container failed in Docker")
    }

    /// It fails where Docker does not see the worker's mounts, as under systemd's `PrivateTmp`.
    async fn try_overlay(&self) -> anyhow::Result<()> {
        let (folders, id) = (self.folders.for_trials(), SandboxId::Run(RunId(Uuid::new_v4())));
        let lower = folders.make(id, &self.agentctl)?.0.path;
        let outcome = self.try_container(&[Overlay { path: "/volume".to_owned(), lower }]).await;
        folders.discard(id);
        outcome
    }

    async fn create_and_start(
        &self,
        blueprint: &Blueprint<'_>,
        image: &image::Image,
        link: &LinkFolder,
    ) -> anyhow::Result<()> {
        host_overlays::mount(&self.agentctl, &link.path, blueprint).await?;
        let name = name_of(blueprint.id, blueprint.agent);
        let options = CreateContainerOptions { name: Some(name.clone()), ..Default::default() };
        let created =
            self.client.create_container(Some(options), self.template.body(blueprint, image, link)).await;
        created.map_err(explain).context("could not create the container")?;
        self.client.start_container(&name, None).await.map_err(explain).context(
            "could not start the container; Docker must be able to see and run files in the worker's --state-dir",
        )
    }

    /// This install's containers, running or not, whose names hold `words`.
    async fn containers(&self, words: &str) -> anyhow::Result<Vec<ContainerSummary>> {
        let ours = format!("{INSTALL_LABEL}={}", self.template.install);
        let filters = [("label", ours), ("name", words.to_owned())];
        let filters = Some(HashMap::from(filters.map(|(kind, value)| (kind.to_owned(), vec![value]))));
        let options = ListContainersOptions { all: true, filters, ..Default::default() };
        read_states(|| self.client.list_containers(Some(options.clone()))).await
    }

    /// Docker's id for the sandbox's container.
    async fn find(&self, id: SandboxId) -> anyhow::Result<Option<String>> {
        Ok(self.containers(&name_of(id, None)).await?.into_iter().find_map(|container| container.id))
    }
}

#[async_trait]
impl Backend for Docker {
    fn mounts_overlays(&self) -> bool {
        self.may_overlay
    }

    async fn takes_overlay(&self, path: &str, bytes: u64) -> bool {
        // Docker would make a folder between /workspace and the volume, and make it root's.
        let is_nested = !needs_mount_point(path) && Path::new(path).components().count() > 3;
        if bytes < MIN_OVERLAY_BYTES || is_nested {
            return false;
        }
        let docker = self.clone();
        // A task of its own, so that it removes its container even if this call is dropped.
        let trial = tokio::spawn(async move {
            let report = |error: &anyhow::Error| {
                tracing::warn!("volumes are copied, since overlays do not work: {error:#}")
            };
            *docker
                .can_overlay
                .get_or_init(|| async { docker.try_overlay().await.inspect_err(report).is_ok() })
                .await
        });
        trial.await.unwrap_or(false)
    }

    async fn start(
        &self,
        blueprint: &Blueprint<'_>,
        link: &LinkFolder,
        stop: &CancellationToken,
    ) -> anyhow::Result<Started> {
        let image = image::find(&self.client, &self.sources, &blueprint.shape.image);
        let image = stop.run_until_cancelled(image).await.context("stopped")??;
        let started = self.create_and_start(blueprint, &image, link).await;
        started.and(host_overlays::unmount(&self.agentctl, &link.path).await)?;
        let (command, image_id) = (image.config.command(), Some(image.id));
        Ok(Started { command, image_version: image_id.clone(), image_id, ..Default::default() })
    }

    async fn image_version(&self, shape: &Shape) -> anyhow::Result<String> {
        self.client.inspect_image(&shape.image).await.map_err(explain)?.id.context("it has no id")
    }

    async fn assign(&self, spare: SandboxId, run: RunId, agent: AgentId) -> anyhow::Result<()> {
        let options = RenameContainerOptions { name: name_of(SandboxId::Run(run), Some(agent)) };
        self.client.rename_container(&name_of(spare, None), options).await.map_err(explain)
    }

    async fn termination(&self, run: RunId) -> anyhow::Result<Option<Termination>> {
        let container = self.find(SandboxId::Run(run)).await?.context("its container has been removed")?;
        let container = read_states(|| self.client.inspect_container(&container, None)).await?;
        Ok(container.state.filter(|state| state.running == Some(false)).map(|state| Termination {
            code: state.exit_code.unwrap_or(-1) as i32,
            ran_out_of_memory: state.oom_killed == Some(true),
            message: state.error.unwrap_or_default(),
        }))
    }

    async fn stop(&self, id: SandboxId) -> anyhow::Result<()> {
        let found = timeout(REMOVE_TIMEOUT, self.find(id)).await.context(TOO_SLOW)??;
        let Some(container) = found else { return Ok(()) };
        let options = RemoveContainerOptions { force: true, v: true, ..Default::default() };
        let backoff = ConstantBuilder::new().with_delay(Duration::from_millis(100)).without_max_times();
        let remove = || self.client.remove_container(&container, Some(options.clone()));
        // A conflict means that another worker is removing it.
        let removed = timeout(REMOVE_TIMEOUT, remove.retry(backoff).when(|error| has_status(error, 409)));
        match removed.await.context(TOO_SLOW)? {
            Err(error) if !has_status(&error, 404) => Err(explain(error)),
            _ => Ok(()),
        }
    }

    async fn describe(&self, name: &str) -> anyhow::Result<BaseImage> {
        let image = image::find(&self.client, &self.sources, name).await?;
        Ok(BaseImage { id: Some(image.id), config: image.config, layers: 1 })
    }

    async fn export(&self, name: &str, _: usize, to: mpsc::Sender<Bytes>) -> anyhow::Result<()> {
        // A task of its own, so that it removes its container even if this call is dropped.
        tokio::spawn(image::export(self.client.clone(), name.to_owned(), to)).await?
    }

    async fn list(&self) -> anyhow::Result<Vec<SandboxId>> {
        let listed = |container: &ContainerSummary| {
            id_of(container).filter(|id| matches!(id, SandboxId::Run(_)) || is_left_behind(container))
        };
        Ok(self.containers(NAME_PREFIX).await?.iter().filter_map(listed).collect())
    }
}
