//! Failing over to a replica that lacks the latest commits, under a worker that remembers them.

use pg_agents_tests::provider::{Api, Reply};
use pg_agents_tests::{Replica, http};
use serde_json::json;

use super::actor::assert_says;
use super::chaos::assert_all_that_is_stored_is_whole;
use super::team::Team;
use crate::programs::{HOLD, let_go, spawn_script, until_printed};

async fn fail_over(team: &mut Team, replica: Replica) {
    replica.take_over(&mut team.db).await;
    team.alice = team.db.login("alice").await;
}

#[tokio::test]
async fn a_step_that_the_replica_lacks_is_done_again_at_no_attempt_and_its_reservation_is_settled() {
    let mut team = Team::new(Api::Responses).await;
    team.define("frail", json!({"max_attempts": 1})).await;
    let _worker = team.worker().start().await;
    let clerk = team.hire("frail", "clerk").await;
    clerk.queries("INSERT INTO notes VALUES ('first')").await;
    let replica = Replica::of(&team.db).await;
    clerk.queries("INSERT INTO notes VALUES ('second')").await;
    let cost = "SELECT sum(cost_usd) FROM llm_requests WHERE NOT estimated";
    let spent = team.alice.value(cost, &[]).await;

    fail_over(&mut team, replica).await;

    team.alice.until(&format!("SELECT ({cost}) = $1"), &[&spent]).await;
    clerk.says("Filed both").await;
    assert_eq!(clerk.model.peek().await.step(), 1, "the run went on from a step that is not stored");
    clerk.queries("INSERT INTO notes VALUES ('second')").await;
    clerk.says("Filed").await;
    assert_eq!(team.alice.completed(clerk.id).await["text"], "Filed");
    assert_eq!(team.notes().await, json!(["first", "second"]));
    assert_eq!(team.runs(clerk.id).await, json!(["moved", "completed"]));
    team.until_nothing_is_held().await;
    assert_all_that_is_stored_is_whole(&team).await;
}

#[tokio::test]
async fn a_retried_model_call_is_not_made_on_steps_that_the_replica_lacks() {
    let mut team = Team::new(Api::Chat).await;
    let _worker = team.worker().start().await;
    let clerk = team.hire("member", "clerk").await;
    clerk.model.peek().await;
    let replica = Replica::of(&team.db).await;
    clerk.queries("SELECT 1").await;
    fail_over(&mut team, replica).await;

    clerk.replies(Reply::error(500, "try again")).await;

    assert_eq!(clerk.model.peek().await.step(), 0);
    clerk.says("Done").await;
    team.alice.completed(clerk.id).await;
    team.until_nothing_is_held().await;
    assert_all_that_is_stored_is_whole(&team).await;
}

#[tokio::test]
async fn a_programs_requests_are_stored_whole_though_the_replica_lacks_their_items_and_reuses_their_ids() {
    let mut team = Team::scripted(Api::Chat, |_| Reply::text("Noted")).await;
    let worker = team.worker().start().await;
    let program = team.alice.live_agent(&team.db, json!({}), json!({})).await;
    let ask = async |texts: &[&str]| {
        let messages: Vec<_> = texts.iter().map(|text| json!({"role": "user", "content": text})).collect();
        let request = http().post(worker.url("/v1/chat/completions")).bearer_auth(&program.key);
        let body = json!({"model": "scripted", "messages": messages}).to_string();
        assert_eq!(request.body(body).send().await.expect("an answer").status(), 200);
    };
    let replica = Replica::of(&team.db).await;
    ask(&["one"]).await;

    fail_over(&mut team, replica).await;
    team.alice.completed(team.spawn("member", "Take the next ids").await).await;
    ask(&["one", "two"]).await;

    let stored = "SELECT request_body #>> '{messages,0,content}' FROM llm_requests WHERE agent_id = $1";
    assert_eq!(team.alice.column(stored, &[&program.agent_id]).await, json!(["one"]));
    assert_all_that_is_stored_is_whole(&team).await;
}

#[tokio::test]
async fn a_program_whose_end_the_replica_lacks_is_lost_and_does_not_run_again() {
    let mut team = Team::new(Api::Chat).await;
    let _worker = team.worker().start().await;
    let program = spawn_script(&team.alice, &format!("echo started; {HOLD}"), json!({})).await;
    until_printed(&team.alice, program, "started").await;
    let replica = Replica::of(&team.db).await;
    let_go(&team.alice).await;
    team.alice.completed(program).await;

    fail_over(&mut team, replica).await;

    let result = team.alice.result(program).await;
    assert_eq!(result["error_code"], "lost");
    assert_says(&result["error"], "failover");
    assert_eq!(team.runs(program).await, json!(["lost"]));
}

