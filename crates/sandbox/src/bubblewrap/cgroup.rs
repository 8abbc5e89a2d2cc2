//! A sandbox's cgroup: one folder under version 2, and one for each controller under version 1.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use backon::{ConstantBuilder, Retryable};
use base::ids::RunId;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::hierarchy::{Controller, Hierarchy};
use crate::blueprint::SandboxId;
use crate::orphans::{self, Hold};
use crate::spec::{Limits, MAX_PROCESSES};

const CPU_PERIOD_MICROSECONDS: f64 = 100_000.0;
const REMOVE_BACKOFF: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(5)).with_max_times(2000);

/// Where this install's cgroups go.
#[derive(Clone)]
pub struct Cgroups {
    prefix: String,
    parents: Vec<(Controller, Hierarchy)>,
}

#[derive(Clone)]
pub struct Cgroup(Vec<Part>);

#[derive(Clone)]
pub struct Part {
    pub folder: PathBuf,
    controllers: Vec<Controller>,
    is_v2: bool,
}

impl Cgroups {
    /// Every place where they could be, whether or not the worker may write there.
    pub fn find(install: &str) -> Cgroups {
        let parents = Controller::ALL.into_iter().filter_map(|it| Some((it, Hierarchy::of(it)?))).collect();
        let digest = runtime::workspace::hash(install.as_bytes());
        Cgroups { prefix: format!("pg_agents-{digest:.12}-"), parents }
    }

    /// A trial sandbox has no run, so under our own prefix other workers would remove it as an orphan.
    pub fn for_trials(&self) -> Cgroups {
        Cgroups { prefix: "pg_agents-trial-".to_owned(), parents: self.parents.clone() }
    }

    /// Keeps the controllers that work when tried, and says why each other does not.
    pub fn usable(&self, limits: Limits) -> (Cgroups, Vec<(Controller, anyhow::Error)>) {
        let with = |parents| Cgroups { prefix: self.prefix.clone(), parents };
        let (mut parents, mut missing) = (Vec::new(), Vec::new());
        for controller in Controller::ALL {
            let try_it = || {
                let parent =
                    self.parents.iter().find(|(it, _)| *it == controller).context("it is not mounted")?;
                parent.1.enable(controller)?;
                let trial =
                    with(vec![parent.clone()]).for_trials().of(SandboxId::Run(RunId(uuid::Uuid::new_v4())));
                let made = trial.make(limits);
                trial.0.iter().for_each(|part| drop(fs::remove_dir(&part.folder)));
                made.map(|()| parent.clone())
            };
            match try_it() {
                Ok(parent) => parents.push(parent),
                Err(error) => missing.push((controller, error)),
            }
        }
        (with(parents), missing)
    }

    pub fn has(&self, controller: Controller) -> bool {
        self.parents.iter().any(|(it, _)| *it == controller)
    }

    pub fn of(&self, id: SandboxId) -> Cgroup {
        let mut parts: Vec<Part> = Vec::new();
        for (controller, Hierarchy { folder, is_v2 }) in &self.parents {
            let folder = folder.join(format!("{}{id}", self.prefix));
            match parts.iter_mut().find(|part| part.folder == folder) {
                Some(part) => part.controllers.push(*controller),
                None => parts.push(Part { folder, controllers: vec![*controller], is_v2: *is_v2 }),
            }
        }
        Cgroup(parts)
    }

    pub fn list(&self) -> Vec<SandboxId> {
        let entries =
            self.parents.iter().flat_map(|(_, parent)| fs::read_dir(&parent.folder)).flatten().flatten();
        let listed = |entry: fs::DirEntry| {
            let (name, folder) = (entry.file_name(), entry.path());
            let name = name.to_str()?.strip_prefix(&self.prefix)?;
            // A spare's is made before it is held.
            let may_be_orphan = matches!(name.parse(), Ok(SandboxId::Run(_))) || orphans::is_old(&folder);
            may_be_orphan.then(|| orphans::unless_held(name, &folder))?
        };
        entries.filter_map(listed).collect()
    }
}

impl Cgroup {
    pub fn parts(&self) -> &[Part] {
        &self.0
    }

    pub fn make(&self, limits: Limits) -> anyhow::Result<()> {
        for part in &self.0 {
            let make = || {
                fs::create_dir(&part.folder)?;
                fs::set_permissions(&part.folder, Permissions::from_mode(0o755))?;
                part.controllers.iter().try_for_each(|controller| part.limit(*controller, limits))
            };
            make().context("could not make a cgroup")?;
        }
        Ok(())
    }

    pub fn hold(&self, id: SandboxId) -> io::Result<Hold> {
        Hold::take(id, self.0.iter().map(|part| &part.folder))
    }

    pub fn ran_out_of_memory(&self) -> bool {
        let files = self
            .0
            .iter()
            .flat_map(|it| ["memory.events", "memory.oom_control"].map(|name| it.folder.join(name)));
        let counters: String = files.flat_map(fs::read_to_string).collect();
        counters.lines().any(|line| line.strip_prefix("oom_kill ").is_some_and(|count| count != "0"))
    }

    /// Kills whatever is still in it.
    pub async fn remove(&self) -> anyhow::Result<()> {
        for Part { folder, .. } in &self.0 {
            let remove = || async {
                fs::remove_dir(folder).or_else(|error| if folder.exists() { Err(error) } else { Ok(()) })
            };
            let kill_members = |_: &io::Error, _| {
                let members = fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
                // A process of another PID namespace is listed as 0.
                for pid in members.lines().flat_map(str::parse).filter(|pid| *pid > 0) {
                    let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
                }
            };
            let is_busy = |error: &io::Error| error.kind() == ErrorKind::ResourceBusy;
            let removed = remove.retry(REMOVE_BACKOFF).when(is_busy).notify(kill_members).await;
            removed.with_context(|| format!("could not remove {}", folder.display()))?;
        }
        Ok(())
    }
}

impl Part {
    /// The file by which a process joins. `tasks` moves one thread, which is some milliseconds faster.
    pub fn members_file(&self) -> PathBuf {
        self.folder.join(if self.is_v2 { "cgroup.procs" } else { "tasks" })
    }

    /// Its path in the sandbox, which is the usual one in a container.
    pub fn inside(&self) -> PathBuf {
        let name = self.controllers.first().filter(|_| !self.is_v2).map_or("", |it| it.name());
        Path::new("/sys/fs/cgroup").join(name)
    }

    fn limit(&self, controller: Controller, limits: Limits) -> io::Result<()> {
        let set = |file, value: &dyn ToString| fs::write(self.folder.join(file), value.to_string());
        // A kernel that does not count swap has no files for it.
        let set_swap = |file, value| if self.folder.join(file).exists() { set(file, value) } else { Ok(()) };
        let quota = (limits.cpus * CPU_PERIOD_MICROSECONDS).round();
        match (controller, self.is_v2) {
            (Controller::Pids, _) => set("pids.max", &MAX_PROCESSES),
            (Controller::Cpu, true) => set("cpu.max", &format!("{quota} {CPU_PERIOD_MICROSECONDS}")),
            (Controller::Cpu, false) => set("cpu.cfs_quota_us", &quota),
            (Controller::Memory, true) => {
                set("memory.max", &limits.memory_bytes)?;
                set_swap("memory.swap.max", &0)
            }
            (Controller::Memory, false) => {
                set("memory.limit_in_bytes", &limits.memory_bytes)?;
                set_swap("memory.memsw.limit_in_bytes", &limits.memory_bytes)?;
                // This is inherited, and with the killer off a program that is past its limit would hang.
                set("memory.oom_control", &0)
            }
        }
    }
}
