//! A batch's progress and errors: in SQL, on the command line and on the dashboard.

use pg_agents_tests::{Postgres, Session, Worker};
use serde_json::{Value, json};
use uuid::Uuid;

use super::program::{Cli, each, has};
use crate::dashboard::visitor::{Visitor, give_password, serve};

/// A call that is answered costs 0.001 USD.
const MODEL: &str = r#"
    SELECT register_model('m', 'chat', 0, 10), script_model('m', '[
        {"when": "bad 1", "error": "Row 1 is <b>odd</b>"}, {"when": "bad 22", "error": "Row 22 is <b>odd</b>"},
        {"when": "hang", "text": "Late", "delay_seconds": 3600},
        {"text": "Done", "output_tokens": 100}]', '{"default": true}')"#;

async fn add(session: &Session, batch: Uuid, prompts: &[&str]) {
    for prompt in prompts {
        session.spawn(json!({"prompt": prompt, "parent_id": batch})).await;
    }
}

/// Its total, unfinished, completed and failed, with its cost and projected cost.
async fn progress(session: &Session, batch: Uuid) -> Value {
    let sql = "SELECT concat_ws(' ', total, unfinished, completed, failed, cost_usd, projected_cost_usd)
               FROM batch_progress WHERE agent_id = $1";
    session.column(sql, &[&batch]).await
}

async fn until_unfinished(session: &Session, batch: Uuid, count: i32) {
    session.until("SELECT unfinished = $2 FROM batch_progress WHERE agent_id = $1", &[&batch, &count]).await;
}

#[tokio::test]
async fn the_view_counts_each_child_once_and_projects_the_cost_and_the_end() {
    let db = Postgres::start().await;
    db.admin().await.execute(MODEL).await;
    let (alice, bob) = (db.owner("alice").await, db.owner("bob").await);
    let batch = alice.spawn(json!({"name": "batch"})).await;
    assert_eq!(progress(&alice, batch).await, json!([]));
    add(&alice, batch, &["hang", "hang", "a", "b", "c", "d"]).await;
    let has_end = "SELECT finishes_at > now() FROM batch_progress";
    assert_eq!(progress(&alice, batch).await, json!(["6 6 0 0 0"]));
    assert_eq!(alice.value(has_end, &[]).await, Value::Null);

    let _worker = Worker::on(&db).without_docker().start().await;
    until_unfinished(&alice, batch, 2).await;
    assert_eq!(progress(&alice, batch).await, json!(["6 2 4 0 0.004 0.006"]));
    let is_at_the_rate = "SELECT abs(extract(epoch FROM finishes_at - statement_timestamp()) * per_second - 2) < 0.01
                                 AND abs(per_second * extract(epoch FROM statement_timestamp() - t.since) - 4) < 0.01
                          FROM batch_progress, (SELECT min(created_at) FROM tasks) t(since)";
    assert_eq!(alice.value(is_at_the_rate, &[]).await, true);
    assert_eq!(progress(&bob, batch).await, json!([]));

    let inner = alice.spawn(json!({"parent_id": batch})).await;
    add(&alice, inner, &["hang"]).await;
    add(&alice, batch, &["bad 1", "bad 22"]).await;
    until_unfinished(&alice, batch, 3).await;
    assert_eq!(progress(&alice, batch).await, json!(["9 3 4 2 0.004 0.006"]));
    assert_eq!(alice.value("SELECT count(*) FROM batch_progress", &[]).await, 2);

    // A cancel counts as soon as it is made, before any worker can see it.
    alice.execute(&format!("BEGIN; SELECT cancel_agent('{batch}')")).await;
    assert_eq!(progress(&alice, batch).await, json!(["9 0 4 5 0.004 0.004"]));
    let errors = "SELECT error_code || ' ' || count FROM batch_errors WHERE agent_id = $1 ORDER BY 1";
    assert_eq!(alice.column(errors, &[&batch]).await, json!(["cancelled 2", "model_error 2"]));
    assert_eq!(alice.value("SELECT bool_and(coalesce(error, '') <> '') FROM batch_errors", &[]).await, true);
    has(
        &Cli::of(&db, "alice").text(&["show", &batch.to_string()]).await,
        &["pg-agents progress", "retries them"],
    );
    assert_eq!(bob.column(errors, &[&batch]).await, json!([]));
}

