//! The shipped models and prices, their refresh, and the default model.

use std::process::Output;

use pg_agents_tests::provider::{API_KEY, Api, Provider, Reply};
use pg_agents_tests::{DATABASE, Postgres, Session, Worker};
use serde_json::{Value, json};

/// Runs `pg-agents prices refresh` as `role`, on a table in the genai-prices format.
async fn refresh(db: &Postgres, role: &str, table: &str) -> Output {
    let file = tempfile::NamedTempFile::new().expect("a file");
    std::fs::write(&file, table).expect("a table");
    db.superuser().await.execute(&format!("ALTER ROLE {role} PASSWORD 'secret'")).await;
    let url = format!("postgres://{role}:secret@127.0.0.1:{}/{DATABASE}", db.port());
    let mut command = Worker::program();
    command.args(["prices", "refresh", "--from"]).arg(file.path()).env("DATABASE_URL", url);
    command.output().expect("it runs")
}

fn table(models: &[&str], input: f64) -> String {
    let prices = json!({"input_mtok": input, "output_mtok": 9});
    let models = models.iter().map(|id| json!({"id": id, "context_window": 400_000, "prices": prices}));
    json!([{"id": "openai", "models": models.collect::<Vec<_>>()}]).to_string()
}

async fn input_price(session: &Session, model: &str) -> Value {
    session.value("SELECT input_usd_per_mtok FROM model_metadata WHERE model = $1", &[&model]).await
}

#[tokio::test]
async fn with_only_a_key_an_agent_runs_on_a_shipped_model_at_its_shipped_price() {
    for (api, family) in [(Api::Responses, "gpt-"), (Api::Messages, "claude-")] {
        let provider = Provider::start(|_| Reply::text("Hello").usage(100, 1_000)).await;
        let db = Postgres::start().await;
        let worker = match api {
            Api::Messages => Worker::on(&db).anthropic(&provider.origin(), API_KEY),
            _ => Worker::on(&db).openai(&provider.url(), API_KEY),
        };
        let _worker = worker.start().await;
        let alice = db.owner("alice").await;

        let agent = alice.spawn(json!({"prompt": "Hi"})).await;
        assert_eq!(alice.completed(agent).await, json!({"text": "Hello"}));
        let call = &provider.calls()[0];
        assert!(call.api == api && call.model().starts_with(family), "{call:?}");
        let priced = "SELECT r.cost_usd > 0 AND r.cost_usd * 1e6 = 100 * input_usd + 1000 * output_usd
                      FROM llm_requests r, LATERAL (SELECT m.input_usd_per_mtok, m.output_usd_per_mtok
                          FROM model_metadata m WHERE m.model = r.model) AS m (input_usd, output_usd)";
        assert_eq!(alice.value(priced, &[]).await, true);
    }
}

#[tokio::test]
async fn a_worker_leaves_alone_a_default_model_that_is_already_set() {
    let provider = Provider::start(|call| Reply::text(call.model())).await;
    let db = Postgres::start().await;
    db.admin().await.execute(r#"SELECT register_model('ours', 'chat', 1, 2, '{"default": true}')"#).await;
    let _worker = Worker::on(&db).openai(&provider.url(), API_KEY).start().await;

    let result = db.owner("alice").await.run(json!({"prompt": "Who are you?"})).await;
    assert_eq!(result["final_result"], json!({"text": "ours"}));
}

#[tokio::test]
async fn a_refresh_adds_and_reprices_models_but_never_one_that_a_user_registered() {
    let db = Postgres::start().await;
    let admin = db.admin().await;
    admin.execute("SELECT register_model('gpt-6-luna', 'responses', 0.07, 0.4)").await;

    let output = refresh(&db, "admin", &table(&["gpt-6-luna", "gpt-6-sol", "gpt-99"], 1.0375)).await;
    assert!(output.status.success(), "{output:?}");
    assert_eq!(input_price(&admin, "gpt-6-sol").await, 1.0375);
    assert_eq!(input_price(&admin, "gpt-99").await, 1.0375);
    assert_eq!(input_price(&admin, "gpt-6-luna").await, 0.07);

    admin.execute("SELECT register_model('gpt-99', 'responses', 0.5, 4)").await;
    assert!(refresh(&db, "admin", &table(&["gpt-6-sol", "gpt-99"], 3.0)).await.status.success());
    assert_eq!(input_price(&admin, "gpt-6-sol").await, 3);
    assert_eq!(input_price(&admin, "gpt-99").await, 0.5);
}

#[tokio::test]
async fn a_refresh_by_no_admin_or_from_a_bad_table_says_why_and_changes_nothing() {
    let db = Postgres::start().await;
    let (admin, _alice) = (db.admin().await, db.owner("alice").await);
    let before = input_price(&admin, "gpt-6-sol").await;

    let attempts = [
        ("alice", table(&["gpt-6-sol"], 0.0), "agents_admin"),
        ("admin", "<html>".to_owned(), "not a genai-prices table"),
        ("admin", "[]".to_owned(), "no current"),
        ("admin", table(&["gpt-6-sol"], -1.0), "input_usd_per_mtok is -1"),
    ];
    for (role, table, words) in attempts {
        let output = refresh(&db, role, &table).await;
        assert!(
            !output.status.success() && String::from_utf8_lossy(&output.stderr).contains(words),
            "{output:?}"
        );
    }
    assert_eq!(input_price(&admin, "gpt-6-sol").await, before);
}

#[tokio::test]
async fn a_refresh_can_fetch_its_table_by_url() {
    let body = table(&["gpt-99"], 0.25);
    let router = axum::Router::new().route("/data.json", axum::routing::get(async move || body));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.expect("a free port");
    let url = format!("http://{}/data.json", listener.local_addr().expect("its address"));
    tokio::spawn(axum::serve(listener, router).into_future());

    let mut command = tokio::process::Command::from(Worker::program());
    let output =
        command.args(["prices", "refresh", "--print-sql", "--from", &url]).output().await.expect("it runs");
    let script = String::from_utf8_lossy(&output.stdout);
    assert!(
        script.contains(r#"{"model":"gpt-99","api":"responses","input_usd_per_mtok":0.25,"#),
        "{output:?}"
    );
    assert!(script.contains("MIT License"), "{script}");
}
