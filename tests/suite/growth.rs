//! Functions, views and commands don't read the rest of a large database, whatever its statistics. The benchmark
//! `growth` times every operation, and `programs/growth.txt` pins what it found.

use pg_agents_tests::visitor::{Visitor, give_password, serve};
use pg_agents_tests::{Postgres, Session, Worker, checkout, uuid};
use serde_json::json;
use uuid::Uuid;

use crate::cli::program::Cli;

/// How many other agents `programs/growth.sql` makes of each kind. Nothing may read as many rows.
const CROWD: u64 = 6_000;
const STEPS: usize = 60;

const SCRIPT: &str = r#"
    SELECT script_model('scripted', jsonb_agg(jsonb_build_object('context', 'Step', 'step', n, 'calls', jsonb_build_array(
                                        jsonb_build_object('tool', 'get_status', 'arguments', jsonb_build_object('agent', n::text))))) || '[
        {"when": "Ask", "calls": [{"tool": "ask_user", "arguments": {"question": "Which?"}}]},
        {"text": "Done"}]', '{"default": true}')
    FROM generate_series(1, 60) n"#;

const ADD_EVENTS: &str = "
    INSERT INTO agents_private.events (agent_id, seq, owner, event_type, item_ranges, detail)
    SELECT a.id, n, a.owner, 'assistant', '', '{}' FROM agents_private.agents a, generate_series(0, 3) n WHERE a.labels ? 'crowd'";

/// Gives each of the batch's children a run, a model call and an open question, and a chat as many turns.
const ADD_WORK: &str = "
    SET search_path = agents_private;
    INSERT INTO runs (id, owner, agent_id, path, definition_ref, task_ids, tick, status, ended_at)
    SELECT a.id, a.owner, a.id, a.path, a.definition_ref, '{}', a.tick, 'waiting', now() FROM agents a WHERE a.labels ? 'crowd';
    INSERT INTO ledger (id, owner, agent_id, run_id, model, request, input_usd, output_usd, estimated, created_at)
    SELECT a.id, a.owner, a.id, a.id, a.model, '', 0, 0, false, now() FROM agents a WHERE a.labels ? 'crowd';
    WITH shown AS (UPDATE tasks t SET is_shown = true FROM agents a WHERE a.id = t.agent_id AND a.labels ? 'crowd' RETURNING t.*)
    INSERT INTO asks (id, kind, owner, agent_id, chat_id, origin_id, is_for_end_user)
    SELECT t.agent_id, 'question', t.owner, t.agent_id, t.agent_id, t.origin_id, true FROM shown t;
    WITH turns AS (
        INSERT INTO tasks (owner, user_id, agent_id, path, message_id, origin_id, outcome, closed_at)
        SELECT a.owner, a.user_id, a.id, a.path, gen_random_uuid(), a.id, 'completed', clock_timestamp()
        FROM agents a, generate_series(1, 6000) WHERE a.name = 'chat' RETURNING *)
    INSERT INTO events (agent_id, seq, owner, user_id, event_type, item_ranges, detail)
    SELECT t.agent_id, row_number() OVER () - 1, t.owner, t.user_id, 'message', '', '{}' FROM turns t;
    RESET search_path;
    ANALYZE";

const FORGET_STATISTICS: &str = "
    WITH ours AS (UPDATE pg_class SET relpages = 0, reltuples = -1
                  WHERE relnamespace = 'agents_private'::regnamespace AND relkind IN ('r', 'i') RETURNING oid)
    DELETE FROM pg_statistic WHERE starelid IN (TABLE ours)";

struct Crowd {
    db: Postgres,
    superuser: Session,
    /// It has made many tool calls, which all failed.
    stepper: Uuid,
    /// It has a few children.
    batch: Uuid,
    /// The end user bea's.
    chat: Uuid,
}

fn read(name: &str) -> String {
    std::fs::read_to_string(checkout(&format!("tests/programs/{name}"))).unwrap()
}

