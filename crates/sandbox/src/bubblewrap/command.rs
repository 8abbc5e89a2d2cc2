//! How a bubblewrap sandbox is locked down. Bubblewrap itself never runs as root.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use runtime::entry::{ENTER, Entry, MERGED, NOBODY, UPPER};
use runtime::link::WORKSPACE;
use tokio::process::Command;

use super::cgroup::Cgroup;
use super::image::Image;
use crate::blueprint::{Overlay, Shape};
use crate::folder::LinkFolder;
use crate::spec::{MOUNT_POINT, SHARED_MEMORY_MB, UPPER_LAYERS, upper_layer_path};

#[rustfmt::skip]
const ISOLATION: [&str; 15] = [
    "--unshare-user", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup",
    "--disable-userns", "--cap-drop", "ALL", "--as-pid-1", "--die-with-parent",
    "--hostname", "sandbox", "--chdir", "/",
];
/// The image's own folders of these names are left out.
const OURS: [&str; 7] = ["/proc", "/dev", "/sys", "/tmp", WORKSPACE, MOUNT_POINT, UPPER_LAYERS];
/// The kernel's keys belong to a user of the host, and no namespace hides them.
const KEY_LIST: &str = "/proc/keys";
const MAX_SCRATCH_MB: u64 = 1 << 40;

pub struct Programs {
    pub agentctl: PathBuf,
    pub bwrap: PathBuf,
}

impl Programs {
    pub fn find(agentctl: PathBuf) -> anyhow::Result<Programs> {
        let path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin".into());
        let mut candidates = std::env::split_paths(&path).map(|folder| folder.join("bwrap"));
        let bwrap = candidates.find(|file| file.is_absolute() && file.is_file());
        let bwrap =
            bwrap.context("there is no bwrap on the worker's PATH; install bubblewrap 0.8 or later")?;
        Ok(Programs { agentctl, bwrap })
    }
}

pub struct Layout {
    entry: Entry,
    arguments: Vec<OsString>,
}

impl Layout {
    /// Namespaces, `/proc`, `/dev`, the scratch folders, and the link's folder at `MOUNT_POINT`.
    pub fn new(link: &Path, disk_mb: u64) -> Layout {
        let mut layout = Layout { entry: Entry::default(), arguments: ISOLATION.map(Into::into).into() };
        let nobody = NOBODY.to_string();
        layout.add(["--uid", &nobody, "--gid", &nobody, "--proc", "/proc", "--dev", "/dev"]);
        if Path::new(KEY_LIST).exists() {
            layout.add(["--dev-bind", "/dev/null", KEY_LIST]);
        }
        layout.scratch("/dev/shm", SHARED_MEMORY_MB);
        layout.scratch("/tmp", disk_mb);
        layout.scratch(WORKSPACE, disk_mb);
        layout.bind(link, Path::new(MOUNT_POINT));
        layout
    }

