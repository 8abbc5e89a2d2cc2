//! A server that is filled to one size, and a client of each kind for each caller.

use std::collections::HashMap;
use std::fs;
use std::process::{Output, Stdio};
use std::time::Instant;

use pg_agents_tests::visitor::{Visitor, give_password, serve};
use pg_agents_tests::{Postgres, Refusal, Session, Worker, WorkerOptions, uuid};
use tempfile::TempDir;
use tokio::process::Command;
use tokio_postgres::SimpleQueryMessage;

use super::mcp::Mcp;
use super::operations::{Caller, Interface, Operation, first_word};
use crate::cloning;
use crate::rig::{Rig, number};

/// The dashboard's limit on a statement, which the other callers get too.
const TIMEOUT_SECONDS: f64 = 15.0;
const FILES_A_UNIT: usize = 20;
/// The pages that the callers' statements have read, which unlike times do not vary with the machine's load.
const PAGES_READ: &str =
    "SELECT coalesce(sum(shared_blks_hit + shared_blks_read), 0) FROM pg_stat_statements(false)
                          WHERE userid NOT IN ('postgres'::regrole, 'worker'::regrole)";

#[derive(Clone, Copy)]
pub struct Sample {
    pub ms: f64,
    pub pages: f64,
    pub answer_bytes: usize,
}

pub struct Site {
    /// What each `$name` stands for, the longest names first.
    subjects: Vec<(String, String)>,
    sessions: HashMap<Caller, Session>,
    visitors: HashMap<Caller, Visitor>,
    mcps: HashMap<Caller, Mcp>,
    folder: TempDir,
    _worker: Worker,
    pub rig: Rig,
}

/// The mock provider also takes the webhooks' calls, which it refuses.
fn worker(rig: &Rig) -> WorkerOptions {
    let url = rig.model.url();
    rig.worker().without_docker().flag("--allow-host", url.split('/').nth(2).expect("a host"))
}

fn printed(output: std::io::Result<Output>, good_codes: &[i32]) -> Result<usize, String> {
    let output = output.map_err(|error| error.to_string())?;
    let is_good = output.status.code().is_some_and(|code| good_codes.contains(&code));
    if is_good { Ok(output.stdout.len()) } else { Err(String::from_utf8_lossy(&output.stderr).into_owned()) }
}

async fn run_script(rig: &Rig, file: &str, units: usize) {
    let mut psql = Command::from(rig.db.client("psql"));
    psql.args(["-X", "-v", "ON_ERROR_STOP=1", "-f", &format!("bench/src/growth/{file}")]);
    psql.arg(format!("--set=units={units}")).arg(format!("--set=provider={}", rig.model.url()));
    printed(psql.output().await, &[0]).unwrap_or_else(|error| panic!("{error}"));
}

/// The first value of each row, and the bytes of all values.
async fn query(session: &Session, sql: &str) -> Result<(Vec<String>, usize), String> {
    let messages = session.client.simple_query(sql).await.map_err(|error| Refusal::from(error).message)?;
    let (mut firsts, mut bytes) = (Vec::new(), 0);
    for message in messages {
        if let SimpleQueryMessage::Row(row) = message {
            firsts.push(row.get(0).unwrap_or_default().to_owned());
            bytes += (0..row.len()).filter_map(|column| row.get(column)).map(str::len).sum::<usize>();
        }
    }
    Ok((firsts, bytes))
}

impl Site {
    /// The statistics are left as they were when it had a few agents.
    pub async fn start(units: usize) -> Self {
        let options = Postgres::options().setting("autovacuum", "off");
        let rig = Rig::on(options.setting("shared_preload_libraries", "pg_stat_statements")).await;
        let first_worker = worker(&rig).start().await;
        run_script(&rig, "originals.sql", units).await;
        drop(first_worker);
        let originals = rig.superuser.rows("SELECT id, copies FROM originals", &[]).await;
        let original =
            |row: &serde_json::Value| (uuid(&row["id"]), row["copies"].as_u64().expect("a count") as usize);
        cloning::copy(&rig, &Vec::from_iter(originals.iter().map(original))).await;
        let (worker, url) = serve(worker(&rig)).await;
        run_script(&rig, "subjects.sql", units).await;

        let folder = TempDir::with_prefix("pg-agents-test-").expect("a temporary folder");
        fs::create_dir(folder.path().join("files")).expect("a folder");
        for n in 1..=FILES_A_UNIT * units {
            fs::write(folder.path().join(format!("files/{n}.txt")), format!("File {n}")).expect("a file");
        }
        fs::write(folder.path().join("agents.yaml"), "definitions: {applied: {tools: [sql]}}")
            .expect("a file");
        let rows = rig.superuser.rows("SELECT * FROM subjects ORDER BY length(name) DESC", &[]).await;
        let text = |value: &serde_json::Value| value.as_str().expect("a subject").to_owned();
        let subjects =
            Vec::from_iter(rows.iter().map(|row| (format!("${}", text(&row["name"])), text(&row["value"]))));

        let (sessions, visitors, mcps) = Default::default();
        let mut site = Self { subjects, sessions, visitors, mcps, folder, _worker: worker, rig };
        site.log_in(&url).await;
        site
    }

