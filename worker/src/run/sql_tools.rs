//! The tools that are statements on the agent's own login: `sql`, and functions that run as the agent.

use std::time::Duration;

use pg::{Connection, DbError, params, stall};
use rules::Refusal;
use serde::Serialize;
use store::transcripts::ResultSlot;
use tokio::time::{Instant, sleep};
use tokio_postgres::types::Json;

use super::logins::Slot;
use super::retries::Retries;
use super::state::Run;
use super::tool_output::Output;

/// How often a statement that has not answered is looked for on the server.
const CHECK_INTERVAL: Duration = Duration::from_secs(3);
const LOGIN_PAUSE: Duration = Duration::from_millis(200);

#[derive(Clone, Copy)]
pub enum Statement<'a> {
    /// The model's own.
    Written(&'a str),
    /// Postgres's query for the text of a function's result.
    Function { query: &'a str, is_stable: bool },
}

#[derive(Debug, Serialize)]
struct LoginSlot<'a> {
    #[serde(flatten)]
    slot: &'a ResultSlot,
    is_new_session: bool,
}

impl Run {
    /// A retry is safe: a second commit would collide with the first one's event.
    pub(super) async fn run_on_login(
        &self,
        statement: Statement<'_>,
        slot: &ResultSlot,
    ) -> Result<Output, DbError> {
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
            let slot = LoginSlot { slot, is_new_session: parked.is_none() };
            let (connection, permit) = match parked {
                Some(parked) => parked,
                None => self.log_in().await?,
            };
            let began = Instant::now();
            let outcome = tokio::select! {
                outcome = self.try_statement(&connection, statement, &slot) => outcome,
                () = Box::pin(self.until_no_statement_runs()) => Err(DbError::silence()),
            };
            if outcome.as_ref().is_err_and(|error| error.is_transient() || error.is_cancelled()) {
                drop((connection, permit));
            } else {
                self.services.logins.park(self.id(), connection, permit);
            }
            match outcome {
                Ok(output) => return Ok(output),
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
        slot: &LoginSlot<'_>,
    ) -> Result<Output, DbError> {
        let recorder = self.keys().await?.recorder.expose();
        let (call, query, returns_rows, is_stable) = match statement {
            Statement::Written(query) => {
                ("SELECT agents.sql_tool_run($4, $5)", query, connection.returns_rows(query).await?, false)
            }
            Statement::Function { query, is_stable } => (query, "", false, is_stable),
        };
        // See `sql_tool_only_read`. The fences make Postgres call each function once, and in this order.
        // They and a second call cost 0.4 ms, which only a new session gains back.
        let sql = match slot.is_new_session {
            true => format!(
                "SELECT CASE WHEN only_read THEN result END, \
                        CASE WHEN NOT only_read THEN agents.sql_tool_record($1, $2, result) END \
                 FROM (SELECT result, agents.sql_tool_only_read(result, $3) AS only_read \
                       FROM (SELECT ({call}) AS result OFFSET 0) called OFFSET 0) checked"
            ),
            false => format!("SELECT NULL::pg_catalog.text, agents.sql_tool_record($1, $2, ({call}))"),
        };
        let row = connection
            .query_typed_one(&sql, params![recorder, Json(slot), is_stable, query, returns_rows])
            .await?;
        Ok(match row.try_get::<_, Option<String>>(0)? {
            Some(result) => Output::Unrecorded(result.into()),
            None => Output::Recorded(row.try_get::<_, Json<_>>(1)?.0),
        })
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
