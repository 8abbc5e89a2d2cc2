//! Automation moves to a fresh cluster by `pg_dump` and `pg_restore`.

use axum::response::IntoResponse;
use pg_agents_tests::provider::{Api, Reply};
use pg_agents_tests::{Site, eventually};
use serde_json::json;

use super::triggers::REVIEWS;
use super::webhooks::verified;
use crate::teams::restoring::move_to_a_fresh_cluster;
use crate::teams::team::Team;

#[tokio::test]
async fn triggers_schedules_webhooks_daemons_and_tools_work_after_a_restore() {
    let mut team = Team::scripted(Api::Chat, |call| match call.step() {
        0 if call.first_user_text().contains("pending") => Reply::tool("sweep", json!({})),
        _ => Reply::text("Done"),
    })
    .await;
    let receiver = Site::start(|_| Some(().into_response())).await;
    let automation = r#"
        CREATE VIEW todo AS SELECT * FROM notes; CREATE FUNCTION sweep() RETURNS void LANGUAGE sql AS 'DELETE FROM notes';
        SELECT define_tool('sweep', '{"function": "sweep"}');
        SELECT define_agent('sweeper', '{"tools": ["sweep"], "db_roles": ["clerks"]}');
        SELECT create_agent_trigger('fill', 'reviews', 'basic', '{"when": "id > 0", "write": {"text": "private"}}'),
               create_schedule('tick', '* * * * * *', 'basic', 'Tick'), create_daemon('tidy', 'sweeper', 'todo');
        INSERT INTO reviews VALUES (1, 'before')"#;
    team.alice.execute(&format!("{REVIEWS}; {automation}")).await;
    let secret =
        team.alice.value("SELECT create_webhook('app', $1, '{task.completed}')", &[&receiver.url("/")]).await;

    move_to_a_fresh_cluster(&mut team).await;
    let _worker = team.worker().flag("--allow-host", &receiver.address).start().await;
    let alice = &team.alice;
    alice.execute("INSERT INTO reviews VALUES (2, 'after'); INSERT INTO notes VALUES ('dust')").await;

    alice.until("SELECT count(*) = 2 FROM reviews WHERE private = 'Done' AND writes = 1", &[]).await;
    alice.until("SELECT count(*) = 0 FROM notes", &[]).await;
    alice.until("SELECT status = 'completed' FROM agents WHERE labels ? 'scheduled_for'", &[]).await;
    eventually("a delivery comes", async || !receiver.visits().is_empty()).await;
    assert_eq!(verified(&secret, &receiver.visits()).await[0]["data"]["result"], json!({"text": "Done"}));
    assert_eq!(alice.column("SELECT last_error FROM automations", &[]).await, json!([null, null, null]));
}
