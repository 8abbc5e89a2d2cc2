//! Tests, at the worker's start, that bubblewrap runs on this machine, and finds which limits it can enforce.

use std::time::Duration;

use anyhow::{Context, ensure};
use base::ids::RunId;

use super::cgroup::Cgroups;
use super::command::{Layout, Programs};
use super::hierarchy::Controller;
use super::process::Process;
use crate::backend::{Termination, refuse_unenforced};
use crate::blueprint::SandboxId;
use crate::folder::LinkFolders;
use crate::spec::Limits;

const TIMEOUT: Duration = Duration::from_secs(20);
const LIMITS: Limits = Limits { memory_bytes: 64 << 20, cpus: 0.5 };

/// Runs `agentctl help` in a sandbox that has no image. Returns the cgroups that work.
pub async fn run(
    programs: &Programs,
    folders: &LinkFolders,
    allows_unenforced: bool,
) -> anyhow::Result<Cgroups> {
    let (cgroups, missing) = Cgroups::find(&folders.install).usable(LIMITS);
    let id = SandboxId::Run(RunId(uuid::Uuid::new_v4()));
    let cgroup = cgroups.for_trials().of(id);
    let sandbox = async {
        let made = folders.for_trials().make(id, &programs.agentctl);
        let mut layout = Layout::new(&made.context("could not write to --state-dir")?.0.path, 1);
        cgroup.make(LIMITS)?;
        layout.add_cgroup(&cgroup);
        Process::start(layout.command(programs, "help")?, cgroup.clone())?.end(TIMEOUT).await
    };
    let ended = sandbox.await;
    let removed = cgroup.remove().await.and(folders.remove(id).map_err(Into::into));
    let Termination { code, message, .. } = ended?;
    ensure!(
        code == 0,
        "{} does not start here (exit code {code}: {message}). It needs version 0.8 or later, and user namespaces, \
         which most containers deny. On Ubuntu 24.04 and later, AppArmor denies them too: use the package's \
         /usr/bin/bwrap, and load an AppArmor profile that gives it `userns`, as in docs/sandboxes.md",
        programs.bwrap.display()
    );
    removed?;

    for (controller, reason) in missing {
        let consequence = match controller {
            Controller::Memory => "memory_mb is enforced for each process's heap, not for a whole sandbox",
            Controller::Cpu => "cpus is not enforced",
            Controller::Pids if counts_processes_by_namespace() => continue,
            Controller::Pids => "the limit on processes counts all those of the sandboxes' user together",
        };
        let problem = format!(
            "in bubblewrap, {consequence}, because it has no {} cgroup ({reason:#}); run the worker alone in a \
             systemd unit with Delegate=yes",
            controller.name()
        );
        // A busy sandbox only slows the others down.
        refuse_unenforced(&problem, allows_unenforced || controller == Controller::Cpu)?;
    }
    Ok(cgroups)
}

/// From Linux 5.14, RLIMIT_NPROC is as good as a cgroup.
fn counts_processes_by_namespace() -> bool {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    release.split('.').map_while(|number| number.parse::<u32>().ok()).take(2).ge([5, 14])
}
