//! Volumes, as commands and programs see them.

use pg_agents_tests::provider::{Api, Reply};
use pg_agents_tests::{Backend, Postgres, uuid};
use serde_json::json;

use crate::programs::{HOLD, let_go, until_printed};
use crate::sharing::{hire_with, texts, tries, volume};
use crate::teams::actor::{assert_says, shell};
use crate::teams::team::Team;

pub async fn volumes_come_and_go_between_commands_and_a_read_only_one_never_changes(backend: Backend) {
    let team = Team::new(Api::Responses).await;
    let _worker = backend.choose(team.worker()).start().await;
    let alice = &team.alice;
    team.define("mason", json!({"tools": ["exec", "create_shared_volume"]})).await;
    let docs = volume(alice, "/var/lib/docs", json!({"a/guide": "read me"}), "ro").await;
    let repo = uuid(
        &alice
            .value(r#"SELECT create_shared_volume('/workspace/src/repo', '{"f": "1"}', 'rw', 1)"#, &[])
            .await,
    );
    let mason = hire_with(&team, "mason", "mason", &[docs, repo]).await;

    assert_eq!(mason.runs("cat /var/lib/docs/a/guide src/repo/f; test -d /var/lib/dpkg").await, "read me1");
    mason.runs("for f in new a/guide; do if echo x > /var/lib/docs/$f; then exit 1; fi; done").await;
    let forced =
        tries(&mason, "exec", shell("chmod -R u+w /var/lib/docs; echo x > /var/lib/docs/a/guide")).await;
    assert_says(forced, "read-only");
    assert_eq!(
        mason.runs("cat /var/lib/docs/a/guide; echo 2 > src/repo/f; echo own > note").await,
        "read me"
    );
    assert_eq!(texts(alice, repo).await, json!({"f": "2\n"}));
    assert_eq!(texts(alice, mason.id).await, json!({"note": "own\n"}));

    assert_says(
        tries(&mason, "exec", shell("cd src/repo; rm f; head -c 2000000 /dev/zero > heap")).await,
        "not saved",
    );
    alice.rows("SELECT write_file($1, 'g', '3')", &[&repo]).await;
    assert_eq!(mason.runs("cat src/repo/*").await, "2\n3");

    // One reply makes a volume that needs a new mount point, and has two commands for it.
    let shared = json!({"path": "/shared", "content": {"plan": "dig"}, "mode": "rw"});
    let reply =
        Reply::tool("create_shared_volume", shared).and_tool("exec", shell("echo ' deep' >> /shared/plan"));
    mason.replies(reply.and_tool("exec", shell("cat /shared/plan note /var/lib/docs/a/guide"))).await;
    assert_says(mason.is_told().await, "dig deep\nown\nread me");

    let shadow = volume(alice, "/shared/inner", json!({}), "ro").await;
    alice.rows("SELECT grant_access($1, $2, 'use')", &[&shadow, &mason.id]).await;
    alice
        .rows(
            "SELECT revoke_access($1, $3, 'use'), revoke_access($2, $3, 'write')",
            &[&docs, &repo, &mason.id],
        )
        .await;
    let left = mason.runs("ls /var/lib/docs; test ! -w src/repo/f").await;
    assert!(left.is_empty(), "{left}");
    assert_says(mason.is_told().await, "an older volume is at /shared");
    mason.says("Done").await;
    alice.completed(mason.id).await;
    assert_eq!(team.runs(mason.id).await, json!(["completed"]));
    team.assert_provider_accepted_all();
}

pub async fn two_writers_are_merged_by_file_and_a_conflict_keeps_both(backend: Backend) {
    let db = Postgres::start().await;
    let _worker = backend.worker(&db).start().await;
    let (alice, her_other_session) = (db.owner("alice").await, db.owner("alice").await);
    let board = volume(&alice, "/mnt/board", json!({"both": "old", "gone": "old"}), "rw").await;
    let spawn = async |script: &str| {
        let definition = alice
            .define("writer", json!({"command": ["sh", "-ec", format!("cd /mnt/board; {script}")]}))
            .await;
        alice
            .spawn(json!({"definition": definition, "prompt": "Write", "options": {"resources": [board]}}))
            .await
    };

    let slow = spawn(&format!("printf slow | tee both slow; {HOLD}; echo ending")).await;
    until_printed(&alice, slow, "slow").await;
    alice.completed(spawn("printf quick | tee both quick; rm gone").await).await;
    her_other_session.execute(&format!("BEGIN; SELECT write_file('{board}', 'hers', 'hers')")).await;
    let_go(&alice).await;
    until_printed(&alice, slow, "ending").await;
    her_other_session.execute("COMMIT").await;
    alice.completed(slow).await;

    assert_eq!(
        texts(&alice, board).await,
        json!({"both": "quick", "both.conflict-1": "slow", "hers": "hers", "quick": "quick", "slow": "slow"})
    );
    let stderr = alice.value("SELECT container_stderr FROM agent_runs WHERE agent_id = $1", &[&slow]).await;
    let audited =
        alice.row("SELECT actor_agent_id, detail FROM audit_log WHERE action = 'conflict'", &[]).await;
    assert_eq!(audited["actor_agent_id"], json!(slow));
    for report in [&stderr, &audited["detail"]] {
        assert_says(report, "both.conflict-1");
    }
}
