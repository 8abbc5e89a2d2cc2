//! The SQL relay: a sandbox's Postgres connections, passed on as the run's role and no other.
//!
//! The relay checks the key and logs in by itself, so a server that trusts everyone stays safe.

mod protocol;
mod redacting;
mod screening;
mod settings;

use std::collections::HashMap;
use std::time::Duration;

use base::secret::Secret;
use outbound::Redactor;
use parking_lot::Mutex;
use pg::{Canceller, Session, Target};
use protocol::{CancelKey, Parameters, Refusal, Startup};
use rules::Screen;
use runtime::link::Channel;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::spec::{AgentRun, Spec};

const LOGIN_TIMEOUT: Duration = Duration::from_secs(30);
/// A backend that is still connected this long after its client left is assumed to be running a query.
const DISCONNECT_TIMEOUT: Duration = Duration::from_millis(200);
const CANCEL_ATTEMPTS: usize = 3;

pub struct Relay {
    target: Target,
    role: String,
    key: Secret,
    is_sealed: bool,
    redactor: Redactor,
    /// A cancel request reaches only this run's own connections.
    cancellers: Mutex<HashMap<CancelKey, Canceller>>,
}

struct Admitted<'a> {
    session: Session,
    screen: Option<&'a Screen>,
    _slot: Box<dyn Send + Sync>,
}

impl Relay {
    pub fn new(sessions: &Target, spec: &Spec) -> Relay {
        Relay {
            target: sessions.clone(),
            role: spec.run.role(),
            key: spec.key.clone(),
            is_sealed: spec.access.is_sealed,
            redactor: spec.redactor.clone(),
            cancellers: Mutex::default(),
        }
    }

    /// Serves one client, until it or the server hangs up or `closing` is cancelled.
    pub async fn serve(&self, mut client: Channel, run: &impl AgentRun, closing: &CancellationToken) {
        let Admitted { mut session, screen, _slot } =
            match closing.run_until_cancelled(self.admit(&mut client, run)).await {
                Some(Ok(Some(admitted))) => admitted,
                Some(Err(refusal)) => {
                    closing.run_until_cancelled(client.write_all(&refusal.message())).await;
                    return;
                }
                Some(Ok(None)) | None => return,
            };
        let (greeting, cancel_key) = protocol::greeting(&session.greeting);
        self.cancellers.lock().insert(cancel_key.clone(), session.canceller.clone());
        let exchange = async {
            client.write_all(&greeting).await?;
            let (mut from_client, mut to_client) = tokio::io::split(client);
            let (mut from_server, mut to_server) = tokio::io::split(&mut session.transport);
            match screen.is_some() || !self.redactor.is_empty() {
                true => tokio::select! {
                    sent = screening::to_server(screen, &self.redactor, from_client, to_server) => sent,
                    received = screening::to_client(from_server, to_client) => received,
                },
                false => tokio::select! {
                    sent = tokio::io::copy(&mut from_client, &mut to_server) => sent.map(drop),
                    received = tokio::io::copy(&mut from_server, &mut to_client) => received.map(drop),
                },
            }
        };
        closing.run_until_cancelled(exchange).await;
        self.cancellers.lock().remove(&cancel_key);
        disconnect(session).await;
    }

    /// `None` if the client wants no session, or has stopped waiting for one.
    async fn admit<'a>(
        &self,
        client: &mut Channel,
        run: &'a impl AgentRun,
    ) -> Result<Option<Admitted<'a>>, Refusal> {
        let startup = timeout(LOGIN_TIMEOUT, protocol::read_startup(client)).await;
        let (parameters, password) = match startup.map_err(std::io::Error::from)?? {
            Startup::Login { parameters, password } => (parameters, password),
            Startup::Cancel(key) => {
                let canceller = self.cancellers.lock().get(&key).cloned();
                if let Some(canceller) = canceller {
                    canceller.cancel().await;
                }
                return Ok(None);
            }
        };
        self.check_login(&parameters, &password)?;
        let screen = run.sql_screen().await.map_err(|error| Refusal::new("08004", error.to_string()))?;
        let settings = settings::for_server(&parameters, self.is_sealed, screen.is_some())?;
        let (password, slot) = tokio::select! {
            admitted = run.admit_sql() => admitted.map_err(|error| Refusal::new("08004", format!("{error:#}")))?,
            // A client sends nothing while it waits to be let in, so this is its hanging up.
            _ = client.fill_buf() => return Ok(None),
        };
        let target = self.target.as_role(&self.role, &password);
        let session = target.open_session(&settings).await.map_err(|error| {
            let refusal = error.downcast_ref().and_then(tokio_postgres::Error::as_db_error);
            // These SQLSTATE classes mean a bad startup setting: its value or name, or that it may not be set.
            let is_for_client = |code: &str| ["22", "42", "55", "0A"].iter().any(|it| code.starts_with(it));
            if let Some(refusal) = refusal.filter(|it| is_for_client(it.code().code())) {
                return Refusal::of_server(refusal);
            }
            // The sandbox gets only the root cause, which lacks the server's address.
            tracing::warn!("{error:#}");
            Refusal::new("08006", format!("the worker could not log in for this run: {}", error.root_cause()))
        })?;
        Ok(Some(Admitted { session, screen, _slot: slot }))
    }

    fn check_login(&self, parameters: &Parameters, password: &[u8]) -> Result<(), Refusal> {
        let given = |name: &str| parameters.get(name).map(String::as_str);
        if !self.key.matches(password) {
            return Err(Refusal::new("28P01", "password authentication failed; use the one in PGPASSWORD"));
        }
        if given("user") != Some(&self.role) || given("database") != Some(self.target.database()) {
            return Err(Refusal::new("28000", "a sandbox may log in only as PGUSER, and only to PGDATABASE"));
        }
        if given("replication").is_some_and(|value| !["0", "false", "off", "no"].contains(&value)) {
            return Err(Refusal::new("28000", "a sandbox may not open a replication connection"));
        }
        Ok(())
    }
}

/// A backend notices that its client has gone only between queries, so one that lingers is cancelled.
async fn disconnect(mut session: Session) {
    let _ = timeout(DISCONNECT_TIMEOUT, session.transport.shutdown()).await;
    for _ in 0..CANCEL_ATTEMPTS {
        let mut discarded = tokio::io::sink();
        if timeout(DISCONNECT_TIMEOUT, tokio::io::copy(&mut session.transport, &mut discarded)).await.is_ok()
        {
            return;
        }
        session.canceller.cancel().await;
    }
}
