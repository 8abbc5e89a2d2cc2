//! Shell scripts as agents.

use pg_agents_tests::Session;
use serde_json::{Value, json};
use uuid::Uuid;

/// Shell that waits until `let_go` is called. An agent sees its owner's schemas, whatever it runs in.
pub const HOLD: &str =
    r#"until [ "$(agentctl sql "SELECT 1 FROM message_schemas WHERE name = 'go'")" ]; do sleep 0.1; done"#;

pub async fn let_go(owner: &Session) {
    owner.execute("SELECT register_message_schema('go', '{}')").await;
}

/// Spawns an agent that is this shell script, with `spec` as the rest of its definition.
pub async fn spawn_script(owner: &Session, script: &str, mut spec: Value) -> Uuid {
    spec["command"] = json!(["sh", "-c", script]);
    owner.spawn(json!({"definition": owner.define("script", spec).await, "prompt": "Count the sheep"})).await
}

/// Waits until the agent's live run has printed `words`.
pub async fn until_printed(owner: &Session, agent: Uuid, words: &str) {
    let printed =
        "SELECT strpos(container_stdout, $2) > 0 FROM agent_runs WHERE agent_id = $1 AND status = 'running'";
    owner.until(printed, &[&agent, &words]).await;
}
