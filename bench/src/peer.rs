//! The peers: their pinned installs, their databases on our server, and their programs in `bench/`.

use std::fmt::Display;
use std::path::PathBuf;
use std::process::Stdio;

use pg_agents_tests::provider::API_KEY;
use pg_agents_tests::{Session, promptly};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

use crate::Size;
use crate::rig::Rig;

/// Installs the packages in `bench/SET.txt` unless they are there, and returns the folder of their programs.
pub fn installed(set: &str) -> PathBuf {
    let output =
        std::process::Command::new("scripts/install-tool").arg(set).stderr(Stdio::inherit()).output();
    let output = output.expect("scripts/install-tool runs: start the benchmarks with `make bench`");
    assert!(output.status.success(), "bench/{set}.txt could not be installed");
    String::from_utf8_lossy(&output.stdout).trim().into()
}

/// A peer's rate with each of a few tunings.
pub struct Trials<T>(Vec<(f64, T)>);

impl<T: Copy + Display> Trials<T> {
    pub async fn run(size: Size, tunings: &[T], rate: impl AsyncFn(T) -> f64) -> Self {
        let mut trials = Vec::new();
        for &tuning in size.pick(tunings, &tunings[..1]) {
            trials.push((rate(tuning).await, tuning));
        }
        Self(trials)
    }

    pub fn best(&self) -> T {
        self.0.iter().max_by(|a, b| a.0.total_cmp(&b.0)).expect("a trial").1
    }

    pub fn note(&self, peer: &str) -> String {
        let tried =
            Vec::from_iter(self.0.iter().map(|(rate, tuning)| format!("{rate:.0} a second with {tuning}")));
        format!("{peer}'s trials: {}.", tried.join("; "))
    }
}

/// An empty database for a peer, on the same server as ours.
pub struct Database {
    pub url: String,
    pub session: Session,
}

impl Database {
    pub async fn create(rig: &Rig, name: &str) -> Self {
        let (password, port) = (rig.db.worker_password(), rig.db.port());
        rig.superuser.execute(&format!("CREATE ROLE {name} LOGIN PASSWORD '{password}'")).await;
        rig.superuser.execute(&format!("CREATE DATABASE {name} OWNER {name}")).await;
        let url = format!("postgresql://{name}:{password}@127.0.0.1:{port}/{name}");
        let (client, connection) =
            tokio_postgres::connect(&url, tokio_postgres::NoTls).await.expect("a login");
        tokio::spawn(connection);
        Self { url, session: Session { client, role: name.into() } }
    }
}

/// A Python program that talks in lines. It is killed when dropped.
pub struct Program {
    process: Child,
    output: Lines<BufReader<ChildStdout>>,
}

impl Program {
    pub async fn start(rig: &Rig, database: &Database, arguments: &[&str]) -> Self {
        Self::launch("durable", &rig.model.url(), &[("DATABASE_URL", &database.url)], arguments).await
    }

    /// Starts it among the packages of `bench/SET.txt`.
    pub async fn launch(set: &str, model_url: &str, variables: &[(&str, &str)], arguments: &[&str]) -> Self {
        let mut command = Command::new(installed(set).join("python"));
        // A bare environment has no tracing to turn on, and no proxy to find.
        command.env_clear().envs(variables.iter().copied()).env("DO_NOT_TRACK", "1");
        command.env("OPENAI_BASE_URL", model_url).env("OPENAI_API_KEY", API_KEY);
        command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
        let mut process = command.spawn().expect("Python starts");
        let output = BufReader::new(process.stdout.take().expect("its output")).lines();
        let mut program = Self { process, output };
        assert_eq!(program.line().await, "ready");
        program
    }

    async fn line(&mut self) -> String {
        promptly("a peer's answer", self.output.next_line())
            .await
            .ok()
            .flatten()
            .expect("the peer is running")
    }

    pub async fn ask(&mut self, line: &str) -> String {
        let input = self.process.stdin.as_mut().expect("its input");
        input.write_all(format!("{line}\n").as_bytes()).await.expect("the peer is running");
        self.line().await
    }

    /// Ends its input, and waits for it to shut down.
    pub async fn stop(mut self) {
        let status = promptly("a peer's end", self.process.wait()).await;
        assert!(status.is_ok_and(|status| status.success()), "the peer failed as it stopped");
    }

    pub fn pid(&self) -> u32 {
        self.process.id().expect("the peer is running")
    }
}
