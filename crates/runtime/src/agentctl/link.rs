//! The sandbox's end of its link, over a unix socket or TLS.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use backon::{ConstantBuilder, Retryable};
use pg_agents_runtime::link::tls::{self, Remote};
use pg_agents_runtime::link::{ADDRESS_VARIABLE, Channel, KEY_VARIABLE, Service};
use tokio::net::UnixStream;
use tokio::sync::RwLock;
use tokio::time::timeout;

/// A new pod's network may take a moment to come up.
const CONNECT_RETRIES: usize = 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Link {
    address: String,
    remote: Option<Remote>,
    key: String,
    /// Held for reading by each connection that may have bytes yet to send.
    in_flight: Arc<RwLock<()>>,
}

impl Link {
    pub fn from_environment() -> anyhow::Result<Link> {
        let variable = |name| std::env::var(name).with_context(|| format!("{name} is not set"));
        let address = variable(ADDRESS_VARIABLE)?;
        Ok(Link {
            remote: Remote::parse(&address)?,
            address,
            key: variable(KEY_VARIABLE)?,
            in_flight: Arc::default(),
        })
    }

    pub async fn open(&self, service: Service) -> io::Result<Channel> {
        service.open(self.connect().await?, &self.key).await
    }

    pub async fn open_control(&self) -> anyhow::Result<Channel> {
        let retries = if self.remote.is_some() { CONNECT_RETRIES } else { 0 };
        let backoff = ConstantBuilder::new().with_delay(CONNECT_TIMEOUT / 8).with_max_times(retries);
        let connect = || async { timeout(CONNECT_TIMEOUT, self.connect()).await? };
        let socket = connect.retry(backoff).await.context("could not reach the worker")?;
        Ok(Service::Control.open(socket, &self.key).await?)
    }

    /// Waits until what was written to the channels that have been dropped has left the sandbox.
    pub async fn drain(&self) {
        let _ = timeout(DRAIN_TIMEOUT, self.in_flight.write()).await;
    }

    async fn connect(&self) -> io::Result<UnixStream> {
        let Some(remote) = &self.remote else { return UnixStream::connect(&self.address).await };
        let (stream, (near, far)) = (remote.connect(&self.key).await?, UnixStream::pair()?);
        let in_flight = self.in_flight.clone().read_owned().await;
        tokio::spawn(async move {
            tls::splice(stream, far).await;
            drop(in_flight);
        });
        Ok(near)
    }
}
