//! What most benchmarks stand on: a durable Postgres, the scripted model, and an owner.

use std::fs;
use std::time::{Duration, Instant};

use pg_agents_tests::provider::API_KEY;
use pg_agents_tests::{Postgres, PostgresOptions, Session, Worker, WorkerOptions, promptly};
use serde_json::json;
use uuid::Uuid;

use crate::figure::rounded;
use crate::model::{self, Model};

pub struct Rig {
    pub model: Model,
    pub owner: Session,
    pub superuser: Session,
    pub db: Postgres,
}

/// Runs statements that may take minutes, and returns the seconds that they took.
pub async fn timed(session: &Session, script: &str) -> f64 {
    let began = Instant::now();
    session.client.batch_execute(script).await.unwrap_or_else(|error| panic!("{script}\n{error:?}"));
    began.elapsed().as_secs_f64()
}

/// The one value of a query that may take minutes.
pub async fn number(session: &Session, query: &str) -> f64 {
    let row = session.client.query_one(&format!("SELECT ({query})::float8"), &[]).await;
    row.unwrap_or_else(|error| panic!("{query}\n{error:?}")).get(0)
}

/// Waits until a query finds no row. It asks often, since the wait is being timed.
pub async fn until_none(session: &Session, query: &str) {
    promptly(query, async {
        while !session.rows(&format!("{query} LIMIT 1"), &[]).await.is_empty() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    })
    .await;
}

/// The bytes on disk of the tables that match a condition on `pg_class`, with their indexes and TOAST.
pub async fn disk_bytes(session: &Session, tables: &str) -> f64 {
    let query =
        format!("SELECT sum(pg_total_relation_size(oid)) FROM pg_class WHERE relkind = 'r' AND {tables}");
    number(session, &query).await
}

/// A new login over TCP with a password, as workers, agents and peers have. `rights` ends its CREATE ROLE.
pub async fn remote_login(db: &Postgres, role: &str, rights: &str) -> Session {
    let password = db.worker_password();
    db.superuser().await.execute(&format!("CREATE ROLE {role} LOGIN PASSWORD '{password}' {rights}")).await;
    db.login_with_password(role, password).await.expect("the role logs in")
}

pub async fn postmaster(superuser: &Session) -> u32 {
    let folder = superuser.value("SHOW data_directory", &[]).await;
    let file = fs::read_to_string(format!("{}/postmaster.pid", folder.as_str().expect("a path")));
    file.ok().and_then(|text| text.lines().next()?.parse().ok()).expect("the server's pid")
}

pub fn spawn_tickets(first: usize, last: usize) -> String {
    format!("SELECT count(spawn_agent('Ticket ' || n)) FROM generate_series({first}, {last}) n")
}

impl Rig {
    pub async fn start() -> Self {
        Self::on(Postgres::options()).await
    }

    pub async fn on(options: PostgresOptions) -> Self {
        let db = options.durable().start().await;
        let (owner, superuser) = (db.owner("bench").await, db.superuser().await);
        let setup = r#"SELECT register_model('bench', 'chat', 0.01, 0.05, '{"default": true}')"#;
        superuser.execute(setup).await;
        superuser.execute(model::NOTES).await;
        owner
            .define(
                "reader",
                json!({"tools": ["sql"], "max_steps": 1_000, "budget_usd": 10, "timeout_seconds": 0}),
            )
            .await;
        Self { model: Model::start().await, owner, superuser, db }
    }

    pub fn worker(&self) -> WorkerOptions {
        Worker::on(&self.db).openai(&self.model.url(), API_KEY)
    }

    pub async fn postmaster(&self) -> u32 {
        postmaster(&self.superuser).await
    }

    /// The transaction ids, the bytes of WAL and the bytes of our tables, so far.
    pub async fn writes(&self) -> [f64; 3] {
        [
            number(&self.superuser, "pg_snapshot_xmax(pg_current_snapshot())::text").await,
            number(&self.superuser, "pg_current_wal_lsn() - '0/0'").await,
            disk_bytes(&self.superuser, "relnamespace = 'agents_private'::regnamespace").await,
        ]
    }

    /// The transaction ids, KB of WAL and KB of tables that each of `count` things took since `before`.
    pub async fn writes_for_each(&self, before: [f64; 3], count: usize) -> [f64; 3] {
        let after = self.writes().await;
        [(0, 1.0), (1, 1e3), (2, 1e3)].map(|(n, unit)| (after[n] - before[n]) / unit / count as f64)
    }

    pub async fn note_writes(&self, thing: &str, before: [f64; 3], count: usize) -> String {
        let [ids, wal, disk] = self.writes_for_each(before, count).await.map(rounded);
        format!("{thing} took {ids} transaction ids, {wal} KB of WAL and {disk} KB of tables.")
    }

    /// Waits until the model has given this many answers in all, and every task and run is over.
    pub async fn drained(&self, answers: usize) {
        self.model.answered(answers).await;
        // The orders keep the plans on the indexes of what is open.
        for open in
            ["tasks WHERE outcome IS NULL ORDER BY path[1]", "runs WHERE ended_at IS NULL ORDER BY agent_id"]
        {
            until_none(&self.superuser, &format!("SELECT 1 FROM agents_private.{open}")).await;
        }
    }

    /// Runs `count` more one-call agents, and returns the seconds to spawn them and the seconds to drain them.
    pub async fn run_tickets(&self, count: usize) -> [f64; 2] {
        let before = self.model.tally().answers;
        let spawning = timed(&self.owner, &spawn_tickets(before + 1, before + count)).await;
        let began = Instant::now();
        self.drained(before + count).await;
        [spawning, began.elapsed().as_secs_f64()]
    }

    /// Runs an agent that reads this many notes, one a step.
    pub async fn run_steps(&self, steps: usize) -> Uuid {
        let (prompt, before) = (model::steps_prompt(steps), self.model.tally().answers);
        let agent = self.owner.spawn(json!({"definition": "reader", "prompt": prompt})).await;
        self.drained(before + 1).await;
        assert_eq!(self.owner.completed(agent).await["text"], model::answer_to(&prompt));
        agent
    }

    /// Asserts that there are this many agents, each with the answer to its own prompt and a bill for it.
    pub async fn assert_done(&self, count: usize) {
        let done = "SELECT count(*) FROM agent_results r JOIN tasks t USING (agent_id) JOIN messages m ON m.id = t.message_id
                    WHERE r.status = 'completed' AND r.cost_usd > 0
                      AND r.final_result ->> 'text' = 'Done: ' || (m.content ->> 'text')";
        let billed =
            "SELECT count(DISTINCT agent_id) FROM llm_requests WHERE status_code = 200 AND NOT estimated";
        assert_eq!(number(&self.superuser, done).await, count as f64, "agents with the right answer");
        assert_eq!(number(&self.superuser, billed).await, count as f64, "agents in the ledger");
        assert_eq!(self.model.tally().answers, count, "answers that the model gave");
    }
}
