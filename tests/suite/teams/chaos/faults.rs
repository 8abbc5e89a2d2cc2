//! The faults. Each reaches only processes and containers of the test's own team.

use std::process::Command;
use std::time::Duration;

use nix::sys::signal::Signal;
use pg_agents_tests::docker::docker;
use pg_agents_tests::provider::Gate;
use pg_agents_tests::{Proxy, Replica, Worker, eventually};
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use serde_json::Value;
use tokio::time::sleep;

use crate::teams::outages::Disk;
use crate::teams::team::Team;

/// How long a fault lasts that must outlast the workers' leases.
const PAST_THE_LEASE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    KillWorker,
    FreezeWorker,
    KillContainers,
    RestartPostgres,
    LaggingFailover,
    CrashWithAsyncCommits,
    FullDisk,
    SilentConnections,
    StatementTimeout,
    LongLock,
}

/// A worker, and the proxy through which it reaches Postgres.
pub struct Victim {
    pub worker: Worker,
    proxy: Proxy,
}

impl Victim {
    pub async fn start(team: &Team) -> Self {
        let proxy = Proxy::before(&team.db);
        let worker = team.mortal_worker().env("DATABASE_URL", proxy.worker_url());
        Self { worker: worker.flag("--max-running", 16).flag("--max-sandboxes", 3).start().await, proxy }
    }
}

impl Fault {
    pub const OF_PROCESSES: [Self; 4] =
        [Self::KillWorker, Self::FreezeWorker, Self::KillContainers, Self::RestartPostgres];
    pub const OF_THE_DATABASE: [Self; 6] = [
        Self::LaggingFailover,
        Self::CrashWithAsyncCommits,
        Self::FullDisk,
        Self::SilentConnections,
        Self::StatementTimeout,
        Self::LongLock,
    ];

    pub fn loses_commits(self) -> bool {
        matches!(self, Self::LaggingFailover | Self::CrashWithAsyncCommits)
    }

    /// Opens the gate, so that the work is in full flow when the fault strikes.
    pub async fn strike(
        self,
        gate: &Gate,
        team: &mut Team,
        victim: &mut Victim,
        dead: &mut Vec<Victim>,
        random: &mut StdRng,
    ) {
        let superuser = team.db.superuser().await;
        let configure = async |changes: &[&str]| {
            for change in changes {
                superuser.execute(&format!("ALTER SYSTEM {change}")).await;
            }
            superuser.execute("SELECT pg_reload_conf()").await;
        };
        let mut replica = None;
        if self == Self::LaggingFailover && random.random() {
            replica = Some(Replica::of(&team.db).await);
        } else if self == Self::CrashWithAsyncCommits {
            let lazy = ["SET wal_writer_delay = '10s'", "SET wal_writer_flush_after = '1GB'"];
            configure(&[&lazy[..], &["SET synchronous_commit = off"]].concat()).await;
        }
        gate.open();
        let longest = if self.loses_commits() { 1000 } else { 150 };
        sleep(Duration::from_millis(random.random_range(0..longest))).await;

        let worker = &mut victim.worker;
        match self {
            Self::KillWorker => {
                worker.kill().await;
                // The old one is kept, since dropping it would remove the containers that it left behind.
                dead.push(std::mem::replace(victim, Victim::start(team).await));
            }
            Self::FreezeWorker => {
                worker.signal(Signal::SIGSTOP);
                let frozen_at = team.alice.value("SELECT clock_timestamp()::text", &[]).await;
                let written_off =
                    "SELECT count(*) = 1 AND min(last_seen_at) > $1::timestamptz + '1 s' FROM workers";
                team.db.admin().await.until(written_off, &[&frozen_at]).await;
                worker.signal(Signal::SIGCONT);
            }
            Self::KillContainers => {
                eventually("a container is killed", async || {
                    let runs =
                        team.alice.column("SELECT id FROM agent_runs WHERE ended_at IS NULL", &[]).await;
                    let mut kill = Command::new("docker");
                    // It names those that it killed, and fails for any that had just ended.
                    let killed = kill.arg("kill").args(containers(&runs, "--all=false")).output();
                    !killed.expect("docker runs").stdout.is_empty()
                })
                .await;
            }
            Self::RestartPostgres => {
                team.db.restart().await;
            }
            Self::LaggingFailover => {
                let replica = match replica {
                    Some(replica) => replica,
                    None => Replica::of(&team.db).await,
                };
                sleep(Duration::from_millis(random.random_range(0..1000))).await;
                replica.take_over(&mut team.db).await;
            }
            Self::CrashWithAsyncCommits => {
                // It is not read before the restart.
                superuser.execute("ALTER SYSTEM RESET ALL").await;
                team.db.restart().await;
            }
            Self::FullDisk => {
                Disk::fill(&superuser).await;
                sleep(PAST_THE_LEASE).await;
                Disk::free(&superuser).await;
            }
            Self::SilentConnections => victim.proxy.silence(),
            Self::StatementTimeout => {
                superuser.execute("SET statement_timeout = 0").await;
                configure(&[&format!("SET statement_timeout = {}", random.random_range(1..20))]).await;
                // The worker's own calls set their own limit, so they are cancelled from outside.
                let cancel = "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE usename = 'worker'";
                for _ in 0..100 {
                    superuser.execute(cancel).await;
                    sleep(Duration::from_millis(15)).await;
                }
                configure(&["RESET ALL"]).await;
            }
            Self::LongLock => {
                let tables =
                    ["accounts", "events", "items", "queue", "reservations", "runs", "tasks", "workers"];
                let table = tables.choose(random).expect("a table");
                println!("locking {table}");
                superuser.execute(&format!("BEGIN; LOCK agents_private.{table}")).await;
                sleep(PAST_THE_LEASE).await;
                superuser.execute("COMMIT").await;
            }
        }
        team.alice = team.db.login("alice").await;
    }
}

/// The containers of these runs. `which` is a flag of `docker ps`.
pub fn containers(runs: &Value, which: &str) -> Vec<String> {
    let format = "{{.ID}} {{.Names}}";
    let listed = docker(&["ps", which, "--filter", "label=pg_agents.run", "--format", format]);
    let is_ours = |name: &str| {
        runs.as_array().expect("ids").iter().flat_map(Value::as_str).any(|run| name.contains(run))
    };
    let lines = listed.lines().filter_map(|line| line.split_once(' '));
    lines.filter(|(_, name)| is_ours(name)).map(|(container, _)| container.to_owned()).collect()
}
