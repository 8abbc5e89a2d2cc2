//! What the ledger says of each call: its exact cost, and its request and response whole.

use pg_agents_tests::provider::{Api, Reply, Usage, in_order};
use serde_json::{Value, json};
use uuid::Uuid;

use super::rig::{Rates, Rig, model, usd};

const COST: &str = "SELECT cost_usd FROM llm_requests WHERE agent_id = $1";

#[tokio::test]
async fn anthropics_three_input_counts_are_added_and_each_is_priced_exactly() {
    let usage = Usage { input: 12_307, cache_write: 12_304, cache_read: 0, output: 550 };
    let rig = Rig::start(move |_| Reply::text("Hello").full_usage(usage)).await;
    let rates =
        Rates { input: usd("3"), cache_read: usd("0.3"), cache_write: usd("3.75"), output: usd("15") };
    rig.register("sonnet", Api::Messages, rates, json!({})).await;

    for stream in [false, true] {
        let caller = rig.caller(Api::Messages, json!({"model": "sonnet"})).await;
        caller.send(caller.request(&"x".repeat(50_000), json!({"stream": stream}))).await.ok();
        let entry = rig.entry(caller.agent).await;
        let counts = ["input_tokens", "cached_input_tokens", "cache_write_tokens", "output_tokens"];
        assert_eq!(counts.map(|count| entry[count].clone()), [12_307, 0, 12_304, 550]);
        assert_eq!(rig.amount(COST, &[&caller.agent]).await, usd("0.054399"));
    }
}

#[tokio::test]
async fn the_ledger_adds_up_to_what_was_served_with_cache_reads_and_writes() {
    let rig = Rig::start(|_| Reply::text("Noted, with thanks")).await;
    for api in Api::ALL {
        let caller = rig.caller(api, json!({})).await;
        let mut request = caller.capped(&"A long brief. ".repeat(600), 100);
        if api == Api::Messages {
            request["cache_control"] = json!({"type": "ephemeral"});
        }
        let reply = caller.send(&request).await.ok().json();
        caller.follow_up(&mut request, &reply, json!({"role": "user", "content": "And then?"}));
        request["stream"] = json!(true);
        caller.send(request).await.ok();

        let rows = rig.ledger(caller.agent).await;
        assert!(rows[0]["cache_write_tokens"].as_u64() > Some(2_000), "{api:?}");
        assert_eq!(rows[1]["cached_input_tokens"], rows[0]["cache_write_tokens"]);
    }
    rig.assert_ledger_matches_provider().await;
}

#[tokio::test]
async fn past_its_threshold_a_tier_reprices_the_whole_request() {
    let usage = |input| Usage { input, cache_read: 600, cache_write: 200, output: 100 };
    let rig =
        Rig::start(in_order([1_000, 1_001].map(|input| Reply::text("Hello").full_usage(usage(input))))).await;
    let tier = json!({
        "above_input_tokens": 1_000, "input_usd_per_mtok": 2, "output_usd_per_mtok": 15,
        "cached_input_usd_per_mtok": 0.2, "cache_write_usd_per_mtok": 2.5,
    });
    rig.register("tiered", Api::Responses, Rates::standard(), json!({"tiers": [tier]})).await;

    for expected in ["0.00151", "0.002522"] {
        let caller = rig.caller(Api::Responses, json!({"model": "tiered"})).await;
        caller.ask(&"x".repeat(4_000)).await.ok();
        rig.settled().await;
        assert_eq!(rig.amount(COST, &[&caller.agent]).await, usd(expected));
    }
}

