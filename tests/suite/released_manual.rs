//! The examples in the last release's manual, run on a database that was upgraded from it.

use pg_agents_tests::provider::{Call, Provider, Reply};
use pg_agents_tests::{Install, Postgres, RELEASED, manual, tool};
use serde_json::json;

use crate::cli::program::{Cli, has};
use crate::examples::Reader;
use crate::scripted;

fn blocks(pages: &[&str], language: &str) -> String {
    pages.iter().map(|page| manual::blocks(&RELEASED.join(page).to_string_lossy(), language)).collect()
}

async fn upgraded(install: &Install) -> Postgres {
    install.put_released();
    let db = Postgres::options().install(install).start().await;
    install.put_current();
    db.superuser().await.execute("ALTER EXTENSION pg_agents UPDATE").await;
    db
}

fn reply_to(call: &Call) -> Reply {
    let (system, task) = (call.system(), call.last_user_text());
    if system.contains("Rate the review") || task.contains("Rate from") {
        Reply::tool("submit", json!({"result": {"stars": 4}}))
    } else if call.body.to_string().contains("summary") && call.body.to_string().contains("topic") {
        Reply::tool("submit", json!({"result": {"topic": "bug", "summary": "In short"}}))
    } else {
        Reply::text("As you wish")
    }
}

#[tokio::test]
async fn the_sql_shell_python_and_node_examples_still_run() {
    let install = Install::copy_of_staged();
    let (db, provider) = (upgraded(&install).await, Provider::start(reply_to).await);
    let config = blocks(&["docs/budgets.md", "docs/tools.md", "docs/kubernetes.md"], "toml");
    let worker = scripted::worker(&db, &provider, "responses").await.config(&config);
    let worker = worker.env("OPENROUTER_API_KEY", "unused").env("SEARCH_KEY", "not needed here");
    let (reader, superuser) = (Reader::new(&db, worker.start().await), db.superuser().await);

    let printed = reader.shell(&blocks(&["docs/tutorial.md", "docs/cli.md"], "sh")).await;
    has(&printed, &["logged in as its own role", "exit code 4", "budget_exceeded", "And below two million?"]);
    let pages = [
        "README.md",
        "docs/tutorial.md",
        "docs/budgets.md",
        "docs/tools.md",
        "docs/chats.md",
        "docs/automation.md",
    ];
    reader.psql(&blocks(&pages, "sql")).await;
    assert_eq!(superuser.column("SELECT stars FROM reviews", &[]).await, json!([4, 4]));
    has(&reader.psql(&blocks(&["docs/volumes.md"], "sql")).await, &["bin/greet"]);

    let guides = ["examples/self-filling/README.md", "examples/chat/README.md"];
    reader.shell(&format!("cd '{}'\n{}", RELEASED.display(), blocks(&guides, "sh"))).await;
    assert_eq!(reader.psql(&blocks(&guides, "sql")).await.matches("In short").count(), 3);
    superuser.execute("SET agents.user_id = 'reader-1'").await;
    superuser.until("SELECT bool_or(text = 'As you wish') FROM chat_window()", &[]).await;

    // The changelog's step for a program that reads an end user's agent with no end user set, as Node's does.
    db.owner("alice").await;
    superuser.execute("ALTER ROLE alice SET agents.all_users = on").await;
    let (cli, python) = (Cli::of(&db, "alice"), format!("{}/python", tool("test-python")));
    let python = cli.launch(&python, &["-c", &blocks(&["docs/drivers.md"], "python")], &[]);
    let node =
        cli.launch("node", &["-e", &blocks(&["docs/drivers.md"], "js")], &[("NODE_PATH", &tool("node-pg"))]);
    python.finish().await.exited(0).says(&["completed As you wish", "completed {'stars': 4}"]);
    node.finish().await.exited(0).says(&["completed As you wish", "completed { stars: 4 }"]);

    let failed = "SELECT error FROM agent_results WHERE status NOT IN ('completed', 'idle', 'waiting')";
    superuser.execute("RESET agents.user_id").await;
    superuser.until(&format!("SELECT NOT EXISTS ({failed})"), &[]).await;
}
