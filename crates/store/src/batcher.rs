//! Many callers' requests in one transaction. Whatever comes while one batch commits makes up the
//! next, so an idle worker adds no delay and a busy one pays for few commits.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use base::clock;
use base::supervisor::supervise;
use pg::{DbError, Pool, params};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{mpsc, oneshot};
use tokio_postgres::types::Json;
use wire::json::enclosed_in;

/// A batch of this many shows that the worker is busy.
const BUSY_REQUESTS: usize = 24;
const MAX_BYTES: usize = 4 << 20;

/// A call that answers requests in order. It must be safe to repeat.
pub trait Batched: Send + Sync + 'static {
    /// What `commit` needs to know of a request, besides its JSON.
    type Label: Send + Sync;
    type Answer: Send;

    const MAX_REQUESTS: usize = 256;

    /// How long a busy worker gathers requests between batches.
    const LINGER: Duration = Duration::ZERO;

    /// A larger request gets a transaction of its own.
    const MAX_SHARED_BYTES: usize = usize::MAX;

    /// What a label adds to the size of its request.
    fn bytes_in(_label: &Self::Label) -> usize {
        0
    }

    fn commit(
        &self,
        requests: &[(Self::Label, String)],
    ) -> impl Future<Output = Result<Vec<Self::Answer>, DbError>> + Send;
}

type Waiter<B> = oneshot::Sender<Result<<B as Batched>::Answer, DbError>>;
type Queued<B> = ((<B as Batched>::Label, String), Waiter<B>);

pub struct Batcher<B: Batched> {
    work: Arc<B>,
    requests: mpsc::UnboundedSender<Queued<B>>,
}

impl<B: Batched> Clone for Batcher<B> {
    fn clone(&self) -> Self {
        Batcher { work: self.work.clone(), requests: self.requests.clone() }
    }
}

impl<B: Batched> Batcher<B> {
    pub fn start(work: B) -> Batcher<B> {
        let (requests, queue) = mpsc::unbounded_channel();
        let work = Arc::new(work);
        tokio::spawn(supervise("a batcher", serve(work.clone(), queue)));
        Batcher { work, requests }
    }

    /// Waits for as long as Postgres is unavailable.
    pub async fn call(
        &self,
        label: B::Label,
        request: &(impl Serialize + Sync),
    ) -> Result<B::Answer, DbError> {
        let json = serde_json::to_string(request).map_err(DbError::unavailable)?;
        let (waiter, answer) = oneshot::channel();
        if json.len() > B::MAX_SHARED_BYTES {
            tokio::spawn(commit_alone(self.work.clone(), (label, json), waiter));
        } else {
            let _ = self.requests.send(((label, json), waiter));
        }
        answer.await.unwrap_or_else(|_| Err(DbError::unavailable("the request got no answer")))
    }
}

async fn serve<B: Batched>(work: Arc<B>, mut queue: mpsc::UnboundedReceiver<Queued<B>>) {
    let size = |((label, json), _): &Queued<B>| B::bytes_in(label) + json.len();
    while let Some(first) = queue.recv().await {
        let (mut bytes, mut batch) = (size(&first), vec![first]);
        while batch.len() < B::MAX_REQUESTS
            && bytes < MAX_BYTES
            && let Ok(queued) = queue.try_recv()
        {
            bytes += size(&queued);
            batch.push(queued);
        }
        let is_busy = batch.len() >= BUSY_REQUESTS;
        let (requests, waiters): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
        match clock::stop_all_if_slow(work.commit(&requests)).await {
            Ok(answers) => {
                waiters.into_iter().zip(answers).for_each(|(waiter, answer)| _ = waiter.send(Ok(answer)))
            }
            // One request that is refused, or waits for a lock, must not fail or hold up the rest.
            Err(_) => {
                for (request, waiter) in requests.into_iter().zip(waiters) {
                    tokio::spawn(commit_alone(work.clone(), request, waiter));
                }
            }
        }
        if is_busy && !B::LINGER.is_zero() && queue.len() < B::MAX_REQUESTS / 2 {
            tokio::time::sleep(B::LINGER).await;
        }
    }
}

async fn commit_alone<B: Batched>(work: Arc<B>, request: (B::Label, String), waiter: Waiter<B>) {
    let requests = [request];
    let answers = clock::stop_all_if_slow(Pool::retry(|| work.commit(&requests))).await;
    if let Some(answer) = answers.map(|mut answers| answers.pop()).transpose() {
        let _ = waiter.send(answer);
    }
}

pub fn json_list<'a>(requests: impl Iterator<Item = &'a String> + Clone) -> String {
    enclosed_in("[", requests.map(String::as_str), "]")
}

/// A function from a JSON list of requests to a JSON list of answers.
pub struct ListFunction<T> {
    pool: Pool,
    sql: &'static str,
    answer: PhantomData<fn() -> T>,
}

impl<T: DeserializeOwned + Send + 'static> Batcher<ListFunction<T>> {
    pub fn of_function(pool: &Pool, sql: &'static str) -> Self {
        Batcher::start(ListFunction { pool: pool.clone(), sql, answer: PhantomData })
    }
}

impl<T: DeserializeOwned + Send + 'static> Batched for ListFunction<T> {
    type Label = ();
    type Answer = T;

    /// The plain install may take a second to check a large result against its schema.
    const MAX_SHARED_BYTES: usize = 32 << 10;

    const LINGER: Duration = Duration::from_millis(20);

    async fn commit(&self, requests: &[((), String)]) -> Result<Vec<T>, DbError> {
        let list = json_list(requests.iter().map(|((), json)| json));
        self.pool.call(self.sql, params![list]).await.map(|Json(answers)| answers)
    }
}
