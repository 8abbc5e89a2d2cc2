//! Postgres is there, but full, locked, silent or oddly set up. Work is delayed, and none fails.

use std::time::Duration;

use pg_agents_tests::provider::Api;
use pg_agents_tests::{Pooler, Postgres, Proxy, Session, Worker, eventually, http};
use serde_json::json;

use super::actor::assert_says;
use super::team::Team;
use crate::programs::{HOLD, let_go, spawn_script, until_printed};

/// A disk that a test can fill without being root: triggers refuse each write with Postgres's own error.
pub struct Disk;

impl Disk {
    pub async fn install(superuser: &Session) {
        let script = r"
            CREATE TABLE public.full_disk ();
            CREATE FUNCTION public.need_room() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER AS $$ BEGIN
                IF EXISTS (SELECT FROM public.full_disk) THEN
                    RAISE disk_full USING MESSAGE = 'could not extend file: No space left on device';
                END IF;
                RETURN NEW;
            END $$;
            DO $$ DECLARE t regclass; BEGIN
                FOR t IN SELECT oid FROM pg_class
                         WHERE relkind = 'r' AND (relnamespace = 'agents_private'::regnamespace OR relname = 'notes') LOOP
                    EXECUTE format('CREATE TRIGGER need_room BEFORE INSERT OR UPDATE ON %s
                                    FOR EACH ROW EXECUTE FUNCTION public.need_room()', t);
                END LOOP;
            END $$";
        superuser.execute(script).await;
    }

    pub async fn fill(superuser: &Session) {
        superuser.execute("INSERT INTO full_disk DEFAULT VALUES").await;
    }

    pub async fn free(superuser: &Session) {
        superuser.execute("DELETE FROM full_disk").await;
    }
}

/// Has Postgres refuse some writes to a table, with an error that the worker does not know. `DROP FUNCTION refuse
/// CASCADE` ends it.
pub async fn refuse(superuser: &Session, write: &str, table: &str, condition: &str) {
    let script = format!(
        "CREATE OR REPLACE FUNCTION public.refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'not today'; END $$;
         CREATE TRIGGER refuse BEFORE {write} ON agents_private.{table}
         FOR EACH ROW WHEN ({condition}) EXECUTE FUNCTION public.refuse()"
    );
    superuser.execute(&script).await;
}

async fn until_health_is(worker: &Worker, status: u16) -> String {
    let mut words = String::new();
    eventually("/healthz has that status", async || {
        let answer = http().get(worker.url("/healthz")).send().await.expect("an answer");
        let has_status = answer.status() == status;
        words = answer.text().await.expect("its text");
        has_status
    })
    .await;
    words
}

#[tokio::test]
async fn a_full_disk_that_outlasts_the_lease_and_the_timeout_costs_no_run() {
    let team = Team::new(Api::Chat).await;
    let superuser = team.db.superuser().await;
    Disk::install(&superuser).await;
    team.define("hasty", json!({"timeout_seconds": 5})).await;
    let _workers = (team.mortal_worker().start().await, team.mortal_worker().start().await);
    let (writer, talker) = (team.hire("hasty", "writer").await, team.hire("hasty", "talker").await);
    let locker = team.db.owner("alice").await;
    locker.execute("BEGIN; LOCK notes").await;
    writer.begins("sql", json!({"query": "INSERT INTO notes VALUES ('once')"})).await;
    superuser
        .until("SELECT true FROM pg_locks WHERE relation = 'notes'::regclass AND NOT granted", &[])
        .await;
    talker.model.peek().await;

    Disk::fill(&superuser).await;
    locker.execute("COMMIT").await;
    talker.says("Said").await;
    superuser.until("SELECT max(last_seen_at) < now() - interval '7 seconds' FROM workers", &[]).await;
    Disk::free(&superuser).await;

    assert_eq!(writer.outcome().await, json!({"rows_affected": 1}));
    writer.says("Written").await;
    for agent in [writer.id, talker.id] {
        team.alice.completed(agent).await;
        assert_eq!(team.runs(agent).await, json!(["completed"]));
    }
    assert_eq!(team.provider.calls().len(), 3);
    team.until_nothing_is_held().await;
}

#[tokio::test]
async fn the_clocks_of_a_loop_and_a_program_stand_still_while_postgres_is_down() {
    let mut team = Team::new(Api::Chat).await;
    team.define("hasty", json!({"timeout_seconds": 6})).await;
    let worker = team.mortal_worker().start().await;
    let script = format!("agentctl sql 'SELECT 1'; echo started; {HOLD}");
    let program = spawn_script(&team.alice, &script, json!({"timeout_seconds": 6})).await;
    until_printed(&team.alice, program, "started").await;
    let thinker = team.hire("hasty", "thinker").await;
    thinker.model.peek().await;

    team.db.stop();
    until_health_is(&worker, 503).await;
    // The outage must outlast the time-outs.
    tokio::time::sleep(Duration::from_secs(4)).await;
    team.db.restart().await;

    team.alice = team.db.login("alice").await;
    thinker.says("Done").await;
    let_go(&team.alice).await;
    team.alice.completed(thinker.id).await;
    team.alice.completed(program).await;
    assert_says(
        team.alice.value("SELECT text FROM warnings WHERE agent_id = $1", &[&program]).await,
        "restarted",
    );
}

#[tokio::test]
async fn connections_that_go_silent_are_replaced_and_cost_neither_the_lease_nor_a_step() {
    let team = Team::new(Api::Chat).await;
    let proxy = Proxy::before(&team.db);
    let worker = team.worker().env("DATABASE_URL", proxy.worker_url()).start().await;
    let clerk = team.hire("member", "clerk").await;
    clerk.queries("INSERT INTO notes VALUES ('before')").await;

    proxy.silence();

    assert_says(until_health_is(&worker, 503).await, "cannot claim");
    assert_eq!(clerk.queries("INSERT INTO notes VALUES ('after')").await, json!({"rows_affected": 1}));
    clerk.says("Filed").await;
    team.alice.completed(clerk.id).await;
    assert_eq!(team.notes().await, json!(["after", "before"]));
    assert_eq!(team.runs(clerk.id).await, json!(["completed"]));
    team.alice.completed(team.spawn("member", "Say hello").await).await;
    until_health_is(&worker, 200).await;
}

#[tokio::test]
async fn a_silent_connection_does_not_use_up_a_statements_last_attempt() {
    let team = Team::new(Api::Chat).await;
    let proxy = Proxy::before(&team.db);
    let _worker = team.worker().env("DATABASE_URL", proxy.worker_url()).start().await;
    team.alice
        .execute(
            "CREATE SEQUENCE attempts;
             CREATE FUNCTION unlucky() RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER AS $$ BEGIN
                 IF nextval('public.attempts') < 5 THEN RAISE deadlock_detected; END IF;
                 PERFORM pg_advisory_xact_lock(1);
                 RETURN currval('public.attempts');
             END $$;
             SELECT pg_advisory_lock(1)",
        )
        .await;
    let clerk = team.hire("member", "clerk").await;
    clerk.begins("sql", json!({"query": "SELECT unlucky()"})).await;
    team.alice
        .until("SELECT count(*) = 1 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted", &[])
        .await;

    proxy.silence();
    team.alice.execute("SELECT pg_advisory_unlock(1)").await;

    assert!(clerk.outcome().await[0]["unlucky"].as_u64() >= Some(5));
}

#[tokio::test]
async fn a_refused_settlement_is_retried_and_a_program_whose_end_is_refused_runs_once() {
    let team = Team::new(Api::Chat).await;
    let (superuser, worker) = (team.db.superuser().await, team.worker().start().await);
    refuse(&superuser, "INSERT", "ledger", "true").await;
    refuse(&superuser, "UPDATE", "runs", "NEW.exit_code IS NOT NULL").await;

    let talker = team.spawn("member", "Say hello").await;
    let script = r#"agentctl sql "INSERT INTO notes VALUES ('ran')" >/dev/null; echo done"#;
    let program = spawn_script(&team.alice, script, json!({"db_roles": ["clerks"]})).await;
    // By the fourth time, the scheduler has seen a run that Postgres takes for live.
    eventually("both are refused", async || {
        ["a settlement was refused", "could not record the end"]
            .iter()
            .all(|it| worker.log().matches(it).count() >= 4)
    })
    .await;
    superuser.execute("DROP FUNCTION public.refuse CASCADE").await;

    assert_eq!(team.alice.completed(talker).await["text"], "hello");
    assert_eq!(team.alice.completed(program).await["text"], "done");
    assert_eq!(team.notes().await, json!(["ran"]));
    assert_eq!(team.alice.column("SELECT estimated FROM llm_requests", &[]).await, json!([false]));
    team.until_nothing_is_held().await;
}

#[tokio::test]
async fn a_worker_behind_a_pooler_and_its_agents_read_committed_whatever_the_databases_default() {
    let team = Team::new(Api::Chat).await;
    let defaults = "ALTER DATABASE app SET default_transaction_isolation = 'serializable';
                    ALTER ROLE worker SET statement_timeout = '100ms'";
    team.db.superuser().await.execute(defaults).await;
    let note = "CREATE FUNCTION note_level(agent_result) RETURNS void LANGUAGE sql
                AS $$ INSERT INTO notes SELECT current_setting('transaction_isolation') FROM pg_sleep(0.2) $$";
    team.alice.execute(note).await;
    team.define("noted", json!({"on_complete": "note_level"})).await;
    let pooler = Pooler::before(&team.db).await;
    let worker = team.worker().env("DATABASE_URL", pooler.worker_url());
    let _worker = worker.flag("--session-database-url", team.db.worker_url()).start().await;

    let clerk = team.hire("noted", "clerk").await;
    clerk.queries("INSERT INTO notes SELECT current_setting('transaction_isolation')").await;
    clerk.says("Done").await;

    team.alice.until("SELECT count(*) = 2 FROM notes", &[]).await;
    assert_eq!(team.notes().await, json!(["read committed", "read committed"]));
}

#[tokio::test]
async fn a_completion_check_that_a_restart_cuts_off_is_made_again() {
    let mut team = Team::new(Api::Chat).await;
    let check = "CREATE FUNCTION has_notes(agent_id uuid, result jsonb) RETURNS text LANGUAGE plpgsql
                 AS $$ BEGIN RETURN (SELECT min(text) FROM notes); END $$";
    team.alice.execute(check).await;
    let _worker = team.worker().start().await;
    let locker = team.db.owner("alice").await;
    locker.execute("BEGIN; LOCK notes").await;
    let program = spawn_script(&team.alice, "echo done", json!({"completion_check": "has_notes"})).await;
    team.alice
        .until("SELECT true FROM pg_locks WHERE relation = 'notes'::regclass AND NOT granted", &[])
        .await;

    team.db.restart().await;

    team.alice = team.db.login("alice").await;
    assert_eq!(team.alice.completed(program).await["text"], "done");
}

#[tokio::test]
async fn a_worker_is_unhealthy_while_it_cannot_claim_and_exits_when_its_scheduler_dies() {
    let team = Team::new(Api::Chat).await;
    let (superuser, mut worker) = (team.db.superuser().await, team.worker().start().await);

    superuser.execute("ALTER FUNCTION agents_worker.claim RENAME TO gone").await;
    assert_says(until_health_is(&worker, 503).await, "cannot claim");

    // No duration is negative, so this panics the scheduler.
    let poison = r#"CREATE FUNCTION agents_worker.claim(_worker_id uuid, _slots int, _sandboxes int, _floor bigint,
                        _may_seek_floor boolean, _isolates_errors boolean, _backlog jsonb, _turns jsonb) RETURNS json
                    RETURN '{"tickets": [], "has_backlog": false, "again_in": -1}'::json"#;
    superuser.execute(poison).await;
    assert!(!worker.exit_status().await.success());
    assert_says(worker.log(), "the scheduler has died");
    assert_eq!(superuser.value("SELECT count(*) FROM workers", &[]).await, 0);
}

