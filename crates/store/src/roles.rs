//! What the dashboard and `/mcp` may ask with the worker's rights.

use std::time::Duration;

use base::ids::RunId;
use base::secret::Secret;
use pg::params;
use pg::password::{Lookup, RoleLookup};
use serde::Deserialize;

use crate::batcher::Batched;
use crate::role_batch::RoleBatch;
use crate::store::{Store, from_json};
use crate::tickets::role_password;

#[derive(Deserialize)]
struct KeyedRun {
    id: RunId,
    /// In hex. An external run has none, since its key is its password.
    salt: Option<String>,
    has_role: bool,
}

impl RoleLookup for Store {
    fn login_challenge<'a>(&'a self, role: &'a str) -> Lookup<'a, Option<String>> {
        Box::pin(
            async move { self.pool.call("SELECT agents_worker.login_challenge($1)", params![role]).await },
        )
    }

    fn is_login_proof<'a>(&'a self, role: &'a str, exchange: &'a str, proof: &'a str) -> Lookup<'a, bool> {
        let sql = "SELECT agents_worker.is_login_proof($1, $2, $3)";
        Box::pin(async move { self.pool.call(sql, params![role, exchange, proof]).await })
    }

    fn run_with_key<'a>(&'a self, key: &'a Secret) -> Lookup<'a, Option<(RunId, Secret)>> {
        Box::pin(async move {
            let sql = "SELECT agents_worker.run_with_key($1)";
            let found = self.pool.call::<Option<_>>(sql, params![&key.hash()[..]]).await?.map(from_json);
            let Some(KeyedRun { id, salt, has_role }) = found else { return Ok(None) };
            let password = salt.map_or_else(|| key.clone(), |salt| role_password(key, &salt));
            if !has_role {
                // Tried once, since a client is waiting.
                let request = self.role_request(id, &password, None).to_string();
                RoleBatch(self.pool.clone()).commit(&[((), request)]).await?;
            }
            Ok(Some((id, password)))
        })
    }

    fn is_role_busy<'a>(&'a self, role: &'a str, seconds: f64, timeout: Duration) -> Lookup<'a, bool> {
        let sql = "SELECT agents_worker.is_role_busy($1, $2)";
        Box::pin(async move { self.pool.call_within(timeout, sql, params![role, seconds]).await })
    }
}
