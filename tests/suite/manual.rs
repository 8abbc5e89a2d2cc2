//! The examples in the README and the manual, run as a reader would.

use std::path::Path;

use pg_agents_tests::Postgres;
use pg_agents_tests::manual::blocks;
use pg_agents_tests::provider::{Provider, Reply};
use serde_json::json;

use crate::scripted;

#[tokio::test]
async fn the_examples_run_in_psql_and_every_agent_in_them_completes() {
    let db = Postgres::start().await;
    let provider = Provider::start(|call| match call.system().contains("Rate the review") {
        true => Reply::tool("submit", json!({"result": {"stars": 4}})),
        false => Reply::text("As you wish"),
    })
    .await;
    let worker = scripted::worker(&db, &provider, "responses").await;
    let config = blocks("docs/budgets.md", "toml");
    let _worker = worker.config(&config).env("OPENROUTER_API_KEY", "unused").start().await;
    let script = ["README.md", "docs/guide.md", "docs/budgets.md"].map(|name| blocks(name, "sql")).concat();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("SET search_path = public, agents;\n{script}")).unwrap();

    let mut psql = tokio::process::Command::from(db.client("psql"));
    let ran = psql.args(["-X", "-v", "ON_ERROR_STOP=1", "-f"]).arg(file.path()).output().await.unwrap();

    assert!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr));
    let reader = db.superuser().await;
    let statuses = reader.column("SELECT DISTINCT status FROM agents.agents ORDER BY 1", &[]).await;
    assert_eq!(statuses, json!(["completed", "idle"]));
    assert_eq!(reader.column("SELECT stars FROM reviews", &[]).await, json!([4, 4]));
}

#[tokio::test]
async fn the_manual_names_every_public_object_and_every_flag_of_the_worker() {
    let db = Postgres::start().await;
    let objects = "SELECT proname FROM pg_proc WHERE pronamespace = 'agents'::regnamespace
                   UNION SELECT relname FROM pg_class WHERE relnamespace = 'agents'::regnamespace";
    let objects: Vec<String> =
        serde_json::from_value(db.superuser().await.column(objects, &[]).await).unwrap();
    let help = pg_agents_tests::Worker::program().args(["worker", "-h"]).output().unwrap().stdout;
    let help = String::from_utf8(help).unwrap();
    let flags =
        help.lines().filter_map(|line| line.split_whitespace().next().filter(|word| word.starts_with("--")));

    let pages = std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs")).unwrap();
    let manual: String =
        pages.filter_map(|page| std::fs::read_to_string(page.unwrap().path()).ok()).collect();
    let missing: Vec<_> =
        objects.iter().map(String::as_str).chain(flags).filter(|name| !manual.contains(name)).collect();
    assert_eq!(missing, [""; 0]);
    assert!(objects.len() > 40 && help.contains("--max-running"));
}
