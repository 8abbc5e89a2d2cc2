//! Retrying a model's statement or an owner's function, when the database was at fault.

use std::time::Duration;

use pg::{DbError, stall};
use tokio::time::{Instant, sleep};
use tokio_postgres::error::SqlState;

use super::state::Run;

/// For errors that the statement itself may have caused, such as a deadlock or the end of its session. Each kind is
/// counted apart, so that a restart after four time-outs is not blamed on the statement.
const ATTEMPTS: usize = 5;
const MIN_PAUSE: Duration = Duration::from_millis(100);
const MAX_PAUSE: Duration = Duration::from_secs(2);
/// A statement that took longer may itself have filled the disk, or reached its `statement_timeout`.
const QUICK: Duration = Duration::from_secs(3);
/// How long a statement waits for the server to take writes again.
const STORAGE_TIMEOUT: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct Retries {
    failures: Vec<DbError>,
    paused: Duration,
}

impl Retries {
    /// How long to wait before the next attempt, or `None` to give up.
    fn pause(&mut self, error: &DbError, took: Duration) -> Option<Duration> {
        let is_servers_fault = error.is_about_storage() && took < QUICK && self.paused < STORAGE_TIMEOUT;
        if !is_servers_fault {
            self.failures.push(error.clone());
        }
        let alike = self.failures.iter().filter(|earlier| earlier.is_like(error)).count();
        let may_succeed = error.is_transient() || error.is_cancelled() && took < QUICK;
        let pause = self.paused.clamp(MIN_PAUSE, MAX_PAUSE);
        self.paused += pause;
        (may_succeed && alike < ATTEMPTS).then_some(pause)
    }

    /// Waits, with the run's clock stopped, until another attempt is worth making. Otherwise returns the error.
    pub async fn wait(&mut self, run: &Run, error: DbError, began: Instant) -> Result<(), DbError> {
        let (took, limit) = (began.elapsed(), run.services.sql_timeout);
        if took >= limit && !error.is_silence() && (error.is_transient() || error.is_cancelled()) {
            let message =
                format!("the statement passed the time limit of {} s, and was rolled back", limit.as_secs());
            return Err(DbError::refused(&SqlState::QUERY_CANCELED, message));
        }
        if error.is_about_storage() {
            stall::note_failure(&error);
        }
        let pause = self.pause(&error, took).ok_or(error)?;
        let _queued = run.client.clock.queued();
        sleep(pause).await;
        run.store().until_available().await
    }
}

impl Run {
    /// The call must be safe to repeat.
    pub(super) async fn retry_callback<T, F: Future<Output = Result<T, DbError>>>(
        &self,
        call: impl Fn() -> F,
    ) -> Result<T, DbError> {
        let mut retries = Retries::default();
        loop {
            let began = Instant::now();
            match call().await {
                Err(error) => retries.wait(self, error, began).await?,
                outcome => return outcome,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_failure_has_five_attempts_of_its_own() {
        let timed_out = DbError::refused(&SqlState::QUERY_CANCELED, "statement timeout");
        let kinds = [timed_out, DbError::unavailable("connection closed"), DbError::silence()];
        let mut retries = Retries::default();
        for error in kinds.iter().cycle().take(4 * kinds.len()) {
            assert!(retries.pause(error, Duration::ZERO).is_some(), "{error}");
        }
        for error in &kinds {
            assert_eq!(retries.pause(error, Duration::ZERO), None, "{error}");
        }
    }
}
