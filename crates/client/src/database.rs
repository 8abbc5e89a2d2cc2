//! The user's connection. Rows come as JSON, which is parsed for people and passed on whole for `--json`.

use std::ops::Deref;

use anyhow::{Context, anyhow};
use pg::{Connection, Params, params};
use serde::de::DeserializeOwned;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::FromSqlOwned;
use uuid::Uuid;

use crate::rows::Outcome;

pub struct Database(pub Connection);

pub struct Row<T> {
    /// As Postgres wrote it, so that no number loses a digit.
    pub json: String,
    pub value: T,
}

impl<T> Deref for Row<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

pub fn json_array<T>(rows: &[Row<T>]) -> String {
    format!("[{}]", rows.iter().map(|row| row.json.as_str()).collect::<Vec<_>>().join(",\n "))
}

/// Runs a query with `agents.all_users` on, for its transaction alone. Behind a pooler, a `SET` for the session
/// would leak into other clients' sessions. `LATERAL` makes sure that the setting is made before the query starts.
pub fn for_all_users(query: &str) -> String {
    format!(
        "SELECT q.* FROM (SELECT pg_catalog.set_config('agents.all_users', 'on', true) OFFSET 0) setting(value),
         LATERAL (SELECT q.* FROM ({query}\n) q WHERE setting.value IS NOT NULL OFFSET 0) q"
    )
}

impl Database {
    /// Connects as the user, to the database that `DATABASE_URL` or the `PG*` variables name.
    pub async fn open() -> anyhow::Result<Database> {
        Ok(Database(pg::Target::parse(None)?.named("pg-agents-cli").connect().await?))
    }

    pub async fn rows<T: DeserializeOwned>(
        &self,
        sql: &str,
        params: Params<'_>,
    ) -> anyhow::Result<Vec<Row<T>>> {
        let sql = format!("SELECT pg_catalog.row_to_json(answer)::text FROM ({}) answer", for_all_users(sql));
        let parse = |row: tokio_postgres::Row| {
            let json: String = row.try_get(0)?;
            let value = serde_json::from_str(&json).context(
                "the database's answer has an unknown form; check the versions with `pg-agents doctor`",
            )?;
            Ok(Row { json, value })
        };
        self.0.query_typed(&sql, params).await.map_err(explain)?.into_iter().map(parse).collect()
    }

    /// As `rows`, for a query that looks something up for each of many agents. It must not be called in a transaction.
    ///
    /// Until a table is first analyzed, Postgres would combine each lookup with a bitmap of all the owner's rows, which
    /// is quadratic. It would also spend longer compiling the query than running it.
    pub async fn many_lookups<T: DeserializeOwned>(
        &self,
        sql: &str,
        params: Params<'_>,
    ) -> anyhow::Result<Vec<Row<T>>> {
        let begin = self.script("BEGIN; SET LOCAL enable_bitmapscan = off; SET LOCAL jit = off");
        // All three are sent at once, so a caller that stops waiting leaves no transaction open.
        let (begun, rows, ended) = tokio::join!(biased; begin, self.rows(sql, params), self.script("COMMIT"));
        begun.and(rows).and_then(|rows| ended.map(|()| rows))
    }

    pub async fn row<T: DeserializeOwned>(&self, sql: &str, params: Params<'_>) -> anyhow::Result<Row<T>> {
        self.rows(sql, params).await?.pop().context("the agent was purged just now")
    }

    pub async fn value<T: FromSqlOwned>(&self, sql: &str, params: Params<'_>) -> anyhow::Result<T> {
        Ok(self.0.query_typed_one(&for_all_users(sql), params).await.map_err(explain)?.try_get(0)?)
    }

    pub async fn execute(&self, sql: &str, params: Params<'_>) -> anyhow::Result<()> {
        self.0.query_typed(&for_all_users(sql), params).await.map(drop).map_err(explain)
    }

    /// Statements that take no parameters.
    pub async fn script(&self, sql: &str) -> anyhow::Result<()> {
        self.0.batch_execute(sql).await.map_err(explain)
    }

    /// The agent's outcome so far. It does not wait.
    pub async fn outcome(&self, agent: Uuid) -> anyhow::Result<Row<Outcome>> {
        self.row("SELECT * FROM agents.await_completion($1, 0)", params![agent]).await
    }

    pub async fn cancel(&self, agent: Uuid) -> anyhow::Result<()> {
        self.execute("SELECT agents.cancel_agent($1)", params![agent]).await
    }

    pub async fn live_workers(&self) -> anyhow::Result<i64> {
        self.value("SELECT count(*) FROM agents.workers w WHERE w.alive", &[]).await
    }
}

/// The server's message and hint. The errors of a database that was never set up get their hints here.
pub fn explain(error: tokio_postgres::Error) -> anyhow::Error {
    let Some(refusal) = error.as_db_error() else {
        return anyhow::Error::from(error)
            .context("the connection to Postgres broke (agents keep running without it)");
    };
    let hint = refusal.hint().or(match *refusal.code() {
        SqlState::INVALID_SCHEMA_NAME | SqlState::UNDEFINED_TABLE => {
            Some("Check that DATABASE_URL names the right database. `pg-agents init` sets one up.")
        }
        SqlState::INSUFFICIENT_PRIVILEGE => {
            Some("Connect as your own role, and not the worker's. Whoever installed pg_agents lets a role use it with `pg-agents init --user ROLE`.")
        }
        _ => None,
    });
    let parts = [Some(refusal.message()), refusal.detail(), hint];
    anyhow!("{}", parts.into_iter().flatten().collect::<Vec<_>>().join("\n  "))
}
