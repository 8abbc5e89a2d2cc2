//! Finds out how a sandbox ended: from `agentctl`'s last report, or else from the back end.

use std::pin::pin;
use std::time::Duration;

use anyhow::Context;
use runtime::link::{Report, WORKER_IS_GONE};
use store::Store;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use wire::ToolCall;

use crate::backend::{Backend, SIGKILLED, Termination, wait_for_end};
use crate::link::{Link, LinkEvent, LinkHandler};
use crate::redaction::redact_message;
use crate::spec::{Exit, Program, Spec};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a back end may take to notice that a sandbox has ended.
const TERMINATION_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a program that is cancelled or has timed out gets for saving its files.
const SAVE_GRACE: Duration = Duration::from_secs(30);

pub enum Outcome {
    Exit(Exit),
    /// The built-in loop needs a new sandbox for this command.
    Restart(ToolCall),
}

/// Waits until the sandbox has ended, or is to be stopped and has saved what it may.
pub async fn wait(
    backend: &dyn Backend,
    store: &Store,
    spec: &Spec,
    link: &mut Link,
    handler: &impl LinkHandler,
    stop: &CancellationToken,
) -> Outcome {
    let interrupt = link.interrupt.clone();
    let mut ended = pin!(wait_for_report(backend, store, spec, link));
    if let Some(outcome) = stop.run_until_cancelled(&mut ended).await {
        return outcome;
    }
    if handler.saves_when_stopped().await {
        interrupt.notify_one();
        let unsaved = |why| format!("The program was stopped, and its files may not have been saved: {why}.");
        let warning = match timeout(SAVE_GRACE, ended).await {
            Ok(Outcome::Exit(Exit::NotSaved(message))) => Some(message),
            Ok(Outcome::Exit(Exit::Lost(why))) => Some(unsaved(why)),
            Ok(_) => None,
            Err(_) => Some(unsaved(format!("that took over {} seconds", SAVE_GRACE.as_secs()))),
        };
        if let Some(warning) = warning {
            store.warn(spec.agent, &warning).await;
        }
    }
    Outcome::Exit(Exit::Stopped)
}

async fn wait_for_report(backend: &dyn Backend, store: &Store, spec: &Spec, link: &mut Link) -> Outcome {
    tokio::select! {
        biased;
        _connected = link.events.recv() => {}
        ended = timeout(CONNECT_TIMEOUT, wait_for_end(backend, spec.run, Duration::from_secs(1))) => {
            return Outcome::Exit(never_connected(ended.ok()));
        }
    }
    let termination = async {
        let ended = timeout(TERMINATION_TIMEOUT, wait_for_end(backend, spec.run, Duration::from_millis(50)));
        ended.await.context("it is still running")?
    };
    let Some(LinkEvent::Ended(report)) = link.events.recv().await else {
        return Outcome::Exit(disconnected(termination.await));
    };
    let report =
        redact_message(&spec.redactor, report).unwrap_or_else(|error| Report::Broken(error.to_string()));
    Outcome::Exit(match report {
        Report::Deferred { call, unsaved } => {
            if let Some(message) = unsaved {
                store.warn(spec.agent, &message).await;
            }
            return Outcome::Restart(call);
        }
        // The model was told at the time, so its answer stands.
        Report::NotSaved(message) if matches!(spec.program, Program::Loop) => {
            store.warn(spec.agent, &message).await;
            Exit::Code(0)
        }
        Report::Exited { is_out_of_memory: true, .. } => Exit::OutOfMemory,
        // agentctl can't see the memory counters under every back end.
        Report::Exited { code: SIGKILLED, .. } => match termination.await {
            Ok(Termination { ran_out_of_memory: true, .. }) => Exit::OutOfMemory,
            _ => Exit::Code(SIGKILLED),
        },
        Report::Exited { code, .. } => Exit::Code(code),
        Report::NotSaved(message) => Exit::NotSaved(message.replace('\0', "")),
        Report::StartFailed(message) => Exit::StartFailed(message.replace('\0', "")),
        Report::Broken(message) => Exit::Lost(message.replace('\0', "")),
        Report::Started => disconnected(termination.await),
    })
}

fn disconnected(termination: anyhow::Result<Termination>) -> Exit {
    Exit::Lost(match termination {
        Ok(Termination { code: SIGKILLED, ran_out_of_memory: true, .. }) => return Exit::OutOfMemory,
        Ok(Termination { code: WORKER_IS_GONE, .. }) => {
            "the sandbox stopped itself, as its worker was silent for a whole lease".to_owned()
        }
        Ok(Termination { code, message, .. }) => {
            format!("the sandbox was ended from outside (exit code {code}) {message}")
                .trim_end()
                .replace('\0', "")
        }
        Err(error) => format!("the link to the sandbox broke: {error:#}"),
    })
}

fn never_connected(termination: Option<anyhow::Result<Termination>>) -> Exit {
    const ADVICE: &str = "it must be the static build for this machine. A worker in a container needs --link-volume, and pods a way to its --link-port";
    match termination {
        Some(Ok(Termination { ran_out_of_memory: true, .. })) => Exit::OutOfMemory,
        Some(Ok(Termination { code: SIGKILLED, .. })) => {
            Exit::Lost("the sandbox was killed as it started".to_owned())
        }
        Some(Ok(Termination { message, .. })) if !message.is_empty() => {
            Exit::StartFailed(format!("the sandbox did not start: {message}"))
        }
        Some(Ok(Termination { code, .. })) => Exit::StartFailed(format!(
            "agentctl exited with code {code} before it reached the worker; {ADVICE}"
        )),
        Some(Err(error)) => Exit::Lost(format!("the sandbox disappeared as it started: {error:#}")),
        None => Exit::StartFailed(format!("agentctl did not reach the worker in time; {ADVICE}")),
    }
}
