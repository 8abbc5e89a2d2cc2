//! A client's login to Postgres. It connects for each statement, so that a client that waits holds no connection.

use std::sync::Arc;
use std::time::Duration;

use client::limit::{ConnectionLimit, Permit};
use pg::password::RoleLookup;
use pg::{Connection, DbError, Params, Pool, Target, params};
use tokio::time::{Instant, sleep};
use tokio_postgres::types::FromSqlOwned;

const CONNECTIONS: usize = 16;
const CONNECTIONS_PER_ROLE: usize = 4;
/// How often a statement that has not answered is looked for on the server.
const CHECK_INTERVAL: Duration = Duration::from_secs(3);
/// Without a worker, the role looks at its own sessions.
const IS_OWN_ROLE_BUSY: &str = "
    SELECT EXISTS (SELECT FROM pg_catalog.pg_stat_activity s
                   WHERE s.usename = session_user AND s.state NOT LIKE 'idle%'
                     AND (s.xact_start > pg_catalog.now() - $1 * interval '1 second') IS NOT TRUE)";

/// The connections of all of one server's clients.
pub struct Connections {
    pub limit: ConnectionLimit,
    observer: Observer,
}

/// Who checks whether a role's statement is still running.
pub enum Observer {
    Worker(Arc<dyn RoleLookup>),
    OwnRole(Pool),
}

#[derive(Clone)]
pub struct Login {
    pub role: String,
    target: Target,
    connections: Arc<Connections>,
}

impl Connections {
    pub fn new(observer: Observer) -> Arc<Connections> {
        Arc::new(Connections { observer, limit: ConnectionLimit::new(CONNECTIONS, CONNECTIONS_PER_ROLE) })
    }

    pub fn login(self: &Arc<Self>, role: String, target: Target) -> Login {
        Login { role, target, connections: self.clone() }
    }
}

impl Login {
    pub fn own(target: Target) -> anyhow::Result<Login> {
        Ok(Connections::new(Observer::OwnRole(Pool::new(&target, 1)?)).login(String::new(), target))
    }

    pub async fn connect(&self) -> Result<(Connection, Permit), DbError> {
        let permit = self.connections.limit.acquire(&self.role).await;
        Ok((Box::pin(self.target.connect()).await.map_err(DbError::of_login)?, permit))
    }

    /// The first column of the only row.
    pub async fn call<T: FromSqlOwned>(&self, sql: &str, params: Params<'_>) -> Result<T, DbError> {
        let (connection, _permit) = self.connect().await?;
        self.unless_silent(async { Ok(connection.query_typed_one(sql, params).await?.try_get(0)?) }).await
    }

    /// A client's statement may take any time, so it has no time-out. It is given up when two checks in a row
    /// find that the server is not running it. After only one, its answer may still be on the way.
    pub async fn unless_silent<T>(
        &self,
        statement: impl Future<Output = Result<T, DbError>>,
    ) -> Result<T, DbError> {
        let (began, connections) = (Instant::now(), &self.connections);
        let silence = async {
            let mut misses = 0;
            while misses < 2 {
                sleep(CHECK_INTERVAL).await;
                // It may have reached the server late.
                let age = began.elapsed().as_secs_f64() / 2.0;
                let is_busy = match &connections.observer {
                    Observer::Worker(lookup) => lookup.is_role_busy(&self.role, age, CHECK_INTERVAL).await,
                    Observer::OwnRole(pool) => {
                        pool.call_within(CHECK_INTERVAL, IS_OWN_ROLE_BUSY, params![age]).await
                    }
                };
                let is_busy =
                    is_busy.unwrap_or_else(|error| !error.is_transient() || error.is_out_of_connections());
                misses = if is_busy { 0 } else { misses + 1 };
            }
        };
        tokio::select! {
            biased;
            outcome = statement => outcome,
            () = Box::pin(silence) => Err(DbError::silence()),
        }
    }
}
