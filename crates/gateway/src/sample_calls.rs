//! The few direct calls that go ahead of a large batch. Its reservations are held for hours, so a cap that is too
//! high lets fewer calls in, and one that is too low costs another round.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;

/// With fewer replies than this, a cap is not lowered.
pub(crate) const LEAST_REPLIES: usize = 8;
/// A slow model's batch goes without waiting for all of them.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Default)]
pub(crate) struct SampleCalls {
    begun: AtomicUsize,
    ended: watch::Sender<usize>,
}

/// The right to make one direct call, which counts as ended when this is dropped.
pub(crate) struct Turn(Arc<SampleCalls>);

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.ended.send_modify(|ended| *ended += 1);
    }
}

impl SampleCalls {
    /// Once all turns are taken, this waits for their calls and returns `None`.
    pub async fn take_turn(self: Arc<Self>) -> Option<Turn> {
        if self.begun.fetch_add(1, Ordering::Relaxed) < LEAST_REPLIES {
            return Some(Turn(self));
        }
        let mut ended = self.ended.subscribe();
        let _ =
            timeout(PATIENCE, async { ended.wait_for(|ended| *ended >= LEAST_REPLIES).await.is_ok() }).await;
        None
    }
}
