//! The worker's settings. A flag beats its variable, which beats the config file.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use clap::value_parser;
use gateway::ProviderSettings;
use outbound::SecretSettings;
use sandbox::{Choice, SpareLimits};

use crate::limits::{SandboxLimits, positive};

pub const DEFAULT_LISTEN: &str = "127.0.0.1:5052";

#[derive(clap::Args)]
pub struct Settings {
    /// A TOML file with any of these settings, and [providers.NAME], [secrets.NAME] and [k8s_scopes.OWNER] tables
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Where the gateway, /mcp, /metrics and /healthz are served
    #[arg(long, value_name = "ADDRESS", default_value = DEFAULT_LISTEN)]
    pub listen: SocketAddr,
    #[command(flatten)]
    pub logs: telemetry::LogSettings,
    /// For the sandboxes' links, and cached volumes [default: ~/.local/state/pg_agents]
    #[arg(long, value_name = "FOLDER")]
    state_dir: Option<PathBuf>,
    /// A direct connection for LISTEN and agents' logins, when DATABASE_URL is a pooler
    #[arg(long, value_name = "URL", hide_env_values = true, hide_default_value = true)]
    pub session_database_url: Option<String>,

    /// How many agents run at once [default: 1024]
    #[arg(long, value_name = "N", value_parser = value_parser!(i32).range(1..=100_000))]
    max_running: Option<i32>,
    /// How many of them may have a sandbox [default: --max-running if that is given, else 16]
    #[arg(long, value_name = "N", value_parser = value_parser!(i32).range(0..=100_000))]
    max_sandboxes: Option<i32>,
    /// How many database connections agents may have at once
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = value_parser!(u16).range(1..))]
    pub max_agent_connections: u16,
    /// How many model calls one run may have in flight
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = value_parser!(u16).range(1..))]
    pub max_calls_per_run: u16,

    #[command(flatten)]
    pub outbound: outbound::Settings,
    #[command(flatten)]
    pub images: sandbox::registry::Settings,
    #[command(flatten)]
    pub servers: crate::servers::Settings,

    /// What isolates agents that run commands
    #[arg(long, value_enum, default_value = "auto")]
    pub sandbox: Choice,
    #[command(flatten)]
    pub kubernetes: sandbox::kubernetes::Settings,
    /// Where bubblewrap's images are [default: where `make agent-image` and `make install` put them]
    #[arg(long, value_name = "FOLDER")]
    pub images_dir: Option<PathBuf>,
    /// The static agentctl that is put into sandboxes [default: the one beside this program]
    #[arg(long, value_name = "FILE")]
    pub agentctl: Option<PathBuf>,
    /// The Docker volume that is mounted at STATE_DIR/link, when the worker is in a container
    #[arg(long, value_name = "NAME")]
    pub link_volume: Option<String>,
    /// Run sandboxes, with a warning, where their limit on memory or on processes can't be enforced
    #[arg(long, value_name = "BOOL", action = clap::ArgAction::Set, num_args = 0..=1)]
    #[arg(default_value_t = false, default_missing_value = "true")]
    pub allow_unenforced_limits: bool,
    #[command(flatten)]
    pub(crate) sandbox_limits: SandboxLimits,
    /// How many sandboxes may be started ahead of the runs that will use them
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u16).range(0..=1000))]
    spare_sandboxes: u16,
    /// How long such a sandbox is kept unused
    #[arg(long, value_name = "SECONDS", default_value_t = 300, value_parser = value_parser!(u32).range(1..=86_400))]
    spare_sandbox_seconds: u32,
    /// The largest /workspace that is saved
    #[arg(long, value_name = "MB", default_value_t = 100, value_parser = value_parser!(u64).range(1..=1 << 20))]
    pub max_workspace_mb: u64,
    /// The disk space in --state-dir for copies of volumes; 0 keeps none
    #[arg(long, value_name = "MB", default_value_t = 2048, value_parser = value_parser!(u64).range(0..=1 << 30))]
    pub volume_cache_mb: u64,

    /// How long a worker may be silent before others take over its agents
    #[arg(long, value_name = "SECONDS", default_value_t = 15, value_parser = value_parser!(u32).range(1..=86_400))]
    lease_seconds: u32,
    /// How long an agent's or a callback's statement, or an idle transaction, may last
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = value_parser!(u32).range(1..))]
    sql_timeout_seconds: u32,
    /// How long running agents get to reach a stopping point after SIGTERM
    #[arg(long, value_name = "SECONDS", default_value_t = 20)]
    drain_seconds: u32,
    /// How much longer model calls in flight get [default: 30 times --drain-seconds, up to 600]
    #[arg(long, value_name = "SECONDS")]
    call_drain_seconds: Option<u32>,
    /// Purge the trees that have been at rest for this long [default: keep all]
    #[arg(long, value_name = "DAYS", value_parser = positive)]
    retention_days: Option<f64>,
}

impl Settings {
    pub fn state_dir(&self) -> anyhow::Result<PathBuf> {
        let home = || std::env::home_dir().map(|home| home.join(".local/state"));
        let usual = || {
            std::env::var_os("XDG_STATE_HOME")
                .map(PathBuf::from)
                .or_else(home)
                .map(|state| state.join("pg_agents"))
        };
        Ok(std::path::absolute(
            self.state_dir.clone().or_else(usual).context("there is no home folder; pass --state-dir")?,
        )?)
    }

    pub fn max_running(&self) -> i32 {
        self.max_running.unwrap_or(1024)
    }

    pub fn max_sandboxes(&self) -> i32 {
        self.max_sandboxes.or(self.max_running).unwrap_or(16)
    }

    pub fn spares(&self) -> SpareLimits {
        let lifetime = Duration::from_secs(self.spare_sandbox_seconds.into());
        SpareLimits { count: self.spare_sandboxes.into(), lifetime }
    }

    pub fn lease(&self) -> Duration {
        Duration::from_secs(self.lease_seconds.into())
    }

    pub fn sql_timeout(&self) -> Duration {
        Duration::from_secs(self.sql_timeout_seconds.into())
    }

    pub fn drain(&self) -> Duration {
        Duration::from_secs(self.drain_seconds.into())
    }

    pub fn call_drain(&self) -> Duration {
        Duration::from_secs(self.call_drain_seconds.unwrap_or(self.drain_seconds.min(20) * 30).into())
    }

    pub fn retention(&self) -> Option<Duration> {
        self.retention_days.map(|days| Duration::from_secs_f64(days * 86_400.0))
    }
}

/// What only the config file can say.
#[derive(Default, serde::Deserialize)]
#[serde(default)]
pub struct Tables {
    pub providers: BTreeMap<String, ProviderSettings>,
    pub secrets: BTreeMap<String, SecretSettings>,
    pub k8s_scopes: BTreeMap<String, crate::scopes::Bounds>,
}
