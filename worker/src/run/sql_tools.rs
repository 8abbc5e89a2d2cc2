//! The tools that are statements on the agent's own login: `sql`, and functions that run as the agent.

use std::time::Duration;

use futures_util::future::join3;
use pg::{Connection, DbError, params, stall};
use rules::Refusal;
use serde::Serialize;
use store::events::StoredEvent;
use store::transcripts::ResultSlot;
use tokio::time::{Instant, sleep};
use tokio_postgres::types::Json;

use super::logins::Slot;
use super::retries::Retries;
use super::state::Run;

/// How often a statement that has not answered is looked for on the server.
const CHECK_INTERVAL: Duration = Duration::from_secs(3);
const LOGIN_PAUSE: Duration = Duration::from_millis(200);
/// More than `record_returned` keeps.
const MAX_RESULT_CHARS: usize = 120_000;

#[derive(Clone, Copy)]
pub enum Statement<'a> {
    /// The model's own.
    Written(&'a str),
    /// Postgres's query for the text of a function's result.
    Function(&'a str),
}

#[derive(Debug, Serialize)]
struct NewSessionsSlot<'a> {
    #[serde(flatten)]
    slot: &'a ResultSlot,
    /// A new session takes 2 ms to plan a look at the inbox, which the worker's own connections do for far less.
    skips_inbox: bool,
}

impl<'a> Statement<'a> {
    /// An expression for the text of its result. It may use `$1` and `$2`, which are returned with it.
    async fn as_expression(self, connection: &Connection) -> Result<(String, &'a str, bool), DbError> {
        Ok(match self {
            Statement::Written(query) => {
                ("agents.sql_tool_run($1, $2)".to_owned(), query, connection.returns_rows(query).await?)
            }
            Statement::Function(query) => (format!("({query})"), "", false),
        })
    }
}

impl Run {
    /// A retry is safe: a second commit would collide with the first one's event.
    pub(super) async fn run_on_login(
        &self,
        statement: Statement<'_>,
        slot: &ResultSlot,
    ) -> Result<Vec<StoredEvent>, DbError> {
        if let Statement::Written(query) = statement
            && let Some(screen) = self.screen().await?
        {
            screen.check(query).map_err(|Refusal { message, hint }| DbError::Refused {
                code: Refusal::CODE.to_owned(),
                message,
                hint: Some(hint),
            })?;
        }
        let mut retries = Retries::default();
        loop {
            let parked =
                self.services.logins.unpark(self.id()).filter(|(connection, _)| !connection.is_closed());
            let is_new = parked.is_none();
            let (connection, permit) = match parked {
                Some(parked) => parked,
                None => self.log_in().await?,
            };
            let began = Instant::now();
            let step = async {
                match is_new {
                    true => Box::pin(self.try_first_statement(&connection, statement, slot)).await,
                    false => self.try_statement(&connection, statement, slot).await,
                }
            };
            let outcome = tokio::select! {
                outcome = step => outcome,
                () = Box::pin(self.until_no_statement_runs()) => Err(DbError::silence()),
            };
            if outcome.as_ref().is_err_and(|error| error.is_transient() || error.is_cancelled()) {
                drop((connection, permit));
            } else {
                self.services.logins.park(self.id(), connection, permit);
            }
            match outcome {
                Ok(rows) => return Ok(rows),
                Err(error) => retries.wait(self, error, began).await?,
            }
        }
    }

    /// A statement may wait for other agents for any time, so only the server can tell that its connection has
    /// gone silent. Its answer may be on the way during one check, but not during two.
    async fn until_no_statement_runs(&self) {
        let mut was_missing = None;
        loop {
            sleep(CHECK_INTERVAL).await;
            match self.store().is_running_sql(self.id()).await {
                Ok(false) if was_missing.is_some() => return,
                Ok(false) => was_missing = Some(self.client.clock.queued()),
                _ => was_missing = None,
            }
        }
    }

