//! The processes that `dev` starts. It notices when one dies, and none outlives it.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use futures_util::future::select_all;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::io::AsyncReadExt;
use tokio::process::Command;
use tokio::time::{sleep, timeout};

/// Long enough to load a large model from a slow disk.
const START_TIMEOUT: Duration = Duration::from_secs(600);
const STOP_TIMEOUT: Duration = Duration::from_secs(30);
const LOG_LINES_SHOWN: usize = 15;

struct Child {
    name: String,
    process: tokio::process::Child,
    /// For `kill`: negative if it leads a process group.
    target: Pid,
    stop_signal: Signal,
    log: Option<PathBuf>,
}

impl Child {
    fn failure(&self, status: std::io::Result<ExitStatus>) -> anyhow::Error {
        let status = status.map_or_else(|error| error.to_string(), |status| status.to_string());
        let Some(log) = self.log.as_ref().and_then(|path| std::fs::read(path).ok()) else {
            return anyhow!("{} ended ({status})", self.name);
        };
        let log = String::from_utf8_lossy(&log);
        let lines: Vec<_> = log.lines().collect();
        let end = lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n");
        anyhow!("{} ended ({status}). Its log ends with:\n{end}", self.name)
    }

    async fn stop(mut self) {
        // The id of a process that has been waited for may be another's by now.
        if self.process.id().is_some() {
            let _ = kill(self.target, self.stop_signal);
            if timeout(STOP_TIMEOUT, self.process.wait()).await.is_err() {
                let _ = kill(self.target, Signal::SIGKILL);
                let _ = self.process.wait().await;
            }
        }
    }
}

/// In the order of their starts.
#[derive(Default)]
pub struct Children(Vec<Child>);

impl Children {
    /// Starts a process out of the reach of Ctrl-C, so that `stop` decides the order in which they end.
    /// With no `log`, it writes to our stderr.
    pub fn start(
        &mut self,
        name: &str,
        mut command: Command,
        stop_signal: Signal,
        log: Option<&Path>,
    ) -> anyhow::Result<()> {
        if let Some(path) = log {
            let file = File::create(path).with_context(|| format!("could not write {}", path.display()))?;
            command.stdout(file.try_clone()?).stderr(file);
        }
        command.stdin(Stdio::null()).process_group(0);
        let (process, id) = spawn(name, command, stop_signal)?;
        let (target, log) = (Pid::from_raw(-id), log.map(Path::to_owned));
        self.0.push(Child { name: name.to_owned(), process, target, stop_signal, log });
        Ok(())
    }

    /// Runs a process to its end. With no `log`, returns what it printed on stdout.
    pub async fn run(
        &mut self,
        name: &str,
        mut command: Command,
        log: Option<&Path>,
    ) -> anyhow::Result<String> {
        command.stdout(Stdio::piped());
        self.start(name, command, Signal::SIGTERM, log)?;
        let mut output = String::new();
        if let Some(mut stdout) = self.0.last_mut().and_then(|child| child.process.stdout.take()) {
            stdout.read_to_string(&mut output).await?;
        }
        self.finish_newest().await?;
        Ok(output.trim_end().to_owned())
    }

    /// Runs a process to its end, with the terminal.
    pub async fn run_in_foreground(&mut self, name: &str, command: Command) -> anyhow::Result<()> {
        let stop_signal = Signal::SIGTERM;
        let (process, id) = spawn(name, command, stop_signal)?;
        self.0.push(Child {
            name: name.to_owned(),
            process,
            target: Pid::from_raw(id),
            stop_signal,
            log: None,
        });
        self.finish_newest().await
    }

    async fn finish_newest(&mut self) -> anyhow::Result<()> {
        let (child, status, was_newest) = self.next_exit().await;
        ensure!(was_newest && status.as_ref().is_ok_and(ExitStatus::success), child.failure(status));
        Ok(())
    }

    async fn next_exit(&mut self) -> (Child, std::io::Result<ExitStatus>, bool) {
        let (status, index, _) =
            select_all(self.0.iter_mut().map(|child| Box::pin(child.process.wait()))).await;
        (self.0.remove(index), status, index == self.0.len())
    }

    /// Waits until one of them ends, and says how. At least one must have been started.
    pub async fn failure(&mut self) -> anyhow::Error {
        let (child, status, _) = self.next_exit().await;
        child.failure(status)
    }

    /// Tries `probe` until it succeeds, unless a process ends first.
    pub async fn until_ready<T, F: Future<Output = anyhow::Result<T>>>(
        &mut self,
        name: &str,
        probe: impl Fn() -> F,
    ) -> anyhow::Result<T> {
        let mut last_error = anyhow!("it did not answer");
        let trying = async {
            loop {
                match probe().await {
                    Ok(value) => return value,
                    Err(error) => last_error = error,
                }
                sleep(Duration::from_millis(50)).await;
            }
        };
        let tried = tokio::select! {
            failure = self.failure() => return Err(failure),
            tried = timeout(START_TIMEOUT, trying) => tried,
        };
        tried.map_err(|_| last_error.context(format!("{name} did not become ready")))
    }

    /// Stops them one by one, the newest first, since each relies on those before it.
    pub async fn stop(&mut self) {
        while let Some(child) = self.0.pop() {
            child.stop().await;
        }
    }
}

/// Has the kernel send `stop_signal` if we are killed outright.
#[allow(unsafe_code)]
fn spawn(
    name: &str,
    mut command: Command,
    stop_signal: Signal,
) -> anyhow::Result<(tokio::process::Child, i32)> {
    // SAFETY: the closure makes one system call and allocates nothing, so it may run between fork and exec.
    unsafe { command.pre_exec(move || Ok(nix::sys::prctl::set_pdeathsig(stop_signal)?)) };
    let process = command.spawn().with_context(|| format!("could not start {name}"))?;
    let id = process.id().with_context(|| format!("{name} has no process id"))?;
    Ok((process, id.cast_signed()))
}
