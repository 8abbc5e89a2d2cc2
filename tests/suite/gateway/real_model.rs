//! The real llama.cpp behind the gateway. These download a small model once, so `make test-full` runs them.

use pg_agents_tests::provider::Api;
use pg_agents_tests::{Llama, Postgres, Session, Worker};
use rust_decimal::Decimal;
use serde_json::{Value, json};

use super::caller::{Answer, Caller, merged};
use super::rig::model;

async fn worker_on(db: &Postgres, llama: &Llama) -> Worker {
    let admin = db.admin().await;
    let options = json!({"provider": "llama", "tool_style": "json", "max_output_tokens": 200});
    for api in Api::ALL {
        admin.rows("SELECT register_model($1, $2, 1, 10, $3)", &[&model(api), &api.name(), &options]).await;
    }
    Worker::on(db).config(&format!("[providers.llama]\nbase_url = '{}'", llama.url())).start().await
}

async fn caller(owner: &Session, worker: &Worker, api: Api) -> Caller {
    owner.define("program", json!({"sandbox": "external"})).await;
    let agent = owner.spawn(json!({"definition": "program", "prompt": "Ask", "model": model(api)})).await;
    let run = owner.row("CALL start_external_run($1)", &[&agent]).await;
    let key = run["password"].as_str().expect("a key");
    Caller { agent, ..Caller::new(worker.url(""), api, &model(api), key) }
}

/// The input and output tokens that llama.cpp reported in an answer.
fn reported_usage(answer: &Answer, streamed: bool) -> [u64; 2] {
    let parts = if streamed { answer.events() } else { vec![answer.json()] };
    let usage = parts
        .iter()
        .flat_map(|part| [&part["usage"], &part["response"]["usage"], &part["message"]["usage"]])
        .filter(|usage| usage.is_object())
        .fold(json!({}), |all, usage| merged(all, usage.clone()));
    let sum = |keys: &[&str]| keys.iter().filter_map(|key| usage[key].as_u64()).sum();
    [
        sum(&["prompt_tokens", "input_tokens", "cache_read_input_tokens"]),
        sum(&["completion_tokens", "output_tokens"]),
    ]
}

#[tokio::test]
#[ignore = "runs a real model"]
async fn llama_cpp_answers_on_all_three_apis_plain_and_streamed_and_the_ledger_has_its_usage() {
    let (llama, db) = (Llama::start(&[]).await, Postgres::start().await);
    let worker = worker_on(&db, &llama).await;
    let alice = db.owner("alice").await;

    for (api, stream) in Api::ALL.into_iter().flat_map(|api| [(api, false), (api, true)]) {
        let caller = caller(&alice, &worker, api).await;
        let mut fields = json!({"stream": stream, "temperature": 0});
        if stream && api == Api::Chat {
            fields["stream_options"] = json!({"include_usage": true});
        }
        let answer = caller.send(merged(caller.capped("What is the capital of France?", 24), fields)).await;
        assert!(answer.text().contains("Paris"), "{answer:?}");

        let [input, output] = reported_usage(&answer, stream);
        assert!(input > 10 && (1..=24).contains(&output), "{answer:?}");
        alice.until("SELECT reserved_usd = 0 FROM agent_costs WHERE agent_id = $1", &[&caller.agent]).await;
        let ledger = "SELECT input_tokens, output_tokens, estimated, cost_usd = $2 AS priced
                      FROM llm_requests WHERE agent_id = $1";
        let cost = Decimal::from(input + 10 * output) / Decimal::from(1_000_000);
        assert_eq!(
            alice.rows(ledger, &[&caller.agent, &cost]).await,
            [json!({"input_tokens": input, "output_tokens": output, "estimated": false, "priced": true})],
            "{api:?}, streamed: {stream}"
        );
    }
}

#[tokio::test]
#[ignore = "runs a real model"]
async fn a_model_with_no_tool_calling_gives_a_result_that_fits_the_schema() {
    let (llama, db) = (Llama::start(&["--temp", "0"]).await, Postgres::start().await);
    let _worker = worker_on(&db, &llama).await;
    let alice = db.owner("alice").await;
    let moods = [Value::from("happy"), Value::from("sad")];
    let schema = json!({"type": "object", "required": ["mood"], "properties": {"mood": {"enum": moods}}});

    let prompt = "What is the mood of this? I won the lottery!";
    let result =
        alice.run(json!({"prompt": prompt, "model": model(Api::Chat), "output_schema": schema})).await;
    assert!(moods.contains(&result["final_result"]["mood"]), "{result}");
}
