//! Starting the `on_complete` calls that are due, and the completion checks of external runs.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use base::ids::RunId;
use base::supervisor::supervise;
use parking_lot::Mutex;
use pg::report;
use store::Store;
use store::callbacks::{Callback, ExitedRun};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::automation::write_answers;

const POLL: Duration = Duration::from_secs(1);
/// Each call that ends is a hint. So wait this many times a search's duration before repeating it, up to `MAX_REST`.
const REST_FACTOR: u32 = 10;
const MAX_REST: Duration = Duration::from_millis(50);

pub struct Callbacks {
    store: Store,
    /// Says that one may be due.
    hint: Arc<Notify>,
    /// Cuts off the calls. They roll back, and another worker makes them again.
    stopping: CancellationToken,
    begun_tasks: Mutex<HashSet<i64>>,
    begun_runs: Mutex<HashSet<RunId>>,
    tasks: TaskTracker,
}

impl Callbacks {
    pub fn new(store: Store, hint: Arc<Notify>, stopping: CancellationToken) -> Arc<Callbacks> {
        let (begun_tasks, begun_runs, tasks) = Default::default();
        Arc::new(Callbacks { store, hint, stopping, begun_tasks, begun_runs, tasks })
    }

    pub async fn serve(self: Arc<Self>) {
        while !self.tasks.is_closed() {
            let (begun, began) = (Vec::from_iter(self.begun_tasks.lock().iter().copied()), Instant::now());
            let due = report("finding callbacks", self.store.due_callbacks(&begun).await).unwrap_or_default();
            for callback in due.callbacks {
                self.begun_tasks.lock().insert(callback.task_id);
                self.spawn(self.clone().call(callback));
            }
            for run in due.exited_runs {
                if self.begun_runs.lock().insert(run.run_id) {
                    self.spawn(self.clone().check(run));
                }
            }
            sleep(MAX_REST.min(began.elapsed() * REST_FACTOR)).await;
            let _ = timeout(POLL, self.hint.notified()).await;
        }
    }

    fn spawn(&self, call: impl Future<Output = ()> + Send + 'static) {
        let call = supervise("the calling of callbacks", call);
        self.tasks.spawn(self.stopping.clone().run_until_cancelled_owned(call));
    }

    async fn call(self: Arc<Self>, callback: Callback) {
        let has_moved = match self.store.call_back_on_complete(&callback).await {
            Ok(was_called) => was_called,
            Err(error) => self.store.postpone_callback(callback.task_id, &error).await.unwrap_or(false),
        };
        self.begun_tasks.lock().remove(&callback.task_id);
        if has_moved {
            self.hint.notify_one();
        }
    }

    async fn check(self: Arc<Self>, ExitedRun { run_id, check, trigger }: ExitedRun) {
        let mut checked = match &check {
            Some(check) => self.store.call_back_on_answers(check, run_id, None).await,
            None => Ok(true),
        };
        if let (Ok(true), Some(trigger)) = (&checked, &trigger) {
            checked = write_answers(&self.store, trigger, run_id, None).await.map(|()| true);
        }
        let is_decided = match &checked {
            Ok(is_checked) => *is_checked,
            Err(error) => !error.is_transient(),
        };
        if is_decided {
            report("ending an external run", self.store.end_exited_run(run_id, checked.err().as_ref()).await);
        }
        self.begun_runs.lock().remove(&run_id);
    }

    pub async fn until_idle(&self) {
        self.tasks.close();
        self.tasks.wait().await;
    }
}
