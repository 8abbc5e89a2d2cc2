//! The loop's tools for handing work to other agents and getting it back.

use pg_agents_tests::provider::Api;
use pg_agents_tests::uuid;
use serde_json::json;

use super::actor::{assert_says, give_up, nap};
use super::team::{Team, each};

#[tokio::test]
async fn a_parent_spawns_a_child_writes_to_it_reads_it_and_waits_for_it() {
    let team = Team::new(Api::Responses).await;
    let _worker = team.worker().start().await;
    let boss = team.hire("member", "boss").await;

    let (clerk, _) = team.child_of(&boss, "clerk").await;
    clerk.queries("SELECT 6 * 7 AS answer").await;
    assert_eq!(boss.uses("get_status", json!({"agent": clerk.id})).await["status"], "running");
    let read = boss.uses("read_transcript", json!({"agent": clerk.id, "since_index": 1})).await;
    assert_eq!(each(&read, "role"), json!(["assistant", "tool"]));
    assert_says(&read[1]["content"], 42);

    boss.begins("await_completion", json!({"agent": clerk.id})).await;
    team.until_asleep(boss.id, "agents").await;
    clerk.says("It is 42").await;
    let result = boss.outcome().await;
    assert_eq!((uuid(&result["agent_id"]), &result["status"]), (clerk.id, &json!("completed")));
    assert_eq!(result["final_result"], json!({"text": "It is 42"}));

    let grade = json!({"schema_type": "structured_grade", "content": {"recall": 0.25, "precision": 1}});
    let stored = boss.uses("upsert_message", grade).await;
    for (mut message, shown) in [
        (json!({"text": "Twice that?"}), "Twice that?"),
        (json!({"message_id": stored["message_id"]}), "0.25"),
        (json!({"schema_type": "plaintext", "content": {"text": "And again?"}}), "And again?"),
    ] {
        message["agent"] = json!(clerk.id);
        let sent = boss.uses("send_message", message).await;
        let task = clerk.model.peek().await.last_user_text();
        assert_says(&task, shown);
        assert_says(&task, uuid(&sent["message_id"]));
        clerk.says(shown).await;
        assert_eq!(
            boss.uses("await_completion", json!({"agent": clerk.id})).await["final_result"]["text"],
            shown
        );
    }
    let invalid = json!({"schema_type": "structured_grade", "content": {"recall": "high", "precision": 1}});
    assert_says(boss.is_refused("upsert_message", invalid).await, "recall");
    boss.is_refused("send_message", json!({"agent": clerk.id})).await;

    boss.says("Done").await;
    assert_eq!(team.alice.completed(boss.id).await, json!({"text": "Done"}));
    let cost = "SELECT (get_status($1)).cost_usd = (SELECT sum(cost_usd) FROM llm_requests)";
    assert_eq!(team.alice.value(cost, &[&boss.id]).await, true);
    team.assert_provider_accepted_all();
}

#[tokio::test]
async fn await_many_keeps_the_order_given_however_the_children_end() {
    let team = Team::new(Api::Messages).await;
    let _worker = team.worker().start().await;
    let boss = team.hire("member", "boss").await;
    let (slow, _) = team.child_of(&boss, "slow").await;
    let mut children = vec![json!(slow.id)];
    for child in [
        json!({"prompt": give_up()}),
        json!({"prompt": "Hang", "timeout_seconds": 1}),
        json!({"prompt": nap()}),
        json!({"prompt": "Say nothing", "budget_usd": 0}),
        json!({"prompt": "Say quick"}),
    ] {
        children.push(boss.uses("spawn_subagent", child).await["agent_id"].clone());
    }

    let impatient = boss.uses("await_many", json!({"agents": [slow.id], "timeout_seconds": 1})).await;
    assert_eq!(each(&impatient, "error_code"), json!(["await_timeout"]));
    boss.uses("cancel_agent", json!({"agent": children[3]})).await;
    boss.begins("await_many", json!({"agents": children})).await;
    team.alice.rows("CALL wait_for($1, 80)", &[&&children[1..]]).await;
    team.until_asleep(boss.id, "agents").await;
    slow.says("slow").await;

    let results = boss.outcome().await;
    assert_eq!(each(&results, "agent_id"), json!(children));
    assert_eq!(
        each(&results, "status"),
        json!(["completed", "failed", "timed_out", "cancelled", "failed", "completed"])
    );
    assert_eq!([&results[0]["final_result"]["text"], &results[5]["final_result"]["text"]], ["slow", "quick"]);
    assert_eq!(
        [&results[1]["error_code"], &results[4]["error_code"]],
        ["reported_failure", "budget_exceeded"]
    );
    team.assert_provider_accepted_all();
}

