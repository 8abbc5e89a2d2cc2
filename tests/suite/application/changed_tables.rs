//! A triggered table whose grants, key or columns change.

use pg_agents_tests::Postgres;
use pg_agents_tests::provider::{Api, Gate, Reply};
use serde_json::json;

use crate::teams::actor::assert_says;
use crate::teams::team::Team;

#[tokio::test]
async fn a_trigger_shows_its_owner_no_row_once_that_may_not_read_them_all() {
    let db = Postgres::start().await;
    let (payroll, bob) = (db.owner("payroll").await, db.owner("bob").await);
    payroll.execute("CREATE TABLE pay (salary int); GRANT SELECT, TRIGGER ON pay TO bob").await;
    bob.execute("SELECT create_agent_trigger('each', 'pay', 'basic')").await;

    for (change, undo, words) in [
        ("REVOKE SELECT ON pay FROM bob", "GRANT SELECT ON pay TO bob", "lacks SELECT"),
        ("REVOKE TRIGGER ON pay FROM bob", "GRANT TRIGGER ON pay TO bob", "lacks TRIGGER"),
        (
            "ALTER TABLE pay ENABLE ROW LEVEL SECURITY",
            "ALTER TABLE pay DISABLE ROW LEVEL SECURITY",
            "row-level security",
        ),
    ] {
        payroll.execute(&format!("{change}; INSERT INTO pay VALUES (100); {undo}")).await;
        assert_says(bob.value("SELECT last_error FROM automations", &[]).await, words);
    }
    payroll.execute("INSERT INTO pay VALUES (7)").await;

    assert_eq!(
        bob.column("SELECT input FROM agent_results WHERE input IS NOT NULL", &[]).await,
        json!([{"salary": 7}])
    );
}

#[tokio::test]
async fn a_write_is_refused_if_its_key_or_its_column_has_changed_and_made_once_that_is_undone() {
    let changes = [
        ("RENAME id TO ticket", "\"id\""),
        ("DROP CONSTRAINT _pkey", "the primary key"),
        ("DROP CONSTRAINT _pkey, ADD PRIMARY KEY (tenant, id, other)", "the primary key"),
        ("RENAME id TO old; ALTER TABLE _ RENAME other TO id", "\"id\""),
        ("DROP id", "\"id\""),
        ("RENAME summary TO old; ALTER TABLE _ ADD summary text", "\"summary\""),
        ("ALTER summary TYPE varchar(2) USING left(summary, 2)", "\"summary\""),
    ];
    let gate = Gate::new();
    let held = gate.clone();
    let team = Team::scripted(Api::Chat, move |_| Reply::text("ai").held_by(&held)).await;
    let _worker = team.worker().start().await;
    let alice = &team.alice;
    for (n, (change, _)) in changes.iter().enumerate() {
        let script = format!(
            r#"CREATE TABLE _ (tenant int, id int, other int DEFAULT 3, summary text, PRIMARY KEY (tenant, id));
               INSERT INTO _ VALUES (1, 1, 3, 'by hand'), (1, 2, 3, 'by hand');
               SELECT create_agent_trigger('t{n}', 't{n}', 'basic', '{{"write": {{"text": "summary"}}}}');
               INSERT INTO _ VALUES (1, 3); ALTER TABLE _ {change}"#
        );
        alice.execute(&script.replace(" _", &format!(" t{n}_")).replace("_ ", " ")).await;
    }

    gate.open();
    alice.until("SELECT count(last_error) = $1 FROM automations", &[&changes.len()]).await;

    for (n, (change, words)) in changes.iter().enumerate() {
        let error =
            alice.value("SELECT last_error FROM automations WHERE name = $1", &[&format!("t{n}")]).await;
        assert_says(error.as_str().unwrap(), format!("{words} of public.t{n} has changed"));
        assert_eq!(
            alice.value(&format!("SELECT count(*) FROM t{n} WHERE summary = 'ai'"), &[]).await,
            0,
            "{change}"
        );
    }
    alice.execute("INSERT INTO t1 VALUES (1, 4)").await;
    assert_says(
        alice.value("SELECT last_error FROM automations WHERE name = 't1'", &[]).await,
        "primary key",
    );
    alice.execute("ALTER TABLE t0 RENAME ticket TO id").await;
    alice.until("SELECT array_agg(summary ORDER BY id) = '{by hand, by hand, ai}' FROM t0", &[]).await;
}

#[tokio::test]
async fn a_result_whose_row_is_gone_leaves_a_warning_and_an_end_users_row_stays_out_of_last_error() {
    let team = Team::scripted(Api::Chat, |_| Reply::text("ai")).await;
    let alice = &team.alice;
    alice
        .execute(
            r#"CREATE TABLE t (id int PRIMARY KEY, body text, summary text);
               SELECT create_agent_trigger('t', 't', 'basic', '{"when": "body::int > 0", "write": {"text": "summary"}}');
               INSERT INTO t VALUES (1, '1'); UPDATE t SET id = 2;
               SET LOCAL agents.user_id = 'carol'; INSERT INTO t VALUES (3, 'PRIVATE')"#,
        )
        .await;
    let _worker = team.worker().start().await;

    alice.until(r#"SELECT text LIKE '%no row with the key {"id": 1}%' FROM warnings"#, &[]).await;
    let error = "SELECT last_error FROM automations";
    assert_eq!(alice.value(error, &[]).await, "an end user's row failed; set agents.all_users to see why");
    alice.execute("SET agents.all_users = on").await;
    assert_says(alice.value(error, &[]).await, "PRIVATE");
}
