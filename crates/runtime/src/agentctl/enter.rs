//! The step between the worker and bubblewrap: join the cgroups, and drop the worker's files and privileges.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Context;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{close, geteuid, setsid};
use pg_agents_runtime::entry::{Entry, MERGED, NOBODY, STAGE};

use crate::overlay;

const NONE: Option<&str> = None;

pub fn run(entry: &str, program: &str, arguments: &[&str]) -> anyhow::Result<()> {
    let Entry { cgroups, staged, overlays } =
        serde_json::from_str(entry).context("enter is for the worker to run")?;
    // This leaves the worker's terminal, and makes a process group by which the sandbox can be killed.
    setsid()?;
    close_inherited_files()?;
    umask(Mode::from_bits_truncate(0o022));
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    for file in cgroups {
        fs::write(&file, "0").with_context(|| format!("could not join {}", file.display()))?;
    }

    let mut command = Command::new(program);
    if geteuid().is_root() {
        stage(&staged).context("could not make a mount namespace")?;
        for (lower, size_mb) in overlays {
            mount_over_staged(lower, size_mb).context("could not mount a volume")?;
        }
        // The standard library drops root's other groups too.
        command.uid(NOBODY).gid(NOBODY);
    }
    Err(command.args(arguments).exec()).with_context(|| format!("could not run {program}"))
}

/// Fails unless an overlay on this empty folder behaves as a sandbox needs.
pub fn try_overlay(folder: &str) -> anyhow::Result<()> {
    fs::create_dir(PathBuf::from(folder).join("old"))?;
    stage(&[folder.into()])?;
    mount_over_staged(0, 1)?;
    let [old, new] = ["old", "new"].map(|name| Entry::overlay_place(0).join(MERGED).join(name));
    fs::rename(old, new).context("it can't rename a folder")
}

fn mount_over_staged(index: usize, size_mb: u64) -> anyhow::Result<()> {
    overlay::mount_over(&Entry::staged_path(index), &Entry::overlay_place(index), size_mb)
}

/// Whatever started the worker may have left files open, and bubblewrap would pass them on.
fn close_inherited_files() -> anyhow::Result<()> {
    let listing = fs::read_dir("/proc/self/fd")?.flatten();
    let open: Vec<RawFd> = listing.filter_map(|file| file.file_name().to_str()?.parse().ok()).collect();
    for file in open.into_iter().filter(|file| *file > 2) {
        // The listing's own is closed already.
        let _ = close(file);
    }
    Ok(())
}

fn stage(folders: &[PathBuf]) -> anyhow::Result<()> {
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)?;
    // Opened first, since the stage may hide them.
    let folders = folders.iter().map(File::open).collect::<Result<Vec<_>, _>>()?;
    mount(Some("tmpfs"), STAGE, Some("tmpfs"), MsFlags::empty(), Some("mode=755"))?;
    for (index, folder) in folders.iter().enumerate() {
        let (source, place) = (format!("/proc/self/fd/{}", folder.as_raw_fd()), Entry::staged_path(index));
        fs::create_dir(&place)?;
        mount(Some(&*source), &place, NONE, MsFlags::MS_BIND, NONE)?;
    }
    Ok(())
}
