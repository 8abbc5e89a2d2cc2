//! Sandboxes: one for each run or server that needs one, with no network, and one link to the worker.

mod agentctl;
mod backend;
mod blueprint;
mod bubblewrap;
mod chunks;
pub mod cluster;
mod docker;
mod exit;
mod folder;
mod host_overlays;
mod image_config;
pub mod kubernetes;
pub mod link;
mod options;
mod orphans;
mod provisioner;
mod redaction;
pub mod registry;
mod relay;
mod sandboxes;
mod spares;
mod spec;
mod volume_cache;

pub use blueprint::SandboxId;
pub use options::{Choice, Options};
pub use sandboxes::Sandboxes;
pub use spares::SpareLimits;
pub use spec::{Access, AgentRun, Exit, Program, Spec, Stream};
