//! Scopes, as far as they need no cluster. `chart` has the rest.

use pg_agents_tests::provider::Api;
use pg_agents_tests::uuid;
use serde_json::json;

use crate::sharing::{hire_with, tries};
use crate::teams::actor::assert_says;
use crate::teams::team::Team;

#[tokio::test]
async fn a_scope_stays_within_what_the_operator_allows_its_owner() {
    let team = Team::new(Api::Chat).await;
    let (alice, bob) = (&team.alice, team.db.owner("bob").await);
    let create = "SELECT create_k8s_scope($1, $2)";
    let made_early = uuid(&alice.value(create, &[&"production", &json!(["read_logs"])]).await);
    let bounds = "[k8s_scopes.alice]\nnamespaces = ['staging']\npermissions = ['list_pods', 'read_logs']";
    assert_says(team.worker().config(&bounds.replace("read_logs", "exec")).refused().await, "line 3");
    let _worker = team.worker().config(bounds).start().await;

    for (owner, namespace, permission, code, words) in [
        (alice, "production", "list_pods", "42501", "[k8s_scopes.alice]"),
        (alice, "staging", "delete_pod", "42501", "[k8s_scopes.alice]"),
        (&bob, "staging", "list_pods", "42501", "[k8s_scopes.bob]"),
        (alice, "staging", "list_pod", "22023", "list_pods"),
        (alice, "staging/../production", "list_pods", "22023", "malformed"),
    ] {
        owner.refused(create, &[&namespace, &json!([permission])]).await.is(code).mentions(words);
    }
    let program = alice.live_agent(&team.db, json!({}), json!({})).await.session;
    program.refused(create, &[&"staging", &json!(["list_pods"])]).await.is("42501");
    program
        .refused("SELECT define_agent('', $1)", &[&json!({"tools": ["create_k8s_scope"]})])
        .await
        .is("42501");

    let allowed = uuid(&alice.value(create, &[&"staging", &json!(["read_logs"])]).await);
    let agent = hire_with(&team, "member", "agent", &[made_early, allowed]).await;
    assert_says(tries(&agent, "k8s__read_logs", json!({"pod": "web"})).await, "does not allow");
    assert_says(tries(&agent, "k8s2__read_logs", json!({"pod": "../../production/pods/web"})).await, "pod");
    assert_says(
        tries(&agent, "k8s2__read_logs", json!({"pod": "web", "namespace": "production"})).await,
        "unknown",
    );
    assert_says(tries(&agent, "k8s2__read_logs", json!({"pod": "web"})).await, "has no cluster");
    team.assert_provider_accepted_all();
}
