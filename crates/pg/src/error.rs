//! Why a call to Postgres failed, and whether to retry it.

use std::error::Error;
use std::io;

use serde_json::json;
use tokio_postgres::error::SqlState;

pub const TLS_FAILED: &str = "TLS failed; check sslmode, sslrootcert and the server's certificate";

#[derive(Clone, Debug, thiserror::Error)]
pub enum DbError {
    #[error("{message}")]
    Refused { code: String, message: String, hint: Option<String> },
    /// A retry may fix it. If the connection was lost, the call may have been committed all the same.
    #[error("the database is unavailable: {0}")]
    Unavailable(Outage),
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Outage {
    cause: Cause,
    message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Cause {
    Lock,
    /// The server can take no writes: its disk is full or failing, or it is read-only.
    Storage,
    /// The connection stayed open, and no answer came.
    Silence,
    /// A login found no connection free.
    OutOfConnections,
    Other,
}

impl From<String> for Outage {
    fn from(message: String) -> Outage {
        Outage { cause: Cause::Other, message }
    }
}

/// The server does not meet one of the connection string's security settings.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Insecure(pub String);

#[derive(Debug, thiserror::Error)]
#[error("{TLS_FAILED}: {why}")]
pub struct HandshakeFailed {
    pub why: String,
    pub is_permanent: bool,
}

/// Whether one side rejected the other. Otherwise the connection broke.
pub fn is_refusal(error: &openssl::ssl::Error) -> bool {
    let is_cut_off = |it: &openssl::error::Error| it.reason().is_some_and(|it| it.contains("unexpected eof"));
    error.ssl_error().is_some_and(|stack| !stack.errors().iter().any(is_cut_off))
}

pub fn sql_state(error: &anyhow::Error) -> Option<&SqlState> {
    error.downcast_ref::<tokio_postgres::Error>()?.code()
}

/// Whether a login that failed would fail again, until somebody changes a setting or a certificate.
pub fn is_permanent(error: &anyhow::Error) -> bool {
    let Some(error) = error.downcast_ref::<tokio_postgres::Error>() else {
        return error.is::<Insecure>()
            || error.downcast_ref().is_some_and(|it: &HandshakeFailed| it.is_permanent);
    };
    match (error.code(), error.source().and_then(|cause| cause.downcast_ref::<io::Error>())) {
        (Some(state), _) => transient_cause(state.code()).is_none(),
        // Under TLS 1.3, a server's refusal of our certificate comes after the handshake.
        (_, Some(io)) => {
            io.get_ref().is_some_and(|it| it.is::<Insecure>() || it.downcast_ref().is_some_and(is_refusal))
        }
        // No channel binding, no password, or a method that we lack.
        _ => !error.is_closed(),
    }
}

/// `None` for an error that would come again.
fn transient_cause(code: &str) -> Option<Cause> {
    match code {
        "55P03" => Some(Cause::Lock),
        "53100" | "58030" | "25006" => Some(Cause::Storage),
        // Too little memory or too many connections; conflicts; a transaction's time-outs.
        "53000" | "53200" | "53300" | "40001" | "40P01" | "25P03" | "25P04" => Some(Cause::Other),
        // Lost connections and shutdowns.
        _ => ["08", "57P"].iter().any(|class| code.starts_with(class)).then_some(Cause::Other),
    }
}

impl DbError {
    pub fn unavailable(message: impl ToString) -> DbError {
        DbError::Unavailable(message.to_string().into())
    }

    pub fn refused(state: &SqlState, message: impl Into<String>) -> DbError {
        DbError::Refused { code: state.code().to_owned(), message: message.into(), hint: None }
    }

    /// An error of the server's, by its SQLSTATE.
    pub fn raised(code: String, message: String, hint: Option<String>) -> DbError {
        match transient_cause(&code) {
            Some(Cause::Lock) => {
                let message = format!("another session holds a lock; pg_locks shows which ({message})");
                DbError::Unavailable(Outage { cause: Cause::Lock, message })
            }
            Some(cause) => DbError::Unavailable(Outage { cause, message }),
            None => DbError::Refused { code, message, hint },
        }
    }

    pub fn silence() -> DbError {
        DbError::Unavailable(Outage { cause: Cause::Silence, message: "it did not answer".to_owned() })
    }

    fn cause(&self) -> Option<Cause> {
        match self {
            DbError::Unavailable(outage) => Some(outage.cause),
            DbError::Refused { .. } => None,
        }
    }

    /// Whether both are refusals, or both are outages with one cause.
    pub fn is_like(&self, other: &DbError) -> bool {
        self.cause() == other.cause()
    }

    pub fn is_transient(&self) -> bool {
        self.cause().is_some()
    }

    pub fn is_lock_timeout(&self) -> bool {
        self.cause() == Some(Cause::Lock)
    }

    pub fn is_about_storage(&self) -> bool {
        self.cause() == Some(Cause::Storage)
    }

    pub fn is_out_of_connections(&self) -> bool {
        self.cause() == Some(Cause::OutOfConnections)
    }

    pub fn is_silence(&self) -> bool {
        self.cause() == Some(Cause::Silence)
    }

    /// By `statement_timeout` or `pg_cancel_backend`.
    pub fn is_cancelled(&self) -> bool {
        self.is(&SqlState::QUERY_CANCELED)
    }

    pub fn is(&self, state: &SqlState) -> bool {
        matches!(self, DbError::Refused { code, .. } if code == state.code())
    }

    /// Postgres can't hold a value that the call carries, so it would refuse the same call for ever.
    pub fn is_about_data(&self) -> bool {
        matches!(self, DbError::Refused { code, .. } if code.starts_with("22") || code.starts_with("54"))
    }

    /// Whether another run would get the same error. It would not if the cause is that this run has ended or lost its
    /// state, or that this worker can't log in or is of another version.
    pub fn would_recur(&self) -> bool {
        let classes = ["0A", "21", "22", "23502", "23514", "2F", "38", "39", "3F", "42", "54", "P0"];
        matches!(self, DbError::Refused { code, .. } if classes.iter().any(|class| code.starts_with(class)))
            && !self.is(&SqlState::INSUFFICIENT_PRIVILEGE)
    }

    /// The error as a tool's result, in JSON.
    pub fn for_model(self) -> String {
        match self {
            DbError::Refused { message, hint: Some(hint), .. } => json!({"error": message, "hint": hint}),
            error => json!({"error": error.to_string()}),
        }
        .to_string()
    }

    pub fn of_login(error: anyhow::Error) -> DbError {
        let message = format!("{error:#}");
        let state = sql_state(&error).unwrap_or(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION);
        if is_permanent(&error) {
            return DbError::refused(state, message);
        }
        let cause =
            if *state == SqlState::TOO_MANY_CONNECTIONS { Cause::OutOfConnections } else { Cause::Other };
        DbError::Unavailable(Outage { cause, message })
    }

    /// A worker that can't trust the server could not even record a failure, so it waits, and logs why.
    pub(crate) fn of_own_login(error: anyhow::Error) -> DbError {
        match sql_state(&error) {
            Some(_) => DbError::of_login(error),
            None => DbError::unavailable(format!("{error:#}")),
        }
    }
}

/// Logs a refusal. An outage is logged only at debug, since the renewal of the lease reports it.
pub fn report<T>(what: &str, outcome: Result<T, DbError>) -> Option<T> {
    match &outcome {
        Err(error @ DbError::Refused { .. }) => tracing::error!("{what} failed: {error}"),
        Err(error) => tracing::debug!("{what} failed: {error}"),
        Ok(_) => {}
    }
    outcome.ok()
}

impl From<tokio_postgres::Error> for DbError {
    fn from(error: tokio_postgres::Error) -> DbError {
        if let Some(refusal) = error.as_db_error() {
            let (code, message) = (refusal.code().code().to_owned(), refusal.message().to_owned());
            return DbError::raised(code, message, refusal.hint().map(str::to_owned));
        }
        let cause = error.source().and_then(|cause| cause.downcast_ref::<io::Error>());
        // InvalidInput is a message that could not be encoded, which no retry fixes.
        let is_lost = error.is_closed() || cause.is_some_and(|io| io.kind() != io::ErrorKind::InvalidInput);
        let message = format!("{:#}", anyhow::Error::from(error));
        if is_lost {
            return DbError::unavailable(message);
        }
        DbError::refused(&SqlState::INTERNAL_ERROR, message)
    }
}
