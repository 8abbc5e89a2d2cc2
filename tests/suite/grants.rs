//! Grants between agents: what spawning gives, and how far a grant reaches.

use pg_agents_tests::{ExternalRun, Postgres, Refusal};
use serde_json::json;

async fn child_of(parent: &ExternalRun, db: &Postgres) -> ExternalRun {
    let child = parent.session.spawn(json!({"definition": "live", "prompt": "Help"})).await;
    db.owner("alice").await.start_run(db, child).await
}

async fn grant(
    by: &ExternalRun,
    on: &ExternalRun,
    to: &ExternalRun,
    capability: &str,
) -> Result<(), Refusal> {
    let sql = "SELECT grant_access($1, $2, $3)";
    by.session.try_rows(sql, &[&on.agent_id, &to.agent_id, &capability]).await.map(drop)
}

async fn revoke(by: &ExternalRun, on: &ExternalRun, from: &ExternalRun, capability: &str) {
    by.session.rows("SELECT revoke_access($1, $2, $3)", &[&on.agent_id, &from.agent_id, &capability]).await;
}

/// Asks both a function and a view, which must agree.
async fn reads(reader: &ExternalRun, target: &ExternalRun) -> bool {
    let transcript = reader.session.try_rows("SELECT * FROM read_transcript($1)", &[&target.agent_id]).await;
    let runs =
        reader.session.rows("SELECT id FROM agent_runs WHERE agent_id = $1", &[&target.agent_id]).await;
    assert_eq!(transcript.is_ok(), !runs.is_empty(), "{transcript:?}, but {runs:?}");
    transcript.inspect_err(|refusal| _ = refusal.is("42501")).is_ok()
}

#[tokio::test]
async fn spawning_gives_the_parent_three_grants_and_implies_nothing_else() {
    let db = Postgres::start().await;
    let alice = db.owner("alice").await;
    let parent = alice.live_agent(&db, json!({}), json!({})).await;
    let (child, sibling) = (child_of(&parent, &db).await, child_of(&parent, &db).await);
    let grandchild = child_of(&child, &db).await;

    let held =
        "SELECT capability FROM agent_grants WHERE grantee_agent_id = $1 AND target_agent_id = $2 ORDER BY 1";
    assert_eq!(
        parent.session.column(held, &[&parent.agent_id, &child.agent_id]).await,
        json!(["administer_grants", "read_transcript", "send_messages"])
    );
    assert!(reads(&parent, &child).await && reads(&child, &child).await);
    parent.session.rows("SELECT send_text($1, 'Hurry')", &[&child.agent_id]).await;

    for (caller, target) in [(&child, &parent), (&child, &sibling), (&parent, &grandchild)] {
        assert!(!reads(caller, target).await);
        for call in ["send_text($1, 'Hello')", "cancel_agent($1)", "get_status($1)"] {
            caller.session.refused(&format!("SELECT {call}"), &[&target.agent_id]).await.is("42501");
        }
    }

    // A two-way chat.
    grant(&parent, &parent, &child, "send_messages").await.unwrap();
    child.session.rows("SELECT send_text($1, 'Which file?')", &[&parent.agent_id]).await;
    assert!(!reads(&child, &parent).await);
    grant(&parent, &parent, &child, "read_transcript").await.unwrap();
    assert!(reads(&child, &parent).await);
    grant(&parent, &parent, &child, "administer_grants").await.unwrap_err().is("42501");
    child.session.refused("SELECT cancel_agent($1)", &[&parent.agent_id]).await.is("42501");
}

#[tokio::test]
async fn a_grant_lasts_only_while_its_grantors_does_and_cycles_keep_nothing_alive() {
    let db = Postgres::start().await;
    let (alice, bob) = (db.owner("alice").await, db.owner("bob").await);
    let parent = alice.live_agent(&db, json!({}), json!({})).await;
    let target = child_of(&parent, &db).await;
    let (first, second) = (child_of(&parent, &db).await, child_of(&parent, &db).await);

    for _ in 0..2 {
        grant(&parent, &target, &first, "read_transcript").await.unwrap();
    }
    assert!(reads(&first, &target).await);
    grant(&first, &target, &second, "read_transcript").await.unwrap_err().is("42501");
    grant(&parent, &target, &first, "administer_grants").await.unwrap();
    grant(&first, &target, &second, "send_messages").await.unwrap_err().is("42501");

    for (from, to) in [(&first, &second), (&second, &first)] {
        for capability in ["read_transcript", "administer_grants"] {
            grant(from, &target, to, capability).await.unwrap();
        }
    }
    assert!(reads(&second, &target).await);

    revoke(&parent, &target, &first, "read_transcript").await;
    assert!(!reads(&first, &target).await && !reads(&second, &target).await);
    revoke(&parent, &target, &first, "administer_grants").await;
    second.session.refused("SELECT cancel_agent($1)", &[&target.agent_id]).await.is("42501");

    let by_owner = "SELECT grant_access($1, $2, 'read_transcript')";
    alice.rows(by_owner, &[&target.agent_id, &second.agent_id]).await;
    assert!(reads(&second, &target).await);
    let outsider = bob.spawn(json!({})).await;
    for grantor in [&alice, &parent.session, &bob] {
        grantor.refused(by_owner, &[&target.agent_id, &outsider]).await.is("42501");
    }
}

#[tokio::test]
async fn a_grant_passed_on_while_its_grantors_is_being_revoked_is_worth_nothing() {
    let db = Postgres::start().await;
    let parent = db.owner("alice").await.live_agent(&db, json!({}), json!({})).await;
    let target = child_of(&parent, &db).await;
    let (deputy, friend) = (child_of(&parent, &db).await, child_of(&parent, &db).await);
    for capability in ["read_transcript", "administer_grants"] {
        grant(&parent, &target, &deputy, capability).await.unwrap();
    }

    deputy.session.execute("BEGIN").await;
    grant(&deputy, &target, &friend, "read_transcript").await.unwrap();
    revoke(&parent, &target, &deputy, "read_transcript").await;
    deputy.session.execute("COMMIT").await;

    assert!(!reads(&friend, &target).await);
}
