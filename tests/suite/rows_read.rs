//! Hot functions read few rows, however many there are. `sql/README.md` explains the tricks that these tests pin,
//! and `programs/rows_read.sql` counts the reads and sets the limits. `--nocapture` prints the counts.

use pg_agents_tests::provider::Api;
use pg_agents_tests::{Postgres, Session, Worker, checkout};
use serde_json::{Value, json};

use crate::teams::actor::order;
use crate::teams::team::Team;

/// Every worker function is measured. These must have been called.
const HOT: [&str; 17] = [
    "claim",
    "post_ledger",
    "take_inboxes",
    "call_tool",
    "record_result",
    "submit_results",
    "end_runs",
    "write_drafts",
    "run_maintenance",
    "renew_lease",
    "due_callbacks",
    "first_step",
    "due_automation",
    "due_triggers",
    "embedding_task",
    "hold_vectors",
    "claim_batch",
];

/// What the crowd's owner does with one agent, `$1`.
const ON_ONE_AGENT: [&str; 8] = [
    "SELECT spawn_agent(parent_id => $1, idempotency_key => gen_random_uuid()::text)",
    "SELECT get_status($1)",
    "SELECT await_completion($1, 0)",
    "SELECT wait_briefly(ARRAY[$1], 1, now())",
    "SELECT read_transcript($1)",
    "SELECT * FROM agents WHERE id = $1",
    "SELECT * FROM agent_results WHERE agent_id = $1",
    "SELECT send_text($1, 'Say more')",
];

/// Only a policy keeps a reader of these from the crowd's rows.
const VIEWS: [&str; 6] = ["agents", "tasks", "agent_runs", "messages", "events", "llm_requests"];

const HOLD_SNAPSHOT: &str = "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1";

struct Measured {
    _worker: Worker,
    superuser: Session,
    team: Team,
}

