//! What only a Kubernetes pod needs.

use std::fs;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use pg_agents_runtime::link::CANARY_VARIABLE;

const PATIENCE: Duration = Duration::from_secs(2);

/// The init container's job. A pod's volumes belong to root, so the sandbox mounts folders that are made here.
pub fn prepare(agentctl: &str, folders: &[&str]) -> anyhow::Result<()> {
    folders.iter().try_for_each(fs::create_dir_all)?;
    let to = Path::new(agentctl);
    fs::create_dir_all(to.with_file_name(""))?;
    fs::copy(std::env::current_exe()?, to)
        .map(drop)
        .with_context(|| format!("could not write {}", to.display()))
}

/// Prints `none` outside a pod, else `fenced`, or `open` and what a NetworkPolicy should have kept out of reach.
pub fn check_network() -> anyhow::Result<()> {
    let variable = |name| std::env::var(name).unwrap_or_default();
    let Ok(canary) = variable(CANARY_VARIABLE).parse::<SocketAddr>() else {
        println!("none");
        return Ok(());
    };
    let api_server = variable("KUBERNETES_SERVICE_HOST").parse::<IpAddr>().ok();
    let api_server = api_server.zip(variable("KUBERNETES_SERVICE_PORT").parse().ok()).map(SocketAddr::from);
    let reached: Vec<_> = [(Some(canary), "another port of the worker's"), (api_server, "the API server")]
        .into_iter()
        .filter(|(address, _)| address.is_some_and(|it| TcpStream::connect_timeout(&it, PATIENCE).is_ok()))
        .map(|(_, name)| name)
        .collect();
    match reached.is_empty() {
        true => println!("fenced"),
        false => println!("open {}", reached.join(" and ")),
    }
    Ok(())
}