    async fn log_in(&mut self, dashboard: &str) {
        let Rig { db, superuser, owner, .. } = &self.rig;
        for (caller, role) in [(Caller::Owner, "bench"), (Caller::Admin, "admin")] {
            superuser
                .execute(&format!("ALTER ROLE {role} SET statement_timeout = '{TIMEOUT_SECONDS}s'"))
                .await;
            give_password(db, role).await;
            self.sessions.insert(caller, db.login(role).await);
            self.visitors.insert(caller, Visitor::logged_in(dashboard, role).await);
        }
        let user = db.login("bench").await;
        user.execute("SET agents.user_id = 'ann'").await;
        self.sessions.insert(Caller::User, user);
        let agent = self.fill_in("$live").parse().expect("an id");
        self.sessions.insert(Caller::Agent, owner.start_run(db, agent).await.session);
        for caller in [Caller::Owner, Caller::Agent] {
            self.mcps.insert(caller, Mcp::start(self.program(caller)).await);
        }
    }

    pub fn mcp(&mut self, caller: Caller) -> &mut Mcp {
        self.mcps.get_mut(&caller).expect("an owner or an agent calls MCP")
    }

    fn program(&self, caller: Caller) -> Command {
        let (mut program, psql) = (Command::from(Worker::program()), self.rig.db.client("psql"));
        program.envs(psql.get_envs().filter_map(|(name, value)| Some((name, value?))));
        program
            .env("PGUSER", &self.sessions[&caller].role)
            .current_dir(self.folder.path())
            .stdin(Stdio::null());
        program
    }

    fn fill_in(&self, text: &str) -> String {
        self.subjects.iter().fold(text.to_owned(), |text, (name, value)| text.replace(name, value))
    }

    /// Returns the bytes of the answer.
    async fn perform(
        &mut self,
        &Operation { interface, caller, .. }: &Operation,
        text: &str,
    ) -> Result<usize, String> {
        match interface {
            Interface::Function | Interface::View => Ok(query(&self.sessions[&caller], text).await?.1),
            // 3 says that some agents of a batch have failed.
            Interface::Cli => printed(self.program(caller).args(text.split(' ')).output().await, &[0, 3]),
            Interface::Mcp => Ok(self.mcp(caller).call(text).await?.to_string().len()),
            Interface::Page => {
                let ((path, fields), visitor) = (first_word(text), &self.visitors[&caller]);
                let (answer, good) = match fields.split_once('=') {
                    Some(field) => (visitor.post(path, &[field]).await, 303),
                    None => (visitor.get(path).await, 200),
                };
                if answer.status == good { Ok(answer.body.len()) } else { Err(answer.text()) }
            }
        }
    }

    /// Does it once. SQL is rolled back, unless it calls a procedure, which may commit.
    pub async fn sample(&mut self, operation: &Operation) -> Result<Sample, String> {
        let is_undone = operation.interface <= Interface::View && !operation.text.starts_with("CALL ");
        if is_undone {
            self.sessions[&operation.caller].execute("BEGIN").await;
        }
        let sample = self.set_up_and_time(operation).await;
        if is_undone {
            self.sessions[&operation.caller].execute("ROLLBACK").await;
        }
        sample
    }

    async fn set_up_and_time(&mut self, operation: &Operation) -> Result<Sample, String> {
        let mut text = self.fill_in(&operation.text);
        if let Some(setup) = &operation.setup {
            let (mut values, _) = query(&self.sessions[&operation.caller], &self.fill_in(setup)).await?;
            text = text.replace("$it", &values.pop().unwrap_or_default());
        }
        let (before, began) = (number(&self.rig.superuser, PAGES_READ).await, Instant::now());
        let answer = self.perform(operation, &text).await;
        let seconds = began.elapsed().as_secs_f64();
        // One that timed out counts with the time that it took.
        let answer_bytes = if seconds < TIMEOUT_SECONDS { answer? } else { answer.unwrap_or_default() };
        Ok(Sample {
            ms: seconds * 1e3,
            pages: number(&self.rig.superuser, PAGES_READ).await - before,
            answer_bytes,
        })
    }
}
