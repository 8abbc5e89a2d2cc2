//! The commands that people run, as their own Postgres role.

pub mod database;
pub mod format;
pub mod table;
pub mod terminal;

use crate::db;

/// Connects as the user, to the database that `DATABASE_URL` or the `PG*` variables name.
pub async fn connect() -> anyhow::Result<db::Connection> {
    db::Target::parse(None)?.named("pg-agents-cli").connect().await
}
