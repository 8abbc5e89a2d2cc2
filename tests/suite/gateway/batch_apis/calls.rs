//! Calls that go well.

use std::process::Stdio;

use pg_agents_tests::provider::{API_KEY, Api, Fate, Point, Provider, Reply};
use pg_agents_tests::{files, promptly, tool};
use serde_json::json;

use super::super::rig::{Rates, Rig, model, usd};
use super::{echo, rig_with};

#[tokio::test]
#[ignore = "slow"]
async fn the_official_sdks_work_against_the_scripted_batch_apis() {
    let provider = Provider::start(|call| match call.first_user_text().as_str() {
        "Fail" => Reply::error(400, "No"),
        "Hang" => Reply::hang(),
        _ => Reply::text("Hi"),
    })
    .await;
    provider.batches().decide(|call| match call.first_user_text().as_str() {
        "Expire" => Fate::Expire,
        "Vanish" => Fate::Vanish,
        _ => Fate::Run,
    });
    let mut python = tokio::process::Command::new(tool("stock-clients") + "/python");
    python
        .args(["-c", include_str!("../../../programs/batch_sdks.py"), &provider.origin(), API_KEY])
        .env_clear();
    let output =
        promptly("the SDKs end", python.stdin(Stdio::null()).kill_on_drop(true).output()).await.unwrap();

    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(String::from_utf8_lossy(&output.stdout).lines().count(), 3);
    assert_eq!(provider.bills().iter().filter(|bill| bill.is_discounted).count(), 3);
    assert_eq!(provider.batches().leftovers(), [""; 0]);
}

#[tokio::test]
async fn agents_sleep_while_each_apis_batch_is_out_and_pay_half() {
    let rig = rig_with(echo).await;
    let run = rig.provider.batches().hold(Point::Run);
    let mut parents = Vec::new();
    for api in Api::ALL {
        parents.push(rig.batch("batched", &model(api), 6).await);
    }
    run.reached_by(3).await;

    let asleep = "SELECT count(*) = 18 FROM agents WHERE status = 'waiting' AND waiting_for = 'provider'";
    rig.alice.until(asleep, &[]).await;
    assert_eq!(rig.alice.value("SELECT count(*) FROM agent_runs WHERE status = 'running'", &[]).await, 0);
    let reason = rig.alice.value("SELECT reason FROM wait_reasons WHERE agent_id = $1", &[&parents[0]]).await;
    assert!(reason.as_str().unwrap().contains("Batch API"), "{reason}");
    assert!(rig.costs(parents[0], "reserved_usd").await > usd("0"));
    rig.until_running().await;
    assert_ne!(rig.alice.value("SELECT count(*) FROM provider_batches", &[]).await, 0);
    assert_eq!(rig.db.owner("bob").await.value("SELECT count(*) FROM provider_batches", &[]).await, 0);
    run.open();

    for parent in parents {
        assert_eq!(rig.outcomes(parent).await, json!({"completed": 6}));
    }
    let matched = "SELECT count(*) FROM llm_requests l, get_status(l.agent_id) s, read_transcript(l.agent_id) t
                   WHERE t.index = 0 AND s.final_result ->> 'text' = 'Re: ' || t.content AND l.request_body::text LIKE '%' || t.content || '%'";
    assert_eq!(rig.alice.value(matched, &[]).await, 18);
    assert!(rig.provider.bills().iter().all(|bill| bill.is_discounted));
    rig.assert_billed_once().await;
}

#[tokio::test]
async fn an_agent_with_tools_takes_a_batch_for_each_step() {
    let rig = rig_with(|call| match call.last_tool_result() {
        None => Reply::tool("sql", json!({"query": "SELECT 6 * 7 AS answer"})).reasoning("I should look"),
        Some(result) => Reply::text(result),
    })
    .await;
    rig.alice.define("batched", json!({"batch_api": true, "tools": ["sql"]})).await;
    let mut agents = Vec::new();
    for api in Api::ALL {
        agents.push(rig.spawn_batched(api, "What is it?").await);
    }
    for agent in agents {
        assert!(rig.alice.completed(agent).await["text"].as_str().unwrap().contains("42"));
    }
    assert_eq!(rig.batch_sizes(), [1; 6]);
    rig.assert_billed_once().await;
}

