//! One budget for several end users, and moving all their chats to a new version.

use pg_agents_tests::Session;
use pg_agents_tests::provider::Api;
use serde_json::json;

use super::editing::say;
use crate::catalogue::everything_visible;
use crate::teams::actor::assert_says;
use crate::teams::team::Team;

async fn end_user(team: &Team, name: &str) -> Session {
    let session = team.db.owner("alice").await;
    session.execute(&format!("SET agents.user_id = '{name}'")).await;
    session
}

#[tokio::test]
async fn end_users_share_a_tenants_budget_and_see_nothing_else_of_it() {
    let team = Team::new(Api::Chat).await;
    let _worker = team.worker().start().await;
    let (alice, ann, ben) = (&team.alice, end_user(&team, "ann").await, end_user(&team, "ben").await);
    let tenant = alice.spawn(json!({"name": "SECRET tenant", "budget_usd": 5})).await;
    let under = |prompt| json!({"prompt": prompt, "parent_id": tenant});
    let (anns, bens) = (ann.spawn(under("Say hello")).await, ben.spawn(under("Say SECRET")).await);
    ann.completed(anns).await;
    ben.completed(bens).await;

    let seen = format!("{:?}", everything_visible(&ann, "n.nspname = 'agents'").await);
    assert!(!seen.contains("SECRET") && !seen.contains(&bens.to_string()), "{seen}");
    assert_eq!(
        ann.rows("SELECT id, user_id FROM agents", &[]).await,
        [json!({"id": anns, "user_id": "ann"})]
    );
    for call in [
        "get_status($1)",
        "set_budget($1, 100)",
        "cancel_agent($1)",
        "send_text($1, 'Hi')",
        "fork_agent($1, '{Hi}')",
    ] {
        ann.refused(&format!("SELECT {call}"), &[&tenant]).await.is("42501");
    }
    let spent = "SELECT tree_cost_usd::float8 FROM agent_costs";
    let (whole, anns_part) = (alice.value(spent, &[]).await, ann.value(spent, &[]).await);
    assert!(whole.as_f64() > anns_part.as_f64(), "{whole} {anns_part}");

    // Only a batch of the same owner's will do.
    let worker_agent = alice.spawn(json!({"prompt": "Say hello"})).await;
    let schedule =
        alice.value("SELECT create_schedule('leap', '0 0 29 2 *', 'basic', 'Say leap')", &[]).await;
    for parent in
        [json!(worker_agent), json!(bens), schedule, json!(team.db.owner("bob").await.spawn(json!({})).await)]
    {
        ann.refused_spawn(json!({"parent_id": parent})).await.is("42501");
    }

    alice.rows("SELECT set_budget($1, 0)", &[&tenant]).await;
    ann.rows("SELECT send_text($1, 'Say more')", &[&anns]).await;
    assert_eq!(ann.result(anns).await["error_code"], "budget_exceeded");
    alice.rows("SELECT terminate_agent($1)", &[&tenant]).await;
    assert_eq!(ann.status(anns).await["status"], "terminated");
}

#[tokio::test]
async fn an_owner_that_must_name_an_end_user_can_make_a_tenant_but_give_it_no_work() {
    let team = Team::new(Api::Chat).await;
    let (alice, ann) = (&team.alice, end_user(&team, "ann").await);
    team.db.admin().await.execute(r#"SELECT set_owner_limits('alice', '{"require_user_id": true}')"#).await;

    let tenant = alice.spawn(json!({"budget_usd": 5, "options": {"budget_period": "month"}})).await;
    let chat = ann.spawn(json!({"parent_id": tenant})).await;
    ann.rows("SELECT send_text($1, 'Hi')", &[&chat]).await;
    assert_eq!(alice.value("SELECT cardinality(spawn_agents('{NULL,NULL}', budget_usd => 5))", &[]).await, 2);

    for call in [
        "SELECT send_text($1, 'Hi')",
        "SELECT fork_agent($1, '{Hi}')",
        "SELECT spawn_agent('Hi', parent_id => $1, budget_usd => 5)",
        "SELECT spawn_agent(input => '1', parent_id => $1, budget_usd => 5)",
        "SELECT spawn_agent(definition => 'orchestrator', parent_id => $1, budget_usd => 5)",
        // The second spawn differs from the first only in its prompt.
        "SELECT spawn_agent(p, parent_id => $1, budget_usd => 5) FROM unnest('{NULL,Hi}'::text[]) p",
        "SELECT spawn_agents('{Hi,NULL}', parent_id => $1, budget_usd => 5)",
    ] {
        alice.refused(call, &[&tenant]).await.is("42501").mentions("only for an end user");
    }
}

#[tokio::test]
async fn a_tenants_chats_are_purged_and_erased_one_by_one() {
    let team = Team::new(Api::Chat).await;
    let (alice, ann, ben) = (&team.alice, end_user(&team, "ann").await, end_user(&team, "ben").await);
    let company = alice.spawn(json!({})).await;
    let under = json!({"parent_id": alice.spawn(json!({"parent_id": company})).await});
    ann.spawn(under.clone()).await;
    let busy = ben.spawn(under.clone()).await;
    ben.rows("SELECT send_text($1, 'No worker takes this')", &[&busy]).await;
    let purged = async |arguments: &str| alice.value(&format!("SELECT purge_agents({arguments})"), &[]).await;

    assert_eq!(purged("'0'").await, 0);
    assert_eq!(purged("'0', user_id => 'ann'").await, 1);
    ann.spawn(under).await;
    alice.execute("SET agents.all_users = on").await;
    assert_eq!(purged("'0'").await, 1);
    assert_eq!(alice.value("SELECT erase_user('ben')", &[]).await, 1);
    assert_eq!(alice.value("SELECT count(*) FROM agents", &[]).await, 2);
}

#[tokio::test]
async fn one_call_moves_the_agents_of_every_earlier_version_to_the_newest() {
    let team = Team::new(Api::Chat).await;
    let _worker = team.worker().start().await;
    let (alice, ann) = (&team.alice, end_user(&team, "ann").await);
    let define = async |name, instructions| alice.define(name, json!({"instructions": instructions})).await;
    let host = json!({"definition": "host"});
    define("host", "First").await;
    let (anns, ended) = (ann.spawn(host.clone()).await, alice.spawn(host.clone()).await);
    alice.rows("SELECT terminate_agent($1)", &[&ended]).await;
    say(&ann, anns, "Say hello").await;
    define("host", "Second").await;
    alice.spawn(host).await;
    define("host", "Shared").await;
    let shared = define("twin", "Shared").await;
    let twin = alice.spawn(json!({"definition": "twin"})).await;
    let newest = define("host", "Third").await;
    let upgrade = "SELECT upgrade_agents('host')";

    assert_eq!(alice.value(upgrade, &[]).await, 1);
    assert_says(alice.notices_of(&team.db, upgrade), "agents.all_users");
    alice.execute("SET agents.all_users = on").await;
    assert_eq!((alice.value(upgrade, &[]).await, alice.value(upgrade, &[]).await), (json!(1), json!(0)));

    say(&ann, anns, "Say more").await;
    let call = team.provider.calls().pop().unwrap();
    assert_says(call.system(), "Third");
    assert_eq!(call.turns().len(), 3);
    assert_eq!(alice.value("SELECT definition_id FROM agents WHERE id = $1", &[&twin]).await, shared);
    alice.refused("SELECT upgrade_agents('hots')", &[]).await.is("22023").mentions("host");
    alice.refused("SELECT upgrade_agents($1)", &[&newest]).await.is("22023").mentions("name");
}
