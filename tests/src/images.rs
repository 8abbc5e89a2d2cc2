//! Images of a test's own, for each back end.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use serde_json::{Value, json};
use tempfile::TempDir;
use uuid::Uuid;

use crate::docker::{containers_of, docker};
use crate::postgres::succeed;
use crate::{Postgres, Worker, WorkerOptions, kubernetes};

/// Where `make agent-image` put bubblewrap's default image.
pub(crate) static DEFAULT_IMAGE: LazyLock<PathBuf> = LazyLock::new(|| {
    succeed(Command::new(crate::checkout("scripts/import-image")).args(["--where", "pg-agents/agent"]))
        .trim()
        .into()
});

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    Docker,
    Bubblewrap,
    Kubernetes,
}

impl Backend {
    pub fn choose(self, worker: WorkerOptions) -> WorkerOptions {
        let worker = worker.flag("--sandbox", format!("{self:?}").to_lowercase());
        match self {
            Backend::Docker => worker,
            // The tests may run as a user who has no cgroup to give.
            Backend::Bubblewrap => worker.env("PG_AGENTS_ALLOW_UNENFORCED_LIMITS", true),
            Backend::Kubernetes => kubernetes::connect(worker),
        }
    }

    /// Whether a container or a pod of this agent's or server's is left, running or not.
    pub fn keeps_something_of(self, occupant: Uuid) -> bool {
        match self {
            Backend::Kubernetes => !kubernetes::pods_of(occupant).is_empty(),
            _ => !containers_of(occupant).is_empty(),
        }
    }

    pub fn worker(self, db: &Postgres) -> WorkerOptions {
        self.choose(Worker::on(db))
    }
}

/// Only its own back end has it. It is removed on drop.
pub struct Image {
    pub name: String,
    backend: Backend,
    folder: TempDir,
}

impl Image {
    fn new(backend: Backend) -> Image {
        let folder = TempDir::with_prefix("pg-agents-test-").expect("a temporary folder");
        Image { name: format!("pg-agents/custom:{}", Uuid::new_v4()), backend, folder }
    }

    /// The default image's files, with this `Entrypoint`, `Cmd`, one variable and one volume.
    pub fn derived(backend: Backend, entrypoint: Value, cmd: Value, variable: &str, volume: &str) -> Image {
        let image = Image::new(backend);
        let folder = image.folder.path();
        if backend != Backend::Bubblewrap {
            let steps = format!("ENV {variable}\nVOLUME {volume}\nENTRYPOINT {entrypoint}\nCMD {cmd}");
            fs::write(folder.join("Dockerfile"), format!("FROM pg-agents/agent\n{steps}")).expect("a file");
            docker(&["build", "--force-rm", "--tag", &image.name, &folder.to_string_lossy()]);
        } else {
            let folder = folder.join(image.name.replace('/', "+"));
            let config =
                json!({"Entrypoint": entrypoint, "Cmd": cmd, "Env": [variable], "Volumes": {volume: {}}});
            fs::create_dir(&folder).expect("a folder");
            fs::write(folder.join("config.json"), config.to_string()).expect("a file");
            symlink(DEFAULT_IMAGE.join("rootfs"), folder.join("rootfs")).expect("a link");
        }
        image.published()
    }

    /// It holds one empty file.
    pub fn bare(backend: Backend) -> Image {
        let image = Image::new(backend);
        let folder = image.folder.path();
        let archive = folder.join("root.tar").display().to_string();
        fs::write(folder.join("nothing"), "").expect("a file");
        succeed(Command::new("tar").args(["--create", "--file", &archive, "nothing"]).current_dir(folder));
        match backend {
            Backend::Docker | Backend::Kubernetes => docker(&["import", &archive, &image.name]),
            Backend::Bubblewrap => succeed(
                Command::new(crate::checkout("scripts/import-image"))
                    .args([&image.name, &archive])
                    .env("PG_AGENTS_IMAGES_DIR", folder),
            ),
        };
        image.published()
    }

    fn published(self) -> Image {
        if self.backend == Backend::Kubernetes {
            kubernetes::publish(&self.name, self.folder.path());
        }
        self
    }

    /// Gives each of the two the other's name.
    pub fn swap(&self, other: &Image) {
        let aside = Image::new(self.backend);
        for (from, to) in [(self, &aside), (other, self), (&aside, other)] {
            let path = |image: &Image| image.folder().join(image.name.replace('/', "+"));
            match self.backend {
                Backend::Bubblewrap => fs::rename(path(from), path(to)).expect("an image's folder"),
                _ => _ = docker(&["tag", &from.name, &to.name]),
            }
        }
    }

    /// The worker's `--images-dir`.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        if self.backend != Backend::Bubblewrap {
            let _ = Command::new("docker").args(["rmi", "--force", &self.name]).output();
        }
    }
}
