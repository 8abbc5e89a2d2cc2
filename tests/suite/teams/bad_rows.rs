//! What is wrong with one agent, run or account stops no other.

use pg_agents_tests::provider::Api;
use serde_json::json;

use super::actor::assert_says;
use super::outages::refuse;
use super::team::Team;
use crate::programs::{spawn_script, until_printed};

#[tokio::test]
async fn renaming_a_type_that_an_approved_tool_takes_stops_no_other_agent() {
    let team = Team::new(Api::Chat).await;
    let tool = "CREATE TYPE mood AS ENUM ('glad');
                CREATE FUNCTION feel(how mood) RETURNS text LANGUAGE sql RETURN 'felt';
                REVOKE EXECUTE ON FUNCTION feel FROM PUBLIC;
                SELECT define_tool('feel', '{\"function\": \"feel\", \"description\": \"Feels\"}')";
    team.alice.execute(tool).await;
    team.define("moody", json!({"tools": ["feel"], "require_approval": ["feel"]})).await;
    let (moody, bystander) =
        (team.spawn("moody", "Say hello").await, team.spawn("member", "Say hello").await);
    team.alice.execute("ALTER TYPE mood RENAME TO temper").await;

    let _worker = team.worker().start().await;

    team.alice.completed(bystander).await;
    team.alice.completed(moody).await;
    assert_says(team.alice.value("SELECT text FROM warnings WHERE agent_id = $1", &[&moody]).await, "mood");
}

#[tokio::test]
async fn an_error_that_would_come_again_fails_the_task_at_once_with_its_cause() {
    let team = Team::new(Api::Chat).await;
    let (superuser, _worker) = (team.db.superuser().await, team.worker().start().await);
    refuse(&superuser, "INSERT", "events", "NEW.event_type = 'tool_result'").await;
    let clerk = team.hire("member", "clerk").await;
    clerk.begins("sql", json!({"query": "SELECT 1"})).await;
    team.alice.result(clerk.id).await;
    let broken = "CREATE OR REPLACE FUNCTION agents_worker.loop_setup(_definition_ref bigint) RETURNS json
                  LANGUAGE plpgsql AS $$ BEGIN RAISE undefined_object USING MESSAGE = 'not today'; END $$";
    superuser.execute(broken).await;
    let unstarted = team.spawn("member", "Say hello").await;

    for (agent, code) in [(clerk.id, "no_result"), (unstarted, "start_failed")] {
        let result = team.alice.result(agent).await;
        assert_eq!(result["error_code"], code);
        assert_says(&result["error"], "not today");
        assert_eq!(team.runs(agent).await, json!(["failed"]));
    }
}

#[tokio::test]
async fn an_agent_that_cannot_be_claimed_fails_with_the_reason_and_the_others_run() {
    let team = Team::new(Api::Chat).await;
    let (bad, good) = (team.spawn("member", "Say hello").await, team.spawn("member", "Say hello").await);
    refuse(&team.db.superuser().await, "INSERT", "runs", &format!("NEW.agent_id = '{bad}'")).await;

    let _worker = team.worker().start().await;

    team.alice.completed(good).await;
    let result = team.alice.result(bad).await;
    assert_eq!(result["error_code"], "start_failed");
    assert_says(&result["error"], "not today");
}

#[tokio::test]
async fn a_run_that_cannot_be_recovered_and_a_cancel_that_fails_hold_up_no_other() {
    let team = Team::new(Api::Chat).await;
    let (superuser, mut doomed) = (team.db.superuser().await, team.mortal_worker().start().await);
    let (stuck, lucky) = (team.hire("member", "stuck").await, team.hire("member", "lucky").await);
    let _unanswered = (stuck.model.take().await, lucky.model.take().await);
    doomed.kill().await;
    let later = json!({"prompt": "Say hello", "options": {"run_at": "2999-01-01"}});
    let (deaf, heeding) = (team.alice.spawn(later.clone()).await, team.alice.spawn(later).await);
    refuse(&superuser, "UPDATE", "tasks", &format!("NEW.agent_id IN ('{}', '{deaf}')", stuck.id)).await;
    team.alice.rows("SELECT cancel_agent($1), cancel_agent($2)", &[&deaf, &heeding]).await;

    let _heir = team.worker().start().await;

    lucky.says("Done").await;
    team.alice.completed(lucky.id).await;
    let is_closed = "SELECT closed_at IS NOT NULL FROM agents_private.tasks WHERE agent_id = $1";
    superuser.until(is_closed, &[&heeding]).await;
    superuser.execute("DROP FUNCTION public.refuse CASCADE").await;
    superuser.until(is_closed, &[&deaf]).await;
    stuck.says("Done").await;
    team.alice.completed(stuck.id).await;
}

