//! Keeping triggers going. Their tables' writers send no notification, so this polls.

use std::collections::HashSet;
use std::time::Duration;

use base::ids::RunId;
use base::supervisor::supervise;
use pg::{DbError, report};
use store::Store;
use store::triggers::{Trigger, Write};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

/// Half of the 200 ms in which a row gets its agent. With no trigger, a poll reads one page of an empty index.
const POLL: Duration = Duration::from_millis(100);
/// How often to look for changed tables and renewed budgets too.
const THOROUGH_POLL: Duration = Duration::from_secs(1);
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(1);
const PAUSE_FOR_LOCKED_ROW: Duration = Duration::from_millis(250);

pub async fn serve(store: Store, draining: CancellationToken) {
    let (mut tasks, mut busy, mut next_thorough) = (JoinSet::new(), HashSet::new(), Instant::now());
    while !draining.is_cancelled() {
        while let Some(ended) = tasks.try_join_next() {
            if let Ok(id) = ended {
                busy.remove(&id);
            }
        }
        let is_thorough = next_thorough <= Instant::now();
        if is_thorough {
            next_thorough = Instant::now() + THOROUGH_POLL;
        }
        let Some(due) = report("finding triggers' work", store.due_triggers(is_thorough).await) else {
            sleep(PAUSE_AFTER_ERROR).await;
            continue;
        };
        for trigger in due.into_iter().filter(|trigger| busy.insert(trigger.id)) {
            let (id, work) = (trigger.id, process_trigger(store.clone(), trigger, draining.clone()));
            tasks.spawn(async move {
                supervise("the work of a trigger", work).await;
                id
            });
        }
        sleep(POLL).await;
    }
    tasks.join_all().await;
}

async fn process_trigger(store: Store, trigger: Trigger, draining: CancellationToken) {
    while !draining.is_cancelled() {
        match process_page(&store, &trigger).await {
            Ok(true) => {}
            Ok(false) => return,
            Err(error) if error.is_lock_timeout() => return,
            Err(error) => {
                if !error.is_transient() {
                    report(
                        "recording a trigger's error",
                        store.note_automation_error(trigger.id, &error).await,
                    );
                }
                return sleep(PAUSE_AFTER_ERROR).await;
            }
        }
    }
}

/// Returns whether there is more to do at once.
async fn process_page(store: &Store, trigger: &Trigger) -> Result<bool, DbError> {
    let synced = store.sync_trigger(trigger).await?;
    if synced.has_ready {
        store.write_held_results(trigger).await?;
    }
    Ok(synced.has_more || synced.has_ready)
}

/// Writes the answers of a program that has exited with 0, and closes their tasks.
pub async fn write_answers(
    store: &Store,
    trigger: &Trigger,
    run: RunId,
    stdout: Option<&str>,
) -> Result<(), DbError> {
    loop {
        match store.write_answer(trigger, run, stdout).await? {
            Write::Again => {}
            Write::Locked => sleep(PAUSE_FOR_LOCKED_ROW).await,
            Write::Done | Write::Failed(_) | Write::Submitted(_) => return Ok(()),
        }
    }
}
