//! The scripted provider and LiteLLM as processes on loopback, which end when dropped.

use std::fs::{self, File};
use std::net::TcpListener;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use pg_agents_tests::http;
use serde_json::json;
use tempfile::TempDir;

use super::load::Api;
use crate::peer;

/// The provider's key, and LiteLLM's.
pub const KEY: &str = "sk-bench-0123456789abcdef0123456789abcdef";

/// Each of LiteLLM's processes spends many seconds of CPU time on imports.
const START_UP: Duration = Duration::from_secs(300);

/// LiteLLM as its makers advise for production, with nothing fetched and nothing reported.
pub const LITELLM_ENVIRONMENT: [(&str, &str); 11] = [
    ("LITELLM_MODE", "PRODUCTION"),
    ("LITELLM_LOG", "ERROR"),
    ("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True"),
    ("LITELLM_LOCAL_AUTOROUTER_PRESETS", "True"),
    ("LITELLM_LOCAL_BLOG_POSTS", "True"),
    ("LITELLM_LOCAL_MODEL_COST_MAP", "True"),
    ("LITELLM_LOCAL_POLICY_TEMPLATES", "True"),
    ("LITELLM_TELEMETRY_DISABLED", "true"),
    ("DO_NOT_TRACK", "1"),
    ("HF_HUB_OFFLINE", "1"),
    ("OTEL_SDK_DISABLED", "true"),
];

pub struct Server {
    pub origin: String,
    process: Child,
    folder: TempDir,
}

impl Server {
    pub async fn provider() -> Self {
        let program =
            std::env::current_exe().expect("this program's path").with_file_name("scripted-provider");
        let port = free_port();
        let mut command = Command::new(program);
        command.arg(format!("127.0.0.1:{port}")).env("SCRIPTED_PROVIDER_KEY", KEY);
        Self::start(command, TempDir::new().expect("a folder"), port, "/healthz").await
    }

    /// Its Python path serves Chat Completions, and its Rust path Messages.
    pub async fn litellm(api: Api, provider: &Server, processes: usize) -> Self {
        let (folder, port) = (TempDir::new().expect("a folder"), free_port());
        let (set, model, base) = match api {
            Api::Chat => ("litellm", "openai/gpt-4o-mini", format!("{}/v1", provider.origin)),
            _ => ("litellm-rust", "anthropic/claude-haiku-4-5", provider.origin.clone()),
        };
        let upstream = json!({"model": model, "api_base": base, "api_key": KEY});
        let config = json!({
            "model_list": [{"model_name": api.model(), "litellm_params": upstream}],
            "general_settings": {"master_key": KEY},
        });
        fs::write(folder.path().join("config.yaml"), config.to_string()).expect("a config file");

        let mut command = Command::new(peer::installed(set).join("litellm"));
        // A bare environment has no PYTHONDONTWRITEBYTECODE to slow it, and no proxy or database to find.
        command.env_clear().envs(LITELLM_ENVIRONMENT).env("HOME", folder.path());
        command.envs((api != Api::Chat).then_some(("LITELLM_RUST_FIRST", "true")));
        command.args(["--config", "config.yaml", "--host", "127.0.0.1", "--port", &port.to_string()]);
        command.args(["--num_workers", &processes.to_string()]);
        // By default it kills a worker that takes 5 seconds to start, which on a small machine is every one.
        command.args(["--timeout_worker_healthcheck", &START_UP.as_secs().to_string()]);
        Self::start(command, folder, port, "/health/liveliness").await
    }

    async fn start(mut command: Command, folder: TempDir, port: u16, health: &str) -> Self {
        let log = File::create(folder.path().join("log")).expect("a log file");
        command.current_dir(&folder).stdout(log.try_clone().expect("a second handle")).stderr(log);
        let process = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let mut server = Self { origin: format!("http://127.0.0.1:{port}"), process, folder };
        let (client, url) = (http(), format!("{}{health}", server.origin));
        let deadline = Instant::now() + START_UP;
        while !client.get(&url).timeout(START_UP).send().await.is_ok_and(|response| response.status() == 200)
        {
            assert!(matches!(server.process.try_wait(), Ok(None)), "{command:?} exited");
            assert!(Instant::now() < deadline, "{url} never answered");
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        server
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = fs::read_to_string(self.folder.path().join("log")).unwrap_or_default();
            eprintln!("{}", &log[log.floor_char_boundary(log.len().saturating_sub(3_000))..]);
        }
        // Asked, and not killed, LiteLLM takes its worker processes with it.
        if matches!(self.process.try_wait(), Ok(None)) {
            let _ = kill(Pid::from_raw(self.pid().cast_signed()), Signal::SIGTERM);
            let _ = self.process.wait();
        }
    }
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").and_then(|listener| listener.local_addr()).expect("a free port").port()
}
