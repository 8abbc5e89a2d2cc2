//! The ids of agents, runs and workers, which must never be mixed up.

use postgres_types::{FromSql, ToSql};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

macro_rules! id {
    ($name:ident) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSql, FromSql)]
        #[serde(transparent)]
        #[postgres(transparent)]
        pub struct $name(pub Uuid);

        impl std::fmt::Display for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
                self.0.fmt(formatter)
            }
        }
    };
}

id!(AgentId);
id!(RunId);
id!(WorkerId);

impl RunId {
    /// The Postgres role that this run logs in as.
    pub fn role(self) -> String {
        format!("agent_{}", self.0.simple())
    }
}
