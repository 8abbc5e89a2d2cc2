//! Budgets of agents, ancestors and owners: reserving, refusing, raising and going on.

use pg_agents_tests::provider::{Api, Call, Gate, HIDDEN_TOOL_TOKENS, Reply, Usage, in_order};
use rust_decimal::Decimal;
use serde_json::json;

use super::caller::Caller;
use super::rig::{Rates, Rig, model, usd};

fn spendthrift(_: &Call) -> Reply {
    Reply::text("On and on").whole_cap()
}

/// Calls until it is refused, and checks that the refusal names `whose` budget.
async fn spend_all(caller: &Caller, whose: impl ToString) {
    for _ in 0..50 {
        let answer = caller.send(caller.capped("Go on", 4_000)).await;
        if answer.status != 200 {
            return answer.out_of_budget(whose);
        }
    }
    panic!("the budget never ran out");
}

#[track_caller]
fn assert_nearly_spent(spent: Decimal, budget: &str) {
    assert!((usd(budget) * usd("0.9")..=usd(budget)).contains(&spent), "spent {spent} of {budget}");
}

#[tokio::test]
async fn a_call_is_reserved_for_up_the_tree_before_it_is_forwarded_and_then_settled_at_its_usage() {
    let gate = Gate::new();
    let rig = Rig::start(in_order([Reply::text("Hello").usage(10, 20).held_by(&gate)])).await;
    let batch = rig.alice.spawn(json!({"budget_usd": 2})).await;
    let caller = rig.caller(Api::Chat, json!({"parent_id": batch, "budget_usd": 0.5})).await;

    let call = caller.begin(caller.capped("Hi", 1_000));
    gate.reached_by(1).await;
    let reserved = rig.costs(caller.agent, "reserved_usd").await;
    assert!(reserved > usd("0.01"), "{reserved} does not cover the cap and the input");
    assert_eq!(rig.costs(batch, "reserved_usd").await, reserved);

    gate.open();
    call.await.expect("an answer").ok();
    rig.settled().await;
    let costs = "SELECT own_cost_usd, tree_cost_usd, reserved_usd, budget_usd, remaining_usd
                 FROM agent_costs WHERE agent_id = $1";
    assert_eq!(
        rig.alice.row(costs, &[&caller.agent]).await,
        json!({"own_cost_usd": 0.00021, "tree_cost_usd": 0.00021, "reserved_usd": 0, "budget_usd": 0.5, "remaining_usd": 0.49979})
    );
    assert_eq!(
        rig.alice.row(costs, &[&batch]).await,
        json!({"own_cost_usd": 0, "tree_cost_usd": 0.00021, "reserved_usd": 0, "budget_usd": 2, "remaining_usd": 1.99979})
    );
    assert_eq!(rig.alice.status(batch).await["cost_usd"], 0.00021);
}

#[tokio::test]
async fn caps_are_lowered_to_what_is_left_and_then_calls_are_refused() {
    let rig = Rig::start(spendthrift).await;
    for api in Api::ALL {
        let caller = rig.caller(api, json!({"budget_usd": 0.1})).await;
        spend_all(&caller, caller.agent).await;
        let forwarded = rig.provider.calls().len();
        caller.ask("Once more").await.out_of_budget(caller.agent);

        assert_eq!(rig.provider.calls().len(), forwarded);
        assert!(rig.provider.calls().pop().expect("a call").cap() < Some(4_000));
        rig.settled().await;
        assert_nearly_spent(rig.costs(caller.agent, "own_cost_usd").await, "0.1");
    }
    rig.assert_ledger_matches_provider().await;
}

#[tokio::test]
async fn a_lowered_cap_stays_above_the_thinking_budget_or_the_call_is_refused() {
    let rig = Rig::start(spendthrift).await;
    let caller = rig.caller(Api::Messages, json!({"budget_usd": 0.02})).await;
    let thinking = json!({"max_tokens": 8_000, "thinking": {"type": "enabled", "budget_tokens": 4_000}});

    let answer = caller.send(caller.request("Think", thinking)).await;
    if answer.status != 200 {
        answer.out_of_budget(caller.agent);
    }
    assert_eq!(rig.provider.rejections(), [""; 0]);
}

#[tokio::test]
async fn a_grandchild_is_stopped_by_its_grandparents_budget() {
    let rig = Rig::start(spendthrift).await;
    let root = rig.alice.spawn(json!({"budget_usd": 0.1})).await;
    let middle = rig.alice.spawn(json!({"parent_id": root})).await;
    spend_all(&rig.caller(Api::Chat, json!({"parent_id": middle})).await, root).await;

    rig.settled().await;
    assert_nearly_spent(rig.costs(root, "tree_cost_usd").await, "0.1");
}

