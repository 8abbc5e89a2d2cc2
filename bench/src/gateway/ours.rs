//! Our gateway on a server of its own, with a live agent for each key.

use pg_agents_tests::{Postgres, Session, Worker};
use serde_json::{Value, json};

use super::CLIENTS;
use super::load::{Api, Target};
use super::servers::{KEY, Server};

pub struct Gateway {
    /// A key for each client, with a budget of its own.
    pub separate: Vec<Target>,
    /// A key for each client, under one budget.
    pub sharing: Vec<Target>,
    pub worker: Worker,
    owner: Session,
    pub db: Postgres,
}

impl Gateway {
    pub async fn start(api: Api, provider: &Server) -> Self {
        let db = Postgres::options().durable().start().await;
        let origin = &provider.origin;
        let worker =
            Worker::on(&db).openai(&format!("{origin}/v1"), KEY).anthropic(origin, KEY).start().await;
        let (model, format) = (api.model(), if api == Api::Chat { "chat" } else { "messages" });
        db.admin().await.rows("SELECT register_model($1, $2, 0.1, 0.5)", &[&model, &format]).await;
        let owner = db.owner("bench").await;
        owner.define("client", json!({"sandbox": "external", "model": model, "timeout_seconds": 0})).await;

        let separate = agents(&owner, &worker, json!({"budget_usd": 100})).await;
        let batch = owner.spawn(json!({"budget_usd": 100})).await;
        let sharing = agents(&owner, &worker, json!({"parent_id": batch})).await;
        Self { separate, sharing, worker, owner, db }
    }

    pub fn calls_made(&self) -> u64 {
        self.separate.iter().chain(&self.sharing).map(Target::calls_made).sum()
    }

    pub async fn assert_billed(&self) {
        self.owner.until("SELECT bool_and(reserved_usd = 0) FROM agent_costs", &[]).await;
        let billed =
            "SELECT count(*) FROM llm_requests WHERE status_code = 200 AND cost_usd > 0 AND NOT estimated";
        assert_eq!(
            self.owner.value(billed, &[]).await,
            self.calls_made(),
            "the ledger does not have every call"
        );
    }
}

/// One live agent for each client.
async fn agents(owner: &Session, worker: &Worker, mut arguments: Value) -> Vec<Target> {
    arguments["definition"] = json!("client");
    arguments["prompt"] = json!("Call the model");
    let mut targets = Vec::new();
    for _ in 0..CLIENTS {
        let run = owner.row("CALL start_external_run($1)", &[&owner.spawn(arguments.clone()).await]).await;
        targets.push(Target::new(&worker.url(""), run["password"].as_str().expect("a key")));
    }
    targets
}
