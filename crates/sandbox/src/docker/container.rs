//! How a container is locked down.

use std::collections::HashMap;

use bollard::models::{
    ContainerCreateBody, HealthConfig, HostConfig, HostConfigLogConfig, Mount, MountType, MountVolumeOptions,
};
use runtime::entry::{MERGED, NOBODY, UPPER};
use runtime::link::{ADDRESS_VARIABLE, KEY_VARIABLE, WORKSPACE};

use super::image::Image;
use crate::blueprint::Blueprint;
use crate::folder::LinkFolder;
use crate::host_overlays;
use crate::spec::{
    AGENT_LABEL, INSTALL_LABEL, Limits, MAX_PROCESSES, MOUNT_POINT, RUN_LABEL, SHARED_MEMORY_MB,
    upper_layer_path,
};

/// What all of one worker's containers have in common.
#[derive(Clone)]
pub struct Template {
    pub install: String,
    pub link_volume: Option<String>,
    pub is_podman: bool,
    /// Docker refuses a container more CPUs than it has, and in a virtual machine it has fewer than the worker.
    pub cores: f64,
}

/// The sandbox sees the merged folder and its own upper layer, never the lower one.
fn overlay_mounts(blueprint: &Blueprint<'_>, folder: &LinkFolder) -> Vec<Mount> {
    let mut mounts = Vec::new();
    for (index, overlay) in blueprint.overlays.iter().enumerate() {
        let place = host_overlays::place_of(&folder.path, index);
        mounts.extend([(MERGED, overlay.path.clone()), (UPPER, upper_layer_path(index))].map(
            |(name, target)| Mount {
                typ: Some(MountType::BIND),
                source: Some(place.join(name).display().to_string()),
                target: Some(target),
                read_only: Some(name == UPPER),
                ..Default::default()
            },
        ));
    }
    mounts
}

impl Template {
    pub fn body(&self, blueprint: &Blueprint<'_>, image: &Image, folder: &LinkFolder) -> ContainerCreateBody {
        let (mount, inside) = self.link_mount(folder);
        let Limits { memory_bytes, cpus } = blueprint.shape.limits();
        let labels = [(RUN_LABEL, blueprint.id.to_string()), (INSTALL_LABEL, self.install.clone())];
        let labels = labels.into_iter().chain(blueprint.agent.map(|agent| (AGENT_LABEL, agent.to_string())));
        ContainerCreateBody {
            image: Some(image.id.clone()),
            entrypoint: Some(vec![format!("{inside}/{}", LinkFolder::AGENTCTL)]),
            cmd: Some(vec![blueprint.subcommand().to_owned()]),
            // The program's own variables come over the link, so that `docker inspect` does not show them.
            env: Some(vec![
                format!("{ADDRESS_VARIABLE}={inside}/{}", folder.socket_name),
                format!("{KEY_VARIABLE}={}", folder.key.expose()),
            ]),
            user: Some(format!("{NOBODY}:{NOBODY}")),
            working_dir: Some(WORKSPACE.to_owned()),
            labels: Some(labels.map(|(name, value)| (name.to_owned(), value)).collect()),
            healthcheck: Some(HealthConfig { test: Some(vec!["NONE".to_owned()]), ..Default::default() }),
            host_config: Some(HostConfig {
                network_mode: Some("none".to_owned()),
                cap_drop: Some(vec!["ALL".to_owned()]),
                // SELinux lets no labelled container connect to a socket of the host, whatever the socket file's label.
                security_opt: Some(vec!["no-new-privileges".to_owned(), "label=disable".to_owned()]),
                readonly_rootfs: Some(true),
                init: Some(false),
                ipc_mode: Some("private".to_owned()),
                shm_size: Some(SHARED_MEMORY_MB.cast_signed() << 20),
                pids_limit: Some(MAX_PROCESSES.into()),
                memory: Some(memory_bytes),
                memory_swap: Some(memory_bytes),
                nano_cpus: Some((cpus.min(self.cores) * 1e9) as i64),
                log_config: Some(HostConfigLogConfig { typ: Some("none".to_owned()), config: None }),
                mounts: Some([vec![mount], overlay_mounts(blueprint, folder)].concat()),
                tmpfs: Some(self.tmpfs(blueprint, image)),
                ..Default::default()
            }),
            ..Default::default()
        }
    }

    fn tmpfs(
        &self,
        Blueprint { shape, overlays, .. }: &Blueprint<'_>,
        image: &Image,
    ) -> HashMap<String, String> {
        // Podman refuses `uid` and `gid`, and by default copies the image's files into a tmpfs.
        let owner =
            if self.is_podman { "U,notmpcopyup".into() } else { format!("uid={NOBODY},gid={NOBODY}") };
        // A size of 0 would mean no limit.
        let options = format!("rw,exec,nosuid,nodev,size={}m,{owner}", shape.disk_mb.max(1));
        // On a read-only root, Podman would mount these writable and with no limit.
        let read_only = ["/run", "/var/tmp"].into_iter().filter(|_| self.is_podman);
        let scratch = shape.scratch_folders(&image.config).into_iter();
        let scratch = scratch
            .filter(|folder| overlays.iter().all(|it| it.path != *folder))
            .map(|folder| (folder, options.clone()));
        read_only.map(|folder| (folder.to_owned(), "ro".to_owned())).chain(scratch).collect()
    }

    /// Also returns the path of the link folder inside the container.
    fn link_mount(&self, folder: &LinkFolder) -> (Mount, String) {
        let mount =
            Mount { target: Some(MOUNT_POINT.to_owned()), read_only: Some(true), ..Default::default() };
        match &self.link_volume {
            // Older Dockers can't mount a part of a volume.
            Some(volume) => {
                let volume_options = Some(MountVolumeOptions { no_copy: Some(true), ..Default::default() });
                let mount = Mount {
                    typ: Some(MountType::VOLUME),
                    source: Some(volume.clone()),
                    volume_options,
                    ..mount
                };
                (mount, format!("{MOUNT_POINT}/{}", folder.id))
            }
            None => {
                let source = Some(folder.path.display().to_string());
                (Mount { typ: Some(MountType::BIND), source, ..mount }, MOUNT_POINT.to_owned())
            }
        }
    }
}