#[tokio::test]
async fn one_owners_locked_account_delays_no_other_owner_for_long() {
    let team = Team::new(Api::Chat).await;
    let _worker = team.worker().start().await;
    team.alice.completed(team.spawn("member", "Say hello").await).await;
    let (superuser, bob) = (team.db.superuser().await, team.db.owner("bob").await);
    superuser.execute("BEGIN; SELECT FROM agents_private.accounts FOR UPDATE").await;
    // If each of these waited for the lock in its turn, bob's wait would run out.
    let batch = team.alice.spawn(json!({"budget_usd": 1000})).await;
    let spawn = "SELECT spawn_agent('Say hello', parent_id => $1) FROM generate_series(1, 100)";
    team.alice.rows(spawn, &[&batch]).await;
    team.alice.until("SELECT count(*) = 100 FROM agent_runs WHERE ended_at IS NULL", &[]).await;

    bob.completed(bob.spawn(json!({"prompt": "Say hello"})).await).await;

    superuser.execute("COMMIT").await;
    team.alice.until("SELECT count(*) = 101 FROM agent_results WHERE status = 'completed'", &[]).await;
}

#[tokio::test]
async fn a_run_whose_role_is_dropped_is_lost_and_never_completed() {
    let team = Team::new(Api::Chat).await;
    let _worker = team.worker().start().await;
    let clerk = team.hire("member", "clerk").await;
    clerk.queries("INSERT INTO notes VALUES ('before')").await;
    let script =
        "agentctl sql 'SELECT 1' && echo started; while agentctl sql 'SELECT 1'; do sleep 0.1; done; true";
    let program = spawn_script(&team.alice, script, json!({})).await;
    until_printed(&team.alice, program, "started").await;
    let unanswered = clerk.model.take().await;

    let drop_roles = r"DO $$ DECLARE r name; BEGIN
        FOR r IN SELECT rolname FROM pg_roles WHERE rolname LIKE 'agent\_%' LOOP EXECUTE format('DROP ROLE %I', r); END LOOP;
    END $$";
    team.db.superuser().await.execute(drop_roles).await;

    let result = team.alice.result(program).await;
    assert_eq!(result["error_code"], "lost");
    assert!(result["error"].as_str().unwrap().starts_with("its role was dropped"), "{result}");
    // Its next run would wait a minute for the unanswered call.
    let a_minute_passes = "UPDATE agents_private.runs SET ended_at = ended_at - interval '1 minute'
                           WHERE agent_id = $1 AND status = 'lost' RETURNING true";
    team.db.superuser().await.until(a_minute_passes, &[&clerk.id]).await;
    assert_eq!(clerk.queries("INSERT INTO notes VALUES ('after')").await, json!({"rows_affected": 1}));
    drop(unanswered);
    clerk.says("Filed").await;
    team.alice.completed(clerk.id).await;
    assert_eq!(team.runs(clerk.id).await, json!(["lost", "completed"]));
}

#[tokio::test]
async fn an_agent_whose_settings_the_worker_cannot_read_fails_and_those_claimed_with_it_run() {
    let team = Team::new(Api::Chat).await;
    let (bad, good) = (team.spawn("member", "Say hello").await, team.spawn("member", "Say hello").await);
    let damage = "UPDATE agents_private.agents SET timeout_seconds = -1 WHERE id = $1";
    team.db.superuser().await.rows(damage, &[&bad]).await;

    let _worker = team.worker().start().await;

    team.alice.completed(good).await;
    assert_eq!(team.runs(good).await, json!(["completed"]));
    assert_eq!(team.alice.result(bad).await["error_code"], "start_failed");
}
