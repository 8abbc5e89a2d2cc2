//! The worker's own connections. Each call is one round trip and leaves no state, so a pooler in
//! transaction mode may stand in between.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio_postgres::types::{FromSqlOwned, ToSql, Type};

use super::{Connection, DbError, Target};
use crate::locking::lock;

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    target: Target,
    slots: Semaphore,
    idle: Mutex<Vec<Connection>>,
}

impl Pool {
    /// Connections are made as they are needed.
    pub fn new(target: &Target, size: usize) -> anyhow::Result<Pool> {
        anyhow::ensure!((1..=10_000).contains(&size), "a pool holds 1 to 10,000 connections, not {size}");
        let shared = Shared { target: target.clone(), slots: Semaphore::new(size), idle: Mutex::default() };
        Ok(Pool(Arc::new(shared)))
    }

    /// The first column of the only row. A call that is dropped takes its connection with it.
    pub async fn call<T: FromSqlOwned>(
        &self,
        sql: &str,
        params: &[(&(dyn ToSql + Sync), Type)],
    ) -> Result<T, DbError> {
        let _slot = self.0.slots.acquire().await.map_err(|error| DbError::Unavailable(error.to_string()))?;
        let connection = match self.take_idle() {
            Some(connection) => connection,
            None => Box::pin(self.0.target.connect()).await.map_err(DbError::of_login)?,
        };
        let outcome = connection.query_typed_one(sql, params).await;
        let is_spent = outcome.as_ref().is_err_and(|error| {
            // A read-only server is a demoted primary, and a new connection may find its heir.
            error.code().is_none_or(|state| ["08", "57P", "25"].iter().any(|it| state.code().starts_with(it)))
        });
        if !is_spent {
            self.idle().push(connection);
        }
        Ok(outcome?.try_get(0)?)
    }

    /// Like `call`, but tries again while the database is unavailable. The call must be safe to repeat.
    pub async fn call_patiently<T: FromSqlOwned>(
        &self,
        sql: &str,
        params: &[(&(dyn ToSql + Sync), Type)],
    ) -> Result<T, DbError> {
        patiently(|| self.call(sql, params)).await
    }

    /// The one that was used last, since its server has the warmest caches.
    fn take_idle(&self) -> Option<Connection> {
        let mut idle = self.idle();
        std::iter::from_fn(|| idle.pop()).find(|connection| !connection.is_closed())
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Connection>> {
        lock(&self.0.idle)
    }
}

pub(super) async fn patiently<T, F: Future<Output = Result<T, DbError>>>(
    call: impl Fn() -> F,
) -> Result<T, DbError> {
    let mut pause = FIRST_PAUSE;
    loop {
        match call().await {
            Err(DbError::Unavailable(reason)) => tracing::debug!("trying a call again: {reason}"),
            outcome => return outcome,
        }
        tokio::time::sleep(pause).await;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}
