//! The few connections that the dashboard holds, each logged in as one person's role.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use client::limit::ConnectionLimit;
use parking_lot::Mutex;
use pg::password::{self, RoleLookup};
use pg::{Connection, DbError, Params, Target};
use tokio::time::{Instant, sleep, timeout};
use tokio_postgres::types::FromSqlOwned;

use crate::sessions::Session;

/// At most this many connections are busy, and at most this many more are idle.
const AT_ONCE: usize = 4;
const AT_ONCE_PER_ROLE: usize = 2;
/// A connection is replaced after this long, so a role that has lost its password or `LOGIN` is soon logged out.
const MAX_AGE: Duration = Duration::from_secs(60);

/// A little more than `statement_timeout`. A connection that has not answered by then has gone silent.
const DEADLINE: Duration = Duration::from_secs(17);

const SETTINGS: [(&str, &str); 7] = [
    ("agents.all_users", "on"),
    // An admin must not run what some owner has put in `public`.
    ("search_path", "pg_catalog,pg_temp"),
    ("statement_timeout", "15s"),
    // Stops a query whose reader has gone.
    ("client_connection_check_interval", "1s"),
    ("default_transaction_isolation", "read committed"),
    ("timezone", "UTC"),
    ("jit", "off"),
];

pub struct Connections {
    target: Target,
    lookup: Arc<dyn RoleLookup>,
    limit: ConnectionLimit,
    idle: Mutex<VecDeque<SessionConnection>>,
}

struct SessionConnection {
    session: Arc<Session>,
    connection: Connection,
    opened: Instant,
}

pub enum Failure {
    Login(DbError),
    Query(DbError),
}

impl SessionConnection {
    fn is_usable(&self) -> bool {
        self.opened.elapsed() < MAX_AGE && !self.connection.is_closed()
    }
}

impl Connections {
    pub fn new(target: &Target, lookup: Arc<dyn RoleLookup>) -> Connections {
        Connections {
            target: target.named("pg-agents dashboard"),
            lookup,
            limit: ConnectionLimit::new(AT_ONCE, AT_ONCE_PER_ROLE),
            idle: Mutex::default(),
        }
    }

    /// The first column of the only row, or `None` if there is no row.
    pub async fn query<T: FromSqlOwned>(
        &self,
        session: &Arc<Session>,
        sql: &str,
        params: Params<'_>,
    ) -> Result<Option<T>, Failure> {
        let _permit = self.limit.acquire(&session.role).await;
        let held = match self.take_idle(session) {
            Some(held) => held,
            None => self.open(session).await.map_err(Failure::Login)?,
        };
        let Ok(rows) = timeout(DEADLINE, held.connection.query_typed(sql, params)).await else {
            // What silenced it has probably silenced the idle ones too.
            self.idle.lock().clear();
            return Err(Failure::Query(DbError::silence()));
        };
        let mut idle = self.idle.lock();
        idle.push_front(held);
        idle.truncate(AT_ONCE);
        drop(idle);
        let value = rows.and_then(|rows| rows.first().map(|row| row.try_get(0)).transpose());
        value.map_err(|error| Failure::Query(error.into()))
    }

    async fn open(&self, session: &Arc<Session>) -> Result<SessionConnection, DbError> {
        let target = self.target.as_role(&session.role, &session.password);
        let target = SETTINGS.iter().fold(target, |target, (name, value)| target.with_setting(name, value));
        let connection = password::connect(&target, &*self.lookup, &session.role, &session.password).await?;
        Ok(SessionConnection { session: session.clone(), connection, opened: Instant::now() })
    }

    fn take_idle(&self, session: &Arc<Session>) -> Option<SessionConnection> {
        let mut idle = self.idle.lock();
        let index = idle.iter().position(|held| Arc::ptr_eq(&held.session, session) && held.is_usable())?;
        idle.remove(index)
    }

    pub fn close_for(&self, session: &Arc<Session>) {
        self.idle.lock().retain(|held| !Arc::ptr_eq(&held.session, session));
    }

    pub async fn close_expired(&self) {
        loop {
            sleep(MAX_AGE / 4).await;
            self.idle.lock().retain(SessionConnection::is_usable);
        }
    }
}