#[tokio::test]
async fn a_stall_is_logged_once_with_its_cause_and_so_is_its_end() {
    let stall = async |begin: &str, end: &str, cause: &str| {
        let team = Team::new(Api::Chat).await;
        let (superuser, worker) = (team.db.superuser().await, team.worker().start().await);
        Disk::install(&superuser).await;
        let talker = team.hire("member", "talker").await;
        talker.model.peek().await;

        superuser.execute(begin).await;
        talker.says("Said").await;
        eventually("the stall is logged", async || worker.log().contains("work is stalled")).await;
        superuser.execute(end).await;

        team.alice.completed(talker.id).await;
        eventually("its end is logged", async || worker.log().contains("the stall is over")).await;
        let log = worker.log();
        let lines: Vec<_> = log.lines().filter(|line| line.contains("work is stalled")).collect();
        assert!(lines.len() == 1 && lines[0].contains(cause), "{log}");
    };
    tokio::join!(
        stall("INSERT INTO full_disk DEFAULT VALUES", "DELETE FROM full_disk", "No space left"),
        stall("BEGIN; LOCK agents_private.events", "ROLLBACK", "holds a lock"),
    );
}

#[tokio::test]
async fn a_login_that_fails_a_security_setting_is_reported_at_once_and_is_no_outage() {
    let hba = "hostssl all worker 127.0.0.1/32 scram-sha-256\nhostssl all all 127.0.0.1/32 trust";
    let team = Team::on(Postgres::options().require_tls().hba(hba).start().await, Api::Chat).await;
    for (setting, cause) in
        [("channel_binding=require", "channel binding"), ("require_auth=scram-sha-256", "require_auth")]
    {
        let url = format!(
            "postgres://worker:{}@127.0.0.1:{}/app?{setting}",
            team.db.worker_password(),
            team.db.port()
        );
        let mut worker = team.worker().env("DATABASE_URL", url).start().await;
        let clerk = team.hire("member", &setting[..7]).await;

        assert_says(&clerk.queries("SELECT 1").await["error"], cause);
        clerk.says("No luck").await;
        team.alice.completed(clerk.id).await;
        assert_says(
            team.alice.value("SELECT text FROM warnings WHERE agent_id = $1", &[&clerk.id]).await,
            cause,
        );
        let program = spawn_script(&team.alice, "agentctl sql 'SELECT 1'", json!({})).await;
        assert_says(&team.alice.result(program).await["error"], cause);
        let visit = http().post(worker.url("/mcp")).basic_auth("alice", Some("sesame")).send().await;
        assert_eq!(visit.expect("an answer").status(), 401);
        assert!(worker.log().lines().any(|line| line.contains("/mcp") && line.contains(cause)));
        worker.stop().await;
    }
}

#[tokio::test]
async fn an_agent_that_cannot_reach_the_address_for_sessions_is_told_why_or_times_out() {
    let team = Team::new(Api::Chat).await;
    team.define("hasty", json!({"timeout_seconds": 3})).await;
    let proxy = Proxy::before(&team.db);
    let worker =
        |query: &str| team.worker().flag("--session-database-url", format!("{}{query}", proxy.worker_url()));
    let (mut strict, plain) = (worker("?sslmode=require").start().await, worker(""));
    let clerk = team.hire("member", "clerk").await;
    assert_says(&clerk.queries("SELECT 1").await["error"], "does not offer TLS");
    clerk.says("No luck").await;
    team.alice.completed(clerk.id).await;
    strict.stop().await;

    let _worker = plain.start().await;
    drop(proxy);
    let stuck = team.hire("hasty", "stuck").await;
    stuck.begins("sql", json!({"query": "SELECT 1"})).await;

    assert_eq!(team.alice.result(stuck.id).await["status"], "timed_out");
}
