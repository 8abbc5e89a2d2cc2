//! Slots, leases, cancelling, and tidying up.

use std::path::{Path, PathBuf};

use nix::sys::signal::Signal;
use pg_agents_tests::docker::containers_of;
use pg_agents_tests::provider::{Gate, Provider, Reply};
use pg_agents_tests::{Postgres, Session, Worker, eventually};
use serde_json::json;
use uuid::Uuid;

use crate::programs::{spawn_script, until_printed};
use crate::scripted;

const RUNS: &str = "SELECT status FROM agent_runs WHERE agent_id = $1 ORDER BY started_at";

/// Holds a database session open, says so, and never ends.
const LINGER: &str = r"printf '%s\n' 'BEGIN;' '\echo connected' '\! sleep 600' | psql -X";

async fn until_nothing_is_left_of(agents: &[Uuid], superuser: &Session) {
    eventually("the containers are gone", async || {
        agents.iter().all(|agent| containers_of(*agent).is_empty())
    })
    .await;
    superuser.until(r"SELECT count(*) = 0 FROM pg_roles WHERE rolname LIKE 'agent\_%'", &[]).await;
    // A session whose role was dropped from under it has no name.
    let sessions = r"SELECT count(*) = 0 FROM pg_stat_activity
                     WHERE backend_type = 'client backend' AND (usename IS NULL OR usename LIKE 'agent\_%')";
    superuser.until(sessions, &[]).await;
}

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut files: Vec<_> = entries.flat_map(|path| [files_under(&path), vec![path]].concat()).collect();
    files.sort();
    files
}

#[tokio::test]
async fn cancelling_stops_a_whole_tree_and_leaves_no_container_role_or_file() {
    let db = Postgres::start().await;
    let worker = Worker::on(&db).flag("--spare-sandbox-seconds", 2).start().await;
    let (alice, superuser) = (db.owner("alice").await, db.superuser().await);
    let first = spawn_script(&alice, "agentctl sql 'SELECT 1'", json!({})).await;
    alice.completed(first).await;
    until_nothing_is_left_of(&[first], &superuser).await;
    let files = files_under(&worker.state_dir());

    let script = format!("agentctl task | grep Wake || {LINGER}");
    let root = spawn_script(&alice, &script, json!({})).await;
    let under = |parent: Uuid| json!({"definition": "script", "prompt": "Linger", "parent_id": parent});
    let child = alice.spawn(under(root)).await;
    let grandchild = alice.spawn(under(child)).await;
    let tree = [root, child, grandchild];
    for agent in tree {
        until_printed(&alice, agent, "connected").await;
    }

    alice.rows("SELECT cancel_agent($1)", &[&root]).await;

    for agent in tree {
        assert_eq!(alice.result(agent).await["status"], "cancelled");
    }
    until_nothing_is_left_of(&tree, &superuser).await;
    alice.until("SELECT count(*) = 3 FROM agent_runs WHERE status = 'cancelled'", &[]).await;
    eventually("the runs' files are gone", async || files_under(&worker.state_dir()) == files).await;
    assert_eq!(alice.status(first).await["status"], "completed");

    alice.rows("SELECT send_text($1, 'Wake up')", &[&root]).await;
    assert!(alice.completed(root).await.to_string().contains("Wake up"));
    assert_eq!(alice.status(child).await["status"], "cancelled");
}

#[tokio::test]
async fn an_agent_cancelled_while_queued_never_runs_nor_does_a_child_that_commits_late() {
    let db = Postgres::start().await;
    let provider = Provider::start(|_| Reply::text("Done")).await;
    let worker = scripted::worker(&db, &provider, "chat").await;
    let (alice, late) = (db.owner("alice").await, db.owner("alice").await);
    let queued = alice.spawn(json!({"prompt": "Never"})).await;
    late.execute("BEGIN").await;
    let child = late.spawn(json!({"prompt": "Never", "parent_id": queued})).await;
    alice.rows("SELECT cancel_agent($1)", &[&queued]).await;
    late.execute("COMMIT").await;

    let _worker = worker.start().await;
    alice.completed(alice.spawn(json!({"prompt": "Now"})).await).await;

    for agent in [queued, child] {
        assert_eq!(alice.result(agent).await["status"], "cancelled");
    }
    assert_eq!(provider.calls().len(), 1);
}

#[tokio::test]
async fn children_outlive_a_parent_that_completes_but_not_one_that_fails() {
    let db = Postgres::start().await;
    let _worker = Worker::on(&db).without_docker().start().await;
    let alice = db.owner("alice").await;

    for (exit_code, fate) in [(0, "pending"), (1, "cancelled")] {
        let parent = alice.live_agent(&db, json!({}), json!({})).await;
        let child = parent.session.spawn(json!({"definition": "live", "prompt": "Help"})).await;
        alice.end_run(&parent, exit_code).await;
        alice.result(parent.agent_id).await;
        alice.until("SELECT status = $2 FROM agents WHERE id = $1", &[&child, &fate]).await;
    }
}

