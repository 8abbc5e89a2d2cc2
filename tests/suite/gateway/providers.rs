//! Providers from the config file, and the caps that make calls queue instead of failing.

use futures_util::future::join_all;
use pg_agents_tests::provider::{API_KEY, Api, Gate, Options, Provider, Reply};
use pg_agents_tests::{Postgres, Worker};
use serde_json::json;

use super::caller::Caller;
use super::rig::{Rates, Rig, model};

#[tokio::test]
async fn each_model_goes_to_the_provider_that_it_names() {
    let mut rig = Rig::start(|_| Reply::text("From the environment")).await;
    let keyless = Options { api_key: None, ..Options::default() };
    let ollama = Provider::start_with(keyless, |_| Reply::text("From ollama")).await;
    let router = Provider::start(|_| Reply::text("From router")).await;
    let config = format!(
        "[providers.ollama]\nbase_url = '{}'\n[providers.router]\nbase_url = '{}'\napi_key_env = 'ROUTER_KEY'",
        ollama.origin(),
        router.url()
    );
    rig.worker = rig.another_worker().config(&config).env("ROUTER_KEY", API_KEY).start().await;

    for name in ["ollama", "router"] {
        rig.register(name, Api::Chat, Rates::standard(), json!({"provider": name})).await;
        let caller = rig.caller(Api::Chat, json!({"model": name})).await;
        assert_eq!(caller.ask("Hi").await.text(), format!("From {name}"));
    }
    assert_eq!(rig.caller(Api::Chat, json!({})).await.ask("Hi").await.text(), "From the environment");
    assert_eq!(ollama.calls()[0].header("authorization"), None);
}

#[tokio::test]
async fn a_model_whose_provider_is_not_set_up_fails_with_that_name() {
    let rig = Rig::start(|_| Reply::text("Hello")).await;
    rig.register("stray", Api::Chat, Rates::standard(), json!({"provider": "vllm"})).await;

    let result = rig.run_impatient("stray").await;
    assert_eq!(result["error_code"], "model_error");
    assert!(result["error"].as_str().expect("an error").contains("vllm"), "{result}");
    assert_eq!(rig.provider.calls().len(), 0);
}

#[tokio::test]
async fn a_worker_refuses_a_provider_that_is_set_up_wrongly() {
    let db = Postgres::start().await;
    let url = "base_url = 'http://127.0.0.1:9'";
    let mistakes = [
        (format!("{url}\nmax_inflight = 4"), "max_inflight"),
        (format!("{url}\nmax_in_flight = 0"), "max_in_flight"),
        (format!("{url}\napi_key_env = 'NEVER_SET'"), "NEVER_SET"),
        ("base_url = 'not a url'".to_owned(), "base_url"),
    ];
    for (settings, name) in mistakes {
        let log = Worker::on(&db).config(&format!("[providers.local]\n{settings}")).refused().await;
        assert!(log.contains(name), "{log}");
    }
}

#[tokio::test]
async fn a_key_that_is_given_as_a_variables_name_stays_out_of_the_log() {
    let db = Postgres::start().await;
    for (table, setting) in [
        ("[providers.local]\nbase_url = 'http://127.0.0.1:9'", "api_key_env"),
        ("[secrets.token]\nexpose = true\nowners = ['alice']", "value_env"),
    ] {
        let log = Worker::on(&db).config(&format!("{table}\n{setting} = 'sk-pasted-here'")).refused().await;
        assert!(log.contains(&format!("{setting} names")) && !log.contains("sk-pasted-here"), "{log}");
    }
}

/// Spawns `count` agents at once on a provider that takes `at_once` calls, and waits for them all.
async fn queue_for_a_small_provider(count: usize, at_once: usize) {
    let gate = Gate::new();
    let reply = Reply::text("Done").held_by(&gate);
    let rig = Rig::configured(&format!("max_in_flight = {at_once}"), move |_| reply.clone()).await;
    let batch = rig.alice.spawn(json!({"budget_usd": 40})).await;
    let spawn =
        "SELECT count(spawn_agent('Row ' || n, model => $1, parent_id => $2)) FROM generate_series(1, $3) n";
    rig.alice.rows(spawn, &[&model(Api::Chat), &batch, &count]).await;

    gate.reached_by(at_once).await;
    rig.alice.until("SELECT count(*) > $1 FROM agent_runs", &[&at_once]).await;
    gate.open();
    for reached in (0..=count).step_by(100) {
        gate.reached_by(reached).await;
    }
    rig.alice.result(batch).await;
    let completed = "SELECT count(*) FROM agents WHERE parent_id = $1 AND status = 'completed'";
    assert_eq!(rig.alice.value(completed, &[&batch]).await, count);
    assert_eq!((rig.provider.calls().len(), rig.provider.peak_in_flight()), (count, at_once));
    rig.assert_ledger_matches_provider().await;
}

#[tokio::test]
async fn spawns_past_a_providers_cap_queue_and_all_complete() {
    queue_for_a_small_provider(100, 2).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn ten_thousand_spawns_queue_and_all_complete() {
    queue_for_a_small_provider(10_000, 4).await;
}

#[tokio::test]
async fn time_spent_queued_for_a_model_does_not_count_against_a_run() {
    let gate = Gate::new();
    let held = Reply::text("At last").held_by(&gate);
    let rig = Rig::configured("max_in_flight = 1", move |_| held.clone()).await;
    let hog = rig.caller(Api::Chat, json!({})).await;
    let _call = hog.begin(hog.capped("Take your time", 100));
    gate.reached_by(1).await;

    let queued =
        rig.alice.spawn(json!({"prompt": "Hi", "model": model(Api::Chat), "timeout_seconds": 4})).await;
    let overdue = "SELECT clock_timestamp() - started_at > '6 s' FROM agent_runs WHERE agent_id = $1";
    rig.alice.until(overdue, &[&queued]).await;
    gate.open();
    assert_eq!(rig.alice.completed(queued).await, json!({"text": "At last"}));
}

#[tokio::test]
async fn one_run_has_only_so_many_calls_in_flight_and_holds_up_no_other() {
    let gate = Gate::new();
    let held = Reply::text("At last").held_by(&gate);
    let rig =
        Rig::start(move |call| if call.api == Api::Chat { held.clone() } else { Reply::text("Now") }).await;
    let worker = rig.another_worker().flag("--max-calls-per-run", 3).start().await;
    let eager = Caller { origin: worker.url(""), ..rig.caller(Api::Chat, json!({})).await };

    let calls: Vec<_> = (0..10).map(|_| eager.begin(eager.capped("Hi", 100))).collect();
    gate.reached_by(3).await;
    let other = Caller { origin: worker.url(""), ..rig.caller(Api::Messages, json!({})).await };
    assert_eq!(other.ask("Hi").await.text(), "Now");
    assert_eq!(rig.provider.in_flight(), 3);

    gate.open();
    for answer in join_all(calls).await {
        assert_eq!(answer.expect("an answer").text(), "At last");
    }
}
