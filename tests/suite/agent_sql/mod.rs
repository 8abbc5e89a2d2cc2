//! SQL that agents write, in the plain install: withheld by default, and screened once an admin allows it.

mod lexing;

use pg_agents_tests::Postgres;
use pg_agents_tests::provider::Api;
use serde_json::{Value, json};

use crate::programs::spawn_script;
use crate::session_guard::{ALLOWED, REFUSED};
use crate::teams::actor::assert_says;
use crate::teams::team::Team;

/// Ways round a screen that read SQL less well than the server does. The guard's list is tried too.
const DISGUISED: &[&str] = &[
    "SELECT 1; SET app.tenant = 'another'",
    "SELECT (7::bigint).pg_advisory_lock",
    "SELECT \"set_config\"/* /* */ */('app.tenant', 'another', false)",
    "SELECT U&\"\\0073et_config\"('app.tenant', 'another', false)",
    "SELECT E'a'\n'\\'', set_config('app.tenant', 'another', false) --'",
    "SELECT 1 AS a$x$, set_config('app.tenant', 'another', false) AS b$x$",
    "SELECT '\\', set_config('app.tenant', 'another', false) --'",
    "SELECT 1 --\r, set_config('app.tenant', 'another', false)",
    "SELECT * FROM ts_stat('SELECT to_tsvector(set_' || 'config(''app.tenant'', ''another'', false))')",
    "SELECT ts_rewrite('a'::tsquery, 'SELECT ''a''::tsquery, set_' || 'config(''app.tenant'', ''b'', false)::tsquery')",
    "SELECT agents.sql_tool_run('SE' || 'T app.tenant = another', false)",
    "SELECT (1) insert INTO TEMP mine",
    "WITH one AS (SELECT 1) (SELECT merge INTO TEMP mine FROM (SELECT 1 AS merge) m)",
    "EXPLAIN (\"analyze\") SELECT * FROM notes",
    "SET search_path.tenant = 'another'",
    "SET constraints.tenant = 'another'",
    "SET local.timezone = 'another'",
    "SET \"$pg_agents_refusal$; SET app.tenant = 1; --\" = 1",
    "SET standard_conforming_strings = off",
    "SET client_encoding = 'SJIS'",
    "SET NAMES 'SJIS'",
    "SET debug_print_plan = on",
    "SET log_parameter_max_length_on_error = -1",
    "SELECT pg_terminate_backend(pg_backend_pid())",
    "COPY (SELECT 1 FROM stdin) TO '/dev/null'",
];

/// These only look like escapes.
const INNOCENT: &[&str] = &[
    "INSERT INTO notes VALUES ('we create set_config; drop'), ($q$ it's; SET $q$) -- pg_notify",
    "WITH old AS (SELECT text FROM notes) INSERT INTO notes SELECT E'it\\'s' FROM old",
    "SELECT 1 AS lo_orderkey, 2 AS system, random(), gen_random_uuid(), clock_timestamp(), pg_advisory_unlock_all()",
    "(SELECT 1) UNION VALUES (2)",
    "SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL READ COMMITTED",
    "SET TIME ZONE 'UTC'",
    "SET client_encoding TO 'UTF8'",
    "EXPLAIN TABLE notes",
];

fn escapes() -> Vec<&'static str> {
    [REFUSED, DISGUISED].concat()
}

async fn plain_team() -> Team {
    Team::on(Postgres::options().plain(true).start().await, Api::Chat).await
}

/// What `screened_sql.py` saw of these statements.
async fn from_a_sandbox(team: &Team, statements: &[&str]) -> Value {
    let command = json!([
        "python3",
        "-c",
        include_str!("../../programs/screened_sql.py"),
        json!(statements).to_string()
    ]);
    team.alice.define("program", json!({"command": command, "db_roles": ["clerks"]})).await;
    let printed = team.alice.completed(team.spawn("program", "Go").await).await;
    serde_json::from_str(printed["text"].as_str().unwrap()).unwrap()
}

