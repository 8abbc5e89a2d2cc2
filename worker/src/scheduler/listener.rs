//! Hearing that there may be work, or something to stop.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::timeout;

use crate::db::Target;

/// A connection that has been quiet for this long is asked a question, and has as long to answer.
const QUIET: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Hints {
    pub work: Notify,
    pub stop: Notify,
    pub automation: Arc<Notify>,
}

pub async fn listen(target: Target, hints: Arc<Hints>) {
    loop {
        if let Err(error) = listen_until_cut_off(&target, &hints).await {
            tracing::debug!("not listening, so only polling: {error:#}");
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

async fn listen_until_cut_off(target: &Target, hints: &Hints) -> anyhow::Result<()> {
    let mut connection = target.connect().await?;
    let listen = "LISTEN agents_work; LISTEN agents_stop; LISTEN agents_automation";
    timeout(QUIET, connection.batch_execute(listen)).await??;
    // Something may have come while nobody listened.
    hints.stop.notify_one();
    loop {
        match timeout(QUIET, connection.notification()).await {
            Ok(Some(notification)) => match notification.channel() {
                "agents_stop" => hints.stop.notify_one(),
                "agents_automation" => hints.automation.notify_one(),
                _ => hints.work.notify_one(),
            },
            Ok(None) => return Ok(()),
            Err(_) => timeout(QUIET, connection.batch_execute("")).await??,
        }
    }
}