async fn with_stepper() -> (Postgres, Uuid) {
    let db = Postgres::options().setting("autovacuum", "off").start().await;
    db.admin().await.execute(SCRIPT).await;
    let (_worker, alice) = (Worker::on(&db).without_docker().start().await, db.owner("alice").await);
    alice.define("member", json!({"tools": ["get_status", "ask_user"]})).await;
    let stepper = alice.spawn(json!({"definition": "member", "prompt": "Step"})).await;
    alice.execute("SELECT spawn_agent('Ask', 'member') FROM generate_series(1, 10)").await;
    alice.completed(stepper).await;
    alice.until("SELECT count(*) = 10 FROM questions", &[]).await;
    (db, stepper)
}

impl Crowd {
    /// Its statistics are from before the crowd came.
    async fn start() -> Self {
        let (db, stepper) = with_stepper().await;
        let (superuser, alice) = (db.superuser().await, db.owner("alice").await);
        superuser.execute("ANALYZE").await;
        alice.execute(&read("growth.sql")).await;
        let batch = uuid(&alice.value("SELECT id FROM agents WHERE name = 'batch'", &[]).await);
        let chat = uuid(&superuser.value("SELECT id FROM agents WHERE name = 'chat'", &[]).await);
        superuser.execute(ADD_EVENTS).await;
        Self { db, superuser, stepper, batch, chat }
    }

    /// A session hands in its counts as it ends, so this waits until no other is left.
    async fn rows_read(&self) -> u64 {
        self.superuser
            .until("SELECT count(*) = 1 FROM pg_stat_activity WHERE backend_type = 'client backend'", &[])
            .await;
        self.superuser.execute("SELECT pg_stat_force_next_flush()").await;
        let read = "SELECT ((SELECT sum(seq_tup_read) FROM pg_stat_user_tables) + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes))::bigint";
        self.superuser.value(read, &[]).await.as_u64().unwrap()
    }

    async fn perform(&self, operation: &str) {
        if operation.starts_with("SELECT") {
            self.db.login("alice").await.execute(&format!("BEGIN; {operation}; ROLLBACK")).await;
        } else {
            Cli::of(&self.db, "alice").text(&Vec::from_iter(operation.split(' '))).await;
        }
    }

    /// The operations that read the crowd.
    async fn too_many_reads(&self, operations: &[&str]) -> Vec<String> {
        let mut found = Vec::new();
        for operation in operations {
            let before = self.rows_read().await;
            self.perform(
                &operation
                    .replace("$stepper", &self.stepper.to_string())
                    .replace("$batch", &self.batch.to_string())
                    .replace("$chat", &self.chat.to_string()),
            )
            .await;
            let read = self.rows_read().await - before;
            println!("{read}: {operation}");
            found.extend((read >= CROWD).then(|| format!("{read} rows: {operation}")));
        }
        found
    }
}

#[tokio::test]
async fn operations_on_a_few_agents_read_no_crowd_and_views_start_no_compiler() {
    let crowd = Crowd::start().await;
    let file = read("growth.txt");
    let lines = |state: &str| Vec::from_iter(file.lines().filter_map(|line| line.strip_prefix(state)));

    let stale = crowd.too_many_reads(&lines("stale ")).await;
    crowd.superuser.execute(FORGET_STATISTICS).await;
    let missing = crowd.too_many_reads(&lines("none ")).await;
    assert_eq!((stale, missing), (Vec::<String>::new(), Vec::new()));

    // Compiling a view takes up to a second, and Postgres does it if the estimated cost passes jit_above_cost.
    crowd.superuser.execute("ANALYZE").await;
    let alice = crowd.db.login("alice").await;
    for query in lines("uncompiled ") {
        let plan = alice.value(&format!("EXPLAIN (FORMAT JSON) {query}"), &[]).await;
        let cost = plan[0]["Plan"]["Total Cost"].as_f64().unwrap();
        println!("{cost}: {query}");
        assert!(cost < 100_000.0, "{query} is estimated at {cost}");
    }
    drop(alice);

    crowd.superuser.execute(ADD_WORK).await;
    assert_eq!(crowd.too_many_reads(&lines("busy ")).await, [""; 0]);
}

