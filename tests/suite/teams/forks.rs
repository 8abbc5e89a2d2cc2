//! Forks: what they inherit, what they cost to store, and how they meet the provider's cache.

use std::collections::HashMap;

use pg_agents_tests::provider::{Api, Call, Reply};
use pg_agents_tests::uuid;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::actor::{assert_says, order};
use super::team::{Team, each};

/// A request's bytes up to the bracket that closes its conversation, and those from there on.
fn split_at_end_of_conversation(call: &Call) -> (&str, &str) {
    let fields: HashMap<&str, &RawValue> = serde_json::from_str(&call.raw).expect("an object");
    let conversation = fields[if call.api == Api::Responses { "input" } else { "messages" }].get();
    call.raw.split_at(call.raw.find(conversation).expect("a part of the body") + conversation.len() - 1)
}

#[tokio::test]
async fn a_forks_request_begins_with_its_parents_byte_for_byte_and_hits_the_cache() {
    for api in Api::ALL {
        let team = Team::new(api).await;
        let _worker = team.worker().start().await;
        let boss = team.hire("member", "boss").await;
        let study = json!({"query": "SELECT repeat('A long report. ', 600) AS report"});
        boss.replies(Reply::tool("sql", study).reasoning("First I read")).await;

        let parents = boss.model.peek().await;
        let split = json!({"continuations": ["Say left", "Say right", "Say middle"]});
        boss.replies(Reply::tool("fork_and_continue", split).reasoning("Three ways")).await;
        let forked = boss.outcome().await;
        let results = boss.uses("await_many", json!({"agents": forked["tokens"]})).await;

        assert_eq!(each(&results, "agent_id"), forked["agent_ids"]);
        assert_eq!(each(&each(&results, "final_result"), "text"), json!(["left", "right", "middle"]));
        let calls = team.provider.calls();
        let forks: Vec<_> = calls.iter().filter(|call| call.last_user_text().starts_with("Say")).collect();
        assert_eq!(forks.len(), 3);
        let (beginning, settings) = split_at_end_of_conversation(&parents);
        for fork in forks {
            assert!(fork.raw.starts_with(beginning), "{api:?}:\n{}\n{}", parents.raw, fork.raw);
            assert_eq!(split_at_end_of_conversation(fork).1, settings);
            assert_says(fork.last_tool_result().expect("a result"), "fork");
        }
        let sent =
            "SELECT input_tokens FROM llm_requests WHERE agent_id = $1 ORDER BY created_at OFFSET 1 LIMIT 1";
        let sent = team.alice.value(sent, &[&boss.id]).await;
        let hits = "SELECT count(*) FROM llm_requests WHERE agent_id <> $1 AND cached_input_tokens >= $2";
        assert_eq!(team.alice.value(hits, &[&boss.id, &sent]).await, 3, "{api:?}");
        team.assert_provider_accepted_all();
    }
}

#[tokio::test]
async fn a_fork_has_its_sources_transcript_tools_and_grants_as_they_were() {
    let team = Team::new(Api::Chat).await;
    let _worker = team.worker().start().await;
    let boss = team.hire("member", "boss").await;
    let (clerk, _) = team.child_of(&boss, "clerk").await;

    let forked = boss.uses("fork_and_continue", json!({"continuations": ["You are twin"]})).await;
    let twin = team.cast.actor("twin", uuid(&forked["agent_ids"][0]));
    boss.queries("SELECT 'after the fork'").await;
    let (stranger, _) = team.child_of(&boss, "stranger").await;

    twin.queries("INSERT INTO notes VALUES ('from the twin')").await;
    twin.uses("get_status", json!({"agent": clerk.id})).await;
    twin.is_refused("get_status", json!({"agent": stranger.id})).await;
    let again = twin.uses("fork_and_continue", json!({"continuations": ["You are triplet"]})).await;
    let triplet = team.cast.actor("triplet", uuid(&again["agent_ids"][0]));
    triplet.uses("get_status", json!({"agent": clerk.id})).await;

    let read = async |agent| team.alice.rows("SELECT * FROM read_transcript($1)", &[&agent]).await;
    let (bosss, triplets) = (read(boss.id).await, Value::from(read(triplet.id).await));
    assert_eq!(triplets.as_array().expect("rows")[..4], bosss[..4]);
    assert_says(&triplets, "from the twin");
    assert!(!triplets.to_string().contains("after the fork"));

    let revoke = "SELECT revoke_access($1, $2, 'read_transcript')";
    team.alice.rows(revoke, &[&clerk.id, &boss.id]).await;
    triplet.is_refused("get_status", json!({"agent": clerk.id})).await;

    let hurried =
        boss.uses("fork_and_continue", json!({"continuations": ["Hang"], "timeout_seconds": 1})).await;
    let late = boss.uses("await_many", json!({"agents": hurried["agent_ids"]})).await;
    assert_eq!(each(&late, "status"), json!(["timed_out"]));
    team.assert_provider_accepted_all();
}

