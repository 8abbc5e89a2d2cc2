//! Ctrl-C, in the commands that cancel their agents when it is pressed.

use std::process::ExitCode;

use client::database::{Database, Row};
use client::rows::Outcome;
use client::terminal::Stream;
use tokio::signal::unix::{Signal, SignalKind, signal};
use uuid::Uuid;

use super::outcome;
use super::warnings::Warnings;

/// What a shell reports for a program that Ctrl-C ended.
pub const INTERRUPTED: u8 = 130;

/// From this call on, Ctrl-C no longer ends the program.
pub fn listen() -> anyhow::Result<Signal> {
    Ok(signal(SignalKind::interrupt())?)
}

/// Waits for `watch`, or cancels the agent at a Ctrl-C. Then prints its warnings.
pub async fn watch_or_cancel(
    db: &Database,
    agent: Uuid,
    watch: impl Future<Output = anyhow::Result<Row<Outcome>>>,
    interrupts: &mut Signal,
) -> anyhow::Result<(Row<Outcome>, ExitCode)> {
    let ended = tokio::select! {
        outcome = watch => {
            let outcome = outcome?;
            let exit_code = outcome::exit_code(&outcome);
            (outcome, exit_code)
        }
        _ = interrupts.recv() => {
            cancel(db, agent, interrupts).await?;
            (db.outcome(agent).await?, INTERRUPTED.into())
        }
    };
    Warnings::all(agent).print_new(db).await?;
    Ok(ended)
}

/// After a Ctrl-C. A second one gives up on a server that does not answer.
pub async fn cancel(db: &Database, agent: Uuid, interrupts: &mut Signal) -> anyhow::Result<()> {
    Stream::Err.say("");
    tokio::select! {
        cancelled = db.cancel(agent) => cancelled,
        _ = interrupts.recv() => anyhow::bail!("it may still be running; stop it with `pg-agents cancel {agent}`"),
    }
}
