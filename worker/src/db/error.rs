//! Why a call to Postgres failed, and whether to try it again.

use std::error::Error;
use std::io;

use serde_json::json;

#[derive(Clone, Debug, thiserror::Error)]
pub enum DbError {
    #[error("{message}")]
    Refused { code: String, message: String, hint: Option<String> },
    /// A retry may mend it. If the connection was lost, the call may have been committed all the same.
    #[error("the database is unavailable: {0}")]
    Unavailable(String),
}

/// Lost connections, shutdowns, too many connections, lock time-outs, deadlocks, and a demoted primary.
fn is_passing(code: &str) -> bool {
    ["08", "57P"].iter().any(|class| code.starts_with(class))
        || ["53300", "55P03", "40001", "40P01", "25006"].contains(&code)
}

impl DbError {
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
            Some(state) if !is_passing(state.code()) => {
                DbError::Refused { code: state.code().to_owned(), message, hint: None }
            }
            _ => DbError::Unavailable(message),
        }
    }
}

impl From<tokio_postgres::Error> for DbError {
    fn from(error: tokio_postgres::Error) -> DbError {
        if let Some(refusal) = error.as_db_error() {
            let (code, message) = (refusal.code().code().to_owned(), refusal.message().to_owned());
            if is_passing(&code) {
                return DbError::Unavailable(message);
            }
            return DbError::Refused { code, message, hint: refusal.hint().map(str::to_owned) };
        }
        let cause = error.source().and_then(|cause| cause.downcast_ref::<io::Error>());
        // InvalidInput is a message that could not be encoded, which no retry mends.
        let is_lost = error.is_closed() || cause.is_some_and(|io| io.kind() != io::ErrorKind::InvalidInput);
        let message = format!("{:#}", anyhow::Error::from(error));
        if is_lost {
            return DbError::Unavailable(message);
        }
        DbError::Refused { code: "XX000".to_owned(), message, hint: None }
    }
}
