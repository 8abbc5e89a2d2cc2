//! An application's end users, named by the setting `agents.user_id`.

use pg_agents_tests::{Postgres, Worker};
use serde_json::{Value, json};

use crate::cli::program::{Cli, has};

#[tokio::test]
async fn an_end_user_stamps_a_tree_and_narrows_what_the_application_sees() {
    let db = Postgres::start().await;
    let app = db.owner("shop").await;
    db.create_lendable("order_readers", "shop").await;
    app.execute(
        "CREATE TABLE orders (customer text, item text);
         INSERT INTO orders VALUES ('carol', 'kettle'), ('dave', 'ladder');
         ALTER TABLE orders ENABLE ROW LEVEL SECURITY;
         CREATE POLICY own ON orders USING (customer = agents.current_end_user());
         GRANT SELECT ON orders TO order_readers",
    )
    .await;

    app.execute("SET agents.user_id = 'carol'").await;
    assert_eq!(app.value("SELECT current_end_user()", &[]).await, "carol");
    let carols = app.live_agent(&db, json!({"db_roles": ["order_readers"]}), json!({})).await;
    let child = carols.session.spawn(json!({"definition": "live", "prompt": "Track the kettle"})).await;
    assert_eq!(app.column("SELECT user_id FROM agents", &[]).await, json!(["carol", "carol"]));
    assert_eq!(carols.session.column("SELECT item FROM orders", &[]).await, json!(["kettle"]));
    // Only the extension's guard refuses the setting, but it means nothing to an agent's session in either install.
    assert_eq!(carols.session.try_execute("SET agents.user_id = 'dave'").await.is_ok(), db.is_plain());
    assert_eq!(carols.session.column("SELECT item FROM orders", &[]).await, json!(["kettle"]));

    app.execute("SET agents.user_id = 'dave'").await;
    for view in ["agents", "agent_results", "agent_runs", "messages", "tasks", "agent_grants", "agent_costs"]
    {
        assert_eq!(app.value(&format!("SELECT count(*) FROM {view}"), &[]).await, 0, "{view}");
    }
    for call in ["get_status($1)", "send_text($1, 'Hi')", "cancel_agent($1)", "spawn_agent(parent_id => $1)"]
    {
        app.refused(&format!("SELECT {call}"), &[&child]).await.is("42501");
    }
    app.spawn(json!({})).await;

    app.execute("SET agents.user_id = ''").await;
    assert_eq!(app.value("SELECT current_end_user()", &[]).await, Value::Null);
    app.refused_spawn(json!({"parent_id": child})).await.is("42501").mentions("agents.all_users");
    app.execute("SET agents.all_users = on").await;
    app.spawn(json!({"parent_id": child})).await;
    let stamps = app.column("SELECT user_id FROM agents ORDER BY 1", &[]).await;
    assert_eq!(stamps, json!(["carol", "carol", "carol", "dave"]));
}

#[tokio::test]
async fn an_admin_can_require_an_end_user_on_every_tree() {
    let db = Postgres::start().await;
    let app = db.owner("shop").await;
    db.admin()
        .await
        .rows("SELECT set_owner_limits('shop', $1)", &[&json!({"require_user_id": true, "max_depth": 5.0})])
        .await;

    app.refused_spawn(json!({})).await.mentions("agents.user_id");

    app.execute("SET agents.user_id = 'carol'").await;
    app.spawn(json!({})).await;
}

#[tokio::test]
async fn a_session_with_no_end_user_sees_none_of_their_trees_unless_it_asks_for_all() {
    let db = Postgres::start().await;
    let (app, carol) = (db.owner("shop").await, db.owner("shop").await);
    app.execute(
        r#"CREATE TABLE t (n int); SELECT define_agent('outside', '{"sandbox": "external"}');
           SELECT create_agent_trigger('each', 't', 'outside'); INSERT INTO t VALUES (1)"#,
    )
    .await;
    carol.execute("SET agents.user_id = 'carol'; INSERT INTO t VALUES (2)").await;
    let mut worker = Worker::on(&db).start().await;
    carol.until("SELECT count(agent_id) = 1 FROM trigger_rows", &[]).await;
    worker.stop().await;
    let chat = carol.spawn(json!({"prompt": "Hello", "name": "carol's chat"})).await;
    let inputs = "SELECT input -> 'n' FROM agent_results WHERE input IS NOT NULL ORDER BY 1";

    for session in [&app, &db.admin().await] {
        assert_eq!(session.column(inputs, &[]).await, json!([1]));
        assert_eq!(session.value("SELECT count(*) FROM changes()", &[]).await, 1);
        session.refused("SELECT cancel_agent($1)", &[&chat]).await.is("42501");
        session.execute("BEGIN; SET LOCAL agents.all_users = on").await;
        assert_eq!(session.column(inputs, &[]).await, json!([1, 2]));
        assert_eq!(session.status(chat).await["status"], "pending");
        session.execute("COMMIT").await;
        assert_eq!(session.column(inputs, &[]).await, json!([1]));
    }
    // An end user wins, so a role that has the setting by default still serves each user narrowly.
    carol.execute("SET agents.all_users = on").await;
    assert_eq!(carol.column(inputs, &[]).await, json!([2]));
    app.execute("SET agents.all_users = 'all'").await;
    app.refused("TABLE agents", &[]).await.is("22023").mentions("agents.all_users");

    let cli = Cli::of(&db, "shop");
    has(&cli.text(&["ls"]).await, &["carol's chat"]);
    cli.text(&["cancel", &chat.to_string()]).await;
    assert_eq!(carol.status(chat).await["status"], "cancelled");
}

#[tokio::test]
async fn a_session_with_an_end_user_changes_nothing_that_all_users_share() {
    let db = Postgres::start().await;
    let app = db.owner("shop").await;
    db.superuser().await.execute("GRANT agents_admin TO shop").await;
    db.install_review_kit();
    app.execute(
        r#"CREATE TABLE t (n int); CREATE FUNCTION one() RETURNS int RETURN 1;
           SELECT define_tool('one', '{"function": "one"}'), create_agent_trigger('shared', 't', 'basic'),
                  create_schedule('shared', '@daily', 'basic', 'Hi'), create_daemon('shared', 'basic', 't'),
                  create_webhook('shared', 'http://127.0.0.1:1/', '{task.failed}');
           SET agents.user_id = 'carol'"#,
    )
    .await;

    for change in [
        "define_agent('basic', '{}')",
        r#"define_tool('one', '{"function": "one"}')"#,
        "drop_tool('one')",
        "register_message_schema('note', '{}')",
        "create_agent_trigger('mine', 't', 'basic')",
        "create_webhook('mine', 'http://127.0.0.1:1/', '{task.failed}')",
        "register_model('free', 'chat', 0, 0)",
        "set_owner_limits('shop', '{}')",
    ] {
        app.refused(&format!("SELECT {change}"), &[]).await.is("42501").mentions("agents.user_id");
    }
    app.refused("DELETE FROM review.snapshots", &[]).await.is("42501").mentions("agents.user_id");
    for drop in ["drop_agent_trigger", "drop_schedule", "drop_daemon", "wake_daemon", "drop_webhook"] {
        app.refused(&format!("SELECT {drop}('shared')"), &[]).await.is("22023");
    }
    app.execute(
        "SELECT create_schedule('shared', '@daily', 'basic', 'Mine'); SELECT drop_schedule('shared')",
    )
    .await;

    app.execute("RESET agents.user_id").await;
    assert_eq!(app.value("SELECT count(*) FROM automations", &[]).await, 3);
}
