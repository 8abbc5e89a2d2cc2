//! Why a call to Postgres failed, and whether to try it again.

use std::error::Error;
use std::io;

use serde_json::json;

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
    Other,
}

impl From<String> for Outage {
    fn from(message: String) -> Outage {
        Outage { cause: Cause::Other, message }
    }
}

/// `None` for an error that would come again.
fn passing_cause(code: &str) -> Option<Cause> {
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

    pub fn silence() -> DbError {
        DbError::Unavailable(Outage { cause: Cause::Silence, message: "it did not answer".to_owned() })
    }

    fn cause(&self) -> Option<Cause> {
        match self {
            DbError::Unavailable(outage) => Some(outage.cause),
            DbError::Refused { .. } => None,
        }
    }

    pub fn is_passing(&self) -> bool {
        self.cause().is_some()
    }

    pub fn is_lock_timeout(&self) -> bool {
        self.cause() == Some(Cause::Lock)
    }

    pub fn is_about_storage(&self) -> bool {
        self.cause() == Some(Cause::Storage)
    }

    pub fn is_silence(&self) -> bool {
        self.cause() == Some(Cause::Silence)
    }

    /// By `statement_timeout` or `pg_cancel_backend`.
    pub fn is_cancelled(&self) -> bool {
        matches!(self, DbError::Refused { code, .. } if code == "57014")
    }

    /// Postgres can't hold a value that the call carries, so it would refuse the same call for ever.
    pub fn is_about_data(&self) -> bool {
        matches!(self, DbError::Refused { code, .. } if code.starts_with("22") || code.starts_with("54"))
    }

    /// As the result of a tool.
    pub fn for_model(self) -> String {
        match self {
            DbError::Refused { message, hint: Some(hint), .. } => json!({"error": message, "hint": hint}),
            error => json!({"error": error.to_string()}),
        }
        .to_string()
    }

    pub fn of_login(error: anyhow::Error) -> DbError {
        let message = format!("{error:#}");
        match error.downcast_ref::<tokio_postgres::Error>().and_then(|error| error.code()) {
            Some(state) if passing_cause(state.code()).is_none() => {
                DbError::Refused { code: state.code().to_owned(), message, hint: None }
            }
            _ => DbError::unavailable(message),
        }
    }
}

impl From<tokio_postgres::Error> for DbError {
    fn from(error: tokio_postgres::Error) -> DbError {
        if let Some(refusal) = error.as_db_error() {
            let (code, message) = (refusal.code().code().to_owned(), refusal.message().to_owned());
            return match passing_cause(&code) {
                Some(cause) => DbError::Unavailable(Outage { cause, message }),
                None => DbError::Refused { code, message, hint: refusal.hint().map(str::to_owned) },
            };
        }
        let cause = error.source().and_then(|cause| cause.downcast_ref::<io::Error>());
        // InvalidInput is a message that could not be encoded, which no retry fixes.
        let is_lost = error.is_closed() || cause.is_some_and(|io| io.kind() != io::ErrorKind::InvalidInput);
        let message = format!("{:#}", anyhow::Error::from(error));
        if is_lost {
            return DbError::unavailable(message);
        }
        DbError::Refused { code: "XX000".to_owned(), message, hint: None }
    }
}