#[tokio::test]
async fn the_command_line_follows_a_batch_with_a_bar_or_with_plain_lines() {
    let db = Postgres::start().await;
    db.admin().await.execute(MODEL).await;
    let _worker = Worker::on(&db).without_docker().start().await;
    let (alice, cli) = (db.owner("alice").await, Cli::of(&db, "alice"));
    let batch = alice.spawn(json!({"name": "batch"})).await;
    assert_eq!(cli.text(&["progress", "batch"]).await, "0/0 done, $0.0000\n");
    let slow = alice.spawn(json!({"prompt": "hang", "parent_id": batch})).await;
    add(&alice, batch, &["a", "b", "c", "d"]).await;
    until_unfinished(&alice, batch, 1).await;
    let now = cli.json(&["progress", "batch", "--once"]).await;
    assert_eq!([&now["total"], &now["unfinished"], &now["errors"]], [&json!(5), &json!(1), &json!([])]);

    let mut followers = [
        cli.start(&["progress", "batch"]),
        cli.start(&["logs", "-f", "batch"]),
        cli.on_terminal("pg-agents progress batch"),
    ];
    for follower in &mut followers {
        for words in ["4/5 done, ", "$0.0040 of ~$0.0050, ", " left"] {
            follower.shows(words).await;
        }
    }
    add(&alice, batch, &["bad 1", "bad 22"]).await;
    alice.rows("SELECT cancel_agent($1)", &[&slow]).await;

    let [piped, logs, terminal] = followers;
    let piped =
        piped.finish().await.exited(3).says(&["7/7 done, 3 failed", "model_error", "Row 1 is", "cancelled"]);
    assert!(!piped.stderr.contains(['\x1b', '\r', '█']) && !piped.stdout.contains("Row 22"), "{piped:?}");
    logs.finish().await.exited(0);
    let drawn = terminal.finish().await.exited(3).stdout;
    has(&drawn, &[&"█".repeat(16), "\r\x1b[K7/7 done"]);
}

#[tokio::test]
async fn a_batchs_page_opens_with_its_counts_and_grouped_errors_and_spawns_stay_out_of_the_audit_log() {
    let db = Postgres::start().await;
    db.admin().await.execute(MODEL).await;
    let alice = db.owner("alice").await;
    give_password(&db, "alice").await;
    let (_worker, url) = serve(Worker::on(&db).without_docker()).await;
    let batch = alice.spawn(json!({"name": "batch"})).await;
    add(&alice, batch, &["hang", "a", "b", "bad 1", "bad 22"]).await;
    until_unfinished(&alice, batch, 1).await;
    let visitor = Visitor::logged_in(&url, "alice").await;

    let page = visitor.page(&format!("/agents/{batch}")).await.shows(&[
        "Completed 2 of 5 Unfinished 1 about",
        "Failed 2 40.0% Cost $0.002 about $0.0025 in the end",
        "2 model_error",
        "Row 1 is <b>odd</b>",
    ]);
    assert!(!page.body.contains("<b>") && page.body.find("id=\"errors\"") < page.body.find("id=\"tree\""));

    assert_eq!(alice.value("SELECT count(*) FROM audit_log", &[]).await, 0);
    let parent = alice.live_agent(&db, json!({}), json!({})).await;
    parent.session.spawn(json!({})).await;
    assert_eq!(alice.column("SELECT DISTINCT detail FROM audit_log", &[]).await, json!(["spawn"]));
    visitor.page("/audit").await.shows(&["Nothing has been logged"]);
}

