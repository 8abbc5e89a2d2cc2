//! An application's end users, named by the setting `agents.user_id`.

use pg_agents_tests::Postgres;
use serde_json::{Value, json};

#[tokio::test]
async fn an_end_user_stamps_a_tree_and_narrows_what_the_application_sees() {
    let db = Postgres::start().await;
    let app = db.owner("shop").await;
    db.superuser()
        .await
        .execute("CREATE ROLE order_readers; GRANT order_readers TO shop WITH ADMIN OPTION")
        .await;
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
    carols.session.refused("SET agents.user_id = 'dave'", &[]).await.is("42501");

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
    app.spawn(json!({"parent_id": child})).await;
    let stamps = app.column("SELECT user_id FROM agents ORDER BY 1", &[]).await;
    assert_eq!(stamps, json!(["carol", "carol", "carol", "dave"]));
}

#[tokio::test]
async fn an_admin_can_require_an_end_user_on_every_tree() {
    let db = Postgres::start().await;
    let app = db.owner("shop").await;
    db.admin().await.rows("SELECT set_owner_limits('shop', $1)", &[&json!({"require_user_id": true})]).await;

    app.refused_spawn(json!({})).await.mentions("agents.user_id");

    app.execute("SET agents.user_id = 'carol'").await;
    app.spawn(json!({})).await;
}
