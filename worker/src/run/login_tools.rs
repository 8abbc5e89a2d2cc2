//! The tools that are statements: `sql` and an owner's functions, on the agent's own login or as the owner.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use tokio_postgres::types::Json;

use super::Run;
use super::host::Row;
use super::logins::Slot;
use crate::db::{Connection, DbError, params};

/// How often a statement is tried whose connection was lost, or that met a deadlock.
const ATTEMPTS: u32 = 5;
const LOGIN_PAUSE: Duration = Duration::from_millis(200);

#[derive(Clone, Copy)]
pub enum Statement<'a> {
    /// The model's own.
    Written(&'a str),
    /// Postgres's query for the text of a function's result.
    Function(&'a str),
}

/// Whether a model's statement gives rows. Postgres prepares only a single statement, so this refuses several.
pub async fn returns_rows(connection: &Connection, query: &str) -> Result<bool, DbError> {
    let is_one_select =
        query.get(..7).is_some_and(|start| start.eq_ignore_ascii_case("select ")) && !query.contains(';');
    Ok(is_one_select || !connection.prepare(query).await?.columns().is_empty())
}

impl Run {
    /// Trying again is safe: a second commit would collide with the first one's event.
    pub(super) async fn run_on_login(
        &self,
        statement: Statement<'_>,
        slot: &Value,
    ) -> Result<Vec<Row>, String> {
        let mut attempts = 0;
        loop {
            let (connection, place) = self.log_in().await.map_err(DbError::for_model)?;
            let (began, limit) = (Instant::now(), self.worker.settings.sql_timeout());
            attempts += 1;
            match self.try_statement(&connection, statement, slot).await {
                Err(DbError::Unavailable(_)) if began.elapsed() >= limit => {
                    let seconds = limit.as_secs();
                    let words =
                        format!("the statement passed the time limit of {seconds} s, and was rolled back");
                    return Err(json!({"error": words}).to_string());
                }
                Err(DbError::Unavailable(_)) if attempts < ATTEMPTS => {}
                outcome => {
                    self.worker.runs.logins.park(self.id(), connection, place);
                    return outcome.map_err(DbError::for_model);
                }
            }
        }
    }

    /// An approved call must not be lost to a deadlock or a restart. Postgres lets only one try commit.
    pub(super) async fn run_as_owner(
        &self,
        tool: &str,
        arguments: &str,
        slot: &Value,
    ) -> Result<Vec<Row>, String> {
        let (worker, sql) = (&self.worker, "SELECT agents_worker.call_back_tool($1, $2, $3, $4)");
        let mut attempts = 0;
        loop {
            let began = Instant::now();
            attempts += 1;
            match worker
                .callbacks
                .call(&self.ticket.owner, sql, params![self.id().0, *slot, tool, arguments])
                .await
            {
                Err(DbError::Unavailable(_))
                    if attempts < ATTEMPTS && began.elapsed() < worker.settings.sql_timeout() =>
                {
                    let _is_back = worker.pool.call_patiently::<bool>("SELECT true", params![]).await;
                }
                outcome => return outcome.map(|Json(rows)| rows).map_err(DbError::for_model),
            }
        }
    }

    async fn try_statement(
        &self,
        connection: &Connection,
        statement: Statement<'_>,
        slot: &Value,
    ) -> Result<Vec<Row>, DbError> {
        let recorder = self.make_role().await?.recorder.expose();
        let row = match statement {
            Statement::Written(query) => {
                let returns_rows = returns_rows(connection, query).await?;
                let sql = "SELECT agents.sql_tool_record($1, $2, agents.sql_tool_run($3, $4))";
                connection.query_typed_one(sql, params![recorder, *slot, query, returns_rows]).await?
            }
            Statement::Function(query) => {
                let sql = format!("SELECT agents.sql_tool_record($1, $2, ({query}))");
                connection.query_typed_one(&sql, params![recorder, *slot]).await?
            }
        };
        Ok(row.try_get::<_, Json<_>>(0)?.0)
    }

    async fn log_in(&self) -> Result<(Connection, Slot), DbError> {
        if let Some(parked) =
            self.worker.runs.logins.unpark(self.id()).filter(|(connection, _)| !connection.is_closed())
        {
            return Ok(parked);
        }
        let keys = self.make_role().await?;
        let queued = self.client.clock.queued();
        let place = self.worker.runs.logins.slot(self.ticket.waiter_id).await;
        drop(queued);
        let target = self.worker.sessions.as_role(&self.id().role(), &keys.key);
        loop {
            match Box::pin(target.connect()).await.map_err(DbError::of_login) {
                Err(DbError::Unavailable(_)) => sleep(LOGIN_PAUSE).await,
                outcome => return Ok((outcome?, place)),
            }
        }
    }
}