#[tokio::test]
async fn an_old_version_of_a_definition_keeps_its_name() {
    let db = Postgres::start().await;
    db.admin().await.execute(MODEL).await;
    let (alice, cli) = (db.owner("alice").await, Cli::of(&db, "alice"));
    db.owner("bob").await;
    give_password(&db, "alice").await;
    give_password(&db, "bob").await;
    let (_worker, url) = serve(Worker::on(&db).without_docker()).await;
    let terse = alice.define("writer", json!({"instructions": "Be terse"})).await;
    let early = alice.run(json!({"definition": "writer", "prompt": "a"})).await["agent_id"].clone();
    let florid = alice.define("writer", json!({"instructions": "Be florid"})).await;

    let names = "SELECT name, known_as FROM agent_definitions WHERE id = $1";
    assert_eq!(alice.row(names, &[&terse]).await, json!({"name": null, "known_as": "writer"}));
    for command in [&["ls"][..], &["costs", "--by", "definition"]] {
        has(&cli.text(command).await, &["writer"]);
    }
    let visitor = Visitor::logged_in(&url, "alice").await;
    assert_eq!(json!(visitor.page("/?definition=writer").await.agents()), json!([early]));
    visitor.page("/definitions").await.shows(&["writer Be florid alice the default 2", "built in"]);
    let old = format!("/definitions/{terse}");
    visitor.page(&old).await.shows(&["writer old version", "Be terse", &format!("{florid:.8} current")]);
    Visitor::logged_in(&url, "bob").await.get(&old).await.is(404);

    alice.define("writer", json!({"instructions": "Be terse"})).await;
    let versions = "SELECT id FROM definition_versions WHERE name = 'writer' ORDER BY replaced_at";
    assert_eq!(alice.column(versions, &[]).await, json!([florid, terse]));
}

#[tokio::test]
async fn a_calls_cost_stays_with_the_definition_that_made_it() {
    let db = Postgres::start().await;
    db.admin().await.execute(MODEL).await;
    let _worker = Worker::on(&db).without_docker().start().await;
    let (alice, cli) = (db.owner("alice").await, Cli::of(&db, "alice"));
    alice.define("early", json!({"instructions": "Be terse"})).await;
    alice.define("late", json!({"instructions": "Be florid"})).await;

    cli.text(&["run", "--definition", "early", "--name", "mover", "a"]).await;
    alice.execute("SELECT set_definition(id, 'late') FROM agents WHERE name = 'mover'").await;
    cli.text(&["send", "--wait", "mover", "b"]).await;

    let costs = cli.json(&["costs", "--by", "definition"]).await;
    assert_eq!(each(&costs, "definition"), json!(["early", "late"]));
}

/// How many entries of the indexes on `owner` have been read. A session hands in its counts as it ends.
async fn owner_index_reads(superuser: &Session) -> i64 {
    superuser.until("SELECT count(*) = 0 FROM pg_stat_activity WHERE usename = 'alice'", &[]).await;
    let sql =
        "SELECT sum(idx_tup_read)::bigint FROM pg_stat_user_indexes WHERE indexrelname LIKE '%\\_owner\\_%'";
    superuser.value(sql, &[]).await.as_i64().unwrap()
}

#[tokio::test]
async fn no_command_reads_all_an_owners_rows_for_each_agent_of_a_tree_that_was_never_analyzed() {
    const CHILDREN: i64 = 8_000;
    let db = Postgres::options().setting("autovacuum", "off").start().await;
    db.admin().await.execute(MODEL).await;
    let fill = format!(
        "SELECT count(spawn_agent('Row', parent_id => b)) FROM spawn_agent(name => 'batch') b, generate_series(1, {CHILDREN})"
    );
    db.owner("alice").await.execute(&fill).await;
    let (cli, superuser) = (Cli::of(&db, "alice"), db.superuser().await);

    let before = owner_index_reads(&superuser).await;
    assert_eq!(cli.text(&["tree", "batch"]).await.lines().count() as i64, CHILDREN + 2);
    for command in [&["show", "batch"][..], &["logs", "--tree", "batch"], &["progress", "--once", "batch"]] {
        cli.text(command).await;
    }
    let read = owner_index_reads(&superuser).await - before;
    assert!(read < 20 * CHILDREN, "{read} entries were read");
}

