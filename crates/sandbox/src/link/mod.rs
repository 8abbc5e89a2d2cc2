//! The worker's end of a sandbox's link. Whatever comes over it is untrusted, and so is bounded.

mod agent;
mod control;
mod credentials;
mod files;
mod handler;
mod host;
mod proxy;
mod relaying;
mod volumes;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

pub use agent::Agent;
use anyhow::{Context, ensure};
use base::secret::Secret;
pub use files::Files;
pub use handler::LinkHandler;
use outbound::Redactor;
use parking_lot::Mutex;
pub use proxy::Proxy;
use runtime::link::{Channel, Launch, Report, Service};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixListener;
use tokio::sync::{Notify, Semaphore, mpsc};
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;
pub use volumes::Volumes;

use crate::spec::Stream;

/// Further connections wait until one closes.
const MAX_CONNECTIONS: usize = 128;
const MAX_HELLO_BYTES: u64 = 512;
const HELLO_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the output of a sandbox that could not be removed is still read.
const LAST_OUTPUT_TIMEOUT: Duration = Duration::from_secs(2);

/// What one sandbox's link serves.
pub struct Services<T> {
    pub handler: Arc<T>,
    pub key: Secret,
    pub redactor: Redactor,
    pub launch: Launch,
    pub proxy: Proxy,
    pub files: Files,
}

pub enum LinkEvent {
    Connected,
    /// The sandbox's last report, or why the worker could not serve it.
    Ended(Report),
    HungUp,
}

/// Dropping it closes every connection.
pub struct Link {
    pub events: mpsc::UnboundedReceiver<LinkEvent>,
    /// Has a program killed, and its files saved.
    pub interrupt: Arc<Notify>,
    closing: DropGuard,
    tasks: TaskTracker,
}

struct Server<T> {
    services: Services<T>,
    opened: Mutex<HashSet<Service>>,
    events: mpsc::UnboundedSender<LinkEvent>,
    interrupt: Arc<Notify>,
    closing: CancellationToken,
}

impl Link {
    pub fn serve<T: LinkHandler>(listener: UnixListener, services: Services<T>) -> Link {
        let (closing, tasks) = (CancellationToken::new(), TaskTracker::new());
        let (sender, events) = mpsc::unbounded_channel();
        let interrupt = Arc::new(Notify::new());
        let server = Server {
            services,
            opened: Mutex::default(),
            events: sender,
            interrupt: interrupt.clone(),
            closing: closing.clone(),
        };
        tasks.spawn(
            closing.clone().run_until_cancelled_owned(Arc::new(server).accept(listener, tasks.clone())),
        );
        Link { events, interrupt, closing: closing.drop_guard(), tasks }
    }

    /// Drops the calls in flight. Returns once all output is handed over and all connections are gone.
    pub async fn close(self) {
        drop(self.closing);
        self.tasks.close();
        self.tasks.wait().await;
    }
}

/// The service that a new connection asks for. The caller answers it.
pub async fn read_hello(channel: &mut Channel, key: &Secret) -> anyhow::Result<Service> {
    let mut line = String::new();
    channel.take(MAX_HELLO_BYTES).read_line(&mut line).await?;
    let (name, offered) =
        line.strip_suffix('\n').and_then(|line| line.split_once(' ')).context("no hello")?;
    ensure!(key.matches(offered.as_bytes()), "a wrong key");
    Service::named(name).context("no such service")
}

impl<T: LinkHandler> Server<T> {
    async fn accept(self: Arc<Self>, listener: UnixListener, tasks: TaskTracker) {
        let server = self.clone();
        // Starts reading the workspace early. If that fails, it is retried and reported when the sandbox asks.
        tasks.spawn(async move {
            server.closing.run_until_cancelled(server.services.files.saved()).await;
        });
        let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(slot) = slots.clone().acquire_owned().await {
            match listener.accept().await {
                Ok((socket, _)) => {
                    let server = self.clone();
                    tasks.spawn(async move {
                        server.serve(BufReader::new(socket)).await;
                        drop(slot);
                    });
                }
                Err(error) => {
                    tracing::warn!("could not take a connection from a sandbox: {error}");
                    sleep(Duration::from_millis(250)).await;
                }
            }
        }
    }

    async fn serve(&self, mut channel: Channel) {
        let hello = self.closing.run_until_cancelled(timeout(HELLO_TIMEOUT, self.admit(&mut channel)));
        let Some(Ok(Ok(service))) = hello.await else { return };
        let Services { handler, launch, proxy, files, .. } = &self.services;
        match service {
            Service::Stdout => self.forward_output(channel, Stream::Stdout).await,
            Service::Stderr => self.forward_output(channel, Stream::Stderr).await,
            Service::Proxy => _ = self.closing.run_until_cancelled(proxy.serve(channel)).await,
            Service::Control => {
                let _ = self.events.send(LinkEvent::Connected);
                let last_report = self.closing.run_until_cancelled(control::serve(
                    channel,
                    launch,
                    &self.interrupt,
                    &**handler,
                ));
                if let Some(report) = last_report.await {
                    let _ = self.events.send(report.map_or(LinkEvent::HungUp, LinkEvent::Ended));
                }
            }
            Service::Files => {
                self.report(
                    self.closing.run_until_cancelled(files.serve(&mut channel)).await.unwrap_or(Ok(())),
                );
            }
            _ => self.report(handler.serve(service, channel, files, &self.closing).await),
        }
    }

    async fn admit(&self, channel: &mut Channel) -> anyhow::Result<Service> {
        let service = read_hello(channel, &self.services.key).await?;
        let is_for_all =
            matches!(service, Service::Control | Service::Stdout | Service::Stderr | Service::Files);
        ensure!(is_for_all || self.services.launch.services.contains(&service), "it lacks that service");
        // A command that learned the key must not be able to pose as agentctl.
        let is_first = self.opened.lock().insert(service);
        ensure!(is_first || !service.opens_once(), "that service is taken");
        channel.write_all(b"\n").await?;
        Ok(service)
    }

    /// Ends the sandbox if a service failed. If the sandbox only disconnected, `control` reports why.
    fn report(&self, outcome: anyhow::Result<()>) {
        use std::io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        if let Err(error) = outcome {
            let kind = error.downcast_ref().map(std::io::Error::kind);
            if !matches!(kind, Some(BrokenPipe | ConnectionReset | UnexpectedEof)) {
                let _ = self.events.send(LinkEvent::Ended(Report::Broken(format!("{error:#}"))));
            }
        }
    }

    async fn forward_output(&self, mut channel: Channel, stream: Stream) {
        let (handler, mut redacted) = (&self.services.handler, self.services.redactor.stream());
        let pass = async {
            let mut buffer = vec![0; 64 << 10];
            while let Ok(length @ 1..) = channel.read(&mut buffer).await {
                handler.output(stream, &redacted.push(&buffer[..length]));
            }
        };
        let give_up = async {
            self.closing.cancelled().await;
            sleep(LAST_OUTPUT_TIMEOUT).await;
        };
        tokio::select! { () = pass => {}, () = give_up => {} }
        if let rest @ [_, ..] = &redacted.finish()[..] {
            handler.output(stream, rest);
        }
    }
}
