//! Sandboxes: one a run, with no network, and one link to the worker.

mod agentctl;
mod auto;
mod backend;
mod bubblewrap;
mod docker;
mod folder;
mod spec;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use pg_agents_runtime::link::{Launch, Report, WORKER_IS_GONE};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::db;
use crate::ids::RunId;
use crate::link::{Files, Link, News, Services};
use crate::relay::Relay;
use backend::{Backend, Death, Started};
use folder::LinkFolders;
pub use spec::{Exit, Program, Spec, Stream, Tenant};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a back end may take to notice that a sandbox has died.
const DEATH_TIMEOUT: Duration = Duration::from_secs(10);
const SIGKILLED: i32 = 137;

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, serde::Deserialize, serde::Serialize,
)]
#[serde(rename_all = "snake_case")]
pub enum Choice {
    #[default]
    Auto,
    Docker,
    Bubblewrap,
}

pub struct Options {
    pub backend: Choice,
    pub state_dir: PathBuf,
    /// The Docker volume that is mounted at `STATE_DIR/link`, when the worker is itself in a container.
    pub link_volume: Option<String>,
    /// By default it lies beside the worker.
    pub agentctl: Option<PathBuf>,
    /// Where bubblewrap's images are, if not in the usual places.
    pub images_dir: Option<PathBuf>,
    /// Says whose sandboxes these are, where several databases share a machine.
    pub install: String,
    pub sessions: db::Target,
    pub pool: db::Pool,
    pub max_workspace_bytes: u64,
    pub lease: Duration,
}

pub struct Sandboxes {
    options: Options,
    agentctl: PathBuf,
    backend: Box<dyn Backend>,
    folders: LinkFolders,
}

impl Sandboxes {
    pub async fn new(options: Options) -> anyhow::Result<Sandboxes> {
        let Options { install, link_volume, images_dir, .. } = &options;
        let agentctl = match &options.agentctl {
            Some(path) => std::path::absolute(path)?,
            None => agentctl::find(&options.state_dir)?,
        };
        let folders = LinkFolders::new(&options.state_dir, install)?;
        let docker = || docker::Docker::new(install.clone(), link_volume.clone());
        let bubblewrap =
            || bubblewrap::Bubblewrap::new(install, agentctl.clone(), folders.clone(), images_dir.clone());
        let backend: Box<dyn Backend> = match options.backend {
            Choice::Auto => Box::new(auto::Auto::new(docker(), bubblewrap())),
            Choice::Docker => Box::new(docker()),
            Choice::Bubblewrap => Box::new(bubblewrap()),
        };
        let sandboxes = Sandboxes { options, agentctl, backend, folders };
        match sandboxes.check_agentctl().and(sandboxes.backend.check().await) {
            Err(error) if sandboxes.options.backend == Choice::Auto => {
                tracing::warn!("agents that need a sandbox will fail for now: {error:#}");
            }
            outcome => outcome?,
        }
        Ok(sandboxes)
    }

    fn check_agentctl(&self) -> anyhow::Result<()> {
        let path = self.agentctl.display();
        ensure!(self.agentctl.is_file(), "there is no {path}; run `make install`, or pass --agentctl");
        Ok(())
    }

    /// When this returns, the sandbox and its connections are gone, and all its output has been handed over.
    pub async fn run<T: Tenant>(&self, spec: Spec, tenant: Arc<T>, stop: CancellationToken) -> Exit {
        let exit = match self.start(&spec, tenant, &stop).await {
            Ok(mut link) => {
                let exit = stop.run_until_cancelled(self.watch(spec.run, &mut link)).await;
                // Closing the link makes agentctl exit, even if the back end does not answer.
                link.close().await;
                exit.unwrap_or(Exit::Stopped)
            }
            Err(_) if stop.is_cancelled() => Exit::Stopped,
            Err(error) => Exit::StartFailed(format!("{error:#}")),
        };
        self.remove(spec.run).await;
        exit
    }