#[tokio::test]
async fn a_triggers_batch_counts_every_row_and_shows_each_error_only_to_those_who_see_the_row() {
    let db = Postgres::start().await;
    db.admin().await.execute(MODEL).await;
    let (alice, cli) = (db.owner("alice").await, Cli::of(&db, "alice"));
    db.owner("bob").await;
    give_password(&db, "alice").await;
    give_password(&db, "bob").await;
    alice.execute("CREATE TABLE notes (id int PRIMARY KEY, body text, title text)").await;
    let create = r#"SELECT create_agent_trigger('titles', 'notes', 'basic', '{"columns": ["body"], "write": {"text": "title"}}')"#;
    alice.value(create, &[]).await;
    alice.execute("SELECT drop_agent_trigger('titles')").await;
    let batch = pg_agents_tests::uuid(&alice.value(create, &[]).await);
    alice.execute("INSERT INTO notes SELECT n, 'fine' FROM generate_series(1, 60) n").await;
    alice
        .execute("BEGIN; SET LOCAL agents.user_id = 'ann'; INSERT INTO notes VALUES (61, 'bad 1'); COMMIT")
        .await;
    assert_eq!(progress(&alice, batch).await, json!(["61 61 0 0 0"]), "no worker has made an agent yet");

    let (_worker, url) = serve(Worker::on(&db).without_docker()).await;
    cli.run(&["progress", "titles"]).await.exited(3).says(&["61/61 done, 1 failed", "Row 1 is"]);
    assert_eq!(progress(&alice, batch).await, json!(["61 0 60 1 0.06 0.06"]));
    assert_eq!(alice.value("SELECT count(*) FROM batch_errors", &[]).await, 0);

    let (visitor, path) = (Visitor::logged_in(&url, "alice").await, format!("/automations/{batch}"));
    visitor.page("/automations").await.shows(&["titles trigger public.notes basic active $0.06"]);
    visitor.page(&path).await.shows(&["Completed 60 of 61", "All rows 61 written 60 pending 0 failed 1"]);
    visitor
        .page(&format!("{path}?state=failed"))
        .await
        .shows(&[r#"{"id": 61} failed"#, "Row 1 is <b>odd</b>"]);
    let second = visitor.page(&format!("{path}?state=written")).await.next_page().unwrap();
    assert_eq!(visitor.page(&second).await.text().matches("} written").count(), 10);
    visitor.get(&format!("{path}?state=odd")).await.is(400);
    Visitor::logged_in(&url, "bob").await.get(&path).await.is(404);

    db.admin().await.execute(r#"SELECT script_model('m', '[{"text": "Better"}]')"#).await;
    alice.execute("SET agents.all_users = on; SELECT refresh_trigger('titles')").await;
    cli.run(&["progress", "titles"]).await.exited(0).says(&["61/61 done, $"]);
    assert_eq!(alice.value("SELECT total FROM batch_progress", &[]).await, 62);

    alice.execute("DROP TABLE notes").await;
    visitor.page("/automations").await.shows(&["trigger dropped basic stopped"]);
}

#[tokio::test]
async fn the_demo_fills_its_table() {
    let db = Postgres::start().await;
    let script = r#"SELECT script_model('m', '[{"when": "parcel", "result": {"kind": "question", "keyword": "parcel"}}]', '{"default": true}')"#;
    db.admin().await.execute(script).await;
    let (_worker, cli) = (Worker::on(&db).without_docker().start().await, Cli::of(&db, "postgres"));
    cli.write("rows.txt", "Where's my parcel :x\nUnforeseen\nWho signs for the parcel\n");

    let variables = [("DATABASE_URL", "postgres://"), ("FILE", "rows.txt")];
    let demo = cli.launch(&pg_agents_tests::checkout("examples/demo/run"), &[], &variables).finish().await;

    demo.exited(0).says(&[
        "3/3 done, 1 failed",
        "Where's my parcel :x",
        "| question | parcel",
        "2 of 3 rows got a valid result",
    ]);
}

#[tokio::test]
async fn agents_that_have_one_prompt_are_listed_by_their_inputs() {
    let db = Postgres::start().await;
    let spawn = r#"SELECT spawn_agents('{Sort,Sort}', inputs => ARRAY['"kettle"', '"desk"']::jsonb[])"#;
    db.owner("alice").await.execute(spawn).await;

    has(&Cli::of(&db, "alice").text(&["ls"]).await, &["kettle", "desk"]);
}
