//! How a public function learns who is calling, and the roles of runs. `sql/README.md` describes entries.

use pg_agents_tests::{Postgres, Session, Worker};
use serde_json::{Value, json};
use uuid::Uuid;

/// Registers a schema for whichever role `invoker` names.
fn enter_as(invoker: &str) -> String {
    format!("SELECT agents_private.enter_register_message_schema({invoker}, '{{}}', 'forged', 'true', NULL)")
}

async fn owners(db: &Postgres, view: &str) -> Value {
    let owned = format!("SELECT name || ' ' || owner FROM {view} WHERE owner IS NOT NULL ORDER BY 1");
    db.superuser().await.column(&owned, &[]).await
}

/// As a console's role or a reporting login, it may name everything in every schema.
async fn spy(db: &Postgres) -> Session {
    let spy = db.owner("spy").await;
    db.superuser().await.execute("GRANT pg_read_all_data TO spy").await;
    spy
}

#[tokio::test]
async fn the_caller_is_the_current_role_through_definers_set_role_and_cached_plans() {
    let db = Postgres::start().await;
    let (alice, bob, _) = (db.owner("alice").await, db.owner("bob").await, db.owner("team").await);
    db.superuser().await.execute("GRANT team TO bob").await;
    alice
        .execute(
            "SELECT spawn_agent(name => 'plain');
             CREATE FUNCTION as_alice() RETURNS uuid LANGUAGE plpgsql SECURITY DEFINER
             AS 'BEGIN RETURN agents.spawn_agent(name => ''definer''); END';
             CREATE VIEW as_reader AS SELECT spawn_agent(name => 'view')::text; GRANT SELECT ON as_reader TO bob",
        )
        .await;

    bob.execute(
        "SELECT as_alice(); TABLE as_reader;
         SET plan_cache_mode = force_generic_plan; PREPARE named(text) AS SELECT spawn_agent(name => $1);
         EXECUTE named('cached'); SET ROLE team; EXECUTE named('set_role')",
    )
    .await;

    assert_eq!(
        owners(&db, "agents").await,
        json!(["cached bob", "definer alice", "plain alice", "set_role team", "view bob"])
    );
}

#[tokio::test]
async fn a_role_that_can_name_an_entrys_private_half_can_pass_only_itself() {
    let db = Postgres::start().await;
    let (alice, spy) = (db.owner("alice").await, spy(&db).await);
    alice.refused(&enter_as("'alice'"), &[]).await.mentions("permission denied for schema");

    for forged in [
        "'alice'",
        "'alice'::name",
        "('{alice}'::agents_private.invoker[])[1]",
        "(SELECT 'alice'::agents_private.invoker)",
    ] {
        assert_eq!(spy.refused(&enter_as(forged), &[]).await.code, "23514", "{forged}");
    }
    for null in ["NULL", "(SELECT 'spy'::agents_private.invoker WHERE false)"] {
        spy.refused(&enter_as(null), &[]).await.is("42501").mentions("names no caller");
    }
    let direct = "SELECT agents_private.register_message_schema(agents_private.identify('alice', '{}'), 'forged', 'true', NULL)";
    spy.refused(direct, &[]).await.mentions("permission denied for function");
    assert_eq!(spy.value("SELECT count(*) FROM agents_private.owners", &[]).await, 0);

    spy.execute(&enter_as("'spy'")).await;
    assert_eq!(owners(&db, "message_schemas").await, json!(["forged spy"]));
}

