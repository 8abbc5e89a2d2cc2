//! Waiting on conditions, with one generous bound that turns a hang into a failure.

use std::time::{Duration, Instant};

/// How long anything may take before a test calls it stuck. It is no measure of speed.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Asks again and again until `holds` is true. `what` completes "gave up waiting until ...".
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !promptly(what, holds()).await {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

/// Awaits something that must not hang.
pub async fn promptly<T>(what: &str, work: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, work).await.unwrap_or_else(|_| panic!("stuck on: {what}"))
}
