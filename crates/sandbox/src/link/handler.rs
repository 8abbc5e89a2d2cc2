//! What a link needs from the agent or server that it belongs to.

use runtime::link::{Channel, Job, Service};
use tokio_util::sync::CancellationToken;

use super::files::Files;
use crate::spec::Stream;

pub trait LinkHandler: Send + Sync + 'static {
    /// The back end has started the sandbox, which has yet to ask for its job.
    fn launched(&self, _job: &Job) {}

    /// The program is about to begin.
    fn started(&self);

    /// Asked once the sandbox is to stop.
    fn saves_when_stopped(&self) -> impl Future<Output = bool> + Send {
        async { false }
    }

    /// Must not block.
    fn output(&self, stream: Stream, bytes: &[u8]);

    /// Serves one of the launch's services, until `closing` at the latest. An error ends the sandbox.
    fn serve(
        &self,
        service: Service,
        channel: Channel,
        files: &Files,
        closing: &CancellationToken,
    ) -> impl Future<Output = anyhow::Result<()>> + Send;
}