#[tokio::test]
async fn nobody_can_store_a_name_and_have_it_taken_for_an_invoker_later() {
    let db = Postgres::start().await;
    let (alice, spy) = (db.owner("alice").await, spy(&db).await);
    // ALTER TYPE checks the columns of tables, but not a constant in a view.
    spy.execute("CREATE TYPE parcel AS (x name); CREATE VIEW boxed AS SELECT '(alice)'::parcel AS b").await;

    for attempt in [
        "ALTER TYPE parcel ALTER ATTRIBUTE x TYPE agents_private.invoker",
        "CREATE TABLE kept AS SELECT 'spy'::agents_private.invoker AS x",
        "CREATE TEMPORARY TABLE kept AS SELECT '{spy}'::agents_private.invoker[] AS x",
        "CREATE VIEW kept AS SELECT 'spy'::agents_private.invoker AS x",
        "CREATE FUNCTION made() RETURNS agents_private.invoker LANGUAGE sql RETURN 'spy'",
        "CREATE DOMAIN wrapped AS agents_private.invoker",
    ] {
        spy.refused(attempt, &[]).await.mentions("permission denied for type");
    }

    // Older minor versions allow such a constant in a view. It then stands for its writer, and never for its reader.
    let stored = enter_as("('{spy}'::agents_private.invoker[])[1]");
    match spy.try_execute(&format!("CREATE VIEW bait AS {stored}::text; GRANT SELECT ON bait TO alice")).await
    {
        Ok(()) => {
            alice.execute("TABLE bait").await;
            assert_eq!(owners(&db, "message_schemas").await, json!(["forged spy"]));
        }
        Err(refusal) => _ = refusal.mentions("permission denied for type"),
    }
}

#[tokio::test]
async fn an_entry_ignores_the_sessions_settings_and_leaves_them_as_they_were() {
    let db = Postgres::start().await;
    let alice = db.owner("alice").await;
    alice
        .execute(
            "CREATE FUNCTION gen_random_uuid() RETURNS uuid RETURN NULL::uuid; CREATE TEMPORARY TABLE agents ();
             SET search_path = public, pg_catalog, agents; SET standard_conforming_strings = off",
        )
        .await;

    alice.execute("BEGIN").await;
    let agent = alice.spawn(json!({"prompt": "Hi", "name": "a b"})).await;

    let settings = "SELECT current_setting(s) FROM unnest('{search_path,standard_conforming_strings,enable_seqscan,plan_cache_mode}'::text[]) s";
    assert_eq!(alice.column(settings, &[]).await, json!(["public, pg_catalog, agents", "off", "on", "auto"]));
    assert_eq!(alice.status(agent).await["status"], "pending");
}

#[tokio::test]
async fn a_procedure_that_cannot_commit_says_so_and_does_nothing() {
    let db = Postgres::start().await;
    let alice = db.owner("alice").await;
    alice.define("outside", json!({"sandbox": "external"})).await;
    let agent = alice.spawn(json!({"definition": "outside"})).await;

    for call in [
        "run_agent('Hi')",
        "wait_for('{AGENT}', 0)",
        "start_external_run('AGENT')",
        "end_external_run('AGENT')",
    ] {
        let call = format!("CALL {}", call.replace("AGENT", &agent.to_string()));
        let refusal = alice.try_execute(&format!("BEGIN; {call}")).await.unwrap_err();
        refusal.is("55000").mentions("autocommit");
        alice.execute("ROLLBACK").await;
    }

    assert_eq!(alice.value("SELECT (SELECT count(*) FROM agents) + count(*) FROM agent_runs", &[]).await, 1);
}

#[tokio::test]
async fn an_errors_context_does_not_tell_a_hidden_agent_from_a_missing_one() {
    let db = Postgres::start().await;
    let hidden = db.owner("alice").await.spawn(json!({"prompt": "SECRET"})).await;
    let bob = db.owner("bob").await;

    for call in [
        "get_status('ID')",
        "cancel_agent('ID')",
        "send_text('ID', 'Hi')",
        "list_files('ID')",
        "create_token('ID')",
    ] {
        let whole_error = async |id: Uuid| {
            let query = format!("SELECT {}", call.replace("ID", &id.to_string()));
            format!("{:?}", bob.client.batch_execute(&query).await.unwrap_err())
        };
        let error = whole_error(hidden).await;
        assert!(
            error.contains("no such agent") && !error.contains("alice") && !error.contains("SECRET"),
            "{error}"
        );
        assert_eq!(error, whole_error(Uuid::new_v4()).await);
    }
}