#[tokio::test]
async fn a_message_that_comes_while_a_batch_is_out_follows_its_reply() {
    let rig = rig_with(|call| Reply::text(format!("Reply {}", call.step()))).await;
    let run = rig.provider.batches().hold(Point::Run);
    let agent = rig.spawn_batched(Api::Chat, "First").await;
    run.reached_by(1).await;
    rig.alice.rows("SELECT send_text($1, 'Second')", &[&agent]).await;
    rig.alice.until("SELECT status = 'waiting' FROM get_status($1)", &[&agent]).await;
    run.open();

    assert_eq!(rig.alice.completed(agent).await["text"], "Reply 1");
    let roles = rig.alice.column("SELECT role FROM read_transcript($1)", &[&agent]).await;
    assert_eq!(roles, json!(["user", "assistant", "user", "assistant"]));
    assert_eq!(rig.provider.calls().len(), 2);
    rig.assert_billed_once().await;
}

#[tokio::test]
async fn no_batch_mixes_owners_and_a_spawns_option_overrides_its_definition() {
    let rig = rig_with(echo).await;
    let (bob, chat) = (rig.db.owner("bob").await, model(Api::Chat));
    let of_alice = rig.spawn_batched(Api::Chat, "Alice's").await;
    let of_bob = bob.spawn(json!({"prompt": "Bob's", "model": chat, "options": {"batch_api": true}})).await;
    let direct =
        json!({"prompt": "Now", "definition": "batched", "model": chat, "options": {"batch_api": false}});

    assert_eq!(rig.alice.run(direct).await["status"], "completed");
    assert_eq!(rig.alice.completed(of_alice).await["text"], "Re: Alice's");
    assert_eq!(bob.completed(of_bob).await["text"], "Re: Bob's");
    assert_eq!(rig.batch_sizes(), [1, 1]);
    rig.assert_billed_once().await;
}

#[tokio::test]
async fn attachments_reach_the_model_in_a_batch() {
    let (rig, image) = (rig_with(echo).await, files::png(40, 30));
    let hex: String = image.iter().map(|byte| format!("{byte:02x}")).collect();
    let id = rig.alice.value("SELECT create_attachment(decode($1, 'hex'))", &[&hex]).await;
    let mut agents = Vec::new();
    for api in Api::ALL {
        let options = json!({"batch_api": true, "attachments": [id]});
        agents
            .push(rig.alice.spawn(json!({"prompt": "Look", "model": model(api), "options": options})).await);
    }
    for agent in agents {
        rig.alice.completed(agent).await;
    }
    assert!(rig.provider.calls().iter().all(|call| call.is_in_batch() && call.files() == [image.clone()]));
    rig.assert_billed_once().await;
}

#[tokio::test]
async fn a_loop_in_a_sandbox_gives_it_up_while_its_batch_is_out() {
    let rig = rig_with(|call| match (call.step(), call.last_tool_result()) {
        (0, _) => Reply::tool("exec", json!({"command": ["sh", "-c", "echo kept > file"]})),
        (1, _) => Reply::tool("exec", json!({"command": ["cat", "file"]})),
        (_, result) => Reply::text(result.unwrap_or_default()),
    })
    .await;
    rig.alice.define("batched", json!({"batch_api": true, "tools": ["exec"]})).await;
    let agent = rig.spawn_batched(Api::Chat, "Go").await;

    assert!(rig.alice.completed(agent).await["text"].as_str().unwrap().contains("kept"));
    assert_eq!(rig.alice.value("SELECT count(*) FROM agent_runs WHERE status = 'waiting'", &[]).await, 3);
    rig.assert_billed_once().await;
}