    async fn start<T: Tenant>(
        &self,
        spec: &Spec,
        tenant: Arc<T>,
        stop: &CancellationToken,
    ) -> anyhow::Result<Link> {
        self.check_agentctl()?;
        let (folders, run, key, agentctl) =
            (self.folders.clone(), spec.run, spec.key.clone(), self.agentctl.clone());
        let made = tokio::task::spawn_blocking(move || folders.make(run, &key, &agentctl)).await?;
        let (folder, listener) =
            made.context("could not make the sandbox's link; check the worker's --state-dir")?;
        let Started { command: image_command, mut env, confinement } =
            self.backend.start(spec, &folder, stop).await?;
        let command = match &spec.program {
            Program::Loop => None,
            Program::Command(command) => Some(command.clone()),
            Program::Image => {
                let advice = "give it a CMD, or give the definition a command";
                ensure!(!image_command.is_empty(), "the image {} runs nothing; {advice}", spec.image);
                Some(image_command)
            }
        };

        let Options { sessions, pool, lease, .. } = &self.options;
        // Holes and hard links take no room until they are restored, and what is saved must fit then.
        let max_workspace_bytes = self.options.max_workspace_bytes.min(spec.disk_mb.saturating_mul(1 << 20));
        env.extend(spec.environment(sessions.database()));
        let services = Services {
            tenant,
            key: spec.key.clone(),
            launch: Launch { command, env, confinement, lease: *lease, max_workspace_bytes },
            relay: Relay::new(sessions, run, &spec.key),
            files: Files::new(pool.clone(), run, max_workspace_bytes),
        };
        Ok(Link::serve(listener, services))
    }

    async fn watch(&self, run: RunId, link: &mut Link) -> Exit {
        let stillborn = timeout(CONNECT_TIMEOUT, self.backend.until_dead(run, Duration::from_secs(1)));
        tokio::select! {
            biased;
            _connected = link.news.recv() => {}
            death = stillborn => return never_connected(death.ok()),
        }
        match link.news.recv().await {
            Some(News::Ended(Report::Exited { is_out_of_memory: true, .. })) => Exit::OutOfMemory,
            // agentctl can't see the memory counters under every back end.
            Some(News::Ended(Report::Exited { code: SIGKILLED, .. })) => match self.death(run).await {
                Ok(Death { ran_out_of_memory: true, .. }) => Exit::OutOfMemory,
                _ => Exit::Code(SIGKILLED),
            },
            Some(News::Ended(Report::Exited { code, .. })) => Exit::Code(code),
            Some(News::Ended(Report::StartFailed(words))) => Exit::StartFailed(words.replace('\0', "")),
            Some(News::Ended(Report::Broken(words))) => Exit::Lost(words.replace('\0', "")),
            _ => match self.death(run).await {
                Ok(Death { code, ran_out_of_memory: true, .. }) if code == i64::from(SIGKILLED) => {
                    Exit::OutOfMemory
                }
                Ok(Death { code, .. }) if code == i64::from(WORKER_IS_GONE) => Exit::Lost(
                    "the sandbox stopped itself, as its worker was silent for a whole lease".to_owned(),
                ),
                Ok(Death { code, .. }) => {
                    Exit::Lost(format!("the sandbox was ended from outside (exit code {code})"))
                }
                Err(error) => Exit::Lost(format!("the link to the sandbox broke: {error:#}")),
            },
        }
    }

    async fn death(&self, run: RunId) -> anyhow::Result<Death> {
        let death = timeout(DEATH_TIMEOUT, self.backend.until_dead(run, Duration::from_millis(50)));
        death.await.context("it is still running")?
    }

    /// The runs of this install that have a sandbox or a link folder, whichever worker made them.
    pub async fn list(&self) -> Vec<RunId> {
        let sandboxes = self.backend.list().await.unwrap_or_else(|error| {
            tracing::debug!("could not list the sandboxes: {error:#}");
            Vec::new()
        });
        sandboxes.into_iter().chain(self.folders.list()).collect::<HashSet<_>>().into_iter().collect()
    }

    /// What can't be removed now stays in `list`, for a later sweep.
    pub async fn remove(&self, run: RunId) {
        if let Err(error) = self.backend.stop(run).await {
            tracing::warn!(%run, "could not remove a sandbox: {error:#}");
        }
        if let Err(error) = self.folders.remove(run) {
            tracing::warn!(%run, "could not remove a link folder: {error}");
        }
    }
}

fn never_connected(death: Option<anyhow::Result<Death>>) -> Exit {
    const ADVICE: &str =
        "it must be the static build for this machine, and a worker in a container needs --link-volume";
    match death {
        Some(Ok(Death { ran_out_of_memory: true, .. })) => Exit::OutOfMemory,
        Some(Ok(Death { code: 137, .. })) => Exit::Lost("the sandbox was killed as it started".to_owned()),
        Some(Ok(Death { complaint, .. })) if !complaint.is_empty() => {
            Exit::StartFailed(format!("the sandbox did not start: {complaint}"))
        }
        Some(Ok(Death { code, .. })) => Exit::StartFailed(format!(
            "agentctl exited with code {code} before it reached the worker; {ADVICE}"
        )),
        Some(Err(error)) => Exit::Lost(format!("the sandbox went as it started: {error:#}")),
        None => Exit::StartFailed(format!("agentctl did not reach the worker in time; {ADVICE}")),
    }
}
