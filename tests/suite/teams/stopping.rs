//! Stopping a tree, starting it again, and the limits that stop a runaway.

use pg_agents_tests::provider::{Api, Reply};
use pg_agents_tests::uuid;
use serde_json::json;

use super::actor::{assert_says, nap};
use super::team::{Team, each};

#[tokio::test]
async fn resuming_reopens_all_that_ended_badly_and_each_agent_goes_on_where_it_stopped() {
    let team = Team::new(Api::Messages).await;
    let _worker = team.worker().start().await;
    let boss = team.hire("member", "boss").await;
    let (done, _) = team.child_of(&boss, "done").await;
    let (failed, _) = team.child_of(&boss, "failed").await;
    let (busy, _) = team.child_of(&boss, "busy").await;
    done.says("First").await;
    failed.replies(Reply::error(400, "not today")).await;
    busy.queries("INSERT INTO notes VALUES ('once')").await;
    let cut_off = busy.model.take().await;
    team.alice.rows("CALL wait_for($1, 80)", &[&[done.id, failed.id]]).await;
    boss.begins("await_many", json!({"agents": [done.id, failed.id, busy.id]})).await;
    team.until_asleep(boss.id, "agents").await;
    team.alice.rows("SELECT cancel_agent($1)", &[&boss.id]).await;
    assert_eq!(team.alice.result(busy.id).await["status"], "cancelled");
    drop(cut_off);

    assert_eq!(team.alice.value("SELECT resume_agent($1)", &[&boss.id]).await, 3);

    assert_eq!(team.alice.value("SELECT resume_agent($1)", &[&boss.id]).await, 0);
    failed.says("Second").await;
    assert_eq!(busy.model.peek().await.step(), 1);
    busy.says("Third").await;
    assert_eq!(
        each(&each(&boss.outcome().await, "final_result"), "text"),
        json!(["First", "Second", "Third"])
    );
    assert_eq!(team.notes().await, json!(["once"]));
    assert_eq!(team.runs(done.id).await, json!(["completed"]));
    team.assert_provider_accepted_all();
}

#[tokio::test]
async fn termination_ends_a_subtree_and_its_tokens_for_good_and_the_record_stays() {
    let team = Team::new(Api::Chat).await;
    let _worker = team.worker().start().await;
    let boss = team.hire("member", "boss").await;
    let (deputy, _) = team.child_of(&boss, "deputy").await;
    let (clerk, token) = team.child_of(&deputy, "clerk").await;
    clerk.queries("SELECT 'on the record'").await;
    boss.uses("get_status", json!({"agent": token})).await;
    boss.begins("await_completion", json!({"agent": deputy.id})).await;
    deputy.begins("sleep", json!({"seconds": 86_400})).await;
    team.until_asleep(boss.id, "agents").await;
    team.until_asleep(deputy.id, "timer").await;

    team.alice.rows("SELECT terminate_agent($1)", &[&deputy.id]).await;

    assert_eq!(boss.outcome().await["status"], "terminated");
    for agent in [token, clerk.id] {
        boss.is_refused("get_status", json!({"agent": agent})).await;
    }
    for agent in [deputy.id, clerk.id] {
        assert_eq!(team.alice.result(agent).await["status"], "terminated");
        for call in [
            "send_text($1, 'Hello?')",
            "resume_agent($1)",
            "fork_agent($1, '{Go on}')",
            "spawn_agent(parent_id => $1)",
            "create_token($1)",
        ] {
            team.alice.refused(&format!("SELECT {call}"), &[&agent]).await.is("55000");
        }
    }
    assert_eq!(team.alice.value("SELECT resume_agent($1)", &[&boss.id]).await, 0);
    assert_says(
        team.alice.column("SELECT content FROM read_transcript($1)", &[&clerk.id]).await,
        "on the record",
    );
    let logged = "SELECT actor_role, target_agent_id FROM audit_log WHERE action = 'terminate'";
    assert_eq!(
        team.alice.row(logged, &[]).await,
        json!({"actor_role": "alice", "target_agent_id": deputy.id})
    );
}

#[tokio::test]
async fn a_task_that_fails_or_times_out_stops_the_children_spawned_for_it_and_no_others() {
    let team = Team::new(Api::Chat).await;
    let _worker = team.worker().start().await;
    let boss = team.hire("member", "boss").await;
    let earlier = uuid(&boss.uses("spawn_subagent", json!({"prompt": nap()})).await["agent_id"]);
    boss.says("Under way").await;
    team.alice.completed(boss.id).await;

    team.tell(boss.id, "One more thing").await;
    let (child, _) = team.child_of(&boss, "child").await;
    let grandchild = uuid(&child.uses("spawn_subagent", json!({"prompt": nap()})).await["agent_id"]);
    team.until_asleep(grandchild, "timer").await;
    boss.begins("report_failure", json!({"message": "It can't be done"})).await;

    assert_eq!(team.alice.result(boss.id).await["status"], "failed");
    for agent in [child.id, grandchild] {
        assert_eq!(team.alice.result(agent).await["status"], "cancelled");
    }
    team.until_asleep(earlier, "timer").await;

    let hurried = json!({"definition": "member", "prompt": "You are slow", "timeout_seconds": 5});
    let slow = team.cast.actor("slow", team.alice.spawn(hurried).await);
    let orphan = uuid(&slow.uses("spawn_subagent", json!({"prompt": nap()})).await["agent_id"]);
    assert_eq!(team.alice.result(slow.id).await["status"], "timed_out");
    assert_eq!(team.alice.result(orphan).await["status"], "cancelled");
}

