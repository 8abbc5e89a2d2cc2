//! A sleeping team moves to a fresh cluster by `pg_dump` and `pg_restore`.

use std::collections::BTreeMap;
use std::process::Command;

use pg_agents_tests::provider::Api;
use pg_agents_tests::{DATABASE, Postgres, uuid};
use serde_json::{Value, json};

use super::actor::assert_says;
use super::team::Team;
use crate::catalogue::relations;

/// The rows of each table, and the state of each sequence. Built-ins are made anew, so their times are left out.
pub async fn contents(db: &Postgres) -> BTreeMap<String, Value> {
    let superuser = db.superuser().await;
    let mut contents = BTreeMap::new();
    for table in relations(&superuser, "c.relkind = 'r'").await {
        let rows = format!(
            "SELECT CASE WHEN j ->> 'owner' = '' THEN j - 'created_at' ELSE j END FROM {table} r, to_jsonb(r) j ORDER BY 1"
        );
        contents.insert(table, superuser.column(&rows, &[]).await);
    }
    for sequence in relations(&superuser, "c.relkind = 'S'").await {
        let state = superuser.value(&format!("SELECT last_value FROM {sequence}"), &[]).await;
        contents.insert(sequence, state);
    }
    contents
}

fn succeed(command: &mut Command) {
    let output = command.output().expect("the program starts");
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

/// Dumps and restores with default flags, and checks that every table came back as it was.
pub async fn move_to_a_fresh_cluster(team: &mut Team) {
    let fresh = Postgres::options().without_extension().start().await;
    let superuser = fresh.superuser().await;
    // Roles belong to the cluster, so no dump of a database has them.
    let roles = "CREATE ROLE alice LOGIN; ALTER ROLE alice SET search_path = public, agents;
                 CREATE ROLE admin; CREATE ROLE clerks; GRANT clerks TO alice WITH ADMIN OPTION";
    superuser.execute(roles).await;
    let dump = tempfile::NamedTempFile::new().expect("a file");
    succeed(team.db.client("pg_dump").args(["--format=custom", "--file"]).arg(dump.path()));
    succeed(fresh.client("pg_restore").args(["--dbname", DATABASE]).arg(dump.path()));

    let (before, after) = (contents(&team.db).await, contents(&fresh).await);
    for (table, rows) in &before {
        assert_eq!(&after[table], rows, "{table}");
    }

    superuser.execute("GRANT agents_user TO alice; GRANT agents_worker TO worker").await;
    (team.alice, team.db) = (fresh.login("alice").await, fresh);
}

#[tokio::test]
async fn after_a_default_restore_every_table_matches_and_a_sleeper_wakes_with_all_that_it_had() {
    let mut team = Team::new(Api::Responses).await;
    let mut worker = team.worker().start().await;
    let mason = team.hire("builder", "mason").await;
    let checksum = mason.runs("head -c 100000 /dev/urandom > noise; cksum noise").await;
    let child =
        mason.uses("spawn_subagent", json!({"definition": "member", "prompt": "You are clerk"})).await;
    let clerk = team.cast.actor("clerk", uuid(&child["agent_id"]));
    let friend = team.spawn("member", "Say a confidence").await;
    team.alice.rows("SELECT grant_access($1, $2, 'read_transcript')", &[&friend, &mason.id]).await;
    let forked = clerk.uses("fork_and_continue", json!({"continuations": ["Say forked"]})).await;
    team.alice.rows("CALL wait_for($1, 80)", &[&[friend, uuid(&forked["agent_ids"][0])]]).await;
    clerk.begins("sleep", json!({"seconds": 86_400})).await;
    let before_sleep = mason.model.peek().await;
    mason.begins("await_completion", json!({"agent": clerk.id, "timeout_seconds": 86_400})).await;
    team.until_asleep(mason.id, "agents").await;
    team.until_asleep(clerk.id, "timer").await;
    worker.stop().await;

    move_to_a_fresh_cluster(&mut team).await;
    let _worker = team.worker().start().await;
    team.tell(clerk.id, "Wake up").await;
    clerk.says("Slept").await;
    clerk.says("Awake").await;
    assert_eq!(mason.outcome().await["final_result"]["text"], "Awake");
    assert!(mason.model.peek().await.items().starts_with(before_sleep.items()));
    assert_eq!(mason.runs("cksum noise").await, checksum);
    assert_says(mason.uses("read_transcript", json!({"agent": friend})).await, "a confidence");
    assert_says(mason.uses("read_transcript", json!({"agent": child["token"]})).await, "Awake");
    mason.queries("INSERT INTO notes VALUES ('restored')").await;
    team.assert_provider_accepted_all();
}
