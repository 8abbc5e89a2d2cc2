//! The Kubernetes back end: a pod for each sandbox.

mod images;
mod listener;
mod pod;
mod retry;
mod settings;
mod status;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use async_trait::async_trait;
use base::ids::RunId;
use bytes::Bytes;
use images::{Images, PodImage};
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::api::{Api, DeleteParams, ListParams, PostParams};
use listener::{Listener, Route};
use parking_lot::Mutex;
use pod::Template;
use retry::{Deadline, Pending};
use runtime::link::Confinement;
use serde_json::{Value, json};
pub use settings::Settings;
use status::State;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::backend::{Backend, BaseImage, Started, Termination};
use crate::blueprint::{Blueprint, SandboxId};
use crate::cluster::{Cluster, ClusterError, ask};
use crate::folder::LinkFolder;
use crate::image_config::ImageConfig;
use crate::registry::Sources;
use crate::spec::{INSTALL_LABEL, MAX_PROCESSES, RUN_LABEL};

pub(crate) struct Kubernetes {
    template: Template,
    allows_unenforced: bool,
    pods: Api<Pod>,
    secrets: Api<Secret>,
    images: Images,
    listener: Arc<Listener>,
    /// The name of each pod that this worker has asked for.
    started: Mutex<HashMap<SandboxId, (String, Arc<Route>)>>,
}

impl Kubernetes {
    pub async fn new(
        settings: Settings,
        cluster: &Cluster,
        install: &str,
        sources: Arc<Sources>,
        lease: Duration,
        allows_unenforced: bool,
    ) -> anyhow::Result<Kubernetes> {
        let ip = settings.link_ip.filter(|ip| !ip.is_unspecified());
        let ip =
            ip.context("pods need an address at which to reach the worker; pass its own with --link-ip")?;
        let client = cluster.client().await?;
        let namespace = settings.kubernetes_namespace.as_deref().unwrap_or(client.default_namespace());
        let images = Images { sources, own_registry: settings.kubernetes_registry.clone() };
        tracing::info!("sandboxes are pods in {namespace}");
        if settings.kubernetes_allow_open_network {
            tracing::warn!("programs start in pods whether or not a NetworkPolicy has closed their network");
        }
        if allows_unenforced {
            tracing::warn!("programs start in pods whether or not the kubelet limits their processes");
        }
        let listener = Listener::open((ip, settings.link_port).into(), lease).await?;
        let backend = Kubernetes {
            pods: Api::namespaced(client.clone(), namespace),
            secrets: Api::namespaced(client.clone(), namespace),
            template: Template {
                init_image: match settings.kubernetes_init_image.clone() {
                    Some(name) => PodImage { name, may_pull: true },
                    None => images.resolve("pg-agents/worker")?,
                },
                install: install.replace(':', ".").trim_start_matches('-').to_owned(),
                link_address: listener.address.clone(),
                canary: listener.canary,
                settings,
            },
            images,
            listener,
            started: Mutex::default(),
            allows_unenforced,
        };
        backend.list().await.map(|_| backend)
    }

    /// Null if there is no such pod.
    async fn read(&self, name: &str) -> Result<Value, ClusterError> {
        Ok(json!(ask(self.pods.get_opt(name)).await?))
    }

