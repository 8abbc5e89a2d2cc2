//! A sandbox from its start to its removal, for an agent's run or for a server.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::ensure;
use base::secret::Secret;
use outbound::Hosts;
use parking_lot::Mutex;
use runtime::link::{Job, Launch, Service};
use tokio::sync::OnceCell;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use wire::ToolCall;

use crate::backend::Started;
use crate::blueprint::{Blueprint, Overlay, SandboxId, Shape};
use crate::exit::{self, Outcome};
use crate::folder::LinkFolders;
use crate::link::{Agent, Files, Link, LinkHandler, Proxy, Services, Volumes};
use crate::options::{Choice, Options};
use crate::provisioner::{Provisioner, Vacant};
use crate::registry::{Builder, Pushes};
use crate::relay::Relay;
use crate::spares::Spares;
use crate::spec::{AgentRun, Exit, Program, Spec};
use crate::volume_cache::VolumeCache;

/// Recording a run's image and starting a spare wait this long, so that they don't compete with the sandbox's start.
const CHORE_DELAY: Duration = Duration::from_millis(50);
const NEEDLESS_RESTART: &str = "the sandbox asked for a restart, though it had its mount points";

pub struct Sandboxes {
    options: Options,
    folders: LinkFolders,
    cache: Arc<VolumeCache>,
    /// Set at the start. If no back end works then, the first run that finds one sets it.
    chosen: OnceCell<Chosen>,
}

struct Chosen {
    provisioner: Provisioner,
    builder: Arc<Builder>,
    spares: Arc<Spares>,
}

impl Chosen {
    /// A spare if there is one, and else a new sandbox.
    async fn provide(
        &self,
        spec: &Spec,
        shape: &Shape,
        overlays: &[Overlay],
        stop: &CancellationToken,
    ) -> anyhow::Result<Vacant> {
        // Nothing can be mounted in a sandbox that has started.
        if overlays.is_empty()
            && let Some(spare) = self.spares.take(shape, spec.run, spec.agent, stop).await
        {
            return Ok(spare);
        }
        let _holding_back = self.spares.hold_back();
        let (id, needs_image_command) = (SandboxId::Run(spec.run), matches!(spec.program, Program::Image));
        let blueprint = Blueprint { id, agent: Some(spec.agent), shape, overlays, needs_image_command };
        self.provisioner.start(&blueprint, stop).await
    }
}

impl Sandboxes {
    pub async fn new(options: Options) -> anyhow::Result<Sandboxes> {
        let folders = LinkFolders::new(&options.state_dir, &options.install)?;
        let cache =
            Arc::new(VolumeCache::new(options.store.clone(), &options.state_dir, options.volume_cache_bytes));
        let sandboxes = Sandboxes { options, folders, cache, chosen: OnceCell::new() };
        if let Err(error) = sandboxes.chosen().await {
            if sandboxes.options.backend != Choice::Auto {
                return Err(error);
            }
            tracing::warn!("agents that need a sandbox will fail for now: {error:#}");
        }
        Ok(sandboxes)
    }

    async fn chosen(&self) -> anyhow::Result<&Chosen> {
        let choose = || async {
            let agentctl =
                crate::agentctl::copy_into(&self.options.state_dir, self.options.agentctl.as_deref())?;
            let backend = Box::pin(self.options.open_backend(&agentctl, &self.folders)).await?;
            let builder = Arc::new(Builder::new(self.options.sources.clone(), backend.clone()));
            let provisioner = Provisioner { backend, folders: self.folders.clone(), agentctl };
            let spares = Spares::new(provisioner.clone(), self.options.spares);
            Ok(Chosen { provisioner, builder, spares })
        };
        self.chosen.get_or_try_init(choose).await
    }

    /// This install's sandboxes and link folders, whichever worker made them. Of the spares, only those left behind.
    pub async fn list(&self) -> HashSet<SandboxId> {
        let mut listed = HashSet::from_iter(self.folders.list());
        if let Some(Chosen { provisioner, .. }) = self.chosen.get() {
            match provisioner.backend.list().await {
                Ok(sandboxes) => listed.extend(sandboxes),
                Err(error) => tracing::debug!("could not list the sandboxes: {error:#}"),
            }
        }
        listed
    }

