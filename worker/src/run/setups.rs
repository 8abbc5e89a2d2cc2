//! A cache of what definitions give the built-in loop, since a batch has many agents of one definition.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use base::semaphore::KeyedSemaphore;
use parking_lot::Mutex;
use pg::DbError;
use serde_json::json;
use store::Store;
use store::transcripts::Setup;

/// A definition never changes, but the descriptions of those that it may spawn can.
const LIFETIME: Duration = Duration::from_secs(60);

/// The server's epoch, and a definition's ref. After a failover, a lost definition's ref can be another's.
type Key = (i64, i64);

/// With a hash of all that the model is shown of it.
type Hashed = (Arc<Setup>, blake3::Hash);

struct Read {
    began: Instant,
    hashed: Hashed,
}

pub struct Setups {
    known: Mutex<HashMap<Key, Read>>,
    turns: KeyedSemaphore<Key>,
}

impl Default for Setups {
    fn default() -> Setups {
        Setups { known: Mutex::default(), turns: KeyedSemaphore::new(1) }
    }
}

impl Setups {
    /// Tools and tables can change, so a run that is told of them shares only a read that began after it asked.
    pub async fn get(&self, store: &Store, epoch: i64, definition: i64) -> Result<Hashed, DbError> {
        let (key, asked) = ((epoch, definition), Instant::now());
        let is_current =
            |read: &&Read| read.began > asked || read.hashed.0.is_fixed && read.began.elapsed() < LIFETIME;
        let current = || self.known.lock().get(&key).filter(is_current).map(|read| read.hashed.clone());
        if let Some(hashed) = current() {
            return Ok(hashed);
        }
        let _turn = self.turns.acquire(key).await;
        if let Some(hashed) = current() {
            return Ok(hashed);
        }
        let began = Instant::now();
        let setup = Arc::new(store.loop_setup(definition).await?);
        let hash = blake3::hash(json!([setup.instructions, setup.tools]).to_string().as_bytes());
        let mut known = self.known.lock();
        known.retain(|_, read| read.began.elapsed() < LIFETIME);
        known.insert(key, Read { began, hashed: (setup.clone(), hash) });
        Ok((setup, hash))
    }
}