#[tokio::test]
async fn a_definition_that_takes_a_lost_ones_place_gets_its_own_instructions() {
    let mut team = Team::new(Api::Chat).await;
    let _worker = team.worker().start().await;
    let replica = Replica::of(&team.db).await;
    team.define("before", json!({"tools": [], "instructions": "Keep the first secret"})).await;
    team.alice.completed(team.spawn("before", "Say hello").await).await;
    let place = "SELECT max(ref) FROM agents_private.definitions";
    let lost_ref = team.db.superuser().await.value(place, &[]).await;

    fail_over(&mut team, replica).await;
    team.define("after", json!({"tools": [], "instructions": "Be the second"})).await;
    // Where a sequence goes on after a failover depends on what it had logged.
    let reuse = "WITH old AS (SELECT max(ref) AS ref FROM agents_private.definitions),
                      named AS (UPDATE agents_private.definition_names n SET ref = $1 FROM old WHERE n.ref = old.ref)
                 UPDATE agents_private.definitions d SET ref = $1 FROM old WHERE d.ref = old.ref";
    team.db.superuser().await.rows(reuse, &[&lost_ref]).await;
    team.alice.completed(team.spawn("after", "Say hello").await).await;

    assert_says(&team.provider.calls()[1].raw, "Be the second");
}

#[tokio::test]
async fn a_volume_that_has_gone_back_is_fetched_anew() {
    let mut team = Team::new(Api::Chat).await;
    let _worker = team.worker().start().await;
    let volume = team.alice.value("SELECT create_shared_volume('/shared', mode => 'rw')", &[]).await;
    let write = "SELECT write_file($1, 'note', convert_to($2, 'UTF8'))";
    let options = json!({"resources": [volume]});
    let id = team
        .alice
        .spawn(json!({"definition": "builder", "prompt": "You are reader", "options": options}))
        .await;
    let reader = team.cast.actor("reader", id);
    team.alice.rows(write, &[&volume, &"lost"]).await;
    assert_eq!(reader.runs("cat /shared/note").await, "lost");

    // The same version with other content, as when a failover loses a write and another follows it.
    team.db.superuser().await.execute("DELETE FROM agents_private.volume_files").await;
    team.alice.rows(write, &[&volume, &"kept"]).await;
    team.db.restart().await;

    reader.queries("SELECT 1").await;
    assert_eq!(reader.runs("cat /shared/note").await, "kept");
}

#[tokio::test]
async fn a_file_whose_content_was_lost_after_it_was_sent_is_not_taken_for_saved() {
    let team = Team::new(Api::Chat).await;
    let lose = "CREATE FUNCTION public.lose() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RETURN NULL; END $$;
                CREATE TRIGGER lose BEFORE INSERT ON agents_private.chunks FOR EACH ROW EXECUTE FUNCTION public.lose()";
    team.db.superuser().await.execute(lose).await;
    let _worker = team.worker().start().await;

    let program = spawn_script(&team.alice, "echo kept > file; echo done", json!({})).await;

    assert_eq!(team.alice.result(program).await["error_code"], "lost");
}

#[tokio::test]
async fn a_program_whose_start_the_replica_lacks_runs_again_only_if_max_attempts_allows() {
    let mut team = Team::new(Api::Chat).await;
    let ended = spawn_script(&team.alice, "echo done", json!({})).await;
    let running = spawn_script(&team.alice, "echo started; sleep 600", json!({})).await;
    let repeatable = spawn_script(&team.alice, "echo done", json!({"max_attempts": 2})).await;
    let replica = Replica::of(&team.db).await;
    let _worker = team.worker().start().await;
    team.alice.completed(ended).await;
    team.alice.completed(repeatable).await;
    until_printed(&team.alice, running, "started").await;

    fail_over(&mut team, replica).await;

    for program in [ended, running] {
        assert_says(&team.alice.result(program).await["error"], "has run already");
        assert_eq!(team.runs(program).await, json!(["lost"]));
    }
    team.alice.completed(repeatable).await;
    assert_eq!(team.runs(repeatable).await, json!(["lost", "completed"]));
    team.alice.rows("SELECT resume_agent($1)", &[&ended]).await;
    team.alice.completed(ended).await;
}
