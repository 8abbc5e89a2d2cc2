//! Lending database roles to agents, so that they can work on the user's own tables.

use pg_agents_tests::provider::Api;
use pg_agents_tests::{Postgres, Worker};
use serde_json::json;

use crate::teams::team::Team;

#[tokio::test]
async fn an_agent_works_on_the_tables_of_its_lent_role_and_no_others() {
    let db = Postgres::start().await;
    let alice = db.owner("alice").await;
    db.create_lendable("clerks", "alice").await;
    alice
        .execute(
            "CREATE TABLE notes (text text, author uuid DEFAULT agents.current_agent_id());
             CREATE TABLE salaries (amount int);
             GRANT SELECT, INSERT ON notes TO clerks",
        )
        .await;
    let clerk = alice.live_agent(&db, json!({"db_roles": ["clerks"]}), json!({})).await;
    let plain = alice.live_agent(&db, json!({}), json!({})).await;

    clerk.session.execute("INSERT INTO notes VALUES ('Filed')").await;

    assert_eq!(
        alice.row("SELECT * FROM notes", &[]).await,
        json!({"text": "Filed", "author": clerk.agent_id})
    );
    assert_eq!(clerk.session.refused("SELECT * FROM salaries", &[]).await.code, "42501");
    assert_eq!(clerk.session.refused("DELETE FROM notes", &[]).await.code, "42501");
    assert_eq!(plain.session.refused("SELECT * FROM notes", &[]).await.code, "42501");
}

#[tokio::test]
async fn only_a_harmless_role_that_the_definer_administers_can_be_lent() {
    let db = Postgres::start().await;
    let (alice, superuser) = (db.owner("alice").await, db.superuser().await);
    let define = "SELECT define_agent('clerk', jsonb_build_object('db_roles', jsonb_build_array($1::text)))";

    superuser.execute("CREATE ROLE unrelated; CREATE ROLE merely_held; GRANT merely_held TO alice").await;
    for role in ["unrelated", "merely_held"] {
        alice.refused(define, &[&role]).await.is("42501").mentions("ADMIN OPTION");
    }
    assert!(!alice.refused(define, &[&"no_such_role"]).await.hint.is_empty());

    let mut harmful =
        ["pg_read_all_data", "agents_user", "agents_admin", "agents_worker"].map(String::from).to_vec();
    for attribute in ["login", "superuser", "createrole", "createdb", "replication", "bypassrls"] {
        superuser.execute(&format!("CREATE ROLE with_{attribute} {attribute}")).await;
        harmful.push(format!("with_{attribute}"));
    }
    superuser.execute("CREATE ROLE landlord; ALTER DATABASE template1 OWNER TO landlord").await;
    harmful.push("landlord".to_owned());

    for role in harmful {
        let chain =
            format!("CREATE ROLE near_{role} IN ROLE {role}; CREATE ROLE far_{role} IN ROLE near_{role}");
        superuser.execute(&chain).await;
        // Even a superuser, who administers every role, may not lend these.
        for lent in [role.clone(), format!("far_{role}")] {
            superuser.refused(define, &[&lent]).await.is("42501").mentions(&role);
        }
    }
}

#[tokio::test]
async fn a_lent_role_is_checked_again_when_a_run_starts() {
    let db = Postgres::start().await;
    let _worker = Worker::on(&db).start().await;
    let (alice, superuser) = (db.owner("alice").await, db.superuser().await);
    db.create_lendable("clerks", "alice").await;
    alice
        .define("program", json!({"db_roles": ["clerks"], "command": ["agentctl", "sql", "SELECT 1"]}))
        .await;
    alice.define("outside", json!({"db_roles": ["clerks"], "sandbox": "external"})).await;
    let program = json!({"definition": "program", "prompt": "File"});
    alice.completed(alice.spawn(program.clone()).await).await;
    let outside = alice.spawn(json!({"definition": "outside", "prompt": "File"})).await;

    for change in [
        "GRANT pg_read_all_data TO clerks",
        "REVOKE pg_read_all_data FROM clerks; REVOKE ADMIN OPTION FOR clerks FROM alice",
    ] {
        superuser.execute(change).await;
        alice.refused("CALL start_external_run($1)", &[&outside]).await.is("42501").mentions("clerks");
        let result = alice.run(program.clone()).await;
        assert_eq!(result["error_code"], "start_failed", "{result}");
        assert!(result["error"].to_string().contains("clerks"), "{result}");
    }
}

#[tokio::test]
async fn each_run_of_a_crowd_has_a_role_and_a_session_of_its_own_and_leaves_neither() {
    let team = Team::new(Api::Chat).await;
    let query = "SELECT current_user::text AS role, pg_backend_pid() AS pid, current_agent_id() AS agent";
    let script =
        json!([{"step": 1, "calls": [{"tool": "sql", "arguments": {"query": query}}]}, {"text": "Done"}]);
    team.db.admin().await.rows("SELECT script_model('scripted', $1)", &[&script]).await;
    team.alice.execute("SELECT spawn_agent('Who are you?', 'member') FROM generate_series(1, 50)").await;

    let mut worker = team.worker().flag("--max-agent-connections", 4).start().await;

    team.alice.until("SELECT count(*) = 50 FROM agent_results WHERE status = 'completed'", &[]).await;
    let seen = "SELECT count(DISTINCT result -> 0 -> 'role') AS roles, count(DISTINCT result -> 0 -> 'pid') AS sessions
                FROM tool_calls WHERE result -> 0 ->> 'agent' = agent_id::text";
    assert_eq!(team.alice.row(seen, &[]).await, json!({"roles": 50, "sessions": 50}));
    team.until_nothing_is_held().await;

    // The roles that wait to be dropped together go with the last worker.
    team.alice.execute("SELECT spawn_agent('Who are you?', 'member') FROM generate_series(1, 50)").await;
    team.alice.until("SELECT count(*) = 100 FROM agent_results WHERE status = 'completed'", &[]).await;
    worker.stop().await;
    assert_eq!(team.alice.value("SELECT count(*) FROM pg_roles WHERE rolname ~ '^agent_'", &[]).await, 0);
}
