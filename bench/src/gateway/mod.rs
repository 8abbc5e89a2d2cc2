//! Our gateway beside LiteLLM's proxy, on one provider.

mod load;
mod ours;
mod python_path;
mod rust_path;
mod servers;

pub use servers::LITELLM_ENVIRONMENT;

use servers::Server;

use crate::Size;
use crate::figure::Findings;

const CLIENTS: usize = 32;

pub async fn run(size: Size) -> Findings {
    let provider = Server::provider().await;
    eprintln!("Calling Messages, in turn with LiteLLM's Rust path");
    let mut findings = rust_path::compare(&provider, size).await;
    let Findings { figures, notes } = python_path::compare(&provider, size).await;
    findings.figures.extend(figures);
    findings.notes.extend(notes);
    findings
}
