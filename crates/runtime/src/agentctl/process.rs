//! Running one program at a time, as PID 1: when it ends, so does everything else in the sandbox.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Context, bail, ensure};
use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use pg_agents_runtime::excerpt::Excerpt;
use pg_agents_runtime::link::credentials::{Credential, GIT_VARIABLE, git_settings};
use pg_agents_runtime::link::{ADDRESS_VARIABLE, KEY_VARIABLE, Report};
use tokio::io::{AsyncWrite, BufReader};
use tokio::net::unix::pipe;
use tokio::signal::unix::{self, SignalKind};

/// The subcommand through which each program is started.
pub const BECOME: &str = "become";
const PIPE_BYTES: usize = 64 << 10;
/// Stands for any real-time signal, which nix cannot name.
const REAL_TIME_SIGNAL: i32 = 34;
const MIN_SECRET_BYTES: usize = 8;

/// The lines of the programs' environment variables. Only the worker knows which of them are secrets.
static POSSIBLE_SECRETS: OnceLock<Vec<String>> = OnceLock::new();

/// For text that goes to the worker, which would not recognize and redact a part of a secret.
pub fn excerpt(bytes: usize) -> Excerpt {
    Excerpt::never_splitting(bytes, POSSIBLE_SECRETS.get().map(Vec::as_slice).unwrap_or_default())
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    Exited(i32),
    Killed(i32),
    /// The kernel killed it, or killed a child and it exited with 137, as a shell does.
    OutOfMemory,
    TimedOut,
}

impl From<End> for Report {
    fn from(end: End) -> Report {
        let code = match end {
            End::Exited(code) => code,
            End::Killed(signal) => 128 + signal,
            End::OutOfMemory | End::TimedOut => 137,
        };
        Report::Exited { code, is_out_of_memory: end == End::OutOfMemory }
    }
}

pub struct Launcher {
    env: BTreeMap<String, String>,
    /// Those that git is set up for.
    pub credentials: Vec<Credential>,
    child_signals: unix::Signal,
}

pub struct Running {
    pid: Pid,
    stdout: pipe::Receiver,
    stderr: pipe::Receiver,
    earlier_oom_kills: u64,
}

impl Launcher {
    pub fn new(env: BTreeMap<String, String>) -> anyhow::Result<Launcher> {
        // Anywhere else, killing "everything else" would mean all of the user's processes.
        ensure!(std::process::id() == 1, "agentctl must be PID 1 of its sandbox");
        let lines = env
            .values()
            .flat_map(|value| value.lines())
            .map(str::trim)
            .filter(|it| it.len() >= MIN_SECRET_BYTES);
        POSSIBLE_SECRETS.get_or_init(|| lines.map(str::to_owned).collect());
        Ok(Launcher { env, credentials: Vec::new(), child_signals: unix::signal(SignalKind::child())? })
    }

    pub fn start(&self, command: &[String], folder: &Path) -> anyhow::Result<Running> {
        self.start_reading(command, folder, "/dev/null")
    }

    /// Also returns the program's stdin.
    pub fn start_with_stdin(
        &self,
        command: &[String],
        folder: &Path,
    ) -> anyhow::Result<(Running, pipe::Sender)> {
        let (input, feed) = io::pipe()?;
        // Unlike the original, a copy stays open in the child.
        let input = nix::unistd::dup(input)?;
        let running = self.start_reading(command, folder, &format!("/proc/self/fd/{}", input.as_raw_fd()))?;
        Ok((running, pipe::Sender::from_owned_fd(OwnedFd::from(feed))?))
    }

