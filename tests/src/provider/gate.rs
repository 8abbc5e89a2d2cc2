//! Holds replies back until the test lets them go, so that tests order events without sleeping.

use tokio::sync::watch;

use super::PATIENCE;

#[derive(Debug, Default)]
struct State {
    open: bool,
    arrivals: usize,
}

/// Starts closed. Clones share one state.
#[derive(Clone, Debug, Default)]
pub struct Gate(watch::Sender<State>);

impl Gate {
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets every waiting reply go, and all later ones.
    pub fn open(&self) {
        self.0.send_modify(|state| state.open = true);
    }

    /// Waits until `count` replies have come to the gate.
    pub async fn reached_by(&self, count: usize) {
        let mut state = self.0.subscribe();
        let reached = tokio::time::timeout(PATIENCE, state.wait_for(|s| s.arrivals >= count)).await.is_ok();
        assert!(reached, "{} of {count} replies came to the gate", self.0.borrow().arrivals);
    }

    pub(super) async fn pass(&self) {
        self.0.send_modify(|state| state.arrivals += 1);
        self.0.subscribe().wait_for(|state| state.open).await.expect("this gate holds the sender");
    }
}
