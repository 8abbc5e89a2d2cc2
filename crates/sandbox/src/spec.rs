//! What to run in a sandbox, for whom, and how it ended.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::ensure;
use base::ids::{AgentId, RunId};
use base::secret::Secret;
use outbound::Redactor;
use pg::DbError;
use rules::Screen;
use runtime::host::{Host, Stopped};
use runtime::link::credentials::Credential;
use runtime::link::{HTTP_PORT, PROXY_PORT, ServerCommand, WORKSPACE};
pub use store::tickets::Access;

/// Where a sandbox sees its link's folder.
pub(crate) const MOUNT_POINT: &str = "/.pg_agents";
/// Where a sandbox sees the upper layers of its overlays.
pub(crate) const UPPER_LAYERS: &str = "/.pg_agents_changes";
pub(crate) const MAX_PROCESSES: u32 = 512;
pub(crate) const SHARED_MEMORY_MB: u64 = 64;
pub(crate) const RUN_LABEL: &str = "pg_agents.run";
pub(crate) const AGENT_LABEL: &str = "pg_agents.agent";
pub(crate) const INSTALL_LABEL: &str = "pg_agents.install";
/// Images under this name are built from this project. Whatever a public registry has under it is not ours.
pub(crate) const OWN_PREFIX: &str = "pg-agents/";

pub struct Spec {
    pub run: RunId,
    /// For a server, the server's id.
    pub agent: AgentId,
    pub key: Secret,
    pub model: Option<String>,
    pub image: String,
    pub program: Program,
    /// It may hold secrets.
    pub env: BTreeMap<String, String>,
    /// Takes those secrets out of what comes over the link.
    pub redactor: Redactor,
    pub memory_mb: u64,
    pub cpus: f64,
    pub disk_mb: u64,
    pub access: Access,
    pub credentials: Vec<Credential>,
}

/// Under `/workspace` and `/tmp`, `agentctl` can make a volume's folder by itself.
pub(crate) fn needs_mount_point(path: &str) -> bool {
    ![WORKSPACE, "/tmp"].iter().any(|writable| Path::new(path).starts_with(writable))
}

pub(crate) fn upper_layer_path(index: usize) -> String {
    format!("{UPPER_LAYERS}/{index}")
}

/// A spec's limits, as a kernel takes them.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub memory_bytes: i64,
    pub cpus: f64,
}

#[derive(Clone, Debug)]
pub enum Program {
    Loop,
    Command(Vec<String>),
    /// The image's own entry point and command.
    Image,
    /// An MCP server on stdio.
    Server(ServerCommand),
    /// A shared sandbox that runs the commands of other agents.
    Runtime,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Exit {
    Code(i32),
    /// The program exited with 0, but some files were not saved.
    NotSaved(String),
    OutOfMemory,
    /// The worker asked for it.
    Stopped,
    StartFailed(String),
    /// The sandbox was killed from outside, or its link broke.
    Lost(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// The run that a sandbox serves. Its `Host` is called only for `Program::Loop`.
pub trait AgentRun: Host + Send + Sync + 'static {
    fn gateway(&self) -> axum::Router;

    /// Makes the run's role and waits for a connection slot, and returns the role's password with the slot.
    fn admit_sql(&self) -> impl Future<Output = anyhow::Result<(Secret, Box<dyn Send + Sync>)>> + Send;

    /// `None` if the server has the session guard.
    fn sql_screen(&self) -> impl Future<Output = Result<Option<&Screen>, DbError>> + Send;

    fn held_credentials(&self) -> impl Future<Output = Result<Vec<Credential>, Stopped>> + Send;

    /// The program is about to begin.
    fn started(&self);

    /// Whether the files of this run, which has been told to stop, are to be saved first.
    fn saves_when_stopped(&self) -> impl Future<Output = bool> + Send;

    /// The built-in loop is about to continue in a new sandbox.
    fn restarting(&self) -> impl Future<Output = ()> + Send;

    /// Must not block.
    fn output(&self, stream: Stream, bytes: &[u8]);
}

/// The name becomes part of a URL on Docker's API, or of a path.
pub(crate) fn check_image_name(name: &str) -> anyhow::Result<()> {
    let is_a_name = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-/:@".contains(&byte))
        && name.split('/').all(|part| part.starts_with(|first: char| first.is_ascii_alphanumeric()));
    ensure!(is_a_name, "{name:?} is not the name of an image; use one such as python:3.13-slim");
    Ok(())
}

/// Adds `:latest` to a name that has no tag or digest.
pub(crate) fn with_tag(name: &str) -> String {
    let has_tag = name.rsplit('/').next().is_some_and(|last| last.contains(':'));
    if has_tag { name.to_owned() } else { format!("{name}:latest") }
}

impl Spec {
    /// The program's variables, except the addresses and keys of SQL and the gateway, which `agentctl` adds.
    pub(crate) fn environment(&self, database: &str) -> BTreeMap<String, String> {
        let mut env = self.proxy_variables();
        if matches!(self.program, Program::Server(_) | Program::Runtime) {
            env.extend(self.env.clone());
            return env;
        }
        env.insert("OPENAI_AGENTS_DISABLE_TRACING".to_owned(), "1".to_owned());
        if let Some(model) = &self.model {
            let names =
                ["MODEL", "OPENAI_DEFAULT_MODEL", "OPENAI_MODEL", "OPENAI_MODEL_NAME", "ANTHROPIC_MODEL"];
            env.extend(names.map(|name| (name.to_owned(), model.clone())));
        }
        env.extend(self.env.clone());
        let identity = [
            ("AGENT_ID", self.agent.to_string()),
            ("AGENT_RUN_ID", self.run.to_string()),
            ("PGUSER", self.run.role()),
            ("PGDATABASE", database.to_owned()),
        ];
        env.extend(identity.map(|(name, value)| (name.to_owned(), value)));
        env
    }

    fn proxy_variables(&self) -> BTreeMap<String, String> {
        let hosts = &self.access.allow_hosts;
        if hosts.is_empty() {
            return BTreeMap::new();
        }
        // Loopback is the sandbox's own, unless the definition asks for the worker's.
        let is_listed = |name: &str| hosts.iter().any(|host| host.split(':').next() == Some(name));
        let own = ["localhost", "127.0.0.1"].into_iter().filter(|name| !is_listed(name));
        let direct = own.fold(format!("127.0.0.1:{HTTP_PORT}"), |list, name| format!("{list},{name}"));
        let proxy = format!("http://127.0.0.1:{PROXY_PORT}");
        let variables = [("http_proxy", &proxy), ("https_proxy", &proxy), ("no_proxy", &direct)];
        let both_cases = |(name, value): (&str, &String)| {
            [name.to_owned(), name.to_uppercase()].map(|it| (it, value.clone()))
        };
        variables.into_iter().flat_map(both_cases).collect()
    }
}
