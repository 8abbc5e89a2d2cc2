//! Copies of a database, from a dump or a `TEMPLATE`.

use axum::response::IntoResponse;
use pg_agents_tests::provider::Api;
use pg_agents_tests::{DATABASE, Postgres, Session, Site, Worker, eventually};
use serde_json::json;

use crate::cli::program::{Cli, has};
use crate::teams::restoring::restore;
use crate::teams::team::Team;

async fn worker_on(team: &Team, database: &str, receiver: &Site) -> Worker {
    let url = team.db.worker_url().replace(&format!("/{DATABASE}"), &format!("/{database}"));
    let worker = team.worker().env("DATABASE_URL", url).flag("--allow-host", &receiver.address).launch();
    eventually("the worker says why it waits", async || worker.log().contains("activate_database()")).await;
    worker
}

async fn count(session: &Session, rows: &str) -> serde_json::Value {
    session.value(&format!("SELECT count(*) FROM {rows}"), &[]).await
}

#[tokio::test]
async fn a_copy_neither_spends_nor_calls_out_until_an_admin_activates_it() {
    let team = Team::new(Api::Chat).await;
    let receiver = Site::start(|_| Some(().into_response())).await;
    team.alice.rows("SELECT create_webhook('app', $1, '{task.created}')", &[&receiver.url("/")]).await;
    let agent = team.spawn("basic", "Say hello").await;
    team.db.superuser().await.execute("CREATE DATABASE from_dump").await;
    restore(&team.db, &team.db, "from_dump");
    let outside = team.db.login_to("from_dump", "postgres").await;
    outside.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = 'app'").await;
    outside.execute("CREATE DATABASE from_template TEMPLATE app").await;

    for (copy, done) in ["from_dump", "from_template"].into_iter().zip(0..) {
        let _worker = worker_on(&team, copy, &receiver).await;
        let alice = team.db.login_to(copy, "alice").await;
        let cli = Cli::of(&team.db, "alice");
        let doctor = cli.launch("pg-agents", &["doctor"], &[("PGDATABASE", copy)]).finish().await;
        has(&doctor.exited(1).stdout, &["it is a copy", "activate_database()"]);
        assert_eq!(alice.status(agent).await["status"], "pending");
        assert_eq!((team.provider.calls().len(), receiver.visits().len()), (done, done));
        assert_eq!(count(&alice, "workers").await, 0);
        alice.refused("SELECT activate_database()", &[]).await.is("42501");

        team.db.login_to(copy, "admin").await.execute("SELECT activate_database()").await;

        assert_eq!(alice.completed(agent).await["text"], "hello");
        eventually("the webhook is called", async || receiver.visits().len() > done).await;
    }
    assert_eq!(team.db.superuser().await.value("SELECT database_is_active()", &[]).await, true);
}

#[tokio::test]
async fn a_copy_in_the_same_cluster_leaves_the_originals_roles_alone() {
    let team = Team::new(Api::Chat).await;
    let _worker = team.worker().start().await;
    let clerk = team.hire("member", "clerk").await;
    clerk.queries("INSERT INTO notes VALUES ('before')").await;
    let question = clerk.model.take().await;
    let external = team.alice.live_agent(&team.db, json!({}), json!({})).await;
    let superuser = team.db.superuser().await;
    superuser.execute("CREATE DATABASE staging").await;
    restore(&team.db, &team.db, "staging");
    let staging = team.db.login_to("staging", "postgres").await;

    staging.execute("SELECT cancel_agent(id) FROM agents; SELECT activate_database()").await;
    let url = team.db.worker_url().replace("/app", "/staging");
    let _staging_worker = team.worker().env("DATABASE_URL", url).start().await;
    staging.until("SELECT count(ended_at) = 2 FROM agent_runs", &[]).await;
    // Activating a database that is active changes nothing.
    superuser.execute("SELECT activate_database()").await;

    assert_eq!(count(&superuser, r"pg_roles WHERE rolname LIKE 'agent\_%' AND rolcanlogin").await, 2);
    assert_eq!(external.session.value("SELECT current_agent_id()", &[]).await, json!(external.agent_id));
    question.answer(pg_agents_tests::provider::Reply::tool(
        "sql",
        json!({"query": "INSERT INTO notes VALUES ('after')"}),
    ));
    clerk.says("Done").await;
    team.alice.completed(clerk.id).await;
    assert_eq!(
        (team.notes().await, team.runs(clerk.id).await),
        (json!(["after", "before"]), json!(["completed"]))
    );
}