    /// Creates the pod and its Secret. It is safe to repeat after a call whose answer was lost.
    async fn create(&self, name: &str, pod: &Pod, link: &LinkFolder) -> anyhow::Result<()> {
        let exists =
            |error: &ClusterError| matches!(error, ClusterError::Refused(it) if it.is_already_exists());
        let pod = match ask(self.pods.create(&PostParams::default(), pod)).await {
            Err(error) if exists(&error) => ask(self.pods.get(name)).await?,
            created => created?,
        };
        match ask(self.secrets.create(&PostParams::default(), &pod::secret(&pod, link)?)).await {
            Err(error) if !exists(&error) => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// Fails with `Pending` until the pod has started or ended.
    async fn read_once_started(&self, name: &str) -> anyhow::Result<Value> {
        let pod = self.read(name).await?;
        match status::state_of(&pod) {
            State::Pending(reason) => Err(Pending(reason).into()),
            State::CannotStart(reason) => bail!(reason),
            _ => Ok(pod),
        }
    }
}

#[async_trait]
impl Backend for Kubernetes {
    async fn start(
        &self,
        blueprint: &Blueprint<'_>,
        link: &LinkFolder,
        stop: &CancellationToken,
    ) -> anyhow::Result<Started> {
        let (settings, Blueprint { id, shape, .. }) = (&self.template.settings, *blueprint);
        let deadline = Deadline::new(settings.kubernetes_start_seconds, stop);
        let (image, mut config) = (self.images.resolve(&shape.image)?, ImageConfig::default());
        if blueprint.needs_image_command {
            let described = stop.run_until_cancelled(deadline.retry(|| self.images.describe(&shape.image)));
            config = described.await.context("stopped")??.config;
        }

        let start_pod = || async {
            // The suffix is there because the run's last pod may not be gone yet.
            let name = format!("run-{id}-{:04x}", rand::random::<u16>());
            let (pod, route) =
                (self.template.pod(&name, blueprint, &image, &config)?, self.listener.add_route(link)?);
            self.started.lock().insert(id, (name.clone(), route.clone()));
            deadline.retry(|| self.create(&name, &pod, link)).await?;
            let pod = deadline.retry(|| self.read_once_started(&name)).await?;
            match status::state_of(&pod) {
                // Nothing has run in it, so another pod can take its place.
                State::Removed(termination) if !route.has_been_used() => {
                    let _ = self.stop(id).await;
                    Err(Pending(termination.message).into())
                }
                _ => Ok(pod),
            }
        };
        let pod = deadline.retry(start_pod).await?;
        let confinement = Confinement {
            // The kubelet mounts one file of the node's, the termination log, that any program may write.
            file_bytes: Some(shape.disk_mb.max(64).saturating_add(1).saturating_mul(1 << 20)),
            requires_closed_network: !settings.kubernetes_allow_open_network,
            required_process_limit: (!self.allows_unenforced).then_some(MAX_PROCESSES),
            ..Default::default()
        };
        let (command, image_id) = (config.command(), status::image_id(&pod));
        Ok(Started { command, confinement, image_id, ..Default::default() })
    }

    async fn termination(&self, run: RunId) -> anyhow::Result<Option<Termination>> {
        let name = self.started.lock().get(&SandboxId::Run(run)).context("it has no pod")?.0.clone();
        match self.read(&name).await.map(|pod| status::state_of(&pod)) {
            Ok(State::Exited(termination) | State::Removed(termination)) => Ok(Some(termination)),
            Err(error) if !error.is_transient() => Err(error.into()),
            _ => Ok(None),
        }
    }

    async fn stop(&self, id: SandboxId) -> anyhow::Result<()> {
        if let Some((_, route)) = self.started.lock().remove(&id) {
            route.closing.cancel();
        }
        let its_own = ListParams::default().labels(&format!("{RUN_LABEL}={id}"));
        ask(self.pods.delete_collection(&DeleteParams::default().grace_period(0), &its_own)).await?;
        Ok(())
    }

    async fn describe(&self, image: &str) -> anyhow::Result<BaseImage> {
        self.images.describe(image).await
    }

    async fn export(&self, image: &str, layer: usize, to: mpsc::Sender<Bytes>) -> anyhow::Result<()> {
        self.images.export(image, layer, to).await
    }

    async fn list(&self) -> anyhow::Result<Vec<SandboxId>> {
        let ours = ListParams::default().labels(&format!("{INSTALL_LABEL}={}", self.template.install));
        let pods = ask(self.pods.list_metadata(&ours)).await?.items;
        Ok(pods.into_iter().filter_map(|it| it.metadata.labels?.get(RUN_LABEL)?.parse().ok()).collect())
    }
}
