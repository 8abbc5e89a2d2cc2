//! The Kubernetes back end: a pod for each sandbox.

mod gate;
mod images;
mod pod;
mod status;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, bail};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::api::{Api, DeleteParams, ListParams, PostParams};
use pg_agents_runtime::link::Confinement;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::backend::{Backend, Base, Death, Started};
use super::folder::LinkFolder;
use super::spec::{INSTALL_LABEL, RUN_LABEL};
use super::{Options, Program, Spec};
use crate::cluster::{ClusterError, ask};
use crate::ids::RunId;
use crate::locking::lock;
use gate::{Door, Gate};
use images::{Images, Placed};
use pod::Plan;
use status::State;

const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);

#[derive(Clone, clap::Args)]
#[group(id = "kubernetes")]
pub struct Settings {
    /// The namespace of sandboxes' pods [default: the worker's own]
    #[arg(long, value_name = "NAME")]
    kubernetes_namespace: Option<String>,
    /// The runtimeClassName of sandboxes' pods, such as gvisor
    #[arg(long, value_name = "NAME")]
    kubernetes_runtime_class: Option<String>,
    /// What to put before pg-agents/ in an image's name, such as registry.example.com/team [default: nodes have them]
    #[arg(long, value_name = "PREFIX")]
    kubernetes_registry: Option<String>,
    /// An image with this version's agentctl on its PATH [default: pg-agents/worker, in --kubernetes-registry]
    #[arg(long, value_name = "IMAGE")]
    kubernetes_init_image: Option<String>,
    /// A Secret in that namespace with which nodes pull images; it repeats
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    kubernetes_pull_secret: Vec<String>,
    /// How long a pod may wait for the API server, a quota, a node and its image
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    kubernetes_start_seconds: u32,
    /// The worker's own address, at which pods reach it
    #[arg(long, value_name = "IP")]
    link_ip: Option<IpAddr>,
    /// The port at which they do
    #[arg(long, value_name = "PORT", default_value_t = 5056)]
    link_port: u16,
}

pub struct Kubernetes {
    settings: Settings,
    pods: Api<Pod>,
    secrets: Api<Secret>,
    images: Images,
    init_image: Placed,
    /// As a label's value may have it.
    install: String,
    gate: Arc<Gate>,
    /// The name of each pod that this worker has asked for.
    started: Mutex<HashMap<RunId, (String, Arc<Door>)>>,
}

impl Kubernetes {
    pub async fn new(options: &Options) -> anyhow::Result<Kubernetes> {
        let settings = options.kubernetes.clone();
        let ip = settings.link_ip.filter(|ip| !ip.is_unspecified());
        let ip =
            ip.context("pods need an address at which to reach the worker; pass its own with --link-ip")?;
        let client = options.cluster.client().await?;
        let namespace = settings.kubernetes_namespace.as_deref().unwrap_or(client.default_namespace());
        let images = Images { sources: options.sources.clone(), home: settings.kubernetes_registry.clone() };
        tracing::info!(
            "sandboxes are pods in {namespace}. For want of a pids cgroup of their own, only the kubelet's podPidsLimit bounds their processes, and only a NetworkPolicy their network; `pg-agents doctor` checks the policy"
        );
        Ok(Kubernetes {
            pods: Api::namespaced(client.clone(), namespace),
            secrets: Api::namespaced(client.clone(), namespace),
            init_image: match settings.kubernetes_init_image.clone() {
                Some(name) => Placed { name, may_pull: true },
                None => images.place("pg-agents/worker")?,
            },
            images,
            install: options.install.replace(':', ".").trim_start_matches('-').to_owned(),
            gate: Gate::open((ip, settings.link_port).into(), options.lease).await?,
            started: Mutex::default(),
            settings,
        })
    }

    /// Null if there is no such pod.
    async fn read(&self, name: &str) -> Result<Value, ClusterError> {
        Ok(json!(ask(self.pods.get_opt(name)).await?))
    }

