//! The gateway's state: the runs that may call, and the models that they call.

use std::collections::HashMap;
use std::sync::Arc;

use base::secret::Secret;
use parking_lot::Mutex;
use store::Store;
use store::model::Model;
use store::tickets::RunInfo;
use tokio::sync::{Notify, Semaphore};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::backlog::Backlog;
use crate::client::Client;
use crate::ledger::Ledger;
use crate::provider::Providers;
use crate::refusal::Refusal;
use crate::warming::Prefixes;

/// How much of attachments the calls in flight may hold together. As base64, in an item and in a body, it takes
/// nearly three times that.
pub(crate) const MEDIA_KIB: u32 = 192 << 10;
const PDF_READERS: usize = 2;

pub struct Gateway {
    pub(crate) store: Store,
    pub(crate) ledger: Ledger,
    pub providers: Providers,
    pub backlog: Arc<Backlog>,
    pub(crate) prefixes: Prefixes,
    calls_per_run: usize,
    /// A reservation names the revision that it was priced at, so Postgres refuses one from a stale entry.
    models: Mutex<HashMap<String, Arc<Model>>>,
    /// By the hash of the run's key. Postgres refuses the reservations of a run that has ended.
    clients: Mutex<HashMap<[u8; 32], Arc<Client>>>,
    pub(crate) media_memory: Arc<Semaphore>,
    pub(crate) pdf_readers: Arc<Semaphore>,
    /// This worker has pooled a call for a batch.
    pub(crate) pooled: Notify,
    pub(crate) calls: TaskTracker,
    pub(crate) closing: CancellationToken,
}

impl Gateway {
    pub fn new(store: Store, providers: Providers, calls_per_run: usize) -> Gateway {
        Gateway {
            ledger: Ledger::start(store.clone()),
            store,
            providers,
            backlog: Arc::default(),
            prefixes: Prefixes::default(),
            calls_per_run,
            models: Mutex::default(),
            clients: Mutex::default(),
            media_memory: Arc::new(Semaphore::new(MEDIA_KIB as usize)),
            pdf_readers: Arc::new(Semaphore::new(PDF_READERS)),
            pooled: Notify::new(),
            calls: TaskTracker::new(),
            closing: CancellationToken::new(),
        }
    }

    /// For a run that calls only from within this worker.
    pub fn keyless_client(&self, run: RunInfo) -> Arc<Client> {
        Arc::new(Client::new(run, self.calls_per_run, self.closing.child_token()))
    }

    pub fn admit(&self, key: &Secret, run: RunInfo) -> Arc<Client> {
        self.clients.lock().entry(key.hash()).or_insert_with(|| self.keyless_client(run)).clone()
    }

    pub fn dismiss(&self, key: &Secret) {
        self.clients.lock().remove(&key.hash());
    }

    /// Forgets the external runs that have made no call since the last time.
    pub fn forget_idle_clients(&self) {
        self.clients.lock().retain(|_, client| client.take_was_used() || Arc::strong_count(client) > 1);
    }

    pub(crate) async fn client_for(&self, key: &Secret) -> Result<Arc<Client>, Refusal> {
        let known = self.clients.lock().get(&key.hash()).cloned();
        match known {
            Some(client) => Ok(client),
            None => Ok(self.admit(key, self.find_run(key).await?)),
        }
    }

    pub(crate) async fn find_run(&self, key: &Secret) -> Result<RunInfo, Refusal> {
        self.store.find_run(key).await?.ok_or_else(Refusal::dead_key)
    }

    pub async fn model(&self, name: &str) -> Result<Arc<Model>, Refusal> {
        let known = self.models.lock().get(name).cloned();
        match known {
            Some(model) => Ok(model),
            None => self.fresh_model(name).await,
        }
    }

    pub async fn fresh_model(&self, name: &str) -> Result<Arc<Model>, Refusal> {
        let unpriced =
            || Refusal::forbidden(format!("the model {name:?} has no price. Add it with register_model."));
        let model = Arc::new(self.store.model(name).await?.ok_or_else(unpriced)?);
        self.models.lock().insert(name.to_owned(), model.clone());
        Ok(model)
    }

    /// Waits until every call is settled.
    pub async fn until_idle(&self) {
        self.calls.close();
        self.calls.wait().await;
    }

    /// Gives up on the calls in flight, which are charged their reservations.
    pub fn abandon_calls(&self) {
        self.closing.cancel();
    }
}
