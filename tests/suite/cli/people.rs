//! `chat`, `answer` and `approve`.

use pg_agents_tests::Postgres;
use pg_agents_tests::provider::{Gate, Provider, Reply};
use serde_json::json;

use super::program::{Cli, has};
use crate::scripted;

/// A table, and a function that only an approved call may run.
pub const REFUNDS: &str = "
    CREATE TABLE refunds (order_id int);
    CREATE FUNCTION refund(order_id int) RETURNS text
    BEGIN ATOMIC INSERT INTO refunds VALUES (order_id) RETURNING 'refunded'; END;
    REVOKE ALL ON FUNCTION refund FROM PUBLIC";

#[tokio::test]
async fn questions_and_approvals_are_settled_by_commands_or_at_the_terminal() {
    let db = Postgres::start().await;
    let provider = Provider::start(|call| match call.step() {
        0 => Reply::tool("ask_user", json!({"question": "Which order?\x1b[2J"})),
        _ if call.last_user_text().contains("When do you close?") => Reply::text("At six"),
        1 => {
            let answer = call.last_tool_result().unwrap_or_default();
            let order = answer.split("number ").nth(1).and_then(|rest| rest[..2].parse::<i32>().ok());
            Reply::tool("refund", json!({"order_id": order}))
        }
        _ => Reply::text(format!("Outcome: {}", call.last_tool_result().unwrap_or_default())),
    })
    .await;
    let _worker = scripted::worker(&db, &provider, "chat").await.start().await;
    let (alice, _bob) = (db.owner("alice").await, db.owner("bob").await);
    let (cli, bobs) = (Cli::of(&db, "alice"), Cli::of(&db, "bob"));
    alice.execute(REFUNDS).await;
    alice
        .execute(r#"SELECT define_tool('refund', '{"description": "Refunds", "function": "refund"}')"#)
        .await;
    alice.define("clerk", json!({"tools": ["ask_user", "refund"], "require_approval": ["refund"]})).await;

    let mut run = cli.start(&["run", "-d", "clerk", "Refund me", "--name", "first"]);
    run.shows("pg-agents answer").await;
    has(&cli.text(&["answer"]).await, &["first asks: Which order?\\u{1b}[2J"]);
    has(&cli.text(&["show", "first"]).await, &["waiting (user)", "pg-agents answer"]);
    let waiting = cli.json(&["answer"]).await;
    let question = &waiting[0]["id"].as_str().unwrap()[..8];
    assert_eq!(bobs.json(&["answer"]).await, json!([]));
    bobs.run(&["answer", question, "number 66"]).await.exited(1).says(&["no question waits"]);
    cli.run(&["approve", question]).await.exited(1).says(&["no approval waits"]);
    cli.text(&["answer", question, "number 11"]).await;
    cli.run(&["answer", question, "number 12"]).await.exited(1).says(&["settled already"]);
    run.shows("pg-agents approve").await;
    assert_eq!(cli.json(&["approve"]).await[0]["args"], json!({"order_id": 11}));
    has(&cli.text(&["approve", "first"]).await, &["Approved", r#"refund with {"order_id": 11}"#]);
    has(&run.finish().await.exited(0).stdout, &["refunded"]);

    let mut run = cli.start(&["run", "-d", "clerk", "Refund me", "--name", "second"]);
    run.shows("pg-agents answer").await;
    cli.json(&["answer", "second", "number 22"]).await;
    run.shows("pg-agents approve").await;
    has(&cli.text(&["approve", "second", "--deny", "--reason", "Too late"]).await, &["Denied"]);
    has(&run.finish().await.exited(0).stdout, &["Too late"]);

    // The early "yes" is typed before anyone could have seen the call.
    let mut terminal = cli.on_terminal("pg-agents run -d clerk 'Refund me'");
    terminal.shows("Answer: ").await;
    terminal.type_in("number 33\nyes\n").await;
    terminal.shows("Approve?").await;
    terminal.type_in("yes but only half\n").await;
    terminal.shows("Say yes or no").await;
    cli.text(&["approve", cli.json(&["approve"]).await[0]["id"].as_str().unwrap(), "--deny"]).await;
    terminal.shows("Outcome").await;
    terminal.finish().await.exited(0);

    let mut chat = cli.start(&["chat", "-d", "clerk"]);
    chat.type_in("Refund me\nnumber 44\nWhen do you close?\nyes\n").await;
    let said = chat.finish().await.exited(0).says(&["Which order?", "wants to call refund"]);
    has(&said.stdout, &["At six\nStaff: approved\nOutcome", "refunded"]);
    assert_eq!(said.stderr.matches("wants to call refund").count(), 2, "{}", said.stderr);
    assert_eq!(alice.column("SELECT order_id FROM refunds ORDER BY 1", &[]).await, json!([11, 44]));
}

#[tokio::test]
async fn a_chat_answers_each_line_reports_background_work_and_can_be_taken_up_again() {
    let (db, gate) = (Postgres::start().await, Gate::new());
    let held = gate.clone();
    let provider = Provider::start(move |call| {
        let said = call.last_user_text();
        if said.contains("Dig deep") {
            Reply::text("Gold").held_by(&held)
        } else if said.contains("Gold") {
            Reply::text("The digger found gold")
        } else if !said.contains("Find out") {
            Reply::text(format!("You have spoken {} times", call.user_texts().len()))
        } else if call.last_tool_result().is_none() {
            Reply::tool("spawn_subagent", json!({"prompt": "Dig deep", "definition": "basic"}))
        } else {
            Reply::text("I am on it")
        }
    })
    .await;
    let _worker = scripted::worker(&db, &provider, "chat").await.start().await;
    let (_alice, cli) = (db.owner("alice").await, Cli::of(&db, "alice"));

    let mut chat = cli.start(&["chat", "--name", "friend"]);
    chat.type_in("Hello\n\nHello again\nFind out what is buried\n").await;
    chat.shows("I am on it").await;
    gate.open();
    let said = chat.finish().await.exited(0).says(&["pg-agents chat "]).stdout;
    assert!(said.starts_with("You have spoken 1 times\nYou have spoken 2 times\n"), "{said}");
    assert!(said.ends_with("The digger found gold\n"), "{said}");
    assert_eq!(cli.json(&["show", "friend"]).await["definition"], "orchestrator");

    let mut terminal = cli.on_terminal("pg-agents chat friend");
    terminal.shows("> Hello again").await;
    terminal.type_in("Are you there?\n").await;
    terminal.shows("You have spoken 5 times").await;
    terminal.type_in("\x04").await;
    terminal.shows("It has cost").await;
    terminal.finish().await.exited(0);
    cli.run(&["chat", "friend", "--model", "another"]).await.exited(2);
}
