//! What a claim tells a worker about each run that it starts.

use std::collections::BTreeMap;

use base::fair::Rank;
use base::ids::{AgentId, RunId};
use base::secret::Secret;
use runtime::link::credentials::Credential;
use serde::Deserialize;
use serde_json::Value;
use uuid::Uuid;

use crate::callbacks::OwnersFunction;
use crate::triggers::Trigger;

#[derive(Deserialize)]
pub struct Ticket {
    pub agent_id: AgentId,
    pub root_id: AgentId,
    pub owner: String,
    /// A run without a sandbox gets none until it first uses SQL.
    pub keys: Option<Keys>,
    pub kind: RunKind,
    #[serde(rename = "pass")]
    pub run: RunInfo,
    pub definition_ref: i64,
    pub model_revision: Option<i64>,
    pub output_schema: Option<Value>,
    pub first_item_id: i64,
    /// Set if its system prompt and tools may be stored once, for all the agents that have this holder.
    pub item_holder: Option<Uuid>,
    /// The claim has begun the transcript with this.
    pub first_task: Option<FirstTask>,
    /// The ids of a program's oldest task and of its message. A failover may reuse the task's id alone.
    pub program_task: Option<(i64, Uuid)>,
    pub timeout_seconds: u64,
    pub check: Option<OwnersFunction>,
    /// The trigger whose row its result is written to.
    pub trigger: Option<Trigger>,
    pub has_callback: bool,
    pub server_count: u32,
    /// Its steps come from Postgres, not from a model.
    pub is_tool_task: bool,
    pub is_daemon: bool,
    /// Its replies show in `reply_drafts` while they are written.
    pub streams: bool,
    /// The nearest running ancestor, which may be blocked on this run.
    pub waiter_id: Option<AgentId>,
    pub sandbox: Option<SandboxSpec>,
    /// Looked up only if it could use one, or pass one to a child.
    pub credentials: Option<Vec<Credential>>,
    /// Set if the loop's calls go through the provider's Batch API.
    pub batch_api: Option<BatchApi>,
    /// An earlier run left a call in a batch.
    pub has_batch_calls: Option<bool>,
}

#[derive(Clone, Copy, Deserialize)]
pub struct BatchApi {
    /// Its tree has so many that a few direct calls, to learn the output cap, are a small part of the bill.
    pub has_many_tasks: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunKind {
    Loop,
    SandboxedLoop,
    Program,
}

#[derive(Clone, Deserialize)]
pub struct Keys {
    pub key: Secret,
    /// Lets the sql tool record its step from the agent's own session. The sandbox never has it.
    pub recorder: Secret,
}

impl Keys {
    /// For a run without a sandbox, whose keys never leave the worker.
    pub fn random() -> Keys {
        Keys { key: Secret::random(), recorder: Secret::random() }
    }

    pub fn password(&self) -> Secret {
        role_password(&self.key, &hex(&self.recorder.hash()))
    }
}

/// The password of a run's role. Its sandbox has the key but never the salt, and so cannot log in past the relay.
/// Postgres stores the salt but never the key, so any worker that is shown the key can serve `/mcp`.
pub(crate) fn role_password(key: &Secret, salt: &str) -> Secret {
    Secret::new(hex(&Secret::new([salt, key.expose()].concat()).hash()))
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// What the gateway needs to know of a run.
#[derive(Clone, Debug, Deserialize)]
pub struct RunInfo {
    pub run_id: RunId,
    /// The owner's first.
    pub account_ids: Vec<Uuid>,
    pub rank: Rank,
    /// The account on which its agent slept.
    pub budget_id: Option<Uuid>,
    pub model: Option<String>,
    extra_models: Vec<String>,
    pub fallback_models: Vec<String>,
    pub item_block: i64,
    /// A program's transcript is made from its calls. The built-in loop keeps its own.
    pub keeps_transcript: bool,
    pub has_transcript: bool,
    /// Changes with each restart, crash and failover of Postgres.
    pub epoch: i64,
    /// `None` for an external run.
    pub provider_wait_seconds: Option<u32>,
}

#[derive(Deserialize)]
pub struct FirstTask {
    pub id: i64,
    pub item: String,
}

/// The sandbox of a definition, an MCP server or a runtime.
#[derive(Deserialize)]
pub struct SandboxSpec {
    pub image: String,
    pub command: Option<Vec<String>>,
    pub cwd: Option<String>,
    #[serde(default)]
    pub env: BTreeMap<String, EnvValue>,
    /// The owner of the definition that names the secrets in `env`.
    pub defined_by: Option<String>,
    pub memory_mb: u64,
    #[serde(deserialize_with = "wire::json::float")]
    pub cpus: f64,
    pub disk_mb: u64,
    #[serde(flatten)]
    pub access: Access,
}

#[derive(Deserialize)]
#[serde(untagged)]
pub enum EnvValue {
    Text(String),
    /// The name of one of the operator's.
    Secret {
        secret: String,
    },
}

/// What a sandbox has besides its image.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Access {
    pub allow_hosts: Vec<String>,
    pub push_images: bool,
    /// It may signal to no other session.
    pub is_sealed: bool,
    /// The paths of its volumes.
    pub mounts: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("the worker could not read the agent's settings: {cause}")]
pub struct UnreadableTicket {
    pub run: Option<RunId>,
    cause: serde_json::Error,
}

impl Ticket {
    /// It has no sandbox or server to start first.
    pub fn calls_model_first(&self) -> bool {
        self.sandbox.is_none() && self.server_count == 0 && !self.is_tool_task
    }

    pub(crate) fn parse(json: &str) -> Result<Ticket, UnreadableTicket> {
        #[derive(Deserialize)]
        struct OnlyPass {
            pass: OnlyRun,
        }
        #[derive(Deserialize)]
        struct OnlyRun {
            run_id: RunId,
        }
        serde_json::from_str(json).map_err(|cause| UnreadableTicket {
            run: serde_json::from_str(json).ok().map(|ticket: OnlyPass| ticket.pass.run_id),
            cause,
        })
    }
}

impl RunInfo {
    /// The accounts end with those of its agent's path.
    pub fn agent_id(&self) -> AgentId {
        AgentId(self.account_ids.last().copied().unwrap_or_default())
    }

    pub fn models(&self) -> Vec<&str> {
        self.model.iter().chain(&self.fallback_models).chain(&self.extra_models).map(String::as_str).collect()
    }
}