impl Measured {
    async fn start() -> Self {
        let team = Team::on(Postgres::options().setting("autovacuum", "off").start().await, Api::Chat).await;
        let superuser = team.db.superuser().await;
        superuser.execute(&std::fs::read_to_string(checkout("tests/programs/rows_read.sql")).unwrap()).await;
        let callback = "CREATE FUNCTION ignore_result(agent_result) RETURNS void LANGUAGE sql AS ''";
        team.alice.execute(callback).await;
        let trigger = r#"CREATE TABLE filled (id serial PRIMARY KEY, text text);
                         SELECT create_agent_trigger('fill', 'filled', 'basic', '{"prompt": "Say hello", "write": {"text": "text"}}')"#;
        team.alice.execute(trigger).await;
        superuser
            .execute(r#"SELECT script_model('text-embedding-3-small', '[]', '{"dimensions": 4}')"#)
            .await;
        let embedding = r#"CREATE TABLE embedded (id serial PRIMARY KEY, text text DEFAULT 'Hello', vector real[]);
                           SELECT create_agent_trigger('embed', 'embedded', 'basic',
                               '{"model": "text-embedding-3-small", "write": {"embedding": "vector"}}')"#;
        team.alice.execute(embedding).await;
        let _worker = team.worker().without_docker().flag("--lease-seconds", 6).start().await;
        Self { _worker, superuser, team }
    }

    /// Takes a few agents down every hot path, one at a time.
    async fn work(&self) {
        let Self { team, superuser, .. } = self;
        let alice = &team.alice;
        for prompt in [
            order("sleep", json!({"seconds": 0.1})),
            order("run_subagent", json!({"prompt": "Say hello"})),
            order("sql", json!({"query": "SELECT 1 / 0"})),
        ] {
            alice.completed(team.spawn("member", &prompt).await).await;
        }

        let nap = order("sleep", json!({"seconds": 86_400}));
        let live =
            alice.spawn(json!({"definition": "member", "prompt": nap, "options": {"stream": true}})).await;
        alice.until("SELECT tool = 'sleep' FROM reply_drafts WHERE agent_id = $1", &[&live]).await;
        alice.rows("SELECT cancel_agent($1)", &[&live]).await;

        let lost = team.spawn("basic", "Hang").await;
        let give_to_a_dead_worker = "
            WITH call AS (UPDATE agents_private.reservations SET worker_id = id WHERE agent_id = $1 RETURNING run_id)
            UPDATE agents_private.runs SET worker_id = id WHERE id = (TABLE call)
            RETURNING pg_notify('agents_stop', '') IS NOT NULL";
        superuser.until(give_to_a_dead_worker, &[&lost]).await;
        alice.until("SELECT status = 'lost' FROM agent_runs WHERE agent_id = $1", &[&lost]).await;
        alice.rows("SELECT cancel_agent($1)", &[&lost]).await;

        let called_back = json!({"prompt": "Say hello", "options": {"on_complete": "ignore_result"}});
        alice.completed(alice.spawn(called_back).await).await;

        alice.execute("INSERT INTO filled DEFAULT VALUES").await;
        alice.until("SELECT count(text) = count(*) FROM filled", &[]).await;
        alice.execute("INSERT INTO embedded DEFAULT VALUES").await;
        alice.until("SELECT count(vector) = count(*) FROM embedded", &[]).await;
    }

    /// Users' statements run under their own planner settings, and so need the tables analyzed.
    async fn use_the_api(&self) {
        let Self { team, superuser, .. } = self;
        let (alice, agent) = (&team.alice, team.spawn("basic", "Say hello").await);
        superuser.execute("ANALYZE").await;
        alice.completed(agent).await;
        for statement in ON_ONE_AGENT {
            alice.rows("SELECT measured.statement($1, $2)", &[&statement, &agent]).await;
        }
        alice.completed(agent).await;

        let run = alice.live_agent(&team.db, json!({}), json!({})).await;
        for (reader, session) in [("an agent", &run.session), ("an owner", &team.db.owner("carol").await)] {
            for view in VIEWS {
                session.rows("SELECT measured.policy($1, $2)", &[&view, &reader]).await;
            }
        }
        alice.end_run(&run, 0).await;
    }

    async fn until_at_rest(&self) {
        let at_rest = "SELECT NOT EXISTS (SELECT FROM queue WHERE owner = 'alice' AND not_before IS NULL)
                          AND NOT EXISTS (SELECT FROM agent_runs WHERE ended_at IS NULL)
                          AND NOT EXISTS (SELECT FROM callbacks)";
        self.superuser.until(at_rest, &[]).await;
    }

    /// Does the work, and returns the calls that read too much.
    async fn too_many_reads(&self, is_snapshot_held: bool) -> Value {
        let superuser = &self.superuser;
        let since = superuser.value("SELECT now()::text", &[]).await;
        self.work().await;
        self.use_the_api().await;
        let all_called = "SELECT array_agg(DISTINCT name) @> string_to_array($1, ' ') FROM measured.calls WHERE began > $2::text::timestamptz";
        superuser.until(all_called, &[&HOT.join(" "), &since]).await;
        superuser.rows("DELETE FROM measured.calls WHERE began <= $1::text::timestamptz", &[&since]).await;
        let worst = "SELECT format('%s: %s from %s', name, reads, relation) FROM measured.worst WHERE reads > 30 ORDER BY 1";
        println!("snapshot held: {is_snapshot_held} {:#}", superuser.column(worst, &[]).await);
        superuser.column("SELECT measured.too_many($1)", &[&is_snapshot_held]).await
    }
}

#[tokio::test]
async fn hot_functions_read_few_rows_in_a_crowd_with_and_without_an_old_snapshot() {
    let measured = Measured::start().await;
    // The worker's connections cache their plans while the tables are tiny.
    measured.work().await;
    let holder = measured.team.db.superuser().await;
    holder.execute(HOLD_SNAPSHOT).await;
    measured.superuser.execute("CALL measured.add_crowd()").await;
    measured.until_at_rest().await;
    // The crowd's drafts are written together, up to a tick after its runs have ended.
    measured.team.alice.until("SELECT count(*) = 200 FROM reply_drafts WHERE tool = 'sleep'", &[]).await;

    let under_snapshot = measured.too_many_reads(true).await;
    holder.execute("COMMIT").await;
    measured.superuser.execute("VACUUM (INDEX_CLEANUP ON)").await;
    let after_vacuum = measured.too_many_reads(false).await;

    assert_eq!((under_snapshot, after_vacuum), (json!([]), json!([])));
}

#[tokio::test]
async fn a_claim_with_a_floor_reads_none_of_the_queues_dead_rows() {
    let measured = Measured::start().await;
    let Measured { team, superuser, .. } = &measured;
    let holder = team.db.superuser().await;
    holder.execute(HOLD_SNAPSHOT).await;
    superuser.execute("CALL measured.add_claimed_entries()").await;

    // A worker searches the whole queue for a new floor now and then, so not every claim has one.
    for _ in 0..10 {
        team.alice.completed(team.spawn("basic", "Say hello").await).await;
    }

    let reads = superuser.value("SELECT measured.fewest_reads_to_begin_a_run()", &[]).await;
    println!("with a floor: {reads}");
    assert!(reads.as_i64().is_some_and(|reads| reads <= 100), "{reads}");
}
