//! What an agent with `sql` is told about the database.

use pg_agents_tests::provider::{Api, Reply};
use serde_json::json;

use super::{Stage, sql};
use crate::teams::actor::assert_says;

async fn prompt(stage: &Stage) -> String {
    let spec = json!({"tools": ["sql"], "db_roles": ["clerks"], "instructions": "Be brief."});
    stage.play(spec, [Reply::text("Done")]).await.1[0].system()
}

#[tokio::test]
async fn it_is_told_of_all_that_it_may_read_and_of_nothing_else() {
    let stage = Stage::new(Api::Chat).await;
    assert_says(prompt(&stage).await, "CREATE TABLE notes (\n  text text\n);");
    let tables = r#"
        CREATE TYPE stage AS ENUM ('open', 'won');
        CREATE TABLE people (id int PRIMARY KEY, name text, secret_salary int);
        CREATE TABLE secret_plans (id int PRIMARY KEY);
        CREATE SCHEMA sales; CREATE SCHEMA secret_schema; CREATE TABLE secret_schema.closed (id int);
        CREATE TABLE sales."Big deals" (person int REFERENCES people, plan int REFERENCES secret_plans, stage stage);
        CREATE VIEW holidays AS SELECT 1 AS day;
        COMMENT ON TABLE people IS E'Staff,\nnot customers'; COMMENT ON COLUMN people.name IS 'Family name first';
        COMMENT ON COLUMN people.secret_salary IS 'A secret';
        GRANT SELECT (id, name) ON people TO clerks; GRANT INSERT ON secret_plans TO clerks;
        GRANT USAGE ON SCHEMA sales TO clerks; GRANT SELECT ON sales."Big deals", secret_schema.closed TO clerks;
        GRANT SELECT ON holidays TO PUBLIC"#;
    stage.team.db.superuser().await.execute(tables).await;

    let prompt = prompt(&stage).await;

    for words in [
        "Be brief.",
        "CREATE TABLE people ( -- Staff, not customers\n  id integer PRIMARY KEY,\n  name text -- Family name first\n);",
        "CREATE TABLE sales.\"Big deals\" (\n  person integer REFERENCES people (id),\n  plan integer,\n  stage stage -- One of 'open', 'won'",
        "holidays",
    ] {
        assert_says(&prompt, words);
    }
    assert!(!prompt.contains("secret") && prompt.matches("CREATE TABLE").count() == 4, "{prompt}");
    let (_, calls) =
        stage.play(json!({"tools": ["sleep"], "db_roles": ["clerks"]}), [Reply::text("Done")]).await;
    assert!(!calls[0].system().contains("people"));
}

#[tokio::test]
async fn where_tables_are_many_it_is_given_a_query_that_looks_them_up() {
    let stage = Stage::new(Api::Chat).await;
    let create = async |first: u32, last: u32| {
        let script = format!(
            "DO $$ BEGIN FOR n IN {first}..{last} LOOP
                 EXECUTE format('CREATE VIEW ledger_of_branch_%1$s AS SELECT 1 AS amount, 2 AS secret;
                                 COMMENT ON COLUMN ledger_of_branch_%1$s.amount IS ''In cents'';
                                 GRANT SELECT (amount) ON ledger_of_branch_%1$s TO clerks', n);
             END LOOP; END $$"
        );
        stage.team.alice.execute(&script).await;
    };
    create(1, 150).await;
    let with_names = prompt(&stage).await;
    assert!(with_names.contains("ledger_of_branch_150") && !with_names.contains("amount"), "{with_names}");
    create(151, 500).await;
    let prompt = prompt(&stage).await;
    assert!(prompt.contains("501 tables") && prompt.len() < 2_000, "{prompt}");

    let lookup =
        prompt.lines().find(|line| line.starts_with("SELECT")).unwrap().replace("WORD", "branch_499");
    let spec = json!({"tools": ["sql"], "db_roles": ["clerks"]});
    let (_, calls) = stage.play(spec, [sql(&lookup), Reply::text("Done")]).await;
    assert_eq!(
        calls[1].last_tool_result().unwrap(),
        r#"[{"name":"ledger_of_branch_499","comment":null,"columns":"amount integer In cents"}]"#
    );
}
