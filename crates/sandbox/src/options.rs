//! The worker's settings for sandboxes, and the choice of a back end.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use outbound::{Hosts, Secrets};

use crate::backend::Backend;
use crate::bubblewrap::{Bubblewrap, Pulled};
use crate::cluster::Cluster;
use crate::docker::Docker;
use crate::folder::LinkFolders;
use crate::kubernetes::{self, Kubernetes};
use crate::registry::Sources;
use crate::spares::SpareLimits;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Choice {
    Auto,
    Docker,
    Bubblewrap,
    Kubernetes,
}

pub struct Options {
    pub backend: Choice,
    pub state_dir: PathBuf,
    /// The Docker volume that is mounted at `STATE_DIR/link`, when the worker is itself in a container.
    pub link_volume: Option<String>,
    pub agentctl: Option<PathBuf>,
    /// Where bubblewrap's images are, if not in the usual places.
    pub images_dir: Option<PathBuf>,
    /// Identifies the database, since the sandboxes of several may share a machine.
    pub install: String,
    pub sessions: pg::Target,
    pub store: store::Store,
    pub max_workspace_bytes: u64,
    pub volume_cache_bytes: u64,
    pub allows_unenforced_limits: bool,
    pub spares: SpareLimits,
    pub lease: Duration,
    /// What the operator lets sandboxes reach.
    pub hosts: Hosts,
    pub secrets: Arc<Secrets>,
    pub sources: Arc<Sources>,
    pub kubernetes: kubernetes::Settings,
    pub cluster: Arc<Cluster>,
}

impl Options {
    pub(crate) async fn open_backend(
        &self,
        agentctl: &Path,
        folders: &LinkFolders,
    ) -> anyhow::Result<Arc<dyn Backend>> {
        let (sources, allows_unenforced) = (self.sources.clone(), self.allows_unenforced_limits);
        let docker = async {
            let docker = Docker::new(
                agentctl.into(),
                folders.clone(),
                self.link_volume.clone(),
                sources.clone(),
                allows_unenforced,
            )
            .await?;
            if self.backend == Choice::Auto {
                docker.try_container(&[]).await?;
            }
            tracing::info!("sandboxes run in Docker");
            anyhow::Ok(docker)
        };
        let bubblewrap = async {
            let (images, pulled) =
                (self.images_dir.clone(), Pulled::new(self.state_dir.join("images"), sources.clone()));
            let bubblewrap =
                Bubblewrap::new(images, pulled, agentctl.into(), folders, allows_unenforced).await;
            bubblewrap.inspect(|_| tracing::info!("sandboxes run in bubblewrap"))
        };
        Ok(match self.backend {
            Choice::Docker => Arc::new(docker.await?),
            Choice::Bubblewrap => Arc::new(bubblewrap.await?),
            Choice::Kubernetes => {
                let Options { kubernetes, cluster, install, lease, .. } = self;
                let (settings, sources) = (kubernetes.clone(), sources.clone());
                let pods = Kubernetes::new(settings, cluster, install, sources, *lease, allows_unenforced);
                Arc::new(pods.await?)
            }
            Choice::Auto => match docker.await {
                Ok(docker) => Arc::new(docker),
                Err(no_docker) => {
                    let neither = |error| anyhow!("{no_docker:#}. Nor can it use bubblewrap: {error:#}");
                    let bubblewrap = bubblewrap.await.map_err(neither)?;
                    tracing::info!("Docker was not chosen, since {no_docker:#}");
                    Arc::new(bubblewrap)
                }
            },
        })
    }
}