    /// Mounts the image's top-level entries one by one, so that it needs no mount points of its own. Returns a
    /// version of the image, which changes if these mounts would, or if anything that they name has been replaced.
    pub fn add_image(&mut self, image: &Image, shape: &Shape) -> std::io::Result<String> {
        let mount_points = &Vec::from_iter(shape.mount_points.iter().map(String::as_str));
        let (source, disk_mb, first) = (self.source_path(&image.root), shape.disk_mb, self.arguments.len());
        let mut stamps = Vec::new();
        let is_ours = |path: &Path| OURS.iter().chain(mount_points).any(|ours| path.starts_with(ours));
        let mut folders = vec![PathBuf::new()];
        while let Some(folder) = folders.pop() {
            let metadata = fs::metadata(image.root.join(&folder))?;
            stamps.push((metadata.dev(), metadata.ino(), metadata.ctime(), metadata.ctime_nsec()));
            for entry in fs::read_dir(image.root.join(&folder))? {
                let entry = entry?;
                let (relative, kind) = (folder.join(entry.file_name()), entry.file_type()?);
                let inside = Path::new("/").join(&relative);
                if is_ours(&inside) {
                    continue;
                }
                // A parent of a volume's mount point is mounted entry by entry too. A file at that path is left out.
                if mount_points.iter().any(|point| Path::new(point).starts_with(&inside)) {
                    folders.extend(kind.is_dir().then_some(relative));
                    continue;
                }
                // A folder costs less than a mount.
                if kind.is_dir() && fs::read_dir(entry.path()).is_ok_and(|mut all| all.next().is_none()) {
                    self.add([Path::new("--dir"), &inside]);
                    continue;
                }
                // A link must be followed inside the sandbox, never on the host.
                let (option, from) = match kind {
                    kind if kind.is_symlink() => ("--symlink", fs::read_link(entry.path())?),
                    kind if kind.is_dir() || kind.is_file() => ("--ro-bind", source.join(relative)),
                    _ => continue,
                };
                self.add([option.as_ref(), from.as_os_str(), inside.as_os_str()]);
            }
        }
        for volume in image.config.volumes().map(|volume| volume.trim_matches('/')) {
            let (outside, inside) = (image.root.join(volume), format!("/{volume}"));
            let can_mount = match outside.canonicalize() {
                Ok(real) => real == outside && real != image.root && real.is_dir(),
                Err(_) => !volume.contains('/') && !outside.is_symlink(),
            };
            if can_mount && !is_ours(Path::new(&inside)) {
                self.scratch(&inside, disk_mb);
            }
        }
        mount_points.iter().for_each(|point| self.scratch(point, disk_mb));
        let config = serde_json::to_string(&image.config)?;
        Ok(format!("{:?}", (&image.id, config, stamps, &self.arguments[first..])))
    }

    /// The sandbox sees the merged folder and its own upper layer, never the lower one.
    pub fn add_overlays(&mut self, overlays: &[Overlay], disk_mb: u64) {
        for (index, Overlay { path, lower }) in overlays.iter().enumerate() {
            let staged = self.entry.staged.len();
            self.entry.staged.push(lower.clone());
            self.entry.overlays.push((staged, disk_mb.clamp(1, MAX_SCRATCH_MB)));
            self.add([Path::new("--bind"), &Entry::overlay_place(staged).join(MERGED), Path::new(path)]);
            self.add([
                Path::new("--ro-bind"),
                &Entry::overlay_place(staged).join(UPPER),
                Path::new(&upper_layer_path(index)),
            ]);
        }
    }

    /// `agentctl` reads its counters there, and language runtimes their limits.
    pub fn add_cgroup(&mut self, cgroup: &Cgroup) {
        for part in cgroup.parts() {
            self.entry.cgroups.push(part.members_file());
            self.bind(&part.folder, &part.inside());
        }
    }

    /// `agentctl enter` execs `bwrap`, which runs `agentctl SUBCOMMAND` as PID 1.
    pub fn command(mut self, programs: &Programs, subcommand: &str) -> anyhow::Result<Command> {
        let agentctl = format!("{MOUNT_POINT}/{}", LinkFolder::AGENTCTL);
        self.add(["--remount-ro", "/dev", "--remount-ro", "/", "--", &agentctl, subcommand]);
        let mut command = Command::new(&programs.agentctl);
        command.arg(ENTER).arg(serde_json::to_string(&self.entry)?).arg(&programs.bwrap);
        command.args(self.arguments).env_clear().current_dir("/");
        Ok(command)
    }

    fn add(&mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) {
        self.arguments.extend(arguments.into_iter().map(|argument| argument.as_ref().to_owned()));
    }

    fn scratch(&mut self, inside: &str, size_mb: u64) {
        let bytes = (size_mb.clamp(1, MAX_SCRATCH_MB) << 20).to_string();
        let mode = if inside == WORKSPACE { "0755" } else { "1777" };
        self.add(["--perms", mode, "--size", &bytes, "--tmpfs", inside]);
    }

    fn bind(&mut self, folder: &Path, inside: &Path) {
        let source = self.source_path(folder);
        self.add([Path::new("--ro-bind"), &source, inside]);
    }

    /// The path by which bubblewrap can reach a folder of the worker's.
    fn source_path(&mut self, folder: &Path) -> PathBuf {
        if !nix::unistd::geteuid().is_root() {
            return folder.to_owned();
        }
        self.entry.staged.push(folder.to_owned());
        Entry::staged_path(self.entry.staged.len() - 1)
    }
}
