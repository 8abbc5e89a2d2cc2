//! Answering the built-in loop when it runs in a sandbox.

use pg_agents_runtime::host::{Host, ToolResult};
use pg_agents_runtime::link::{self, Channel, HostCall, MAX_FRAME_BYTES};

use super::Files;

pub async fn serve(channel: &mut Channel, host: &impl Host, files: &Files) -> anyhow::Result<()> {
    loop {
        let answer = match link::receive(channel, MAX_FRAME_BYTES).await? {
            HostCall::Open => serde_json::to_vec(&host.open().await),
            HostCall::TakeInbox => serde_json::to_vec(&host.take_inbox().await),
            HostCall::CallModel(call) => serde_json::to_vec(&host.call_model(call).await),
            HostCall::CallTool(call) => serde_json::to_vec(&host.call_tool(call).await),
            HostCall::RecordResult(result) => {
                // Only changes that have been checked, and whose content is stored, reach the database.
                let result = ToolResult { files: files.take_staged(), ..result };
                serde_json::to_vec(&host.record_result(result).await)
            }
            HostCall::RecordNotice(text) => serde_json::to_vec(&host.record_notice(text).await),
            HostCall::OfferResult(result) => serde_json::to_vec(&host.offer_result(result).await),
            HostCall::End(ending) => serde_json::to_vec(&host.end(ending).await),
        };
        link::send_bytes(channel, &answer?).await?;
    }
}