#[tokio::test]
async fn a_plan_that_was_cached_for_one_end_user_shows_each_later_session_its_own_rows() {
    let db = Postgres::start().await;
    let alice = db.owner("alice").await;
    alice
        .execute(
            "SELECT spawn_agent(name => 'own');
             SET agents.user_id = 'bea'; SELECT spawn_agent(name => 'of bea');
             SET agents.user_id = 'ann'; SELECT spawn_agent(name => 'of ann');
             SET plan_cache_mode = force_generic_plan; SET enable_seqscan = off;
             PREPARE names AS SELECT name FROM agents ORDER BY name",
        )
        .await;

    for (setting, names) in [
        ("user_id = 'ann'", json!(["of ann"])),
        ("user_id = 'bea'", json!(["of bea"])),
        ("user_id = ''", json!(["own"])),
        ("all_users = on", json!(["of ann", "of bea", "own"])),
    ] {
        alice.execute(&format!("SET agents.{setting}")).await;
        assert_eq!(alice.column("EXECUTE names", &[]).await, names, "{setting}");
    }
}

#[tokio::test]
async fn a_long_transcript_is_read_in_pages_and_each_page_marks_its_failed_calls() {
    let (db, stepper) = with_stepper().await;
    let alice = db.owner("alice").await;
    let page = "SELECT index FROM read_transcript($1, $2, $3)";
    assert_eq!(alice.column(page, &[&stepper, &5, &3]).await, json!([5, 6, 7]));
    let all = alice.rows("SELECT index FROM read_transcript($1, 0, NULL)", &[&stepper]).await.len();
    assert_eq!(json!(all), alice.status(stepper).await["message_count"]);
    alice.refused(page, &[&stepper, &0, &0]).await.is("22023");

    let calls = "SELECT c.seq FROM tool_calls c JOIN events e USING (agent_id, seq)
                 WHERE c.agent_id = $1 AND e.payload #>> '{tool_calls,0,id}' = c.call_id ORDER BY c.seq";
    let calls = alice.column(calls, &[&stepper]).await;
    assert_eq!(calls.as_array().unwrap().len(), STEPS);
    give_password(&db, "alice").await;
    let (_worker, url) = serve(Worker::on(&db).without_docker()).await;
    let visitor = Visitor::logged_in(&url, "alice").await;
    let failures = async |since: u64| {
        visitor
            .page(&format!("/agents/{stepper}/transcript?since={since}"))
            .await
            .body
            .matches("<details class=\"failed\"")
            .count()
    };
    // Both pages end with the transcript, and the second begins with the result of the first's first call.
    let call = calls[STEPS - 5].as_u64().unwrap();
    assert_eq!((failures(call).await, failures(call + 1).await), (5, 5));
}

#[tokio::test]
async fn first_message_id_is_the_task_that_an_agent_was_first_given() {
    let db = Postgres::start().await;
    let alice = db.owner("alice").await;
    let [idle, chat] = [alice.spawn(json!({})).await, alice.spawn(json!({})).await];
    let prompted = alice.spawn(json!({"prompt": "First"})).await;
    for (agent, text) in [(chat, "First"), (chat, "Second"), (prompted, "Second")] {
        alice.rows("SELECT send_text($1, $2)", &[&agent, &text]).await;
    }
    let first = "SELECT (SELECT m.content ->> 'text' FROM messages m WHERE m.id = a.first_message_id) FROM agents a WHERE a.id = $1";
    for (agent, text) in [(idle, json!(null)), (chat, json!("First")), (prompted, json!("First"))] {
        assert_eq!(alice.value(first, &[&agent]).await, text);
    }
}