#[tokio::test]
async fn an_owners_daily_limit_covers_all_its_trees_and_no_other_owners() {
    let rig = Rig::start(spendthrift).await;
    rig.admin.rows("SELECT set_owner_limits('alice', $1)", &[&json!({"daily_budget_usd": 0.1})]).await;
    let (first, second) =
        (rig.caller(Api::Chat, json!({})).await, rig.caller(Api::Messages, json!({})).await);

    first.send(first.capped("Go", 5_000)).await.ok();
    spend_all(&second, "alice").await;
    first.ask("Once more").await.out_of_budget("alice");
    rig.settled().await;
    assert_nearly_spent(rig.amount("SELECT sum(cost_usd) FROM llm_requests", &[]).await, "0.1");

    let bob = rig.db.owner("bob").await;
    rig.caller_of(&bob, Api::Chat, json!({}), json!({})).await.ask("Hi").await.ok();
    let raise = json!({"daily_budget_usd": 5});
    rig.alice.refused("SELECT set_owner_limits('alice', $1)", &[&raise]).await;
    rig.admin.rows("SELECT set_owner_limits('alice', $1)", &[&raise]).await;
    first.ask("Once more").await.ok();
}

#[tokio::test]
async fn an_end_users_daily_limit_leaves_other_end_users_alone() {
    let rig = Rig::start(spendthrift).await;
    rig.admin.rows("SELECT set_owner_limits('alice', $1)", &[&json!({"user_daily_budget_usd": 0.1})]).await;

    rig.alice.execute("SET agents.user_id = 'carol'").await;
    let carols = [rig.caller(Api::Chat, json!({})).await, rig.caller(Api::Chat, json!({})).await];
    spend_all(&carols[0], "carol").await;
    carols[1].ask("Hi").await.out_of_budget("carol");

    rig.alice.execute("SET agents.user_id = 'dave'").await;
    rig.caller(Api::Chat, json!({})).await.ask("Hi").await.ok();

    rig.db.superuser().await.execute(r#"CREATE ROLE "alice carol" LOGIN IN ROLE agents_user"#).await;
    let namesake = rig.db.login("alice carol").await;
    namesake.execute("SET search_path = agents").await;
    rig.caller_of(&namesake, Api::Chat, json!({}), json!({})).await.ask("Hi").await.ok();
}

#[tokio::test]
async fn a_call_waits_with_its_whole_cap_when_only_anothers_reservation_is_in_the_way() {
    let gate = Gate::new();
    let rig = Rig::start(in_order([Reply::text("First").held_by(&gate), Reply::text("Second")])).await;
    let caller = rig.caller(Api::Chat, json!({"budget_usd": 0.1})).await;

    let first = caller.begin(caller.capped("Take it all", 50_000));
    gate.reached_by(1).await;
    let second = caller.begin(caller.capped("Me too", 5_000));
    // Another agent's whole call gives the second one time to find the budget taken.
    rig.caller(Api::Chat, json!({"budget_usd": 0})).await.ask("Hi").await.refused(429, "");
    assert_eq!(rig.provider.calls().len(), 1);

    gate.open();
    assert_eq!(first.await.expect("an answer").text(), "First");
    assert_eq!(second.await.expect("an answer").text(), "Second");
    assert_eq!(rig.provider.calls()[1].cap(), Some(5_000));
}

#[tokio::test]
async fn the_reservation_covers_a_token_a_byte_hidden_tool_tokens_cache_writes_and_the_long_context_tier() {
    let gate = Gate::new();
    let rig = Rig::start(in_order([Reply::text("Hello").held_by(&gate)])).await;
    let tier = json!({
        "above_input_tokens": 2_000, "input_usd_per_mtok": 2, "output_usd_per_mtok": 20,
        "cached_input_usd_per_mtok": 0.2, "cache_write_usd_per_mtok": 2.5,
    });
    rig.register("tiered", Api::Messages, Rates::standard(), json!({"tiers": [tier]})).await;
    let caller = rig.caller(Api::Messages, json!({"model": "tiered"})).await;

    let fields = json!({"tools": [caller.tool("look")], "cache_control": {"type": "ephemeral"}});
    let _call = caller.begin(caller.request(&"7".repeat(1_500), fields));
    gate.reached_by(1).await;
    let input = 1_500 + HIDDEN_TOOL_TOKENS;
    let worst = Rates::standard().cost(Usage { input, cache_write: input, cache_read: 0, output: 1_000 });
    assert!(rig.costs(caller.agent, "reserved_usd").await >= worst * Decimal::TWO);
}

#[tokio::test]
async fn a_long_conversation_is_reserved_for_by_its_known_tokens_and_not_its_bytes() {
    for api in Api::ALL {
        let gate = Gate::new();
        let rig = Rig::start(in_order([Reply::text("Read it"), Reply::text("Yes").held_by(&gate)])).await;
        let caller = rig.caller(api, json!({})).await;
        let mut request = caller.capped(&"word ".repeat(40_000), 100);
        let reply = caller.send(&request).await.ok().json();
        rig.settled().await;

        caller.follow_up(&mut request, &reply, json!({"role": "user", "content": "Was it good?"}));
        let _call = caller.begin(request);
        gate.reached_by(1).await;
        // The 200,000 bytes came to 50,000 tokens.
        let reserved = rig.costs(caller.agent, "reserved_usd").await;
        assert!((usd("0.05")..usd("0.08")).contains(&reserved), "{api:?} reserved {reserved}");
    }
}

#[tokio::test]
async fn an_agent_that_ran_out_goes_on_where_it_stopped_once_it_is_given_more() {
    let rig = Rig::start(|call| match call.step() {
        0 => Reply::tool("sql", json!({"query": "SELECT 6 * 7 AS answer"}))
            .usage(10, call.cap().expect("a cap")),
        _ => Reply::text("It is 42").usage(10, 500),
    })
    .await;
    rig.alice.define("counter", json!({"tools": ["sql"], "model": model(Api::Chat)})).await;
    let agent =
        rig.alice.spawn(json!({"definition": "counter", "prompt": "Count", "budget_usd": 0.02})).await;
    // Input that was reserved for and not used may pay for a little more.
    let stopped = rig.alice.result(agent).await;
    assert_eq!((&stopped["status"], &stopped["error_code"]), (&json!("failed"), &json!("budget_exceeded")));

    rig.alice.rows("SELECT set_budget($1, 1)", &[&agent]).await;
    assert_eq!(rig.alice.value("SELECT resume_agent($1)", &[&agent]).await, 1);
    assert_eq!(rig.alice.completed(agent).await, json!({"text": "It is 42"}));
    let calls = rig.provider.calls();
    assert_eq!(calls.iter().filter(|call| call.step() == 0).count(), 1, "the first step was bought again");
    assert!(calls.last().and_then(Call::last_tool_result).expect("a result").contains("42"));
    rig.assert_ledger_matches_provider().await;
}

#[tokio::test]
async fn a_reply_cut_short_by_a_lowered_cap_is_running_out_and_no_result() {
    let rig = Rig::start(|_| Reply::text("A long and careful answer").usage(50, 5_000)).await;
    for api in Api::ALL {
        let agent =
            rig.alice.spawn(json!({"prompt": "Explain", "model": model(api), "budget_usd": 0.02})).await;
        let stopped = rig.alice.result(agent).await;
        assert_eq!(stopped["error_code"], "budget_exceeded", "{api:?}: {stopped}");
        assert!(stopped["final_result"].is_null());

        rig.alice.rows("SELECT set_budget($1, 1), resume_agent($1)", &[&agent]).await;
        assert_eq!(rig.alice.completed(agent).await, json!({"text": "A long and careful answer"}));
    }
    rig.assert_ledger_matches_provider().await;
}

#[tokio::test]
async fn agents_queued_under_a_spent_budget_stop_without_a_sandbox() {
    let mut rig = Rig::start(spendthrift).await;
    // Without Docker, an attempt to start a sandbox would show as start_failed.
    rig.worker.stop().await;
    rig.worker = rig.another_worker().without_docker().start().await;
    let batch = rig.alice.spawn(json!({"budget_usd": 0.1})).await;
    spend_all(&rig.caller(Api::Chat, json!({"parent_id": batch})).await, batch).await;

    rig.alice.define("job", json!({"command": ["true"], "model": model(Api::Chat)})).await;
    for _ in 0..3 {
        let result = rig.alice.run(json!({"definition": "job", "prompt": "Work", "parent_id": batch})).await;
        assert_eq!(result["error_code"], "budget_exceeded", "{result}");
    }
}

#[tokio::test]
async fn only_an_owner_or_an_ancestor_sets_a_budget() {
    let rig = Rig::start(spendthrift).await;
    let parent = rig.alice.live_agent(&rig.db, json!({"model": model(Api::Chat)}), json!({})).await;
    let child = rig.caller(Api::Chat, json!({"parent_id": parent.agent_id, "budget_usd": 0})).await;
    child.ask("Hi").await.out_of_budget(child.agent);

    parent.session.refused("SELECT set_budget($1, 100)", &[&parent.agent_id]).await.is("42501");
    rig.db.owner("bob").await.refused("SELECT set_budget($1, 100)", &[&child.agent]).await.is("42501");
    for amount in ["-1", "NaN"] {
        rig.alice.refused("SELECT set_budget($1, $2)", &[&child.agent, &amount]).await.is("22023");
    }
    parent.session.rows("SELECT set_budget($1, 0.5)", &[&child.agent]).await;
    child.ask("Hi").await.ok();
}
