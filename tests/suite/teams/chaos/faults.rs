//! The faults. Each reaches only processes and containers of the test's own team.

use std::process::Command;

use nix::sys::signal::Signal;
use pg_agents_tests::docker::docker;
use pg_agents_tests::{Worker, eventually};
use serde_json::Value;

use crate::teams::team::Team;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    KillWorker,
    FreezeWorker,
    KillContainers,
    RestartPostgres,
}

impl Fault {
    pub const ALL: [Self; 4] =
        [Self::KillWorker, Self::FreezeWorker, Self::KillContainers, Self::RestartPostgres];

    pub async fn strike(self, team: &mut Team, worker: &mut Worker, dead: &mut Vec<Worker>) {
        match self {
            Self::KillWorker => {
                worker.kill().await;
                // The old one is kept, since dropping it would remove the containers that it left behind.
                dead.push(std::mem::replace(worker, start_worker(team).await));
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
                team.alice = team.db.login("alice").await;
            }
        }
    }
}

pub async fn start_worker(team: &Team) -> Worker {
    team.mortal_worker().flag("--max-running", 16).flag("--max-sandboxes", 3).start().await
}

/// The containers of these runs. `which` is a flag of `docker ps`.
pub fn containers(runs: &Value, which: &str) -> Vec<String> {
    let format = r#"{{.ID}} {{.Label "pg_agents.run"}}"#;
    let listed = docker(&["ps", which, "--filter", "label=pg_agents.run", "--format", format]);
    let is_ours = |run: &str| runs.as_array().expect("ids").iter().any(|ours| ours == run);
    let lines = listed.lines().filter_map(|line| line.split_once(' '));
    lines.filter(|(_, run)| is_ours(run)).map(|(container, _)| container.to_owned()).collect()
}
