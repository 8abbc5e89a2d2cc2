//! Puts the scripted provider behind the default model.

use pg_agents_tests::provider::{API_KEY, Provider};
use pg_agents_tests::{Postgres, Worker, WorkerOptions};

/// Registers `scripted` as the default model, at 1 USD a million tokens in and 2 out.
pub async fn register_model(db: &Postgres, api: &str) {
    let register = r#"SELECT register_model('scripted', $1, 1, 2, '{"default": true}')"#;
    db.admin().await.rows(register, &[&api]).await;
}

/// A worker whose default model is `provider`, spoken to over `api`.
pub async fn worker(db: &Postgres, provider: &Provider, api: &str) -> WorkerOptions {
    register_model(db, api).await;
    Worker::on(db).openai(&provider.url(), API_KEY)
}
