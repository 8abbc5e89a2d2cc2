//! Logging in, and the connection that comes of it.

use std::future::poll_fn;
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use anyhow::{anyhow, ensure};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tokio_postgres::error::SqlState;
use tokio_postgres::{AsyncMessage, CancelToken, Client, Notification};

use super::Target;
use super::tls::{Encryption, Tls};
use super::transport::{AsItIs, HandshakeFailed, Overheard, Server, Transport};

const CANCEL_TIMEOUT: Duration = Duration::from_secs(3);
/// Notifications are hints, so those that nobody reads are dropped past this many.
const UNREAD_NOTIFICATIONS: usize = 1024;

/// Dropping it closes the socket at once, even in the middle of a query.
pub struct Connection {
    // Dropped first, so that an idle connection still says goodbye.
    client: Client,
    _keeps_open: oneshot::Sender<()>,
    notifications: mpsc::Receiver<Notification>,
}

/// A session that has logged in, and whose protocol is left to the caller.
pub struct Session {
    pub transport: Transport,
    /// All that the server has sent, from its first request for a password to its first ReadyForQuery.
    pub greeting: Vec<u8>,
    pub canceller: Canceller,
}

#[derive(Clone)]
pub struct Canceller {
    token: CancelToken,
    route: Route,
}

#[derive(Clone)]
struct Route {
    server: Server,
    tls: Tls,
    encryption: Encryption,
}

impl Target {
    pub async fn connect(&self) -> anyhow::Result<Connection> {
        self.on_some_route(|route| async move {
            let (client, mut driver) = self.config().connect_raw(route.open().await?, AsItIs).await?;
            self.check_standby(driver.parameter("in_hot_standby"))?;
            let (notify, notifications) = mpsc::channel(UNREAD_NOTIFICATIONS);
            let (keeps_open, dropped) = oneshot::channel();
            let drive = async move {
                while let Some(Ok(message)) = poll_fn(|cx| driver.poll_message(cx)).await {
                    if let AsyncMessage::Notification(notification) = message {
                        let _ = notify.try_send(notification);
                    }
                }
            };
            tokio::spawn(async {
                tokio::select! { biased; () = drive => {}, _ = dropped => {} }
            });
            Ok(Connection { client, _keeps_open: keeps_open, notifications })
        })
        .await
    }

    pub async fn open_session(&self) -> anyhow::Result<Session> {
        self.on_some_route(|route| async move {
            let (mut transport, mut greeting) = (route.open().await?, Vec::new());
            let token = {
                let overheard = Overheard { transport: &mut transport, heard: &mut greeting };
                let (client, driver) = self.config().connect_raw(overheard, AsItIs).await?;
                self.check_standby(driver.parameter("in_hot_standby"))?;
                client.cancel_token()
            };
            Ok(Session { transport, greeting, canceller: Canceller { token, route } })
        })
        .await
    }

    fn check_standby(&self, in_hot_standby: Option<&str>) -> anyhow::Result<()> {
        ensure!(!self.needs_primary || in_hot_standby != Some("on"), "it is a standby; name the primary");
        Ok(())
    }

    /// Tries each server in turn. Of the failures, a server's own refusal says the most.
    async fn on_some_route<T, F>(&self, log_in: impl Fn(Route) -> F) -> anyhow::Result<T>
    where
        F: Future<Output = anyhow::Result<T>>,
    {
        let mut failure = None;
        for server in self.servers.iter() {
            let route = |encryption| Route { server: server.clone(), tls: self.tls.clone(), encryption };
            let attempts = async {
                match (log_in(route(self.tls.first)).await, self.tls.second) {
                    (Err(error), Some(second)) if may_be_about_encryption(&error) => {
                        log_in(route(second)).await.map_err(|_| error)
                    }
                    (outcome, _) => outcome,
                }
            };
            let error = match timeout(self.connect_timeout, attempts).await {
                Ok(Ok(connected)) => return Ok(connected),
                Ok(Err(error)) => advise(error),
                Err(_) => anyhow!("it did not answer in time; check the address, or raise connect_timeout"),
            };
            if failure.is_none() || sql_state(&error).is_some() {
                let whom = format!("could not connect to Postgres at {server} as {}", self.user);
                failure = Some(error.context(whom));
            }
        }
        Err(failure.unwrap_or_else(|| anyhow!("the connection string names no host")))
    }
}

fn sql_state(error: &anyhow::Error) -> Option<&SqlState> {
    error.downcast_ref::<tokio_postgres::Error>()?.code()
}

fn may_be_about_encryption(error: &anyhow::Error) -> bool {
    error.is::<HandshakeFailed>() || sql_state(error) == Some(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION)
}

fn advise(error: anyhow::Error) -> anyhow::Error {
    let advice = match sql_state(&error).map(SqlState::code) {
        Some("28P01") => "check the user and the password in DATABASE_URL, or PGUSER and PGPASSWORD",
        Some("28000") => "check that the role may log in, and that pg_hba.conf allows it with this sslmode",
        Some("3D000") => "check the database's name in DATABASE_URL or PGDATABASE",
        Some("53300") => "raise max_connections, or lower --max-agent-connections",
        _ => return error,
    };
    error.context(advice)
}

impl Route {
    async fn open(&self) -> anyhow::Result<Transport> {
        Transport::open(&self.server, &self.tls, self.encryption).await
    }
}

impl Connection {
    /// The next notification, or `None` once the connection is gone.
    pub async fn notification(&mut self) -> Option<Notification> {
        self.notifications.recv().await
    }
}

impl Deref for Connection {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl DerefMut for Connection {
    fn deref_mut(&mut self) -> &mut Client {
        &mut self.client
    }
}

impl Canceller {
    /// Asks the server to cancel whatever that connection is running. Postgres never says if it did.
    pub async fn cancel(&self) {
        let request = async {
            let mut transport = self.route.open().await?;
            let overheard = Overheard { transport: &mut transport, heard: &mut Vec::new() };
            self.token.cancel_query_raw(overheard, AsItIs).await?;
            // The server hangs up once it has sent the signal, which so can't hit a later query.
            let _ = tokio::io::copy(&mut transport, &mut tokio::io::sink()).await;
            anyhow::Ok(())
        };
        if let Err(error) = timeout(CANCEL_TIMEOUT, request).await.unwrap_or_else(|late| Err(late.into())) {
            tracing::debug!("could not cancel a query: {error:#}");
        }
    }
}
