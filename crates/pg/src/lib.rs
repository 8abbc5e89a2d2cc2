//! Connections to Postgres: where it is, how to reach it safely, and a pool for the worker's own calls.

mod authentication;
mod connection;
mod conninfo;
mod error;
pub mod installed;
mod login;
mod params;
pub mod password;
mod password_file;
mod pool;
mod scram;
mod server_kind;
mod service;
mod service_file;
pub mod stall;
mod target;
mod tls;
mod transport;

pub use connection::{Canceller, Connection};
pub use error::{DbError, report};
pub use login::Session;
pub use params::typed;
pub use pool::{Params, Pool};
pub use target::Target;