#[tokio::test]
async fn a_refusals_context_has_the_users_function_and_in_the_extension_none_of_ours() {
    let db = Postgres::start().await;
    let alice = db.owner("alice").await;
    alice.execute("CREATE FUNCTION mine() RETURNS uuid LANGUAGE plpgsql AS 'BEGIN RETURN spawn_agent(model => ''odd-one''); END'").await;

    let error = alice.client.batch_execute("SELECT mine()").await.unwrap_err();

    let context = error.as_db_error().unwrap().where_().unwrap();
    assert!(
        context.ends_with("function mine() line 1 at RETURN") && !context.contains("odd-one"),
        "{context}"
    );
    assert_eq!(context.lines().count() > 1, db.is_plain(), "{context}");
}

#[tokio::test]
async fn a_sandboxs_key_is_not_the_password_of_its_role() {
    let db = Postgres::start().await;
    let _worker = Worker::on(&db).start().await;
    let alice = db.owner("alice").await;
    let tell =
        r#"agentctl sql "SELECT upsert_message('json', to_jsonb('$PGUSER $PGPASSWORD'::text))"; sleep 600"#;
    alice.define("teller", json!({"command": ["sh", "-c", tell]})).await;
    alice.spawn(json!({"definition": "teller", "prompt": "Tell"})).await;
    let told = "FROM messages WHERE schema_type = 'json'";
    alice.until(&format!("SELECT true {told}"), &[]).await;

    let login = alice.value(&format!("SELECT content #>> '{{}}' {told}"), &[]).await;
    let (role, key) = login.as_str().unwrap().split_once(' ').unwrap();

    assert_eq!(alice.value("SELECT rolcanlogin FROM pg_roles WHERE rolname = $1", &[&role]).await, true);
    assert_eq!(db.login_with_password(role, key).await.err().unwrap().code, "28P01");
}

#[tokio::test]
async fn at_the_cap_a_dropped_databases_roles_make_room_and_a_live_ones_do_not() {
    let db = Postgres::start().await;
    db.init(&["--worker", "worker", "--max-run-roles", "1"]);
    db.owner("alice").await.define("outside", json!({"sandbox": "external"})).await;
    let cluster = db.login_to("postgres", "postgres").await;
    cluster.until("SELECT count(*) = 0 FROM pg_stat_activity WHERE datname = 'app'", &[]).await;
    cluster.execute("CREATE DATABASE trial TEMPLATE app").await;
    db.login_to("trial", "postgres").await.execute("SELECT activate_database()").await;
    let start_in = async |database| {
        let alice = db.login_to(database, "alice").await;
        let agent = alice.spawn(json!({"definition": "outside", "prompt": "Go"})).await;
        alice.try_rows("CALL start_external_run($1)", &[&agent]).await
    };

    start_in("trial").await.unwrap();
    start_in("app").await.unwrap_err().is("54000");
    cluster.execute("DROP DATABASE trial WITH (FORCE)").await;

    start_in("app").await.unwrap();
}

#[tokio::test]
async fn past_the_cap_on_roles_a_workers_run_waits_and_an_external_one_is_refused() {
    let db = Postgres::start().await;
    db.init(&["--worker", "worker", "--max-run-roles", "1"]);
    let _worker = Worker::on(&db).start().await;
    let alice = db.owner("alice").await;
    let holder = alice.live_agent(&db, json!({}), json!({})).await;

    let second = alice.spawn(json!({"definition": "live"})).await;
    alice.refused("CALL start_external_run($1)", &[&second]).await.is("54000").mentions("--max-run-roles");
    alice.define("asker", json!({"command": ["agentctl", "sql", "SELECT 1"]})).await;
    let asker = alice.spawn(json!({"definition": "asker", "prompt": "Ask"})).await;
    pg_agents_tests::eventually("the worker meets the cap", async || {
        db.log().matches("(max_run_roles)").count() > 1
    })
    .await;

    alice.rows("CALL end_external_run($1)", &[&holder.agent_id]).await;
    alice.completed(asker).await;
}
