//! A sandbox that is a server: an MCP server on stdio, or a runtime for others' commands.

use std::future::pending;
use std::path::Path;

use pg_agents_runtime::link::{self, Channel, MAX_FRAME_BYTES, Report, ServerCommand, WORKSPACE};

use crate::sandbox::Sandbox;

pub async fn pipe(
    mut sandbox: Sandbox,
    server: &ServerCommand,
    channel: Channel,
    mut stderr: Channel,
) -> anyhow::Result<Report> {
    let folder = Path::new(WORKSPACE).join(server.cwd.as_deref().unwrap_or_default());
    let (running, mut stdin) = match sandbox.launcher.start_with_stdin(&server.command, &folder) {
        Ok(started) => started,
        Err(error) => return Ok(Report::StartFailed(format!("{error:#}"))),
    };
    let (mut requests, mut responses) = tokio::io::split(channel);
    tokio::spawn(async move { tokio::io::copy(&mut requests, &mut stdin).await });
    Ok(sandbox.launcher.finish(running, pending(), &mut responses, &mut stderr).await?.into())
}

/// Goes on until the worker hangs up.
pub async fn run_commands(mut sandbox: Sandbox, mut channel: Channel) -> anyhow::Result<Report> {
    loop {
        let arguments: String = link::receive(&mut channel, MAX_FRAME_BYTES).await?;
        let output = sandbox.run("exec", &arguments, false).await?.unwrap_or_default();
        link::send(&mut channel, &output).await?;
    }
}