async fn assert_few_batches(rows: usize) {
    let rig = rig_with(echo).await;
    rig.fill_notes(Api::Responses, rows).await;
    rig.assert_notes_written_once().await;
    let direct = rig.provider.bills().iter().filter(|bill| !bill.is_discounted).count();
    assert_eq!((direct, rig.provider.bills().len()), (8, rows));
    let batches = rig.provider.batches().made();
    assert!(batches.len() < 10, "{:?}", rig.batch_sizes());
    assert!(batches.iter().flat_map(|batch| &batch.calls).all(|call| call.cap() == Some(1_024)));
    rig.assert_billed_once().await;
}

#[tokio::test]
async fn a_trigger_learns_its_cap_from_eight_direct_calls_and_batches_the_rest() {
    assert_few_batches(60).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn five_thousand_rows_go_in_few_batches() {
    assert_few_batches(5_000).await;
}

#[tokio::test]
async fn batch_api_is_refused_where_it_could_only_cost_the_full_price() {
    let rig = Rig::start(echo).await;
    let (chat, on) = (model(Api::Chat), json!({"batch_api": true}));
    let spawn = json!({"prompt": "Hi", "model": chat, "options": on});
    rig.alice.refused_spawn(spawn).await.is("22023").mentions("batch_discount");
    rig.alice.define("program", json!({"command": ["true"], "batch_api": true})).await;
    rig.alice.refused_spawn(json!({"prompt": "Hi", "definition": "program"})).await.mentions("built-in loop");
    rig.alice
        .refused_spawn(json!({"prompt": "Hi", "options": {"batch_api": "yes"}}))
        .await
        .mentions("batch_api");
    let schedule = "SELECT create_schedule('s', '0 0 * * *', 'basic', 'Hi', options => $1)";
    rig.alice
        .refused(schedule, &[&json!({"model": chat, "batch_api": true})])
        .await
        .mentions("batch_discount");
    rig.admin
        .refused("SELECT alter_model($1, '{\"batch_discount\": 2}')", &[&chat])
        .await
        .mentions("batch_discount");

    rig.admin
        .execute(r#"SELECT register_model('vectors', 'embeddings', 1, 0, '{"batch_discount": 0.5}')"#)
        .await;
    rig.alice
        .refused_spawn(json!({"prompt": "Hi", "model": "vectors", "options": on}))
        .await
        .mentions("Batch API");

    let shipped = "SELECT DISTINCT options -> 'batch_discount' FROM model_metadata WHERE source = 'shipped' AND api IN ('responses', 'messages')";
    assert_eq!(rig.alice.column(shipped, &[]).await, json!([0.5]));
    assert_eq!(rig.provider.calls().len(), 0);
}

#[tokio::test]
async fn flex_is_charged_at_the_batch_price_only_if_it_was_served_so() {
    let rig = rig_with(|call| match call.first_user_text().as_str() {
        "Busy" => {
            let choice = json!({"message": {"role": "assistant", "content": "Hi"}, "finish_reason": "stop"});
            let usage = json!({"prompt_tokens": 1_000, "completion_tokens": 100});
            Reply::raw(
                200,
                "application/json",
                json!({"choices": [choice], "usage": usage, "service_tier": "default"}).to_string(),
            )
        }
        _ => Reply::text("Hi").usage(1_000, 100),
    })
    .await;
    rig.register("plain", Api::Chat, Rates::standard(), json!({})).await;
    rig.alice.define("flex", json!({"model_params": {"service_tier": "flex"}})).await;
    for (model, prompt, cost) in [
        (model(Api::Chat), "Hi", "0.001"),
        (model(Api::Responses), "Hi", "0.001"),
        (model(Api::Chat), "Busy", "0.002"),
        ("plain".into(), "Hi", "0.002"),
    ] {
        let agent = rig.alice.spawn(json!({"prompt": prompt, "definition": "flex", "model": model})).await;
        rig.alice.completed(agent).await;
        assert_eq!(rig.costs(agent, "own_cost_usd").await, usd(cost), "{model} {prompt}");
    }
    assert!(rig.provider.calls().iter().all(|call| call.body["service_tier"] == "flex"));
}