/// Has an agent read this many pages, forks it, and returns the bytes that each fork's task added to the tables.
async fn storage_for_a_fork(team: &Team, pages: usize) -> usize {
    let scholar = team.hire("member", "scholar").await;
    team.alice.rows("SELECT set_budget($1, 20)", &[&scholar.id]).await;
    for page in 0..pages {
        scholar.queries(&format!("SELECT repeat('Page {page}. ', 1500)")).await;
    }
    scholar.says("Read it all").await;
    team.alice.completed(scholar.id).await;
    let before = team.stored().await.len();

    let fork = "SELECT fork_agent($1, array_fill($2::text, '{4}'))";
    let forks = team.alice.value(fork, &[&scholar.id, &order("sql", json!({"query": "SELECT 1"}))]).await;

    let ends = team.alice.column("SELECT DISTINCT status FROM await_many($1, 80)", &[&forks]).await;
    assert_eq!(ends, json!(["completed"]));
    let whole =
        "SELECT count(*) FROM llm_requests WHERE agent_id = ANY ($1) AND request_body::text LIKE '%Page 0.%'";
    assert_eq!(team.alice.value(whole, &[&forks]).await, 8);
    (team.stored().await.len() - before) / 4
}

#[tokio::test]
async fn a_fork_takes_the_same_storage_however_long_its_sources_transcript_is() {
    let team = Team::new(Api::Responses).await;
    let _worker = team.worker().start().await;

    let (short, long) = (storage_for_a_fork(&team, 1).await, storage_for_a_fork(&team, 20).await);

    assert!(team.provider.calls().pop().expect("a call").raw.len() > 250_000);
    assert!(long < short + 300, "{long} bytes a fork, and {short} for a short transcript");
    let idle = team.alice.spawn(json!({})).await;
    team.alice.refused("SELECT fork_agent($1, '{}')", &[&idle]).await.is("22023");
    let program = team.alice.live_agent(&team.db, json!({}), json!({})).await;
    team.alice.refused("SELECT fork_agent($1, '{Go on}')", &[&program.agent_id]).await.is("55000");
}

#[tokio::test]
async fn a_fork_keeps_the_completion_check_of_its_sources_spawn() {
    let team = Team::new(Api::Chat).await;
    let _worker = team.worker().start().await;
    let check = "CREATE FUNCTION polite(agent uuid, result jsonb) RETURNS text
                 RETURN CASE WHEN result ->> 'text' <> 'Please' THEN 'Say please' END";
    team.alice.execute(check).await;
    let options = json!({"completion_check": "polite"});
    let source =
        team.alice.spawn(json!({"definition": "member", "prompt": "Say Please", "options": options})).await;
    team.alice.completed(source).await;

    let forks = team.alice.value("SELECT fork_agent($1, '{You are twin}')", &[&source]).await;

    let twin = team.cast.actor("twin", uuid(&forks[0]));
    twin.begins("submit", json!({"result": {"text": "Now"}})).await;
    assert!(twin.is_told().await.contains("Say please"));
    twin.begins("submit", json!({"result": {"text": "Please"}})).await;
    assert_eq!(team.alice.completed(twin.id).await["text"], "Please");
}
