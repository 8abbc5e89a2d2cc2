//! `init` and `doctor`.

use pg_agents_tests::provider::{API_KEY, Provider, Reply};
use pg_agents_tests::{Postgres, Worker};
use serde_json::{Value, json};

use super::program::{Cli, has};
use crate::scripted;

/// The findings with this status, each as `check: finding remedy`.
fn with_status(findings: &Value, status: &str) -> Vec<String> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let chosen = findings.as_array().unwrap().iter().filter(|finding| finding["status"] == status);
    chosen
        .map(|it| format!("{}: {} {}", text(&it["check"]), text(&it["finding"]), text(&it["remedy"])))
        .collect()
}

async fn failures(cli: &Cli) -> String {
    with_status(&cli.run(&["doctor", "--json"]).await.exited(1).json(), "failed").join("\n")
}

#[tokio::test]
async fn following_the_doctors_advice_leads_from_a_bare_database_to_a_working_one() {
    let db = Postgres::options().without_extension().setting("log_statement", "ddl").start().await;
    let provider = Provider::start(|_| Reply::text("ok")).await;
    let superuser = db.superuser().await;
    // A role writes its own search_path, so that must never be run as SQL.
    let odd_path = r#"shop,"a;b",x';CREATE/**/ROLE/**/evil;--"#;
    superuser.execute(r#"CREATE ROLE "my app" LOGIN"#).await;
    let session = db.login("my app").await;
    session.rows("SELECT set_config('search_path', $1, false)", &[&odd_path]).await;
    session.execute(r#"ALTER ROLE "my app" SET search_path FROM CURRENT"#).await;
    let (root, app) = (Cli::of(&db, "postgres"), Cli::of(&db, "my app"));

    has(&failures(&Cli::without_database()).await, &["database: could not connect", "DATABASE_URL"]);
    has(&failures(&app).await, &["extension: this database lacks it", "pg-agents init"]);
    app.run(&["ls"]).await.exited(1).says(&["pg-agents init"]);
    app.run(&["init"]).await.exited(1).says(&["lacks CREATEROLE"]);
    root.run(&["init", "--user", "nobody"]).await.exited(1).says(&["no role \"nobody\""]);
    assert_eq!(superuser.value("SELECT to_regnamespace('agents') IS NULL", &[]).await, true);

    let stale = root.text(&["init"]).await;
    has(&failures(&app).await, &["roles: ", "GRANT agents_user TO \"my app\""]);
    app.run(&["ls"]).await.exited(1).says(&["pg-agents init --user"]);
    has(&failures(&Cli::of(&db, "agents_worker_login")).await, &["is a worker's login", "your own login"]);
    for _ in 0..2 {
        assert_eq!(root.text(&["init", "--user", "my app"]).await, "");
    }
    let path = db.login("my app").await.value("SHOW search_path", &[]).await;
    assert_eq!(path, format!("{odd_path}, agents"));
    has(&failures(&app).await, &["workers: no worker is alive", "pg-agents worker"]);

    let line = root.text(&["init", "--new-password", "--review"]).await;
    assert_eq!(superuser.value("SELECT to_regclass('review.snapshots') IS NOT NULL", &[]).await, true);
    let url = line.trim().strip_prefix("DATABASE_URL=").unwrap();
    assert!(line != stale && !db.log().contains(url.split([':', '@']).nth(2).unwrap()));
    scripted::register_model(&db, "chat").await;
    let worker = || Worker::on(&db).env("DATABASE_URL", url);
    let mut broken = worker().without_docker().openai(&provider.url(), "sk-a-wrong-key").start().await;
    has(&failures(&app).await, &["sandbox: ", "make agent-image", "providers: scripted: ", "OPENAI_API_KEY"]);
    broken.stop().await;

    let _worker = worker().openai(&provider.url(), API_KEY).start().await;
    superuser
        .execute(
            "CREATE TABLE open_book (line text); GRANT SELECT, DELETE ON open_book TO PUBLIC;
             CREATE TABLE people (name text, salary int); GRANT SELECT (name) ON people TO PUBLIC;
             CREATE SEQUENCE tickets; GRANT USAGE ON tickets TO PUBLIC;
             CREATE FUNCTION pay(int) RETURNS int SECURITY DEFINER RETURN 1;
             CREATE TABLE closed (line text); CREATE FUNCTION harmless() RETURNS int RETURN 1;
             CREATE SCHEMA walled; CREATE TABLE walled.inner_book (); GRANT SELECT ON walled.inner_book TO PUBLIC",
        )
        .await;
    let findings = app.json(&["doctor"]).await;
    has(
        &with_status(&findings, "ok").join("\n"),
        &["sandbox: a program ran", "providers: scripted answered"],
    );
    let warnings = with_status(&findings, "warning");
    let reached: Vec<_> =
        warnings.iter().filter_map(|line| line.split("reach ").nth(1)?.split(" Unless").next()).collect();
    assert_eq!(
        json!(reached),
        json!([
            "public.pay(integer) (runs as postgres)",
            "public.tickets (USAGE)",
            "public.open_book (SELECT, DELETE)",
            "public.people (SELECT)"
        ])
    );
    for warning in &warnings {
        superuser.execute(warning.split("meant: ").nth(1).unwrap()).await;
    }
    let calls = provider.calls().len();
    has(&app.text(&["doctor", "--no-probes"]).await, &["skipped  sandbox", "ok       PUBLIC"]);
    assert_eq!(provider.calls().len(), calls);

    let hba = superuser.value("SHOW hba_file", &[]).await;
    std::fs::write(
        hba.as_str().unwrap(),
        "local all all trust\nhost all agents_worker_login all scram-sha-256",
    )
    .unwrap();
    superuser.execute("SELECT pg_reload_conf()").await;
    has(&failures(&app).await, &["sandbox: ", "+agents_agent"]);
}
