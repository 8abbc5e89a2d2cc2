//! The `exec` tool.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use pg_agents_runtime::link::{CommandOutput, WORKSPACE};
use serde::Deserialize;

use crate::process::{End, Launcher, excerpt};

const KEPT_BYTES: usize = 150_000;
const DEFAULT_TIMEOUT_MS: u64 = 120_000;
const MAX_TIMEOUT_MS: u64 = 300_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Arguments {
    command: Vec<String>,
    timeout_ms: Option<u64>,
    cwd: Option<String>,
}

/// It is an error only if the command did not start, or did not exit by itself.
pub async fn run(launcher: &mut Launcher, arguments: &str) -> CommandOutput {
    try_run(launcher, arguments).await.unwrap_or_else(|error| CommandOutput {
        text: format!("{:.2000}", format!("{error:#}")),
        is_error: true,
    })
}

async fn try_run(launcher: &mut Launcher, arguments: &str) -> anyhow::Result<CommandOutput> {
    let Arguments { command, timeout_ms, cwd } = serde_json::from_str(arguments)
        .context(r#"the arguments of exec must be JSON such as {"command": ["sh", "-c", "ls -l"]}"#)?;
    let timeout_ms = timeout_ms.unwrap_or(DEFAULT_TIMEOUT_MS);
    ensure!((1..=MAX_TIMEOUT_MS).contains(&timeout_ms), "timeout_ms must be from 1 to {MAX_TIMEOUT_MS}");

    let running = launcher.start(&command, &Path::new(WORKSPACE).join(cwd.unwrap_or_default()))?;
    let (mut stdout, mut stderr) = (excerpt(KEPT_BYTES), excerpt(KEPT_BYTES));
    let end = launcher
        .finish(running, tokio::time::sleep(Duration::from_millis(timeout_ms)), &mut stdout, &mut stderr)
        .await?;

    let mut text = match end {
        End::Exited(code) => format!("exited with code {code}"),
        End::Killed(signal) => format!("killed: signal {signal}"),
        End::OutOfMemory => "killed: out of memory (files in /workspace and /tmp count too)".to_owned(),
        End::TimedOut => format!("timed out after {timeout_ms} ms"),
    };
    for (name, output) in [("stdout", stdout.text()), ("stderr", stderr.text())] {
        if !output.is_empty() {
            let line_end = if text.ends_with('\n') { "" } else { "\n" };
            text.push_str(&format!("{line_end}[{name}]\n{output}"));
        }
    }
    Ok(CommandOutput { text, is_error: !matches!(end, End::Exited(_)) })
}
