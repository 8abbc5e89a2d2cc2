//! The bubblewrap back end, which needs no daemon and no root.

mod cgroup;
mod command;
mod hierarchy;
mod image;
mod process;
mod pulled;
mod trial;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use async_trait::async_trait;
use base::ids::{AgentId, RunId};
use bytes::Bytes;
use cgroup::{Cgroup, Cgroups};
use command::{Layout, Programs};
use hierarchy::Controller;
use image::{Image, Images};
use parking_lot::Mutex;
use process::Process;
pub use pulled::Pulled;
use runtime::link::{ADDRESS_VARIABLE, Confinement, KEY_VARIABLE};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::backend::{Backend, BaseImage, Started, Termination};
use crate::blueprint::{Blueprint, SandboxId, Shape};
use crate::folder::{LinkFolder, LinkFolders};
use crate::orphans::Hold;
use crate::spec::{MAX_PROCESSES, MOUNT_POINT};

/// `agentctl` exits when its link closes. Letting it do so leaves no process for the host's init to reap.
const GRACE: Duration = Duration::from_millis(250);
const REMOVED: &str = "it has been removed";

pub struct Bubblewrap {
    programs: Programs,
    images: Images,
    pulled: Arc<Pulled>,
    /// With only the controllers that work.
    cgroups: Cgroups,
    running: Mutex<HashMap<SandboxId, Running>>,
}

struct Running {
    process: Process,
    /// A cgroup can't be renamed, so that of a spare keeps the spare's id.
    cgroup: Cgroup,
    _hold: Hold,
}

impl Bubblewrap {
    pub async fn new(
        images_dir: Option<PathBuf>,
        pulled: Pulled,
        agentctl: PathBuf,
        folders: &LinkFolders,
        allows_unenforced: bool,
    ) -> anyhow::Result<Bubblewrap> {
        let (images, programs) = (Images::find(images_dir)?, Programs::find(agentctl)?);
        let cgroups = trial::run(&programs, folders, allows_unenforced).await?;
        Ok(Bubblewrap { programs, images, pulled: Arc::new(pulled), cgroups, running: Mutex::default() })
    }

    async fn image(&self, name: &str) -> anyhow::Result<Image> {
        let folder = match self.pulled.find(name).await? {
            Some(folder) => folder,
            None => self.images.locate(name)?,
        };
        Image::read(&folder).with_context(|| format!("the image {name} can't be used; import it again"))
    }

    /// The mounts that depend only on the shape, and the image's version.
    fn lay_out(link: &Path, image: &Image, shape: &Shape) -> anyhow::Result<(Layout, String)> {
        let mut layout = Layout::new(link, shape.disk_mb);
        let version =
            layout.add_image(image, shape).with_context(|| format!("could not read {}", shape.image))?;
        Ok((layout, version))
    }
}

#[async_trait]
impl Backend for Bubblewrap {
    /// In any other user's overlay, renaming a folder fails.
    fn mounts_overlays(&self) -> bool {
        nix::unistd::geteuid().is_root()
    }

    async fn start(
        &self,
        blueprint: &Blueprint<'_>,
        link: &LinkFolder,
        stop: &CancellationToken,
    ) -> anyhow::Result<Started> {
        let Blueprint { id, shape, overlays, .. } = *blueprint;
        let image = stop.run_until_cancelled(self.image(&shape.image)).await.context("stopped")??;
        let (cgroup, limits) = (self.cgroups.of(id), shape.limits());
        cgroup.make(limits)?;
        let _hold = cgroup.hold(id)?;

        let (mut layout, version) = Bubblewrap::lay_out(&link.path, &image, shape)?;
        layout.add_overlays(overlays, shape.disk_mb);
        layout.add_cgroup(&cgroup);
        let mut command = layout.command(&self.programs, blueprint.subcommand())?;
        // Not as arguments, which any user of the host can read.
        command.env(ADDRESS_VARIABLE, format!("{MOUNT_POINT}/{}", link.socket_name));
        command.env(KEY_VARIABLE, link.key.expose());
        let process = Process::start(command, cgroup.clone())?;
        self.running.lock().insert(id, Running { process, cgroup, _hold });

        let confinement = Confinement {
            processes: (!self.cgroups.has(Controller::Pids)).then_some(MAX_PROCESSES.into()),
            memory_bytes: (!self.cgroups.has(Controller::Memory))
                .then_some(limits.memory_bytes.cast_unsigned()),
            ..Default::default()
        };
        // The image's variables go over the link, since one such as LD_PRELOAD must not reach bubblewrap.
        let (command, env) = (image.config.command(), image.config.variables());
        Ok(Started { command, env, confinement, image_id: image.id, image_version: Some(version) })
    }

    async fn image_version(&self, shape: &Shape) -> anyhow::Result<String> {
        Ok(Bubblewrap::lay_out(Path::new(""), &self.image(&shape.image).await?, shape)?.1)
    }

    async fn assign(&self, spare: SandboxId, run: RunId, _: AgentId) -> anyhow::Result<()> {
        let mut running = self.running.lock();
        let sandbox = running.remove(&spare).context(REMOVED)?;
        running.insert(SandboxId::Run(run), sandbox);
        Ok(())
    }

    async fn termination(&self, run: RunId) -> anyhow::Result<Option<Termination>> {
        Ok(self.running.lock().get(&SandboxId::Run(run)).context(REMOVED)?.process.termination())
    }

    async fn stop(&self, id: SandboxId) -> anyhow::Result<()> {
        let running = self.running.lock().get(&id).map(|it| (it.process.clone(), it.cgroup.clone()));
        let Some((process, cgroup)) = running else { return self.cgroups.of(id).remove().await };
        process.end(GRACE).await?;
        self.running.lock().remove(&id);
        cgroup.remove().await
    }

    async fn describe(&self, name: &str) -> anyhow::Result<BaseImage> {
        self.image(name).await.map(|image| BaseImage { id: image.id, config: image.config, layers: 1 })
    }

    async fn export(&self, name: &str, _: usize, to: mpsc::Sender<Bytes>) -> anyhow::Result<()> {
        let image = self.image(name).await?;
        Ok(tokio::task::spawn_blocking(move || image.export(to)).await??)
    }

    async fn list(&self) -> anyhow::Result<Vec<SandboxId>> {
        let mut listed = self.cgroups.list();
        listed.extend(self.running.lock().keys().filter(|id| matches!(id, SandboxId::Run(_))));
        Ok(listed)
    }
}
