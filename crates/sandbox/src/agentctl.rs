//! The worker's own copy of the static `agentctl`, which every sandbox gets a hard link to.
//!
//! It is made once, at the start. So it has the right owner and mode, and upgrading the installed programs does not
//! give a running worker another version's.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, ensure};
use tokio::process::Command;

/// Empty unless `build.rs` has built it, as it does for `cargo install`. Other builds put it beside the worker.
static EMBEDDED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/agentctl"));

/// `source` is `--agentctl`.
pub fn copy_into(state_dir: &Path, source: Option<&Path>) -> anyhow::Result<PathBuf> {
    let beside = std::env::current_exe()?.with_file_name("agentctl");
    let program = match source.or(EMBEDDED.is_empty().then_some(&beside)) {
        Some(file) => &fs::read(file).with_context(|| {
            format!("could not read {}; run `make install`, or pass --agentctl", file.display())
        })?,
        None => EMBEDDED,
    };
    // Named by its hash, since workers of different versions may share the folder.
    let name = format!("agentctl-{:.16}", blake3::hash(program).to_hex().as_str());
    let path = std::path::absolute(state_dir.join(name))?;
    let write = || {
        let partial = path.with_extension(uuid::Uuid::new_v4().to_string());
        fs::write(&partial, program)?;
        fs::set_permissions(&partial, Permissions::from_mode(0o755))?;
        fs::rename(partial, &path)
    };
    write().with_context(|| format!("could not write {}; choose another --state-dir", path.display()))?;
    Ok(path)
}

/// Runs one of its subcommands on the worker's machine.
pub async fn run(
    agentctl: &Path,
    subcommand: &str,
    arguments: &[&OsStr],
    input: Stdio,
) -> anyhow::Result<()> {
    let mut command = Command::new(agentctl);
    let ran =
        command.arg(subcommand).args(arguments).env_clear().stdin(input).kill_on_drop(true).output().await?;
    ensure!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr).trim());
    Ok(())
}
