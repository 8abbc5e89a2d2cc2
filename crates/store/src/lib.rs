//! Every call of an `agents_worker` function, as a typed method of `Store`, in a file for each topic.
//!
//! A method that uses `call_retrying` or a batcher waits for as long as Postgres is unavailable, so its SQL function
//! must be safe to repeat. The others try once.

pub mod admission;
pub mod automation;
pub mod batch_apis;
mod batcher;
pub mod callbacks;
mod credentials;
pub mod drafts;
pub mod embeddings;
pub mod events;
pub mod files;
mod jobs;
pub mod ledger;
mod ledger_batch;
pub mod media;
pub mod model;
pub mod monitoring;
pub mod providers;
mod role_batch;
mod roles;
pub mod runs;
mod screens;
pub mod servers;
mod status;
mod store;
pub mod tickets;
pub mod transcripts;
pub mod triggers;
pub mod workers;
mod write_queues;

pub use status::RunStatus;
pub use store::Store;

/// The role whose members may be workers.
pub const WORKER_ROLE: &str = "agents_worker";