    /// Makes the pod and its Secret. It may be called again after a call whose answer was lost.
    async fn create(&self, plan: &Plan<'_>) -> anyhow::Result<()> {
        let exists =
            |error: &ClusterError| matches!(error, ClusterError::Refused(it) if it.is_already_exists());
        let pod = match ask(self.pods.create(&PostParams::default(), &plan.pod(self)?)).await {
            Err(error) if exists(&error) => ask(self.pods.get(plan.name)).await?,
            created => created?,
        };
        match ask(self.secrets.create(&PostParams::default(), &plan.secret(&pod)?)).await {
            Err(error) if !exists(&error) => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// Returns the pod once its sandbox has started, or has died trying.
    async fn bring_up(&self, plan: &Plan<'_>, stop: &CancellationToken) -> anyhow::Result<Value> {
        let seconds = self.settings.kubernetes_start_seconds;
        let (began, mut is_made) = (Instant::now(), false);
        loop {
            let mut look = async || {
                if !is_made {
                    self.create(plan).await?;
                    is_made = true;
                }
                anyhow::Ok(self.read(plan.name).await?)
            };
            let obstacle = match look().await {
                Ok(pod) => match status::state_of(&pod) {
                    State::Pending(obstacle) => obstacle,
                    State::Hopeless(why) => bail!(why),
                    State::Running | State::Dead(_) => return Ok(pod),
                },
                Err(error) if error.downcast_ref().is_some_and(ClusterError::may_pass) => error.to_string(),
                Err(error) => return Err(error.context("could not create the pod")),
            };
            if began.elapsed().as_secs() >= seconds.into() {
                bail!("the pod did not start within --kubernetes-start-seconds ({seconds}): {obstacle}");
            }
            let pause = (began.elapsed() / 10).clamp(FIRST_PAUSE, LONGEST_PAUSE);
            stop.run_until_cancelled(sleep(pause)).await.context("stopped")?;
        }
    }
}

impl Backend for Kubernetes {
    fn check(&self) -> BoxFuture<'_, anyhow::Result<()>> {
        Box::pin(async { self.list().await.map(drop) })
    }

    fn start<'a>(
        &'a self,
        spec: &'a Spec,
        folder: &'a LinkFolder,
        stop: &'a CancellationToken,
    ) -> BoxFuture<'a, anyhow::Result<Started>> {
        Box::pin(async {
            let image = self.images.place(&spec.image)?;
            let config = match spec.program {
                Program::Image => self.images.describe(&spec.image).await?.config,
                _ => Value::Null,
            };
            let command =
                ["Entrypoint", "Cmd"].iter().flat_map(|key| config[key].as_array().into_iter().flatten());
            let command = command.filter_map(|word| Some(word.as_str()?.to_owned())).collect();
            let volumes: Vec<_> =
                config["Volumes"].as_object().into_iter().flatten().map(|it| it.0.clone()).collect();

            // A run that goes on in a new sandbox may find its last pod not yet gone.
            let name = format!("run-{}-{:04x}", spec.run, rand::random::<u16>());
            lock(&self.started).insert(spec.run, (name.clone(), self.gate.admit(folder)?));
            let pod =
                self.bring_up(&Plan { name: &name, spec, image: &image, volumes: &volumes }, stop).await?;
            // The kubelet mounts one file of the node's, the termination log, that any program may write.
            let file_bytes = Some(spec.disk_mb.max(64).saturating_add(1).saturating_mul(1 << 20));
            let confinement = Some(Confinement { file_bytes, ..Default::default() });
            Ok(Started { command, confinement, image_id: status::image_id(&pod), ..Default::default() })
        })
    }

    fn death(&self, run: RunId) -> BoxFuture<'_, anyhow::Result<Option<Death>>> {
        Box::pin(async move {
            let name = lock(&self.started).get(&run).context("it has no pod")?.0.clone();
            match self.read(&name).await.map(|pod| status::state_of(&pod)) {
                Ok(State::Dead(death)) => Ok(Some(death)),
                Err(error) if !error.may_pass() => Err(error.into()),
                _ => Ok(None),
            }
        })
    }

    fn stop(&self, run: RunId) -> BoxFuture<'_, anyhow::Result<()>> {
        Box::pin(async move {
            if let Some((_, door)) = lock(&self.started).remove(&run) {
                door.closing.cancel();
            }
            let its_own = ListParams::default().labels(&format!("{RUN_LABEL}={run}"));
            ask(self.pods.delete_collection(&DeleteParams::default().grace_period(0), &its_own)).await?;
            Ok(())
        })
    }

    fn describe<'a>(&'a self, image: &'a str) -> BoxFuture<'a, anyhow::Result<Base>> {
        Box::pin(self.images.describe(image))
    }

    fn export<'a>(
        &'a self,
        image: &'a str,
        layer: usize,
        to: mpsc::Sender<Bytes>,
    ) -> BoxFuture<'a, anyhow::Result<()>> {
        Box::pin(self.images.export(image, layer, to))
    }

    fn list(&self) -> BoxFuture<'_, anyhow::Result<Vec<RunId>>> {
        Box::pin(async {
            let ours = ListParams::default().labels(&format!("{INSTALL_LABEL}={}", self.install));
            let pods = ask(self.pods.list_metadata(&ours)).await?.items;
            Ok(pods
                .into_iter()
                .filter_map(|pod| pod.metadata.labels?.get(RUN_LABEL)?.parse().ok())
                .map(RunId)
                .collect())
        })
    }
}
