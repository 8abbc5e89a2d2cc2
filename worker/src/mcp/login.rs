//! A client's way into Postgres. It holds a connection for one statement, so that waiting costs none.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_postgres::types::{FromSqlOwned, ToSql, Type};

use crate::db::{Connection, DbError, Target};
use crate::locking::Lanes;

const CONNECTIONS: usize = 16;
const CONNECTIONS_A_ROLE: usize = 4;

/// The connections of all who come to one server.
pub struct Room {
    all: Arc<Semaphore>,
    roles: Lanes<String>,
}

#[derive(Clone)]
pub struct Login {
    pub role: String,
    target: Target,
    room: Arc<Room>,
}

pub type Place = [Option<OwnedSemaphorePermit>; 2];

impl Room {
    pub fn new() -> Arc<Room> {
        Arc::new(Room {
            all: Arc::new(Semaphore::new(CONNECTIONS)),
            roles: Lanes::of_width(CONNECTIONS_A_ROLE),
        })
    }

    pub async fn enter(&self, role: &str) -> Place {
        [self.roles.enter(role.to_owned()).await, self.all.clone().acquire_owned().await.ok()]
    }

    pub fn login(self: &Arc<Self>, role: String, target: Target) -> Login {
        Login { role, target, room: self.clone() }
    }
}

impl Login {
    pub fn own(target: Target) -> Login {
        Room::new().login(String::new(), target)
    }

    pub async fn connect(&self) -> Result<(Connection, Place), DbError> {
        let place = self.room.enter(&self.role).await;
        Ok((Box::pin(self.target.connect()).await.map_err(DbError::of_login)?, place))
    }

    /// The first column of the only row.
    pub async fn call<T: FromSqlOwned>(
        &self,
        sql: &str,
        params: &[(&(dyn ToSql + Sync), Type)],
    ) -> Result<T, DbError> {
        let (connection, _place) = self.connect().await?;
        Ok(connection.query_typed_one(sql, params).await?.try_get(0)?)
    }
}