#[tokio::test]
async fn an_owner_moves_an_agent_to_a_new_definition_and_it_keeps_its_transcript() {
    let team = Team::new(Api::Messages).await;
    let _worker = team.worker().start().await;
    team.db.admin().await.execute("SELECT register_model('other', 'responses', 1, 2)").await;
    team.alice.define("terse", json!({"instructions": "Be terse", "tools": ["sql"]})).await;
    team.alice.define("abroad", json!({"model": "other", "tools": ["sql"]})).await;
    let agent = team.hire("member", "agent").await;
    let think = || Reply::tool("sql", json!({"query": "SELECT 'remember this'"})).reasoning("Signed");
    agent.replies(think()).await;

    for (definition, api, tools) in [("terse", Api::Messages, 3), ("abroad", Api::Responses, 3)] {
        let before = agent.model.peek().await;
        team.alice.rows("SELECT set_definition($1, $2)", &[&agent.id, &definition]).await;
        agent.replies(think()).await;
        assert_eq!(agent.model.peek().await.system(), before.system(), "it changed within a run");
        agent.says("Done").await;
        team.alice.completed(agent.id).await;

        team.tell(agent.id, "Go on").await;
        let after = agent.model.peek().await;
        assert_eq!((after.api, after.tool_names().len()), (api, tools));
        assert_eq!(after.system().contains("Be terse"), definition == "terse");
        assert_says(&after.raw, "remember this");
    }
    agent.is_refused("sql", json!({"query": "SELECT set_definition(current_agent_id(), 'member')"})).await;
    team.assert_provider_accepted_all();
}

#[tokio::test]
async fn a_fork_that_is_moved_gains_no_on_complete() {
    let team = Team::scripted(Api::Chat, |_| Reply::text("Done")).await;
    let (_worker, alice) = (team.worker().start().await, &team.alice);
    alice
        .execute("CREATE FUNCTION keep(r agent_result) RETURNS void LANGUAGE sql AS 'INSERT INTO notes VALUES (r.status)'")
        .await;
    alice.define("kept", json!({"on_complete": "keep"})).await;
    let source = team.spawn("kept", "Go").await;
    alice.completed(source).await;
    let fork = pg_agents_tests::uuid(&alice.value("SELECT (fork_agent($1, '{Again}'))[1]", &[&source]).await);
    alice.completed(fork).await;

    alice.define("kept", json!({"on_complete": "keep", "instructions": "Be terse"})).await;
    alice.rows("SELECT set_definition($1, 'kept')", &[&fork]).await;
    team.tell(fork, "Once more").await;

    alice.completed(fork).await;
    assert_eq!(team.notes().await, json!(["completed"]));
}

#[tokio::test]
async fn limits_on_depth_descendants_and_steps_stop_a_runaway_on_a_free_model() {
    let team = Team::scripted(Api::Chat, |call| match call.first_user_text() {
        task if task.starts_with("Delegate") => Reply::tool("run_subagent", json!({"prompt": "Delegate"})),
        task if task.starts_with("Doze") => Reply::tool("sleep", json!({"seconds": 0.05})),
        _ => Reply::tool("fork_and_continue", json!({"continuations": ["Split", "Split"]})),
    })
    .await;
    let _worker = team.worker().start().await;
    let admin = team.db.admin().await;
    admin.execute("SELECT register_model('free', 'chat', 0, 0)").await;
    admin
        .rows("SELECT set_owner_limits('alice', $1)", &[&json!({"max_depth": 3, "max_descendants": 12})])
        .await;
    team.define("runaway", json!({"model": "free", "max_steps": 4})).await;

    for prompt in ["Delegate", "Split", "Doze"] {
        let root = team.spawn("runaway", prompt).await;
        assert_eq!(team.alice.result(root).await["error_code"], "step_limit", "{prompt}");
        team.alice.until("SELECT bool_and(status IN ('failed', 'cancelled')) FROM agents", &[]).await;
        let worked = "SELECT count(*) BETWEEN 1 AND 13 AND max(step_count) = 4 AS holds, array_agg(step_count) AS steps
                      FROM agents WHERE root_id = $1 AND step_count > 0";
        let worked = team.alice.row(worked, &[&root]).await;
        assert_eq!(worked["holds"], true, "{prompt}: {worked}");
    }
    let refusals = team.alice.column("SELECT DISTINCT error FROM tool_calls", &[]).await;
    assert_says(&refusals, "max_depth");
    assert_says(&refusals, "max_descendants");
    team.until_nothing_is_held().await;
}
