//! Budgets that renew each day or month.

use pg_agents_tests::provider::{Api, Reply};
use serde_json::json;

use super::caller::Caller;
use super::rig::{Rig, usd};

/// Calls until it is refused, and returns whether any call was served.
async fn can_spend(caller: &Caller) -> bool {
    for served in 0..50 {
        let answer = caller.send(caller.capped("Go on", 4_000)).await;
        if answer.status != 200 {
            answer.out_of_budget("");
            return served > 0;
        }
    }
    panic!("the budget never ran out");
}

/// A test can't move the server's clock, so it dates the spending so far to an earlier day.
async fn backdate_spending(rig: &Rig, day: &str) {
    rig.settled().await;
    let backdate = format!("SET TIME ZONE 'UTC'; UPDATE agents_private.accounts SET day = {day}");
    rig.db.superuser().await.execute(&backdate).await;
}

#[tokio::test]
async fn a_budget_with_a_period_renews_and_one_without_is_for_life() {
    let rig = Rig::start(|_| Reply::text("On and on").whole_cap()).await;
    let mut callers = Vec::new();
    for options in [json!({"budget_period": "day"}), json!({"budget_period": "month"}), json!({})] {
        let batch = rig.alice.spawn(json!({"budget_usd": 0.1, "options": options})).await;
        callers.push(rig.caller(Api::Chat, json!({"parent_id": batch})).await);
    }
    let bob = rig.db.owner("bob").await;
    rig.admin.rows("SELECT set_owner_limits('bob', $1)", &[&json!({"daily_budget_usd": 0.1})]).await;
    callers.push(rig.caller_of(&bob, Api::Chat, json!({}), json!({})).await);
    let who_can_spend = async || {
        let mut can = Vec::new();
        for caller in &callers {
            can.push(can_spend(caller).await);
        }
        can
    };

    assert_eq!(who_can_spend().await, [true; 4]);
    assert_eq!(who_can_spend().await, [false; 4]);

    backdate_spending(&rig, "current_date - 1").await;
    let month_began = rig.admin.value("SELECT extract(day FROM now() AT TIME ZONE 'UTC') = 1", &[]).await;
    assert_eq!(who_can_spend().await, [true, month_began == true, false, true]);

    backdate_spending(&rig, "current_date - 31").await;
    assert_eq!(who_can_spend().await, [true, true, false, true]);

    rig.assert_ledger_matches_provider().await;
    let in_three_days = rig.costs(callers[0].agent, "own_cost_usd").await;
    assert!((usd("0.27")..=usd("0.3")).contains(&in_three_days), "spent {in_three_days}");
}
