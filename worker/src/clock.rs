//! A run's clock. It stands still while the run only queues for a model, or its sql tool for a connection.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout};

#[derive(Default)]
pub struct Clock(watch::Sender<State>);

#[derive(Clone, Copy, Default)]
struct State {
    has_started: bool,
    queued: u32,
    served: u32,
}

impl State {
    fn is_ticking(&self) -> bool {
        self.has_started && (self.queued == 0 || self.served > 0)
    }
}

/// Counts a call as queued or served until it is dropped.
pub struct Counted<'a>(&'a Clock, fn(&mut State) -> &mut u32);

impl Clock {
    pub fn start(&self) {
        self.change(|state| state.has_started = true);
    }

    pub fn queued(&self) -> Counted<'_> {
        self.count(|state| &mut state.queued)
    }

    pub fn served(&self) -> Counted<'_> {
        self.count(|state| &mut state.served)
    }

    fn count(&self, counter: fn(&mut State) -> &mut u32) -> Counted<'_> {
        self.change(|state| *counter(state) += 1);
        Counted(self, counter)
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        self.0.send_if_modified(|state| {
            let was_ticking = state.is_ticking();
            change(state);
            was_ticking != state.is_ticking()
        });
    }

    pub async fn run_out(&self, mut left: Duration) {
        let mut state = self.0.subscribe();
        loop {
            let _ = state.wait_for(State::is_ticking).await;
            let since = Instant::now();
            if timeout(left, state.wait_for(|state| !state.is_ticking())).await.is_err() {
                return;
            }
            left = left.saturating_sub(since.elapsed());
        }
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.change(|state| *self.1(state) -= 1);
    }
}