    async fn try_statement(
        &self,
        connection: &Connection,
        statement: Statement<'_>,
        slot: &ResultSlot,
    ) -> Result<Vec<StoredEvent>, DbError> {
        let recorder = self.keys().await?.recorder.expose();
        let (result, query, returns_rows) = statement.as_expression(connection).await?;
        let sql = format!("SELECT agents.sql_tool_record($3, $4, {result})");
        let row =
            connection.query_typed_one(&sql, params![query, returns_rows, recorder, Json(slot)]).await?;
        Ok(row.try_get::<_, Json<_>>(0)?.0)
    }

    /// A new session takes 3.5 ms to load and plan what records a step. A statement that wrote nothing has no effect
    /// to commit with its result, so the worker's own connections record it. Its transaction commits only after that.
    async fn try_first_statement(
        &self,
        connection: &Connection,
        statement: Statement<'_>,
        slot: &ResultSlot,
    ) -> Result<Vec<StoredEvent>, DbError> {
        let outcome = self.record_in_open_transaction(connection, statement, slot).await;
        let ended = connection.batch_execute(if outcome.is_ok() { "COMMIT" } else { "ROLLBACK" }).await;
        let events = outcome?;
        ended?;
        Ok(events)
    }

    async fn record_in_open_transaction(
        &self,
        connection: &Connection,
        statement: Statement<'_>,
        slot: &ResultSlot,
    ) -> Result<Vec<StoredEvent>, DbError> {
        let (result, query, returns_rows) = statement.as_expression(connection).await?;
        let sql = format!("SELECT pg_catalog.left({result}, {MAX_RESULT_CHARS})");
        // Each is sent when it is first polled, so the three share one round trip.
        let (begun, row, is_read) = join3(
            connection.batch_execute("BEGIN"),
            connection.query_typed_one(&sql, params![query, returns_rows]),
            connection.query_typed_one("SELECT pg_catalog.pg_current_xact_id_if_assigned() IS NULL", &[]),
        )
        .await;
        let text: Option<String> = begun.and(row)?.try_get(0)?;
        if let (Some(text), true) = (&text, is_read?.try_get::<_, bool>(0)?) {
            let _queued = self.client.clock.queued();
            if let Some(events) = self.store().record_read(self.id(), slot, text).await? {
                return Ok(events);
            }
        }
        let (recorder, slot) =
            (self.keys().await?.recorder.expose(), NewSessionsSlot { slot, skips_inbox: true });
        let sql = "SELECT agents.sql_tool_record($1, $2, $3)";
        let row = connection.query_typed_one(sql, params![recorder, Json(slot), text]).await?;
        Ok(row.try_get::<_, Json<_>>(0)?.0)
    }

    async fn log_in(&self) -> Result<(Connection, Slot), DbError> {
        let mut _queued = Some(self.client.clock.queued());
        if !self.role.initialized() {
            self.services.logins.gather_for_roles().await;
        }
        let keys = self.keys().await?;
        let permit = self.services.logins.slot(self.ticket.run.rank, self.ticket.waiter_id).await;
        let (target, mut was_refused) =
            (self.services.logins.target.as_role(&self.id().role(), &keys.password()), false);
        loop {
            match Box::pin(target.connect()).await.map_err(DbError::of_login) {
                Err(error) if error.is_transient() => {
                    // An outage stops every clock. If only this login fails, the run's time-out must end the wait.
                    _queued = error.is_out_of_connections().then(|| self.client.clock.queued());
                    stall::note_failure(&error);
                    sleep(LOGIN_PAUSE).await;
                }
                // A failover may have lost the role.
                Err(_) if !std::mem::replace(&mut was_refused, true) => {
                    self.store().make_role(self.id(), keys).await?
                }
                Err(error) => {
                    let (agent, warning) =
                        (self.ticket.agent_id, format!("The agent could not use SQL: {error}"));
                    tracing::warn!(%agent, "an agent's login was refused: {error}");
                    self.store().warn(agent, &warning).await;
                    return Err(error);
                }
                Ok(connection) => return Ok((connection, permit)),
            }
        }
    }
}
