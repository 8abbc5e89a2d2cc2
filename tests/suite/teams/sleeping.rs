//! Waiting is sleeping: it holds nothing, and so a team fits through one slot.

use pg_agents_tests::provider::{Api, Call, Reply};
use serde_json::{Value, json};

use super::actor::{assert_says, order};
use super::team::Team;

#[tokio::test]
async fn sleepers_hold_no_role_connection_or_slot_and_wake_on_any_worker() {
    let team = Team::new(Api::Chat).await;
    let mut first = team.worker().flag("--max-running", 1).start().await;
    let boss = team.hire("member", "boss").await;
    boss.queries("SELECT 1").await;
    let (clerk, _) = team.child_of(&boss, "clerk").await;
    boss.begins("await_completion", json!({"agent": clerk.id, "timeout_seconds": 604_800})).await;
    clerk.queries("SELECT 1").await;
    clerk.begins("sleep", json!({"seconds": 259_200})).await;

    team.until_asleep(boss.id, "agents").await;
    team.until_asleep(clerk.id, "timer").await;
    team.until_nothing_is_held().await;
    team.alice.completed(team.spawn("member", "Say meanwhile").await).await;
    first.kill().await;
    let _second = team.worker().start().await;

    team.tell(boss.id, "How is it going?").await;
    assert_says(boss.model.peek().await.last_user_text(), "How is it going?");
    assert_eq!(boss.outcome().await["status"], "waiting");
    boss.begins("await_completion", json!({"agent": clerk.id})).await;
    team.until_asleep(boss.id, "agents").await;

    team.tell(clerk.id, "Wake up").await;
    assert!(!clerk.outcome().await["interrupted"].is_null());
    clerk.says("Slept").await;
    clerk.says("Awake").await;
    assert_eq!(boss.outcome().await["final_result"]["text"], "Awake");
    assert_eq!(team.runs(clerk.id).await, json!(["waiting", "completed"]));
    assert_eq!(team.runs(boss.id).await, json!(["waiting", "waiting", "running"]));
    team.assert_provider_accepted_all();
}

#[tokio::test]
async fn a_sleep_lasts_its_time_which_does_not_count_against_the_time_out() {
    let team = Team::new(Api::Chat).await;
    let _worker = team.worker().start().await;
    let prompt = order("sleep", json!({"seconds": 5}));

    let agent =
        team.alice.spawn(json!({"definition": "member", "prompt": prompt, "timeout_seconds": 4})).await;

    let told = team.alice.completed(agent).await;
    assert_eq!(told["text"].as_str().and_then(|text| text.parse().ok()), Some(json!({"slept": true})));
    let calls = team.provider.calls();
    assert!((calls[1].arrived - calls[0].arrived).as_secs() >= 5);
    assert_eq!(team.runs(agent).await, json!(["waiting", "completed"]));
}

/// Does as `programs/pass_on.sh` does.
fn pass_on(call: &Call) -> Reply {
    let task = call.first_user_text();
    let Some((definition, rest)) = task.lines().next().expect("a task").split_once(' ') else {
        return Reply::text("end");
    };
    match call.last_tool_result().map(|text| serde_json::from_str::<Value>(&text).expect("JSON")) {
        None => Reply::tool("run_subagent", json!({"definition": definition, "prompt": rest})),
        Some(result) => {
            Reply::text(format!("{definition} {}", result["final_result"]["text"].as_str().unwrap_or("?")))
        }
    }
}

#[tokio::test]
async fn three_generations_finish_in_one_slot_as_loops_programs_or_a_mix() {
    let team = Team::scripted(Api::Chat, pass_on).await;
    let worker = team.worker().flag("--max-running", 1).flag("--max-sandboxes", 1);
    let _worker = worker.flag("--max-agent-connections", 1).start().await;
    let script = include_str!("../../programs/pass_on.sh");
    let kinds = [
        ("loop", json!({})),
        ("sandboxed", json!({"sandbox": "isolated"})),
        ("program", json!({"command": ["sh", "-c", script], "tools": []})),
    ];
    // A definition can name only those that exist.
    for can_spawn in [json!([]), json!(["loop", "sandboxed", "program"])] {
        for (name, mut spec) in kinds.clone() {
            spec["can_spawn"] = can_spawn.clone();
            team.define(name, spec).await;
        }
    }

    let mut families = Vec::new();
    for (parent, heirs) in [
        ("loop", "loop loop end"),
        ("program", "program program end"),
        ("program", "loop program end"),
        ("sandboxed", "program loop end"),
    ] {
        families.push((team.spawn(parent, heirs).await, heirs));
    }

    for (parent, heirs) in families {
        assert_eq!(team.alice.completed(parent).await["text"], heirs);
    }
    team.until_nothing_is_held().await;
}
