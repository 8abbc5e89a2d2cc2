//! The scripted model that users test their own agents with.

use pg_agents_tests::docker::TEST_IMAGE;
use pg_agents_tests::manual::blocks;
use pg_agents_tests::{Postgres, Worker, http};
use serde_json::json;

use super::program::{Cli, each, has};
use crate::examples::Reader;

const SCRIPT: &str = "SELECT script_model('m', $1)";

#[tokio::test]
async fn the_page_on_testing_runs_with_no_provider_and_its_checks_can_fail() {
    let db = Postgres::start().await;
    let reader = Reader::new(&db, Worker::on(&db).without_docker().start().await);
    let guide = blocks("docs/testing.md", "sql");

    has(&reader.psql(&guide).await, &[r#"completed | {"topic": "billing"}"#]);

    let cli = Cli::of(&db, "postgres");
    cli.write("script.yaml", blocks("docs/testing.md", "yaml"));
    for change in ["changed", "unchanged"] {
        assert_eq!(each(&cli.json(&["apply", "script.yaml"]).await, "change"), json!([change]));
    }
    assert_eq!(cli.text(&["run", "-d", "basic", "Hi"]).await, "Hello\n");

    let policy_test = &guide[guide.find("SELECT script_model('fake', '[\n    {\"step\"").unwrap()..];
    cli.write(
        "open.sql",
        format!("SELECT erase_user('ann'); ALTER POLICY own ON orders USING (true);\n{policy_test}"),
    );
    let psql = cli.launch("psql", &["-X", "-v", "ON_ERROR_STOP=1", "-f", "open.sql"], &[]);
    psql.finish().await.exited(3).says(&["assertion failed"]);
}

#[tokio::test]
async fn a_definition_with_batch_api_is_answered_at_once() {
    let db = Postgres::start().await;
    let _worker = Worker::on(&db).without_docker().start().await;
    db.admin().await.rows(SCRIPT, &[&json!([{"text": "Hello"}])]).await;
    let alice = db.owner("alice").await;
    alice.define("overnight", json!({"model": "m", "batch_api": true})).await;

    let agent = alice.spawn(json!({"prompt": "Hi", "definition": "overnight"})).await;

    assert_eq!(alice.completed(agent).await["text"], "Hello");
}

#[tokio::test]
async fn on_each_api_it_calls_tools_fails_and_is_billed_at_the_models_own_prices() {
    let db = Postgres::start().await;
    let _worker = Worker::on(&db).without_docker().env("HTTP_PROXY", "http://127.0.0.1:1").start().await;
    let (admin, alice) = (db.admin().await, db.owner("alice").await);
    alice.define("napper", json!({"instructions": "You nap", "tools": ["sleep"]})).await;
    let replies = json!([
        {"when": "You nap", "error": "Instructions are no task"},
        {"when": "Flaky", "error": "Overloaded", "status": 500, "times": 1},
        {"when": "Broken", "error": "No such thing"},
        {"when": "Count", "result": {"n": 25000000000000000001u128}},
        {"context": "You nap", "step": 1, "text": "First a nap", "calls": [{"tool": "sleep", "arguments": {"seconds": 0}}]},
        {"context": "You nap", "step": 2, "result": "Rested"},
        {"when": "Flaky", "text": "At last", "output_tokens": 100.0},
    ]);

    for api in ["chat", "responses", "messages"] {
        admin.rows(r#"SELECT register_model('m', $1, 0, 30, '{"default": true}')"#, &[&api]).await;
        admin.rows(SCRIPT, &[&replies]).await;
        let run = async |prompt: &str| alice.run(json!({"prompt": prompt})).await;

        let napped = alice.run(json!({"definition": "napper", "prompt": "Go"})).await;
        assert_eq!(napped["final_result"], json!({"text": "Rested"}), "{api}: {napped}");
        let schema = json!({"type": "object", "properties": {"n": {"type": "integer"}}});
        let counted = alice.run(json!({"prompt": "Count", "output_schema": schema})).await;
        assert_eq!(counted["final_result"].to_string(), r#"{"n":25000000000000000001}"#, "{api}: {counted}");
        let flaky = run("Flaky").await;
        assert_eq!(flaky["final_result"], json!({"text": "At last"}), "{api}: {flaky}");
        let billed =
            "SELECT (status_code, cost_usd)::text FROM llm_requests WHERE agent_id = $1 ORDER BY created_at";
        assert_eq!(alice.column(billed, &[&flaky["agent_id"]]).await, json!(["(500,0)", "(200,0.003)"]));
        for (prompt, words) in [("Broken", "No such thing"), ("Unforeseen", "fits step 1")] {
            has(&run(prompt).await.to_string(), &["model_error", words]);
        }
    }

    let provider = "SELECT provider FROM model_metadata WHERE model = 'm'";
    admin.execute("SELECT register_model('m', 'chat', 1, 1)").await;
    assert_eq!(
        alice.value(provider, &[]).await,
        "scripted",
        "a deploy does not bring the real provider back"
    );
    admin.execute("SELECT script_model('m', NULL)").await;
    assert_eq!(alice.value(provider, &[]).await, "openai");
}

#[tokio::test]
async fn stock_sdks_read_its_streams_and_nobody_reaches_it_past_the_gateway() {
    let db = Postgres::start().await;
    let worker = Worker::on(&db).start().await;
    let (admin, alice) = (db.admin().await, db.owner("alice").await);
    let replies = json!([{"text": "Looking", "calls": [{"tool": "find", "arguments": {"id": 7}}]}]);
    let apis = ["chat", "responses", "messages"];
    for api in apis {
        admin.rows("SELECT register_model($1, $1, 1, 1), script_model($1, $2)", &[&api, &replies]).await;
    }
    let command = ["python3", "-c", include_str!("../../programs/scripted_streams.py")];
    alice
        .define(
            "reader",
            json!({"image": TEST_IMAGE, "command": command, "model": "chat", "extra_models": apis}),
        )
        .await;

    let result = alice.completed(alice.spawn(json!({"definition": "reader", "prompt": "Read"})).await).await;

    assert_eq!(result["text"], format!("Got {}", json!(vec![json!(["Looking", "find", {"id": 7}]); 3])));
    assert_eq!(alice.value("SELECT count(*) FROM llm_requests WHERE NOT estimated", &[]).await, 3);
    let direct = http().post(worker.url("/scripted/v1/chat/completions")).bearer_auth("guess");
    assert_eq!(direct.body(r#"{"model": "chat"}"#).send().await.unwrap().status(), 401);
}

#[tokio::test]
async fn a_mistake_in_a_script_is_refused_with_its_place() {
    let db = Postgres::start().await;
    let admin = db.admin().await;
    for (replies, words) in [
        (json!({"text": "Hi"}), "array"),
        (json!([{"txet": "Hi"}]), "Did you mean \"text\"?"),
        (json!([{"text": "Hi"}, {"when": "Hi"}]), "at /1"),
        (json!([{"text": "Hi", "error": "No"}]), "either an answer or an error"),
        (json!([{"text": "Hi", "status": 500}]), "either an answer or an error"),
        (json!([{"error": "No", "status": 200}]), "/0/status"),
        (json!([{"calls": [{"name": "sql"}]}]), "/0/calls/0"),
    ] {
        admin.refused(SCRIPT, &[&replies]).await.is("22023").mentions(words);
    }
    admin.refused("SELECT script_model('m', NULL)", &[]).await.mentions("unknown model");
}
