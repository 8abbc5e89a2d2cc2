//! What the black-box tests stand on: a real Postgres for each test, worker processes, and a
//! scripted model server. All of it is cleaned up on drop, also after a panic.
//!
//! ```text
//! let db = Postgres::start().await;
//! let _worker = Worker::on(&db).flag("--max-running", 1).start().await;
//! let alice = db.owner("alice").await;
//! alice.define("greeter", json!({"command": ["echo", "hello"]})).await;
//! let result = alice.run(json!({"definition": "greeter", "prompt": "Greet"})).await;
//! assert_eq!(result["final_result"], json!({"text": "hello"}));
//! ```

mod agents;
mod cells;
pub mod docker;
pub mod files;
mod images;
mod install;
pub mod kubernetes;
mod listener;
mod llama;
pub mod manual;
mod pooler;
mod postgres;
pub mod provider;
mod proxy;
mod registry;
mod replica;
mod service;
mod session;
mod site;
mod spares;
mod template;
pub mod visitor;
mod waiting;
mod worker;

pub use agents::{ExternalRun, uuid};
pub use cells::Param;
pub use images::{Backend, Image};
pub use install::{Install, RELEASED};
pub use listener::Listener;
pub use llama::Llama;
pub use pooler::Pooler;
pub use postgres::{DATABASE, INSTALLER, Postgres, PostgresOptions};
pub use proxy::Proxy;
pub use registry::Registry;
pub use replica::Replica;
pub use service::Service;
pub use session::{Refusal, Session};
pub use site::{Site, Visit};
pub use spares::Spare;
pub use waiting::{PATIENCE, eventually, promptly};
pub use worker::{Worker, WorkerOptions, http};

/// The value of a variable that `make test` exports.
fn exported(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run the tests with `make test`"))
}

/// A path in the checkout.
pub fn checkout(path: &str) -> String {
    format!("{}/../{path}", exported("CARGO_MANIFEST_DIR"))
}

/// The `bin` folder of something that `scripts/install-tool` installs.
pub fn tool(name: &str) -> String {
    let script = checkout("scripts/install-tool");
    let installed = std::process::Command::new(script).arg(name).output().expect("the script starts");
    assert!(installed.status.success(), "{}", String::from_utf8_lossy(&installed.stderr));
    String::from_utf8_lossy(&installed.stdout).trim().to_owned()
}