#[tokio::test]
async fn a_new_price_holds_for_new_calls_and_changes_no_old_row() {
    let rig = Rig::start(|_| Reply::text("Hello").usage(10, 100)).await;
    let before = rig.caller(Api::Chat, json!({})).await;
    before.ask("Hi").await.ok();
    let old_row = rig.entry(before.agent).await;

    rig.register(&model(Api::Chat), Api::Chat, Rates { output: usd("20"), ..Rates::standard() }, json!({}))
        .await;
    before.ask("Hi").await.ok();

    let rows = rig.ledger(before.agent).await;
    assert_eq!(rows[0], old_row);
    assert_eq!([&rows[0]["cost_usd"], &rows[1]["cost_usd"]], [0.00101, 0.00201]);
    assert_eq!(rig.amount("SELECT sum(cost_usd) FROM llm_request_costs", &[]).await, usd("0.00302"));
}

#[tokio::test]
async fn costs_can_be_read_by_call_and_by_run() {
    let rig = Rig::start(|_| Reply::text("Hello").usage(10, 100)).await;
    let (busy, quiet) = (rig.caller(Api::Chat, json!({})).await, rig.caller(Api::Messages, json!({})).await);
    for caller in [&busy, &busy, &quiet] {
        caller.ask("Hi").await.ok();
    }
    rig.settled().await;

    let by_call = rig.alice.column("SELECT cost_usd FROM llm_request_costs", &[]).await;
    assert_eq!(by_call, json!([0.00101, 0.00101, 0.00101]));
    let by_run =
        "SELECT r.agent_id, c.cost_usd FROM llm_run_costs c JOIN agent_runs r ON r.id = c.agent_run_id
                  ORDER BY c.cost_usd";
    assert_eq!(
        rig.alice.rows(by_run, &[]).await,
        [
            json!({"agent_id": quiet.agent, "cost_usd": 0.00101}),
            json!({"agent_id": busy.agent, "cost_usd": 0.00202})
        ]
    );
}

#[tokio::test]
async fn each_request_and_response_reads_back_whole() {
    let rig = Rig::start(|call| match call.step() {
        0 => Reply::text("Let me look").and_tool("weather", json!({"city": "Oslo"})),
        _ => Reply::text("It rains"),
    })
    .await;
    for api in Api::ALL {
        let caller = rig.caller(api, json!({})).await;
        let mut request =
            caller.request("The weather?", json!({"tools": [caller.tool("weather")], "top_p": 0.5}));
        let first = caller.send(&request).await.ok().json();
        caller.follow_up(&mut request, &first, caller.tool_result(&first, "Rain"));
        let second = caller.send(&request).await.ok().json();
        // A program may go back and change what it said.
        request[caller.conversation()][0]["content"] = json!("The weather in Oslo?");
        let third = caller.send(&request).await.ok().json();

        let sent = rig.provider.calls().into_iter().filter(|call| call.api == api);
        let rows = rig.ledger(caller.agent).await;
        assert_eq!(rows.len(), 3);
        for ((row, call), response) in rows.iter().zip(sent).zip([first, second, third]) {
            assert_eq!((&row["request_body"], &row["response_body"]), (&call.body, &response));
            assert_eq!((&row["status_code"], &row["model"]), (&json!(200), &json!(model(api))));
            assert!(row["latency_ms"].is_number() && row["agent_run_id"].is_string(), "{row}");
        }
    }
}

#[tokio::test]
async fn a_stream_reads_back_as_the_response_that_it_adds_up_to() {
    let reply =
        Reply::text("Let me look").and_tool("weather", json!({"city": "New York"})).reasoning("I wonder");
    let rig = Rig::start(move |_| reply.clone()).await;
    for api in Api::ALL {
        let caller = rig.caller(api, json!({})).await;
        caller.send(caller.request("The weather?", json!({"stream": true}))).await.ok();

        let stored = &rig.entry(caller.agent).await["response_body"];
        let arguments = json!({"city": "New York"});
        let expected = match api {
            Api::Responses => vec![
                ("/output/0/summary/0/text", json!("I wonder")),
                ("/output/1/content/0/text", json!("Let me look")),
                ("/output/2/arguments", json!(arguments.to_string())),
            ],
            Api::Chat => vec![
                ("/choices/0/message/content", json!("Let me look")),
                ("/choices/0/message/tool_calls/0/function/arguments", json!(arguments.to_string())),
                ("/choices/0/finish_reason", json!("tool_calls")),
            ],
            Api::Messages => vec![
                ("/content/0/thinking", json!("I wonder")),
                ("/content/1/text", json!("Let me look")),
                ("/content/2/input", arguments),
                ("/stop_reason", json!("tool_use")),
            ],
        };
        for (pointer, value) in expected {
            assert_eq!(stored.pointer(pointer), Some(&value), "{pointer} in {stored}");
        }
        assert!(stored["usage"].is_object(), "{stored}");
    }
}

