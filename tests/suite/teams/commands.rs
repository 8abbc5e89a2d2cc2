//! A command that is under way when its agent is forked, cancelled, crashed or drained.

use nix::sys::signal::Signal;
use pg_agents_tests::docker::{containers_of, docker};
use pg_agents_tests::provider::{Api, Call, Reply};
use pg_agents_tests::{eventually, uuid};
use serde_json::json;

use super::actor::{Actor, assert_says, shell};
use super::team::Team;

/// Begins a command that leaves a note and then blocks, with a second call behind it in the same reply.
async fn begin_long_command(team: &Team, actor: &Actor, note: &str) {
    let script = format!(
        "agentctl sql \"INSERT INTO notes VALUES ('{note}')\"; until [ -e go ]; do sleep 0.1; done; echo finished"
    );
    let reply = Reply::tool("exec", shell(&script)).and_tool("sql", json!({"query": "SELECT 'behind'"}));
    actor.replies(reply.reasoning("This will take a while")).await;
    team.alice.until("SELECT text = $1 FROM notes", &[&note]).await;
}

/// The result of the latest long command.
fn command_result(call: &Call) -> String {
    call.tool_results().into_iter().nth_back(1).expect("two results").text
}

#[tokio::test]
async fn a_fork_or_a_cancel_in_the_middle_of_a_command_leaves_a_transcript_that_providers_accept() {
    for api in Api::ALL {
        let team = Team::new(api).await;
        let _worker = team.worker().start().await;
        let mason = team.hire("builder", "mason").await;
        begin_long_command(&team, &mason, "begun").await;

        let forks = team.alice.value("SELECT fork_agent($1, '{Say forked}')", &[&mason.id]).await;
        assert_eq!(team.alice.completed(uuid(&forks[0])).await["text"], "forked");
        assert_eq!(team.alice.status(mason.id).await["status"], "running");

        team.alice.rows("SELECT cancel_agent($1)", &[&mason.id]).await;
        assert_eq!(team.alice.result(mason.id).await["status"], "cancelled");
        team.tell(mason.id, "What happened?").await;
        assert_says(command_result(&mason.model.peek().await), "interrupted");
        mason.says("I was stopped").await;

        assert_eq!(team.alice.completed(mason.id).await["text"], "I was stopped");
        assert_eq!(team.notes().await, json!(["begun"]), "{api:?}");
        team.assert_provider_accepted_all();
    }
}

#[tokio::test]
async fn a_command_that_a_crash_cut_short_is_reported_and_never_run_again() {
    let team = Team::new(Api::Responses).await;
    let mut doomed = team.mortal_worker().start().await;
    let mason = team.hire("builder", "mason").await;

    begin_long_command(&team, &mason, "container").await;
    docker(&["kill", &containers_of(mason.id)[0]]);
    assert_says(command_result(&mason.model.peek().await), "interrupted");

    begin_long_command(&team, &mason, "worker").await;
    doomed.kill().await;
    let _heir = team.worker().start().await;
    assert_says(command_result(&mason.model.peek().await), "interrupted");
    mason.says("Survived").await;

    team.alice.completed(mason.id).await;
    assert_eq!(team.notes().await, json!(["container", "worker"]));
    assert_eq!(team.runs(mason.id).await, json!(["lost", "lost", "completed"]));
    team.assert_provider_accepted_all();
}

#[tokio::test]
async fn a_draining_worker_lets_a_command_and_a_model_call_finish_and_hands_their_agents_on() {
    let team = Team::new(Api::Chat).await;
    let mut leaving = team.worker().flag("--drain-seconds", 80).start().await;
    // A move is no lost run, so it uses up no attempt.
    team.define("frail", json!({"max_attempts": 1})).await;
    let (mason, thinker) = (team.hire("builder", "mason").await, team.hire("frail", "thinker").await);
    begin_long_command(&team, &mason, "begun").await;
    let thought = thinker.model.take().await;
    let _heir = team.worker().start().await;

    leaving.signal(Signal::SIGTERM);
    eventually("the worker drains", async || leaving.log().contains("drain")).await;
    thought.answer(Reply::tool("sql", json!({"query": "INSERT INTO notes VALUES ('thought')"})));
    docker(&["exec", "--detach", &containers_of(mason.id)[0], "touch", "/workspace/go"]);
    assert!(leaving.exit_status().await.success());

    assert_says(command_result(&mason.model.peek().await), "finished");
    assert_eq!(mason.runs("ls").await, "go\n");
    for agent in [&mason, &thinker] {
        agent.says("Moved house").await;
        team.alice.completed(agent.id).await;
        assert_eq!(team.runs(agent.id).await, json!(["moved", "completed"]));
    }
    assert_eq!(team.notes().await, json!(["begun", "thought"]));
    assert_eq!(team.provider.calls().len(), 5);
    assert_eq!(team.alice.value("SELECT count(*) FROM llm_requests WHERE NOT estimated", &[]).await, 5);
}
