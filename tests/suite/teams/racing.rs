//! Messages that arrive just as their agent finishes.

use std::time::Duration;

use futures_util::future::join_all;
use pg_agents_tests::provider::Api;
use serde_json::json;

use super::team::Team;

const AGENTS: usize = 10;
const TRIES: usize = 100;

/// Sends each message a moment after the reply to the one before. Nothing else would wake the agent, so a lost
/// message is a hang. Returns how many came too late for the run that was ending.
async fn chase_the_finish(team: &Team, name: String) -> usize {
    let (agent, alice) = (team.hire("basic", &name).await, team.db.login("alice").await);
    let (mut lag, mut runs) = (Duration::from_millis(5), 1);
    for n in 0..TRIES {
        agent.says("Done").await;
        tokio::time::sleep(lag).await;
        alice.rows("SELECT send_text($1, 'Task ' || $2::int)", &[&agent.id, &n]).await;
        assert_eq!(agent.model.peek().await.last_user_text(), format!("Task {n}"));

        // The lag homes in on the very moment of the finish, however fast this machine is.
        if alice.value("SELECT count(*) FROM agent_runs WHERE agent_id = $1", &[&agent.id]).await == runs {
            lag = lag.mul_f32(1.3);
        } else {
            (lag, runs) = (lag.div_f32(1.3), runs + 1);
        }
    }
    agent.says("Done").await;
    alice.completed(agent.id).await;
    runs - 1
}

#[tokio::test]
async fn no_message_that_is_sent_just_as_an_agent_finishes_is_lost_in_a_thousand_tries() {
    let team = Team::new(Api::Chat).await;
    let _workers = (team.worker().start().await, team.worker().start().await);

    let chases = (0..AGENTS).map(|n| chase_the_finish(&team, format!("runner {n}")));
    let late: usize = join_all(chases).await.into_iter().sum();

    assert!((100..=900).contains(&late), "{late} came after the finish, so the tries were not close to it");
    let answered = "SELECT count(*) AS tasks, count(DISTINCT reply_id) AS replies FROM tasks";
    let all = AGENTS * (TRIES + 1);
    assert_eq!(team.alice.row(answered, &[]).await, json!({"tasks": all, "replies": all}));
    assert_eq!(team.provider.calls().len(), all);
}
