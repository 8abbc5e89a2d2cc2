//! `agentctl init`, PID 1 of a sandbox: restore the workspace, run the program, save, and report.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::FutureExt;
use pg_agents_runtime::agent_loop;
use pg_agents_runtime::link::{self, Channel, Job, Launch, Report, Service, WORKSPACE};
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::sync::Notify;

use crate::files::Files;
use crate::link::Link;
use crate::link_host::LinkHost;
use crate::process::{End, Launcher};
use crate::sandbox::Sandbox;
use crate::volumes::Volumes;
use crate::{confine, pod, server};

const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub fn run(is_spare: bool) -> anyhow::Result<()> {
    ensure!(std::process::id() == 1, "init is for the worker to run, as PID 1 of a sandbox");
    // Programs run as the same user, and this keeps them out of our memory and our connections.
    nix::sys::prctl::set_dumpable(false)?;
    let link = Link::from_environment()?;

    // This thread may block on files. The other one keeps the heartbeat and the ports going.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    runtime.block_on(async {
        if is_spare {
            link.open(Service::StandBy).await?.write_all(b"\n").await?;
        }
        let (mut from_worker, mut reports) = tokio::io::split(link.open_control().await?);
        let launch: Launch = link::receive(&mut from_worker, usize::MAX).await?;
        let interrupt = Arc::new(Notify::new());
        let watchdog = tokio::spawn(follow_the_worker(from_worker, launch.lease, interrupt.clone()));
        let job = run_job(&link, launch, &mut reports, &interrupt);
        let report = match AssertUnwindSafe(job).catch_unwind().await {
            Ok(Ok(report)) => report,
            Ok(Err(error)) => Report::Broken(format!("{error:#}")),
            Err(panic) => {
                let message =
                    panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
                Report::Broken(format!("agentctl panicked: {}", message.unwrap_or_default()))
            }
        };
        watchdog.abort();
        link::send(&mut reports, &report).await?;
        drop(reports);
        link.drain().await;
        Ok(())
    })
}

/// Exits when the worker has gone. The kernel then kills all else in the sandbox.
async fn follow_the_worker(mut heartbeats: ReadHalf<Channel>, lease: Duration, interrupt: Arc<Notify>) {
    while let Ok(Ok(byte)) = tokio::time::timeout(lease, heartbeats.read_u8()).await {
        if byte == link::INTERRUPT {
            interrupt.notify_one();
        }
    }
    std::process::exit(link::WORKER_IS_GONE);
}

async fn run_job(
    link: &Link,
    launch: Launch,
    reports: &mut WriteHalf<Channel>,
    interrupt: &Notify,
) -> anyhow::Result<Report> {
    if let Err(error) =
        pod::verify(&launch.confinement).await.and_then(|()| confine::apply(&launch.confinement))
    {
        return Ok(Report::StartFailed(format!("{error:#}")));
    }
    let (files, mut stdout, mut stderr) =
        tokio::try_join!(link.open(Service::Files), link.open(Service::Stdout), link.open(Service::Stderr))?;
    let ports = link.forward_ports(&launch.services, &launch.key).await?;
    let mut launcher = Launcher::new(environment(launch.env, ports)?)?;
    launcher.credentials = launch.credentials;
    let files = match Files::restore(files, launch.max_workspace_bytes).await {
        Ok(files) => files,
        Err(error) if error.kind() == std::io::ErrorKind::StorageFull => {
            return Ok(Report::StartFailed(format!("the saved {WORKSPACE} does not fit; raise disk_mb")));
        }
        Err(error) => return Err(error).context(format!("could not restore {WORKSPACE}")),
    };
    let volumes = match launch.services.contains(&Service::Volumes) {
        true => Some(Volumes::open(link.open(Service::Volumes).await?).await?),
        false => None,
    };
    let mut sandbox = Sandbox { launcher, files, volumes };
    // The loop's volumes are mounted before its first command, which may never come.
    if matches!(launch.job, Job::Program(_)) {
        let mounted = sandbox.mount_volumes().await.context("could not mount the volumes")?;
        if mounted.has_failed {
            return Ok(Report::StartFailed(mounted.notices.join(" ")));
        }
        warn(&mut stderr, mounted.notices).await?;
    }
    link::send(reports, &Report::Started).await?;

    match launch.job {
        Job::Loop(deferred) => {
            let host = LinkHost::new(link.open(Service::Host).await?, sandbox, deferred);
            let outcome = agent_loop::run(&host).await;
            let (sandbox, deferred) = host.into_parts();
            match (outcome, deferred) {
                (Ok(()), _) => Ok(sandbox.unsaved().map_or(End::Exited(0).into(), Report::NotSaved)),
                (Err(_), Some(call)) => Ok(Report::Deferred { call, unsaved: sandbox.unsaved() }),
                (Err(stopped), None) => Err(stopped.into()),
            }
        }
        Job::Program(command) => {
            let running = match sandbox.launcher.start(&command, Path::new(WORKSPACE)) {
                Ok(running) => running,
                Err(error) => return Ok(Report::StartFailed(format!("{error:#}"))),
            };
            let end =
                sandbox.launcher.finish(running, interrupt.notified(), &mut stdout, &mut stderr).await?;
            warn(&mut stderr, sandbox.save(false).await.context("could not save the files")?).await?;
            let has_not_failed = matches!(end, End::Exited(0) | End::TimedOut);
            Ok(sandbox.unsaved().filter(|_| has_not_failed).map_or(end.into(), Report::NotSaved))
        }
        Job::Server(command) => {
            server::pipe(sandbox, &command, link.open(Service::Server).await?, stderr).await
        }
        Job::Runtime => server::run_commands(sandbox, link.open(Service::Server).await?).await,
    }
}

async fn warn(stderr: &mut Channel, warnings: Vec<String>) -> std::io::Result<()> {
    let lines: String = warnings.iter().map(|warning| format!("agentctl: {warning}\n")).collect();
    stderr.write_all(lines.as_bytes()).await
}

/// What programs get on top of the image's own variables.
fn environment(
    mut env: BTreeMap<String, String>,
    ports: BTreeMap<String, String>,
) -> anyhow::Result<BTreeMap<String, String>> {
    env.extend(ports);
    // The image's own home is read-only, or another user's.
    env.entry("HOME".to_owned()).or_insert_with(|| "/tmp".to_owned());
    let path = env.remove("PATH").or(std::env::var("PATH").ok()).unwrap_or_else(|| USUAL_PATH.to_owned());
    let own_folder = std::env::current_exe()?.with_file_name("");
    env.insert("PATH".to_owned(), format!("{}:{path}", own_folder.components().as_path().display()));
    Ok(env)
}
