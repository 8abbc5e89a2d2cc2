//! A login for each owner's jobs, and the few connections that all those logins share.

use std::collections::VecDeque;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use base::ids::WorkerId;
use base::secret::Secret;
use parking_lot::Mutex;
use pg::{DbError, Pool, Target, params, report};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::Instant;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Json;

const CONNECTIONS: usize = 12;
const CONNECTIONS_PER_OWNER: usize = 6;
/// The server's own limit on a login. A session that was abandoned counts until its statement ends.
const CONNECTION_LIMIT: i32 = 2 * CONNECTIONS_PER_OWNER as i32;
/// If a login is refused while this new, the cause is `pg_hba.conf` or the like, and another would fare no better.
const NEW: Duration = Duration::from_secs(1);

/// One owner's. Its role is made when a job first needs it.
pub struct Login {
    owner: String,
    slots: Semaphore,
    role: tokio::sync::Mutex<Option<Arc<Role>>>,
}

struct Role {
    name: String,
    target: Target,
    worker_id: WorkerId,
    made_at: Instant,
}

impl Login {
    pub fn new(owner: &str) -> Login {
        Login { owner: owner.to_owned(), slots: Semaphore::new(CONNECTIONS_PER_OWNER), role: None.into() }
    }
}

pub struct Logins {
    pool: Pool,
    target: Target,
    worker_id: Arc<Mutex<WorkerId>>,
    slots: Semaphore,
    /// Pools of one connection each, oldest first. There are never more than there are free slots.
    idle: Mutex<VecDeque<(Arc<Role>, Pool)>>,
}

/// The right to one connection.
pub struct Session<'a> {
    logins: &'a Logins,
    login: &'a Login,
    _slots: [Option<SemaphorePermit<'a>>; 2],
}

impl Logins {
    pub fn new(pool: Pool, target: Target, worker_id: Arc<Mutex<WorkerId>>) -> Logins {
        Logins { pool, target, worker_id, slots: Semaphore::new(CONNECTIONS), idle: Mutex::default() }
    }

    pub async fn session<'a>(&'a self, login: &'a Login) -> Session<'a> {
        let _slots = [login.slots.acquire().await.ok(), self.slots.acquire().await.ok()];
        Session { logins: self, login, _slots }
    }

    /// Closes its connections, and leaves its role for maintenance to drop.
    pub async fn release(&self, login: &Login) {
        let Some(role) = login.role.lock().await.take() else { return };
        self.idle.lock().retain(|(other, _)| !Arc::ptr_eq(other, &role));
        let sql = "SELECT agents_worker.release_runner_login($1)";
        report("releasing a runner's login", self.pool.call_retrying::<bool>(sql, params![role.name]).await);
    }

    /// A role lasts only as long as the lease under which it was made.
    async fn role(&self, login: &Login, refused: Option<&Arc<Role>>) -> Result<Arc<Role>, DbError> {
        let mut current = login.role.lock().await;
        let worker_id = *self.worker_id.lock();
        let is_good = |role: &&Arc<Role>| {
            role.worker_id == worker_id && refused.is_none_or(|refused| !Arc::ptr_eq(refused, role))
        };
        if let Some(role) = current.as_ref().filter(is_good) {
            return Ok(role.clone());
        }
        let password = Secret::random();
        let stored = self.target.login_rules().password_to_store(&password);
        let sql = "SELECT agents_worker.make_runner_login(_worker_id => $1, _owner => $2, _password => $3, \
                   _connections => $4)";
        let name: String =
            self.pool.call(sql, params![worker_id, login.owner, stored, CONNECTION_LIMIT]).await?;
        let target = self.target.as_role(&name, &password);
        Ok(current.insert(Arc::new(Role { name, target, worker_id, made_at: Instant::now() })).clone())
    }

    /// An idle connection of the role's, or else a new one, for which another role's may be closed.
    fn take_connection(&self, role: &Arc<Role>) -> Result<Pool, DbError> {
        let mut idle = self.idle.lock();
        let own = idle.iter().rposition(|(other, _)| Arc::ptr_eq(other, role)).and_then(|at| idle.remove(at));
        let excess = idle.len().saturating_sub(self.slots.available_permits());
        idle.drain(..excess);
        own.map_or_else(|| Pool::new(&role.target, 1).map_err(DbError::unavailable), |(_, pool)| Ok(pool))
    }
}

impl Session<'_> {
    /// Runs jobs in one transaction. The server cancels it after `limit`, and is waited for until `patience`.
    pub async fn call_runner<Report: DeserializeOwned>(
        self,
        jobs: &[impl Serialize + Debug + Sync],
        limit: Duration,
        patience: Duration,
    ) -> Result<Vec<Report>, DbError> {
        let (logins, jobs) = (self.logins, Json(jobs));
        let mut role = logins.role(self.login, None).await?;
        loop {
            let connection = logins.take_connection(&role)?;
            let sql = "SELECT agents.call_runner($1)";
            match connection.call_patiently(limit, patience, sql, params![jobs]).await {
                // Somebody has dropped the role or changed its password, or a failover has lost it.
                Err(error) if is_refused_login(&error) && role.made_at.elapsed() > NEW => {
                    role = logins.role(self.login, Some(&role)).await?;
                }
                outcome => {
                    logins.idle.lock().push_back((role, connection));
                    return outcome.map(|Json(reports)| reports);
                }
            }
        }
    }
}

fn is_refused_login(error: &DbError) -> bool {
    error.is(&SqlState::INVALID_PASSWORD) || error.is(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION)
}