#[tokio::test]
async fn by_default_no_agent_sends_sql_and_all_else_works() {
    let team = plain_team().await;
    team.db.init(&["--worker", "worker", "--allow-agent-sql=false"]);
    let (alice, hint) = (&team.alice, "--allow-agent-sql");
    let _worker = team.worker().flag("--sandbox", "bubblewrap").start().await;
    alice
        .execute(
            r#"CREATE FUNCTION one() RETURNS int RETURN 1; SELECT define_tool('one', '{"function": "one"}')"#,
        )
        .await;

    team.define("clerk", json!({"tools": ["sql", "one"]})).await;
    assert_says(team.db.log(), "will not get the tool");
    let clerk = team.hire("clerk", "clerk").await;
    assert_eq!(clerk.uses("one", json!({})).await, 1);
    clerk.begins("sql", json!({"query": "INSERT INTO notes VALUES ('a')"})).await;
    assert_says(clerk.is_told().await, "sql");
    assert!(!team.provider.calls()[0].system().contains("notes"));
    assert_says(alice.value("SELECT text FROM warnings WHERE agent_id = $1", &[&clerk.id]).await, hint);
    let task = alice.value(r#"SELECT spawn_tool('sql', '{"query": "SELECT 1"}')"#, &[]).await;
    assert_says(&alice.result(pg_agents_tests::uuid(&task)).await["error"], "may not send SQL");

    let seen = from_a_sandbox(&team, &["INSERT INTO notes VALUES ('b')"]).await;
    for refusal in [&seen["simple"][0], &seen["prepared"][0], &seen["mcp"]["query"]] {
        assert_says(refusal, hint);
    }
    assert_says(&seen["function_call"], "FunctionCall");
    assert_eq!(seen["mcp"]["has_sql"], "False");
    let echo =
        spawn_script(alice, r#"agentctl submit "$(agentctl task)""#, json!({"output_schema": "json"})).await;
    assert_eq!(alice.completed(echo).await["content"]["text"], "Count the sheep");

    alice.define("outside", json!({"sandbox": "external"})).await;
    let start = format!("CALL start_external_run('{}')", team.spawn("outside", "Go").await);
    alice.try_execute(&start).await.unwrap_err().is("42501").mentions(hint);
    assert_eq!(team.notes().await, json!([]));
}

#[tokio::test]
async fn the_sql_tool_refuses_each_escape_and_runs_what_only_looks_like_one() {
    let team = plain_team().await;
    let _worker = team.worker().without_docker().start().await;
    team.define("clerk", json!({"tools": ["sql"], "max_steps": 1000, "budget_usd": 10})).await;
    let clerk = team.hire("clerk", "clerk").await;

    for escape in escapes() {
        assert_says(&clerk.is_refused("sql", json!({"query": escape})).await["error"], "an agent");
    }
    for innocent in INNOCENT {
        clerk.queries(innocent).await;
    }
    assert_eq!(team.notes().await.as_array().unwrap().len(), 4);

    let sealed = json!({"definition": "clerk", "prompt": "You are sealed", "options": {"sealed": true}});
    let sealed = team.cast.actor("sealed", team.alice.spawn(sealed).await);
    let naming = "SET application_name = 'the answer is 42'";
    assert_says(sealed.is_refused("sql", json!({"query": naming})).await, "a sealed agent");
    clerk.queries(naming).await;
}

#[tokio::test]
async fn the_relay_and_mcp_refuse_each_escape_however_it_is_sent() {
    let team = plain_team().await;
    let _worker = team.worker().flag("--sandbox", "bubblewrap").start().await;
    team.alice.execute("CREATE PROCEDURE tidy() LANGUAGE sql AS 'DELETE FROM public.notes'").await;
    let needs_guard = |sql: &str| sql.starts_with("DO") || sql.contains("ANALYZE");
    let (mut refused, mut allowed) = (escapes(), INNOCENT.to_vec());
    for sql in ALLOWED {
        if needs_guard(sql) { &mut refused } else { &mut allowed }.push(sql);
    }

    let seen = from_a_sandbox(&team, &[&refused[..], &allowed].concat()).await;

    for protocol in ["simple", "prepared"] {
        let outcomes = seen[protocol].as_array().unwrap();
        assert_eq!(outcomes.len(), refused.len() + allowed.len());
        for (sql, outcome) in refused.iter().zip(outcomes) {
            let outcome = outcome.as_str().unwrap();
            assert!(
                outcome.starts_with("42501 an agent") && !outcome.ends_with("(None)"),
                "{sql}: {outcome}"
            );
        }
        for (sql, outcome) in allowed.iter().zip(&outcomes[refused.len()..]) {
            // Postgres prepares one statement at a time.
            assert!(outcome == "ran" || protocol == "prepared" && sql.contains(';'), "{sql}: {outcome}");
        }
    }
    for (seen, words) in [
        (&seen["function_call"], "FunctionCall"),
        (&seen["transaction"], "(3000, 1)"),
        (&seen["long"], "as parameters"),
        (&seen["not_utf8"], "not in UTF-8"),
        (&seen["encoding"], "[('UTF8',), ('on',)]"),
        (&seen["strings"], "may not set"),
        (&seen["setting"], "may not set"),
        (&seen["mcp"]["has_sql"], "True"),
        (&seen["mcp"]["query"], "42}]"),
        (&seen["mcp"]["escape"], "may not call set_config"),
    ] {
        assert_says(seen, words);
    }
}

/// The screen can't see what they run, so each needs a reason why an agent can't choose it.
#[tokio::test]
async fn few_of_our_functions_run_text_as_sql_with_an_agents_rights() {
    let db = Postgres::options().plain(true).start().await;
    let dynamic = r"SELECT proname FROM pg_proc
        WHERE pronamespace::regnamespace::text LIKE 'agents%' AND NOT prosecdef AND prosrc ~ '(;|BEGIN|THEN|ELSE|LOOP|IN|QUERY)\s+(--.*\s+)*EXECUTE\s'
          AND has_function_privilege('agents_agent', oid, 'EXECUTE') ORDER BY 1";
    // An agent can't name add_runner, call_by_name or read_examples. run_jobs takes its text from a job, and the screen
    // refuses sql_tool_run. The triggers' functions take theirs from trigger_script, which refuses agents.
    let known = json!([
        "add_runner",
        "alter_agent_trigger",
        "call_by_name",
        "create_agent_trigger",
        "drop_agent_trigger",
        "estimate_trigger",
        "read_examples",
        "run_jobs",
        "sample_trigger",
        "sql_tool_run"
    ]);
    assert_eq!(db.superuser().await.column(dynamic, &[]).await, known);
}

#[tokio::test]
async fn a_run_gets_no_sql_if_a_setting_decides_what_it_sees_or_its_role_owns_something() {
    let team = plain_team().await;
    let (alice, superuser) = (&team.alice, team.db.superuser().await);
    superuser.execute(
        r#"CREATE ROLE app; CREATE ROLE readers; GRANT readers TO clerks; CREATE SCHEMA auth;
           CREATE FUNCTION auth.claims() RETURNS text LANGUAGE sql STABLE AS $$ SELECT current_setting('request.claims', true) $$;
           CREATE FUNCTION auth."User id"() RETURNS text LANGUAGE plpgsql STABLE AS $$ BEGIN RETURN auth.CLAIMS(); END $$;
           CREATE FUNCTION auth.opaque(text) RETURNS text LANGUAGE internal STABLE AS 'show_config_by_name';
           CREATE TABLE docs (tenant text); ALTER TABLE docs ENABLE ROW LEVEL SECURITY;
           CREATE POLICY for_agents ON docs TO clerks USING (tenant = agents.current_end_user());
           CREATE POLICY for_app ON docs TO app USING (tenant = current_setting('app.tenant'));
           CREATE TABLE members (tenant text); ALTER TABLE members ENABLE ROW LEVEL SECURITY;
           CREATE POLICY own ON members USING (tenant = auth."User id"());
           CREATE VIEW titles WITH (security_invoker) AS TABLE docs;
           GRANT SELECT ON docs, titles TO clerks"#,
    ).await;
    alice.define("outside", json!({"sandbox": "external", "db_roles": ["clerks"]})).await;
    let start = async || {
        alice.try_execute(&format!("CALL start_external_run('{}')", team.spawn("outside", "Go").await)).await
    };

    let policy = |rule: &str| format!("CREATE POLICY extra ON docs {rule}");
    let unpolicy = "DROP POLICY extra ON docs";
    for (change, undo, words) in [
        (&*policy("USING (tenant = current_setting('app.tenant'))"), unpolicy, "public.docs"),
        (&policy(r#"FOR INSERT TO readers WITH CHECK (tenant = auth."User id"())"#), unpolicy, "public.docs"),
        (&policy("USING (tenant = auth.opaque('app.tenant'))"), unpolicy, "public.docs"),
        (&policy("USING (tenant IN (TABLE members))"), unpolicy, "public.members"),
        ("GRANT SELECT (tenant) ON members TO PUBLIC", "REVOKE ALL ON members FROM PUBLIC", "public.members"),
        (
            "ALTER VIEW titles RESET (security_invoker)",
            "ALTER VIEW titles SET (security_invoker)",
            "public.docs",
        ),
        (
            "CREATE VIEW mine AS SELECT auth.claims(); GRANT SELECT ON mine TO clerks",
            "DROP VIEW mine",
            "public.mine",
        ),
        (
            "CREATE TABLE theirs (); ALTER TABLE theirs OWNER TO readers",
            "DROP TABLE theirs",
            "\"readers\", which owns",
        ),
    ] {
        start().await.unwrap();
        superuser.execute(change).await;
        start().await.expect_err(change).is("42501").mentions(words);
        superuser.execute(undo).await;
    }

    let _worker = team.worker().flag("--sandbox", "bubblewrap").start().await;
    superuser.execute("GRANT SELECT ON members TO clerks").await;
    team.define("clerk", json!({"tools": ["sql"]})).await;
    let clerk = team.hire("clerk", "clerk").await;
    clerk.says("Done").await;
    assert_says(
        alice.value("SELECT text FROM warnings WHERE agent_id = $1", &[&clerk.id]).await,
        "public.members",
    );
    let seen = from_a_sandbox(&team, &["TABLE members"]).await;
    assert_says(&seen["simple"][0], "depend on a setting");
    assert_says(&seen["mcp"]["query"], "depend on a setting");
}