    pub async fn tidy_volume_cache(&self) -> Result<(), pg::DbError> {
        self.cache.tidy().await
    }

    /// What can't be removed now stays in `list`, for a later sweep.
    pub async fn remove(&self, id: SandboxId) {
        match self.chosen.get() {
            Some(Chosen { provisioner, .. }) => provisioner.remove(id).await,
            None => self.folders.discard(id),
        }
    }

    /// Starts no more of them, either.
    pub async fn remove_spares(&self) {
        if let Some(Chosen { spares, .. }) = self.chosen.get() {
            spares.close().await;
        }
    }

    /// When this returns, the sandbox and its connections are gone, and all its output has been handed over.
    ///
    /// Nothing can be mounted in a running sandbox, so a loop that gains a volume continues in a new one.
    pub async fn run<T: AgentRun>(&self, mut spec: Spec, run: Arc<T>, stop: CancellationToken) -> Exit {
        let (store, mut deferred) = (&self.options.store, None);
        let Chosen { provisioner: Provisioner { backend, agentctl, .. }, builder, .. } =
            match self.chosen().await {
                Ok(chosen) => chosen,
                Err(error) => return Exit::StartFailed(format!("{error:#}")),
            };
        let pushes = Arc::new(Pushes::new(builder.clone(), store.clone(), spec.run, spec.image.clone()));
        loop {
            let found = match backend.mounts_overlays() && !spec.access.mounts.is_empty() {
                true => {
                    stop.run_until_cancelled(Box::pin(self.cache.overlays(&spec, &**backend, agentctl))).await
                }
                false => None,
            };
            let (overlays, overlaid): (Vec<_>, _) = found.into_iter().flatten().unzip();
            let agent = Arc::new(Agent {
                run: run.clone(),
                prefetch: Mutex::default(),
                relay: Relay::new(&self.options.sessions, &spec),
                redactor: spec.redactor.clone(),
                volumes: Volumes {
                    store: store.clone(),
                    run: spec.run,
                    mounts: spec.access.mounts.clone(),
                    cache: self.cache.clone(),
                    overlaid,
                    can_restart: matches!(spec.program, Program::Loop),
                    next_mounts: Mutex::default(),
                },
                pushes: pushes.clone(),
                gateway: OnceLock::new(),
            });
            let outcome = self.run_once(&spec, &overlays, deferred, agent.clone(), &stop).await;
            let next_mounts = agent.volumes.next_mounts.lock().take();
            (deferred, spec.access.mounts) = match (outcome, next_mounts) {
                (Outcome::Exit(exit), _) => return exit,
                (Outcome::Restart(call), Some(mounts)) => (Some(call), mounts),
                (Outcome::Restart(_), None) => return Exit::Lost(NEEDLESS_RESTART.to_owned()),
            };
            run.restarting().await;
        }
    }

    /// Like `run`, for an MCP server or a shared runtime.
    pub async fn run_server(
        &self,
        spec: Spec,
        server: Arc<impl LinkHandler>,
        stop: &CancellationToken,
    ) -> Exit {
        match self.run_once(&spec, &[], None, server, stop).await {
            Outcome::Exit(exit) => exit,
            Outcome::Restart(_) => Exit::Lost(NEEDLESS_RESTART.to_owned()),
        }
    }

