//! Making many runs' roles in one transaction.

use pg::{DbError, Pool, params};

use crate::batcher::{Batched, json_list};

pub(crate) struct RoleBatch(pub Pool);

impl Batched for RoleBatch {
    type Label = ();
    type Answer = ();

    /// Each role has a subtransaction, and more than 64 in a transaction slow down every session's snapshots.
    const MAX_REQUESTS: usize = 60;

    async fn commit(&self, requests: &[((), String)]) -> Result<Vec<()>, DbError> {
        let list = json_list(requests.iter().map(|((), json)| json));
        self.0.call::<bool>("SELECT agents_worker.make_roles($1::jsonb)", params![list]).await?;
        Ok(vec![(); requests.len()])
    }
}