#[tokio::test]
async fn a_restore_needs_no_owners_role_and_activation_binds_each_by_its_name_in_the_dump() {
    let (old, new) = (Postgres::start().await, Postgres::options().without_extension().start().await);
    for name in ["alice", "bob", "carol"] {
        old.owner(name).await.spawn(json!({"name": format!("{name}'s")})).await;
    }
    let changes = "ALTER ROLE alice RENAME TO smith; DROP OWNED BY carol; DROP ROLE carol;
                   REVOKE ALL ON SCHEMA public FROM smith, bob";
    old.superuser().await.execute(changes).await;
    if old.is_plain() {
        // A plain dump has the names that a worker last saw.
        let _worker = Worker::on(&old).without_docker().start().await;
        let noted = "SELECT array_agg(last_name ORDER BY key) = '{smith,bob,NULL}' FROM agents_private.owners WHERE key <> ''";
        old.superuser().await.until(noted, &[]).await;
    }

    new.prepare_for_restore();
    restore(&old, &new, DATABASE);
    // A role with both the name and the oid that the dump has would need no activation.
    new.superuser().await.execute("SELECT lo_unlink(lo_create(0)) FROM generate_series(1, 100)").await;
    let (superuser, bob) = (new.superuser().await, new.owner("bob").await);
    assert_eq!(count(&bob, "agents").await, 0);
    bob.refused_spawn(json!({})).await.is("55000").mentions("activate_database");
    let warnings = superuser.notices_of(&new, "SELECT activate_database()");
    has(&warnings, &[r#"what "smith" owned belongs to no role"#]);
    let (alice, carol, smith) =
        (new.owner("alice").await, new.owner("carol").await, new.owner("smith").await);
    assert_eq!(count(&smith, "agents").await, 0);
    assert_eq!(superuser.notices_of(&new, "SELECT activate_database()"), "");

    for (session, owned) in
        [(bob, json!(["bob's"])), (smith, json!(["alice's"])), (alice, json!([])), (carol, json!([]))]
    {
        assert_eq!(session.column("SELECT name FROM agents", &[]).await, owned, "{}", session.role);
    }
}

#[tokio::test]
async fn a_publication_of_all_tables_breaks_nothing() {
    let team = Team::new(Api::Chat).await;
    let superuser = team.db.superuser().await;
    team.db.install_review_kit();
    superuser.execute("CREATE PUBLICATION everything FOR ALL TABLES").await;
    // A published table without one refuses every update and delete.
    let keyless = "SELECT c.oid::regclass::text FROM pg_class c
                   WHERE c.relkind = 'r' AND c.relnamespace::regnamespace::text IN ('agents_private', 'review')
                     AND NOT EXISTS (SELECT FROM pg_index i WHERE i.indrelid = c.oid AND i.indisprimary)";
    assert_eq!(superuser.column(keyless, &[]).await, json!([]));
    let _worker = team.worker().start().await;
    let trigger = r#"CREATE TABLE t (id int PRIMARY KEY);
                     SELECT create_agent_trigger('each', 't', 'basic', '{"when": "1 / id = 1", "prompt": "Say hi"}');
                     INSERT INTO t VALUES (0), (1)"#;
    team.alice.execute(trigger).await;
    team.alice.until("SELECT status = 'completed' FROM agents", &[]).await;
    team.until_nothing_is_held().await;

    team.alice.execute("SELECT drop_agent_trigger('each')").await;
    assert_eq!(team.alice.value("SELECT purge_agents('0')", &[]).await, 2);
}