    async fn run_once(
        &self,
        spec: &Spec,
        overlays: &[Overlay],
        deferred: Option<ToolCall>,
        handler: Arc<impl LinkHandler>,
        stop: &CancellationToken,
    ) -> Outcome {
        let chosen = match self.chosen().await {
            Ok(chosen) => chosen,
            Err(error) => return Outcome::Exit(Exit::StartFailed(format!("{error:#}"))),
        };
        let (shape, mut folder) = (Shape::of(spec), None);
        let launched = chosen.provide(spec, &shape, overlays, stop).await.and_then(|sandbox| {
            let Vacant { folder: made, listener, started } = sandbox;
            let (key, image_id) = (folder.insert(made).key.clone(), started.image_id.clone());
            let can_be_spare = overlays.is_empty() && started.image_version.is_some();
            let services = self.services(spec, started, deferred, handler.clone(), key)?;
            Ok((Link::serve(listener, services), image_id, can_be_spare))
        });
        let outcome = match launched {
            Ok((mut link, image_id, can_be_spare)) => {
                let ended = CancellationToken::new();
                let wait = async {
                    let (backend, store) = (&*chosen.provisioner.backend, &self.options.store);
                    let outcome = exit::wait(backend, store, spec, &mut link, &*handler, stop).await;
                    // Closing the link makes agentctl exit, even if the back end does not answer.
                    link.close().await;
                    ended.cancel();
                    outcome
                };
                let chores = async {
                    ended.run_until_cancelled(sleep(CHORE_DELAY)).await;
                    if can_be_spare {
                        chosen.spares.replenish(&shape);
                    }
                    let digest = spec.image.split_once('@').map(|(_, digest)| digest).or(image_id.as_deref());
                    if let Err(error) = self.options.store.record_image(spec.run, digest).await {
                        tracing::warn!(run = %spec.run, "could not record the image of a run: {error}");
                    }
                };
                tokio::join!(wait, stop.run_until_cancelled(chores)).0
            }
            Err(_) if stop.is_cancelled() => Outcome::Exit(Exit::Stopped),
            Err(error) => Outcome::Exit(Exit::StartFailed(format!("{error:#}"))),
        };
        chosen.provisioner.remove(SandboxId::Run(spec.run)).await;
        if let Some(of_spare) = folder.filter(|folder| matches!(folder.id, SandboxId::Spare(_))) {
            self.folders.discard(of_spare.id);
        }
        outcome
    }

    /// What the link of a sandbox that has started is to serve.
    fn services<T: LinkHandler>(
        &self,
        spec: &Spec,
        Started { command: image_command, mut env, confinement, .. }: Started,
        deferred: Option<ToolCall>,
        handler: Arc<T>,
        link_key: Secret,
    ) -> anyhow::Result<Services<T>> {
        let (run, own_hosts) = (spec.run, Hosts::parse(&spec.access.allow_hosts)?);
        let job = match &spec.program {
            Program::Loop => Job::Loop(deferred),
            Program::Command(command) => Job::Program(command.clone()),
            Program::Image => {
                let advice = "give it a CMD, or give the definition a command";
                ensure!(!image_command.is_empty(), "the image {} runs nothing; {advice}", spec.image);
                Job::Program(image_command)
            }
            Program::Server(command) => Job::Server(command.clone()),
            Program::Runtime => Job::Runtime,
        };
        handler.launched(&job);

        let Options { sessions, store, lease, hosts, secrets, .. } = &self.options;
        // Sparse files and hard links are restored at their full size, so `disk_mb` bounds what may be saved.
        let max_workspace_bytes = self.options.max_workspace_bytes.min(spec.disk_mb.saturating_mul(1 << 20));
        env.extend(spec.environment(sessions.database()));
        Ok(Services {
            handler,
            key: link_key,
            redactor: spec.redactor.clone(),
            launch: Launch {
                job,
                services: services_of(spec),
                key: spec.key.expose().to_owned(),
                env,
                credentials: spec.credentials.clone(),
                confinement,
                lease: *lease,
                max_workspace_bytes,
            },
            proxy: Proxy::new(store.clone(), run, hosts.clone(), own_hosts, secrets.clone()),
            files: Files::new(store.clone(), run, max_workspace_bytes),
        })
    }
}

fn services_of(Spec { program, access, .. }: &Spec) -> Vec<Service> {
    let (is_loop, is_server) =
        (matches!(program, Program::Loop), matches!(program, Program::Server(_) | Program::Runtime));
    let services = [
        (Service::Sql, !is_server),
        (Service::Http, !is_server),
        (Service::Host, is_loop),
        (Service::Volumes, is_loop || !access.mounts.is_empty()),
        (Service::Proxy, !is_server || !access.allow_hosts.is_empty()),
        (Service::Images, access.push_images && !is_server),
        (Service::Server, is_server),
    ];
    services.into_iter().filter_map(|(service, is_open)| is_open.then_some(service)).collect()
}