#[tokio::test]
async fn parents_that_block_never_starve_their_children_of_a_slot_or_a_connection() {
    let db = Postgres::start().await;
    let _worker = Worker::on(&db).flag("--max-running", 1).flag("--max-agent-connections", 1).start().await;
    let alice = db.owner("alice").await;
    alice
        .define("countdown", json!({"command": ["sh", "-c", include_str!("../programs/delegate.sh")]}))
        .await;

    let long = alice.spawn(json!({"definition": "countdown", "prompt": "2"})).await;
    let short = alice.spawn(json!({"definition": "countdown", "prompt": "1"})).await;

    assert_eq!(alice.completed(long).await, json!({"text": "2 1 liftoff"}));
    assert_eq!(alice.completed(short).await, json!({"text": "1 liftoff"}));
    let overlap = "SELECT tstzrange(a.started_at, a.ended_at) && tstzrange(b.started_at, b.ended_at)
                   FROM agent_runs a, agent_runs b WHERE a.agent_id = $1 AND b.agent_id = $2";
    assert_eq!(alice.value(overlap, &[&long, &short]).await, false);
}

#[tokio::test]
async fn two_workers_run_each_agent_once_and_no_more_at_a_time_than_they_may() {
    let db = Postgres::start().await;
    let gate = Gate::new();
    let reply = Reply::text("Done").held_by(&gate);
    let provider = Provider::start(move |_| reply.clone()).await;
    let _first = scripted::worker(&db, &provider, "chat").await.flag("--max-running", 2).start().await;
    let _second = scripted::worker(&db, &provider, "chat").await.flag("--max-running", 3).start().await;
    let alice = db.owner("alice").await;

    let agents = alice.column("SELECT spawn_agent('Row ' || n) FROM generate_series(1, 40) n", &[]).await;
    gate.reached_by(5).await;
    gate.open();

    assert_eq!(
        alice.column("SELECT DISTINCT status FROM await_many($1, 80)", &[&agents]).await,
        json!(["completed"])
    );
    let runs = "SELECT count(*) AS runs, count(DISTINCT worker_id) AS workers FROM agent_runs";
    assert_eq!(alice.row(runs, &[]).await, json!({"runs": 40, "workers": 2}));
    assert_eq!((provider.calls().len(), provider.peak_in_flight()), (40, 5));
}

#[tokio::test]
async fn an_expired_lease_frees_its_agent_and_the_dead_workers_sandbox_goes() {
    let db = Postgres::start().await;
    let provider = Provider::play([Reply::hang(), Reply::text("Second time lucky")]).await;
    let mut doomed = scripted::worker(&db, &provider, "chat").await.flag("--lease-seconds", 3).start().await;
    let alice = db.owner("alice").await;
    let program = spawn_script(&alice, LINGER, json!({})).await;
    let thinker = alice.spawn(json!({"prompt": "Think"})).await;
    until_printed(&alice, program, "connected").await;
    provider.wait_for_calls(1).await;

    doomed.kill().await;
    let _heir = scripted::worker(&db, &provider, "chat").await.start().await;

    assert_eq!(alice.completed(thinker).await, json!({"text": "Second time lucky"}));
    assert_eq!(alice.column(RUNS, &[&thinker]).await, json!(["lost", "completed"]));
    // A program may have had effects, so by default it is not run again.
    assert_eq!(alice.result(program).await["error_code"], "lost");
    assert_eq!(alice.column(RUNS, &[&program]).await, json!(["lost"]));
    until_nothing_is_left_of(&[program], &db.superuser().await).await;
}

#[tokio::test]
async fn a_worker_that_wakes_after_its_lease_ran_out_changes_nothing() {
    let db = Postgres::start().await;
    let gate = Gate::new();
    let provider = Provider::play([Reply::text("Stale").held_by(&gate), Reply::text("Fresh")]).await;
    let mut frozen = scripted::worker(&db, &provider, "chat").await.flag("--lease-seconds", 3).start().await;
    let alice = db.owner("alice").await;
    let agent = alice.spawn(json!({"prompt": "Think"})).await;
    gate.reached_by(1).await;

    frozen.signal(Signal::SIGSTOP);
    let _heir = scripted::worker(&db, &provider, "chat").await.start().await;
    alice.completed(agent).await;
    gate.open();
    frozen.signal(Signal::SIGCONT);
    frozen.stop().await;

    assert_eq!(alice.completed(agent).await, json!({"text": "Fresh"}));
    assert_eq!(alice.column(RUNS, &[&agent]).await, json!(["lost", "completed"]));
    let said = "SELECT content FROM read_transcript($1) WHERE role = 'assistant'";
    assert_eq!(alice.column(said, &[&agent]).await, json!(["Fresh"]));
}

#[tokio::test]
async fn a_worker_outlasts_a_database_restart_and_tidies_up_when_told_to_stop() {
    let mut db = Postgres::start().await;
    let mut worker = Worker::on(&db).start().await;

    db.restart().await;

    let alice = db.owner("alice").await;
    let agent = spawn_script(&alice, LINGER, json!({})).await;
    until_printed(&alice, agent, "connected").await;

    assert!(worker.stop().await.success());

    assert!(containers_of(agent).is_empty());
    until_nothing_is_left_of(&[agent], &db.superuser().await).await;
    assert_ne!(alice.status(agent).await["status"], "running");
}

#[tokio::test]
async fn a_child_spawned_while_its_parents_cancel_was_uncommitted_is_cancelled_too() {
    let db = Postgres::start().await;
    let _worker = Worker::on(&db).without_docker().start().await;
    let alice = db.owner("alice").await;
    let parent = alice.live_agent(&db, json!({}), json!({})).await;

    alice.execute("BEGIN").await;
    alice.rows("SELECT cancel_agent($1)", &[&parent.agent_id]).await;
    let child = parent.session.spawn(json!({"definition": "live", "prompt": "Slip through"})).await;
    alice.execute("COMMIT").await;

    alice.until("SELECT status = 'cancelled' FROM agents WHERE id = $1", &[&child]).await;
}