    fn start_reading(&self, command: &[String], folder: &Path, input: &str) -> anyhow::Result<Running> {
        ensure!(!command.is_empty(), "the command is empty; give a program and its arguments");
        ensure!(folder.is_dir(), "there is no folder {}", folder.display());
        let earlier_oom_kills = oom_kills();
        let (mut error_reader, error_writer) = io::pipe()?;
        let ((stdout, stdout_end), (stderr, stderr_end)) = (io::pipe()?, io::pipe()?);
        let mut trampoline = Command::new(std::env::current_exe()?);
        trampoline.args([BECOME, input]).args(command).current_dir(folder).process_group(0);
        trampoline.env_remove(ADDRESS_VARIABLE).env_remove(KEY_VARIABLE).envs(&self.env);
        let mut for_git = git_settings(&self.credentials);
        if !for_git.is_empty() {
            for_git.extend(self.env.get(GIT_VARIABLE).cloned().or(std::env::var(GIT_VARIABLE).ok()));
            trampoline.env(GIT_VARIABLE, for_git.join(" ").trim());
        }
        let child = trampoline.stdin(error_writer).stdout(stdout_end).stderr(stderr_end).spawn();
        drop(trampoline);
        let mut child = child.with_context(|| format!("could not start {:.200}", command[0]))?;

        let mut message = String::new();
        error_reader.read_to_string(&mut message)?;
        if !message.is_empty() {
            child.wait()?;
            bail!("could not start {:.200}: {message}", command[0]);
        }
        Ok(Running {
            pid: Pid::from_raw(child.id().cast_signed()),
            stdout: pipe::Receiver::from_owned_fd(OwnedFd::from(stdout))?,
            stderr: pipe::Receiver::from_owned_fd(OwnedFd::from(stderr))?,
            earlier_oom_kills,
        })
    }

    /// Passes on the program's output until it, and all that it left behind, is gone.
    pub async fn finish(
        &mut self,
        running: Running,
        time_is_up: impl Future<Output = ()>,
        stdout: &mut (impl AsyncWrite + Unpin),
        stderr: &mut (impl AsyncWrite + Unpin),
    ) -> io::Result<End> {
        let supervise = async {
            let end = tokio::select! {
                biased;
                end = self.reap_until(Some(running.pid)) => end,
                () = time_is_up => None,
            };
            let _ = kill(Pid::from_raw(-1), Signal::SIGKILL);
            self.reap_until(None).await;
            Ok(end.unwrap_or(End::TimedOut))
        };
        let (end, _, _) = tokio::try_join!(
            supervise,
            copy_output(running.stdout, stdout),
            copy_output(running.stderr, stderr)
        )?;
        let was_killed = matches!(end, End::Killed(9) | End::Exited(137));
        Ok(if was_killed && oom_kills() > running.earlier_oom_kills { End::OutOfMemory } else { end })
    }

    /// Reaps children and orphans until this one has ended, or none is left.
    async fn reap_until(&mut self, awaited: Option<Pid>) -> Option<End> {
        loop {
            match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
                Ok(WaitStatus::StillAlive) => self.child_signals.recv().await?,
                Ok(WaitStatus::Exited(pid, code)) if Some(pid) == awaited => return Some(End::Exited(code)),
                Ok(WaitStatus::Signaled(pid, signal, _)) if Some(pid) == awaited => {
                    return Some(End::Killed(signal as i32));
                }
                Err(Errno::EINVAL) if awaited.is_some_and(|pid| kill(pid, None).is_err()) => {
                    return Some(End::Killed(REAL_TIME_SIGNAL));
                }
                Err(Errno::ECHILD) => return None,
                // An endless supply of orphans must not hold off the time-out.
                _ => tokio::task::yield_now().await,
            }
        }
    }
}

async fn copy_output(from: pipe::Receiver, to: &mut (impl AsyncWrite + Unpin)) -> io::Result<u64> {
    tokio::io::copy_buf(&mut BufReader::with_capacity(PIPE_BYTES, from), to).await
}

/// How many processes the kernel has killed in this sandbox for lack of memory, under cgroup 2 or 1.
fn oom_kills() -> u64 {
    let count = |file| {
        let counters = fs::read_to_string(file).ok()?;
        counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
    };
    ["/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control"]
        .into_iter()
        .find_map(count)
        .unwrap_or(0)
}

/// Makes this process the first that the kernel kills when memory runs out, and execs the program.
/// If that fails, it writes the reason to its stdin, which is a pipe to PID 1.
pub fn become_program(input: &str, program: &str, arguments: &[&str]) -> anyhow::Result<()> {
    let mut error_writer = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    // Some kernels for sandboxes have no such file, and no harm comes of that until memory runs out.
    let _ = fs::write("/proc/self/oom_score_adj", "1000");
    let error = Command::new(program).args(arguments).stdin(File::open(input)?).exec();
    match error.kind() {
        io::ErrorKind::NotFound => {
            write!(error_writer, "no such program; check its name, and that the image has it")
        }
        _ => write!(error_writer, "{error}; check that it is a program that any user may run"),
    }?;
    std::process::exit(127)
}
