//! `pg-agents eval`, the dashboard's page, and the manual's examples.

use pg_agents_tests::manual::blocks;
use serde_json::json;

use super::desk::Desk;
use crate::cli::program::{Cli, each};
use crate::dashboard::visitor::{Visitor, give_password};

#[tokio::test]
async fn the_command_and_the_dashboard_rank_plot_and_compare() {
    let desk = Desk::open().await;
    let (alice, cli) = (&desk.alice, Cli::of(&desk.db, "alice"));
    alice.execute(r"UPDATE tickets SET body = body || E' <script>\x1b[2J' WHERE id = 5").await;
    cli.run(&["eval"]).await.exited(0).says(&["topics", "14"]);
    cli.run(&["eval", "topic"]).await.exited(1).says(&["there is no eval"]);
    cli.run(&["eval", "topics", "knows_3", "absent"]).await.exited(1).says(&["unknown definition"]);
    assert_eq!(alice.value("SELECT count(*) FROM agents", &[]).await, 0);

    let ran = cli.run(&["eval", "topics", "knows_3", "knows_7"]).await.exited(0).says(&[
        "10 new runs",
        "70.0%  39.7% to 89.2%   $0.0010",
        "Score against the cost of a run, on valid",
        "Compared with knows_3, knows_7 is better: +40.0 points (95% interval +3.1 to +76.9)",
        "ticket 5.",
    ]);
    assert!(!ran.stdout.contains('\x1b'));
    let again = cli.json(&["eval", "topics", "knows_7", "knows_3"]).await;
    assert_eq!(each(&again["scores"], "definition"), json!(["knows_7", "knows_3"]));
    assert_eq!((&again["comparisons"][0]["difference"], desk.calls()), (&json!(-0.4), 20));
    cli.run(&["eval", "topics", "knows_14", "--budget", "0"])
        .await
        .exited(3)
        .says(&["0 of 10", "stopped early"]);

    alice.execute("UPDATE tickets SET body = body || ' slow' WHERE id = 11").await;
    let mut slow = cli.start(&["eval", "topics", "knows_14", "--split", "train"]);
    slow.shows("/4 done").await;
    slow.interrupt();
    slow.finish().await.exited(130).says(&["Cancelled"]);

    let _bob = desk.db.owner("bob").await;
    give_password(&desk.db, "alice").await;
    give_password(&desk.db, "bob").await;
    let (visitor, bob) = (
        Visitor::logged_in(&desk.dashboard, "alice").await,
        Visitor::logged_in(&desk.dashboard, "bob").await,
    );
    let path = format!(
        "/evals/{}",
        visitor.page("/evals").await.shows(&["topics alice"]).after("href=\"/evals/")[0]
    );
    let page = visitor.page(&path).await.shows(&[
        "scripted 70.0%",
        "+40.0 points",
        "B is better",
        "+3.1 to +76.9",
        "ticket 4.",
        "ticket 7.",
    ]);
    assert!(!page.text().contains("ticket 8.") && !page.body.contains("<script>"));
    assert!(
        page.body.contains("<g class=\"series-0\"><title>#1: 70.0% for $0.001")
            && page.body.contains("<g class=\"series-5\"><title>#2")
    );
    let choices = page.after("<option value=\"");
    visitor
        .page(&format!("{path}?a={}&b={}", choices[0], choices[1]))
        .await
        .shows(&["-40.0 points", "B is worse"]);
    bob.get(&path).await.is(404);
}

#[tokio::test]
#[ignore = "slow"]
async fn the_manuals_examples_run() {
    let desk = Desk::open().await;
    let script = r#"SELECT script_model('scripted', '[{"result": {"team": "billing"}}]'), script_model('cheap', '[{"result": {"team": "bugs"}}]')"#;
    desk.db.admin().await.execute(script).await;
    let cli = Cli::of(&desk.db, "alice");
    cli.write("page.sql", blocks("docs/evals.md", "sql"));
    let script = format!("psql -X -v ON_ERROR_STOP=1 -f page.sql\n{}", blocks("docs/evals.md", "sh"));

    cli.launch("sh", &["-ec", &script], &[])
        .finish()
        .await
        .exited(0)
        .says(&["should be bugs", "on cheap: 4 new runs"]);
}

#[tokio::test]
async fn a_run_is_not_over_until_its_warnings_are_written() {
    let desk = Desk::open().await;
    let superuser = desk.db.superuser().await;
    let hold_back_its_end = "
        CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE lock_not_available; END';
        CREATE TRIGGER hold BEFORE UPDATE ON agents_private.eval_runs
        FOR EACH ROW WHEN (NEW.finished_at IS NOT NULL) EXECUTE FUNCTION hold()";
    superuser.execute(hold_back_its_end).await;

    let batch = desk.start("run_eval('topics', 'knows_3', budget_usd => 0)").await;
    desk.alice.until("SELECT count(*) = 10 FROM eval_results WHERE state = 'stopped'", &[]).await;

    let awaited = desk.alice.value("SELECT error_code FROM await_completion($1, 0)", &[&batch]).await;
    assert_eq!(awaited, "await_timeout");
    superuser.execute("DROP FUNCTION hold CASCADE").await;
    desk.wait(batch).await;
    let warned = "SELECT count(*) FROM warnings WHERE agent_id = $1 AND text LIKE '%stopped early%'";
    assert_eq!(desk.alice.value(warned, &[&batch]).await, 1);
}
