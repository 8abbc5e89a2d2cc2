//! The way from one version of the extension to the next. `sql/upgrades/README.md` describes it.

use pg_agents_tests::provider::Api;
use pg_agents_tests::{Install, Postgres};
use serde_json::json;

use super::actor::assert_says;
use super::restoring::contents;
use super::team::Team;

const FORWARD: &str = "SET LOCAL search_path = agents_private, pg_temp;
                       CREATE TABLE trial AS SELECT id FROM agents;
                       SELECT pg_extension_config_dump('trial', '');";
const BACK: &str = "DROP TABLE agents_private.trial;";

#[tokio::test]
async fn an_update_keeps_the_data_and_a_worker_refuses_a_version_that_it_does_not_know() {
    let install = Install::copy_of_staged();
    let team = Team::on(Postgres::options().install(&install).start().await, Api::Chat).await;
    let superuser = team.db.superuser().await;
    let mut worker = team.worker().start().await;
    let sleeper = team.hire("member", "sleeper").await;
    sleeper.queries("SELECT 'from the old version'").await;
    sleeper.begins("sleep", json!({"seconds": 86_400})).await;
    team.until_asleep(sleeper.id, "timer").await;
    worker.stop().await;
    let before = contents(&team.db).await;

    let version = env!("CARGO_PKG_VERSION");
    install.add_upgrades(&[
        (format!("pg_agents--{version}--99.0.0.sql"), FORWARD),
        (format!("pg_agents--99.0.0--{version}.sql"), BACK),
    ]);
    superuser.execute("ALTER EXTENSION pg_agents UPDATE TO '99.0.0'").await;

    let mut after = contents(&team.db).await;
    assert_eq!(after.remove("agents_private.trial"), Some(json!([{"id": sleeper.id}])));
    assert_eq!(after, before);
    assert_eq!(team.alice.status(sleeper.id).await["status"], "waiting");
    let refusal = team.worker().refused().await;
    assert_says(&refusal, "99.0.0");
    assert_says(&refusal, version);

    superuser.execute("ALTER EXTENSION pg_agents UPDATE").await;
    let _worker = team.worker().start().await;
    team.tell(sleeper.id, "Wake up").await;
    assert_says(sleeper.model.peek().await.raw, "from the old version");
}
