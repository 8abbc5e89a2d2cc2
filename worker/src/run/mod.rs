//! One run, from its ticket to the record of how it ended.
//!
//! `Run`'s methods lie in layers, each of which calls only those after it: `lifecycle`, `embedding`, `host`, `tools` and
//! `model_calls`, `sql_tools`, `retries`, `state`.

mod attachments;
mod embedding;
mod ending;
mod fallbacks;
mod host;
mod lifecycle;
mod logins;
mod logs;
mod loop_model;
mod loop_state;
mod model_calls;
mod outcome;
mod programs;
mod retries;
mod row_writes;
mod server_tools;
mod services;
mod setups;
mod sql_tools;
mod state;
mod streaming;
mod tool_output;
mod tools;
mod vectors;

pub use ending::end_unstarted;
pub use logins::Logins;
pub use server_tools::server_tools;
pub use services::{ExternalTools, RunServices};
pub use state::Run;
