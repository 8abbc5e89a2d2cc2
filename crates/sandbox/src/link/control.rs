//! Sends `agentctl` its job and heartbeats, and receives its reports.

use std::io;

use runtime::link::{self, Channel, HEARTBEAT, INTERRUPT, Launch, MAX_FRAME_BYTES, Report};
use tokio::io::AsyncWriteExt;
use tokio::sync::Notify;

use super::handler::LinkHandler;

const HEARTBEATS_PER_LEASE: u32 = 5;

/// Returns the sandbox's last report. A sandbox that has hung up without one gives `None`.
pub async fn serve(
    channel: Channel,
    launch: &Launch,
    interrupt: &Notify,
    handler: &impl LinkHandler,
) -> Option<Report> {
    let (mut reports, mut to_sandbox) = tokio::io::split(channel);
    let beat = async {
        let mut sent = link::send(&mut to_sandbox, launch).await;
        while sent.is_ok() {
            let byte = tokio::select! {
                () = tokio::time::sleep(launch.lease / HEARTBEATS_PER_LEASE) => HEARTBEAT,
                () = interrupt.notified() => INTERRUPT,
            };
            sent = to_sandbox.write_u8(byte).await;
        }
        // A report may still be waiting to be read.
        std::future::pending().await
    };
    let listen = async {
        let mut report = link::receive(&mut reports, MAX_FRAME_BYTES).await?;
        if matches!(report, Report::Started) {
            handler.started();
            report = link::receive(&mut reports, MAX_FRAME_BYTES).await?;
        }
        io::Result::Ok(report)
    };
    tokio::select! { report = listen => report.ok(), never = beat => never }
}
