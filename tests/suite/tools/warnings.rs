//! An owner is told of each tool that its agent had to go without.

use pg_agents_tests::provider::{Api, Reply};
use pg_agents_tests::{Session, uuid};
use serde_json::json;
use uuid::Uuid;

use crate::cli::program::{Cli, has};
use crate::sharing::{hire_with, tries};
use crate::teams::team::Team;

const TOOLS: &str = r#"
    CREATE FUNCTION one() RETURNS int RETURN 1;
    CREATE FUNCTION two() RETURNS int RETURN 2;
    SELECT define_tool('one', '{"function": "one"}'), define_tool('two', '{"function": "two"}'),
           define_tool('search', '{"http": {"url": "http://127.0.0.1:1/"}}')"#;

async fn warnings(reader: &Session, agent: Uuid) -> Vec<String> {
    let sql = "SELECT text FROM warnings WHERE agent_id = $1 ORDER BY created_at";
    serde_json::from_value(reader.column(sql, &[&agent]).await).unwrap()
}

#[tokio::test]
async fn a_task_that_completes_without_its_tools_says_so_in_run_show_and_the_view() {
    let team = Team::scripted(Api::Chat, |_| Reply::text("Done")).await;
    let (alice, cli) = (&team.alice, Cli::of(&team.db, "alice"));
    let _worker = team.worker().without_docker().start().await;
    alice.execute(TOOLS).await;
    // The worker allows no host, so nothing is sent.
    let servers = json!({"shop": {"url": "http://127.0.0.1:1/mcp"}});
    team.define("clerk", json!({"tools": ["one", "two", "search"], "mcp_servers": servers})).await;
    alice.execute("SELECT drop_tool('one'); DROP FUNCTION two").await;
    let expected = [
        "\"shop\" is unavailable",
        "--allow-host",
        "\"one\" has been dropped",
        "public.two() no longer exists",
    ];

    let ran = cli.run(&["run", "Go", "-q", "-d", "clerk", "--name", "clerk"]).await.exited(0).says(&expected);
    assert_eq!(ran.stdout, "Done\n");
    has(&cli.text(&["show", "clerk"]).await, &expected);
    assert_eq!(cli.json(&["show", "clerk"]).await["warnings"].as_array().unwrap().len(), 3);
    let clerk = uuid(&alice.value("SELECT id FROM agents", &[]).await);
    assert_eq!(warnings(alice, clerk).await.len(), 3);
    assert!(warnings(&team.db.owner("bob").await, clerk).await.is_empty());

    alice.execute(r#"SELECT define_tool('one', '{"function": "one"}')"#).await;
    let again = cli.run(&["send", "clerk", "Again", "--wait"]).await.exited(0).says(&["\"shop\""]);
    assert!(!again.stderr.contains("dropped"), "{}", again.stderr);
    assert_eq!(warnings(alice, clerk).await.len(), 5);

    let batch = alice.spawn(json!({"name": "batch"})).await;
    for _ in 0..2 {
        alice
            .completed(alice.spawn(json!({"definition": "clerk", "prompt": "Go", "parent_id": batch})).await)
            .await;
    }
    has(&cli.text(&["show", "batch"]).await, &["In 2 agents"]);

    let stored = "SELECT count(*) FROM agents_private.warnings";
    alice.until("SELECT count(*) = 0 FROM agent_runs WHERE ended_at IS NULL", &[]).await;
    alice.execute("SELECT purge_agents('0')").await;
    assert_eq!(team.db.superuser().await.value(stored, &[]).await, 0);
}

#[tokio::test]
async fn a_tool_that_is_lost_during_a_task_is_reported_once_and_a_wrong_call_never() {
    let team = Team::new(Api::Chat).await;
    let alice = &team.alice;
    let _worker = team.worker().flag("--sandbox", "bubblewrap").start().await;
    alice.execute(TOOLS).await;
    team.define("clerk", json!({"tools": ["one", "two", "search"]})).await;
    let spec = json!({"name": "moody", "command": ["python3", "-c", include_str!("../../programs/moody_server.py")]});
    let server = uuid(&alice.value("SELECT spawn_mcp_server($1)", &[&spec]).await);
    let clerk = hire_with(&team, "clerk", "clerk", &[server]).await;
    tries(&clerk, "one", json!({"wrong": 1})).await;
    tries(&clerk, "moody__fail", json!({})).await;
    assert_eq!(warnings(alice, clerk.id).await, [""; 0]);

    alice.execute("SELECT drop_tool('one'); DROP FUNCTION two").await;
    for tool in ["one", "two", "search", "moody__crash", "one"] {
        tries(&clerk, tool, json!({})).await;
    }
    alice.rows("SELECT drop_resource($1)", &[&server]).await;
    tries(&clerk, "moody__count", json!({})).await;

    let told = warnings(alice, clerk.id).await;
    let expected =
        ["dropped", "no longer exists", "--allow-host", "the shepherd has fallen", "\"moody\" has ended"];
    assert!(
        told.len() == 5 && told.iter().zip(expected).all(|(text, words)| text.contains(words)),
        "{told:#?}"
    );
}

#[tokio::test]
async fn an_agent_goes_on_without_a_tool_whose_arguments_type_was_renamed_moved_or_dropped() {
    let team = Team::new(Api::Chat).await;
    let (alice, superuser) = (&team.alice, team.db.superuser().await);
    let _worker = team.worker().start().await;
    superuser.execute("CREATE SCHEMA here AUTHORIZATION alice; CREATE SCHEMA there").await;
    for (name, change) in [
        ("renamed", "ALTER TYPE here.renamed RENAME TO other"),
        ("moved", "ALTER TYPE here.moved SET SCHEMA there"),
        ("dropped", "DROP TYPE here.dropped CASCADE"),
        ("homeless", "ALTER SCHEMA here RENAME TO gone"),
    ] {
        let tool = format!(
            r#"CREATE TYPE here.{name} AS ENUM ('a'); CREATE FUNCTION {name}(x here.{name}) RETURNS int RETURN 1;
               SELECT define_tool('{name}', '{{"function": "{name}"}}')"#
        );
        alice.execute(&tool).await;
        team.define(name, json!({"tools": [name]})).await;
        superuser.execute(change).await;

        let agent = team.spawn(name, "Say hello").await;
        alice.completed(agent).await;
        has(&warnings(alice, agent).await.concat(), &[name, "no longer exists"]);
        let task = uuid(&alice.value(r#"SELECT spawn_tool($1, '{"x": "a"}')"#, &[&name]).await);
        has(&alice.result(task).await["error"].to_string(), &["no longer exists"]);
    }
}