#[tokio::test]
async fn a_custom_programs_transcript_comes_from_its_calls() {
    let rig = Rig::start(|call| match call.step() {
        0 => Reply::tool("weather", json!({"city": "Oslo"})),
        _ => Reply::text("It rains"),
    })
    .await;
    for api in Api::ALL {
        let caller = rig.caller(api, json!({})).await;
        let mut request = caller.request("The weather?", json!({"tools": [caller.tool("weather")]}));
        let reply = caller.send(&request).await.ok().json();
        caller.follow_up(&mut request, &reply, caller.tool_result(&reply, "Rain"));
        request["stream"] = json!(true);
        caller.send(request).await.ok();
        rig.settled().await;

        let turns = rig.alice.rows("SELECT * FROM read_transcript($1)", &[&caller.agent]).await;
        let roles: Vec<&Value> = turns.iter().map(|turn| &turn["role"]).collect();
        assert_eq!(roles, ["user", "assistant", "tool", "assistant"], "{api:?}");
        assert_eq!(
            [0, 2, 3].map(|index| turns[index]["content"].clone()),
            ["The weather?", "Rain", "It rains"]
        );
        let call = &turns[1]["tool_calls"][0];
        assert_eq!((&call["name"], &call["id"]), (&json!("weather"), &turns[2]["tool_call_id"]));
    }
}

#[tokio::test]
async fn a_custom_programs_conversation_is_stored_once_and_not_once_a_call() {
    // Random text, so that compression hides nothing.
    let noise =
        |bytes: usize| (0..bytes / 32).map(|_| Uuid::new_v4().simple().to_string()).collect::<String>();
    let rig = Rig::start(move |_| Reply::text(noise(2_048))).await;
    let superuser = rig.db.superuser().await;
    let size = "SELECT sum(pg_total_relation_size(oid))::bigint FROM pg_class
                WHERE relkind = 'r' AND relnamespace::regnamespace::text LIKE 'agents%'";

    for api in Api::ALL {
        let caller = rig.caller(api, json!({"budget_usd": 10})).await;
        let before = superuser.value(size, &[]).await.as_i64().expect("a size");
        let mut request = caller.capped(&noise(2_048), 1_000);
        let system = if api == Api::Responses { "instructions" } else { "system" };
        match api {
            Api::Chat => request["messages"][0] = json!({"role": "system", "content": noise(32_768)}),
            _ => request[system] = json!(noise(32_768)),
        }
        for _ in 0..50 {
            let reply = caller.send(&request).await.ok().json();
            caller.follow_up(&mut request, &reply, json!({"role": "user", "content": noise(2_048)}));
        }
        rig.settled().await;

        // The conversation is 0.24 MB. Its requests are 6.6 MB, of which the system prompt is 1.6.
        let grown = superuser.value(size, &[]).await.as_i64().expect("a size") - before;
        assert!(grown < 1_200_000, "{api:?} took {grown} bytes");
        let last =
            "SELECT request_body FROM llm_requests WHERE agent_id = $1 ORDER BY created_at DESC LIMIT 1";
        let sent = rig.provider.calls().pop().expect("a call").body;
        assert!(rig.alice.value(last, &[&caller.agent]).await == sent, "the last request does not read back");
    }
}