#[tokio::test]
async fn run_subagent_gives_the_childs_result_or_failure_and_no_agent_waits_for_itself() {
    let team = Team::new(Api::Chat).await;
    let _worker = team.worker().start().await;
    let boss = team.hire("member", "boss").await;

    let typed = json!({"prompt": r#"Use submit {"result": 7}"#, "output_schema": {"type": "integer"}});
    assert_eq!(boss.uses("run_subagent", typed).await["final_result"], 7);
    let failed = boss.uses("run_subagent", json!({"prompt": give_up()})).await;
    assert_eq!([&failed["status"], &failed["error"]], ["failed", "It can't be done"]);
    let late = boss.uses("run_subagent", json!({"prompt": "Hang", "timeout_seconds": 1})).await;
    assert_eq!(late["status"], "timed_out");
    assert_eq!(team.alice.value("SELECT count(*) FROM agents WHERE parent_id = $1", &[&boss.id]).await, 3);

    assert_says(boss.is_refused("await_completion", json!({"agent": boss.id})).await, "itself");
    assert_says(
        boss.is_refused("await_many", json!({"agents": [late["agent_id"], boss.id]})).await,
        "itself",
    );
    for (tool, arguments) in [
        ("run_subagent", json!({"prompt": "Say hi", "definition": "builder"})),
        ("spawn_subagent", json!({"prompt": "Say hi", "budget_usd": -1})),
        ("await_completion", json!({"agent": "the first one"})),
        ("await_many", json!({"agents": late["agent_id"]})),
        ("sleep", json!({"seconds": -1})),
        ("sleep", json!({"seconds": 1e300})),
        ("fork_and_continue", json!({"continuations": []})),
    ] {
        boss.is_refused(tool, arguments).await;
    }
    assert_eq!(team.alice.value("SELECT count(*) FROM agents", &[]).await, 4);
}

#[tokio::test]
async fn a_reply_that_nobody_waits_for_is_shown_once_at_the_next_step_and_wakes_nobody() {
    let team = Team::new(Api::Chat).await;
    let _worker = team.worker().start().await;
    let boss = team.hire("member", "boss").await;
    let (early, _) = team.child_of(&boss, "early").await;
    let (late, _) = team.child_of(&boss, "late").await;

    early.says("The early news").await;
    team.alice.completed(early.id).await;
    boss.queries("SELECT 1").await;
    assert_says(boss.model.peek().await.last_user_text(), "The early news");
    boss.queries("SELECT 2").await;
    assert_eq!(boss.model.peek().await.raw.matches("The early news").count(), 1);

    boss.says("Done").await;
    team.alice.completed(boss.id).await;
    late.says("The late news").await;
    team.alice.completed(late.id).await;
    team.alice.completed(team.spawn("member", "Say meanwhile").await).await;
    assert_eq!(team.runs(boss.id).await, json!(["completed"]));

    team.tell(boss.id, "Any news?").await;
    assert_says(boss.model.peek().await.raw, "The late news");
}

#[tokio::test]
async fn a_task_that_comes_or_is_answered_during_a_step_counts_before_the_next() {
    let team = Team::new(Api::Chat).await;
    let _worker = team.worker().start().await;
    let clerk = team.hire("member", "clerk").await;
    clerk.queries("SELECT 1").await;

    for task in ["The second task", "The third task"] {
        team.tell(clerk.id, task).await;
        clerk.queries("SELECT 2").await;
        assert_says(clerk.model.peek().await.last_user_text(), task);
    }
    clerk.uses("submit", json!({"result": "first"})).await;
    clerk.says("second").await;
    clerk.begins("sql", json!({"query": r#"SELECT submit('"third"')"#})).await;

    assert_eq!(team.alice.completed(clerk.id).await["text"], "third");
    assert_eq!(team.provider.calls().len(), 6);
}

#[tokio::test]
async fn an_agent_writes_a_definition_within_its_own_rights_and_runs_it() {
    let team = Team::new(Api::Chat).await;
    let _worker = team.worker().start().await;
    let author = team.hire("member", "author").await;

    let spec = json!({"instructions": "Count twice", "tools": ["sql"]});
    let written = author.uses("define_agent", json!({"spec": spec})).await;
    let child = json!({"definition": written["definition"], "prompt": "Say two", "input": {"sheep": 17}});
    assert_eq!(author.uses("run_subagent", child).await["final_result"]["text"], "two");

    let calls = team.provider.calls();
    let call = calls.iter().find(|call| call.system().contains("Count twice")).expect("the child's call");
    assert_says(call.first_user_text(), "sheep");
    let mut tools = call.tool_names();
    tools.sort();
    assert_eq!(tools, ["report_failure", "sql", "submit"]);
    assert_says(author.is_refused("define_agent", json!({"spec": {"tools": ["exec"]}})).await, "tools");
}

#[tokio::test]
async fn a_sealed_child_spends_its_parents_budget_and_tells_it_nothing() {
    let team = Team::new(Api::Chat).await;
    let _worker = team.worker().start().await;
    let function = "CREATE FUNCTION start_exam() RETURNS uuid SECURITY DEFINER
                    RETURN agents.spawn_agent('You are examiner', 'member')";
    team.alice.execute(function).await;
    let pupil = team.hire("member", "pupil").await;

    pupil.queries("SELECT start_exam()").await;
    let exam = team.alice.value("SELECT id FROM agents WHERE parent_id = $1", &[&pupil.id]).await;
    let examiner = team.cast.actor("examiner", uuid(&exam));
    let (_, token) = team.child_of(&examiner, "assistant").await;
    examiner.says("The answer is forty-two").await;
    team.alice.completed(examiner.id).await;

    for tool in ["get_status", "read_transcript", "await_completion", "cancel_agent"] {
        for agent in [examiner.id, token] {
            pupil.is_refused(tool, json!({"agent": agent})).await;
        }
    }
    assert!(!pupil.model.peek().await.raw.contains("forty-two"));
    let spends = "SELECT tree_cost_usd > own_cost_usd FROM agent_costs WHERE agent_id = $1";
    assert_eq!(team.alice.value(spends, &[&pupil.id]).await, true);
}
