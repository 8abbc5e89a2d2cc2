//! Answering the built-in loop when it runs in a sandbox.

use std::sync::Arc;

use anyhow::Context;
use outbound::Redactor;
use runtime::host::{Host, Inbox, RunContext, Stopped, ToolResult};
use runtime::link::{self, Channel, HostCall, MAX_FRAME_BYTES};
use tokio_util::task::AbortOnDropHandle;

use super::files::Files;
use crate::redaction::redact_message;
use crate::spec::AgentRun;

type Prefetched = (Result<RunContext, Stopped>, Option<Result<Inbox, Stopped>>);

/// The answers to a loop's first calls, fetched once its sandbox has been started. Not earlier, since taking the
/// inbox writes tasks into the transcript, and the start may take minutes, or fail.
pub struct Prefetch(AbortOnDropHandle<Prefetched>);

impl Prefetch {
    pub fn begin(host: Arc<impl Host + Send + 'static>) -> Prefetch {
        Prefetch(AbortOnDropHandle::new(tokio::spawn(async move {
            let context = host.open().await;
            // A loop with a transcript may have calls to finish before it takes its inbox.
            let is_new = context.as_ref().is_ok_and(|context| context.events.is_empty());
            (context, if is_new { Some(host.take_inbox().await) } else { None })
        })))
    }
}

pub async fn serve(
    channel: &mut Channel,
    host: &impl AgentRun,
    prefetch: Prefetch,
    files: &Files,
    redactor: &Redactor,
) -> anyhow::Result<()> {
    let (context, mut inbox) = prefetch.0.await?;
    let mut context = Some(context);
    loop {
        let call = match link::receive(channel, MAX_FRAME_BYTES).await? {
            // It is made of what was recorded, and so redacted, before.
            call @ HostCall::CallModel(_) => call,
            call => redact_message(redactor, call)?,
        };
        let answer = match call {
            HostCall::Open => serde_json::to_vec(&context.take().context("the loop has opened before")?),
            HostCall::TakeInbox => match inbox.take() {
                Some(inbox) => serde_json::to_vec(&inbox),
                None => serde_json::to_vec(&host.take_inbox().await),
            },
            HostCall::CallModel(call) => serde_json::to_vec(&host.call_model(call).await),
            HostCall::CallTool(call) => serde_json::to_vec(&host.call_tool(call).await),
            HostCall::RecordResult(result) => {
                // Only changes that have been checked, and whose content is stored, reach the database.
                let result = ToolResult { files: files.take_staged(), ..result };
                serde_json::to_vec(&host.record_result(result).await)
            }
            HostCall::RecordNotice(text) => serde_json::to_vec(&host.record_notice(text).await),
            HostCall::OfferResult(result) => serde_json::to_vec(&host.offer_result(result).await),
            HostCall::OpenTasks => serde_json::to_vec(&host.open_tasks().await),
            HostCall::ListCredentials => serde_json::to_vec(&host.held_credentials().await),
            HostCall::End(ending) => serde_json::to_vec(&host.end(ending).await),
        };
        link::send_bytes(channel, &answer?).await?;
    }
}
