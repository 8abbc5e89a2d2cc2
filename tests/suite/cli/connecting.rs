//! Connection strings, each tried on psql too.

use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use pg_agents_tests::{Postgres, Worker, eventually};
use serde_json::json;

use super::program::{Cli, has};

type Variables<'a> = &'a [(&'a str, &'a str)];

/// psql and `pg-agents`, with a home of their own.
struct Clients<'a> {
    db: &'a Postgres,
    cli: Cli,
}

impl Clients<'_> {
    /// Makes the owner `carol`, whose password is `a:b`.
    async fn of(db: &Postgres) -> Clients<'_> {
        db.owner("carol").await.execute("ALTER ROLE carol PASSWORD 'a:b'").await;
        Clients { db, cli: Cli::without_database() }
    }

    fn url(&self, query: &str) -> String {
        format!("postgres://carol:a%3Ab@localhost:{}/app?hostaddr=127.0.0.1&{query}", self.db.port())
    }

    fn write(&self, name: &str, text: &str, mode: u32) {
        self.cli.write(name, text);
        std::fs::set_permissions(self.cli.folder.path().join(name), PermissionsExt::from_mode(mode)).unwrap();
    }

    /// Whether psql logs in, and our complaint if we don't.
    async fn both(&self, text: &str, variables: Variables<'_>) -> (bool, Option<String>) {
        let home = self.cli.folder.path().display().to_string();
        let variables = [&[("HOME", home.as_str()), ("DATABASE_URL", text)], variables].concat();
        let psql = self.db.client("psql").get_program().display().to_string();
        let theirs = self.cli.launch(&psql, &["-Xwc", "SELECT", text], &variables).finish().await;
        let ours = self.cli.launch("pg-agents", &["ls"], &variables).finish().await;
        (theirs.code == 0, (ours.code != 0).then_some(ours.stderr))
    }

    async fn take(&self, text: &str, variables: Variables<'_>) {
        assert_eq!(self.both(text, variables).await, (true, None), "{text}");
    }

    async fn refuse(&self, text: &str, variables: Variables<'_>, words: &str) {
        let (psql_takes_it, complaint) = self.both(text, variables).await;
        assert!(!psql_takes_it, "psql takes {text}");
        has(&complaint.unwrap_or_else(|| panic!("{text} was taken")), &[words]);
    }
}

#[tokio::test]
async fn what_psql_takes_works_and_a_security_setting_is_honoured_or_refused() {
    let db = Postgres::start().await;
    let clients = Clients::of(&db).await;
    for query in [
        "keepalives=1&keepalives_idle=30&keepalives_interval=5&keepalives_count=2&tcp_user_timeout=5000",
        "keepalives=0&connect_timeout=-1&client_encoding=LATIN1&fallback_application_name=x&replication=off",
        "gssencmode=disable&krbsrvname=postgres&sslcompression=0&sslsni=0&ssl_min_protocol_version=TLSv1.3",
        "target_session_attrs=prefer-standby",
    ] {
        clients.take(&clients.url(query), &[]).await;
    }
    for (query, words) in [
        ("gssencmode=require", "gssencmode"),
        ("ssl=true", "does not offer TLS"),
        ("requiressl=1", "does not offer TLS"),
        ("channel_binding=require", "channel binding"),
        ("target_session_attrs=standby", "not a standby"),
        ("target_session_attrs=read-only", "not read-only"),
        ("require_auth=md5,none", "the server's method, scram-sha-256"),
        ("require_auth=!scram-sha-256", "the server's method, scram-sha-256"),
        ("keepalives_idle=soon", "keepalives_idle"),
        ("sslmod=require", "sslmod"),
    ] {
        clients.refuse(&clients.url(query), &[], words).await;
    }
    clients.refuse(&clients.url(""), &[("PGGSSENCMODE", "require")], "gssencmode").await;
    clients.refuse(&clients.url(""), &[("PGREQUIRESSL", "1")], "does not offer TLS").await;
    // psql has these from version 16.
    let newer = clients.url("require_auth=scram-sha-256&load_balance_hosts=random&sslcertmode=disable");
    assert_eq!(clients.both(&newer, &[]).await.1, None);

    let psql = db.client("psql");
    let socket: Vec<_> =
        psql.get_envs().map(|(name, it)| (name.to_str().unwrap(), it.unwrap().to_str().unwrap())).collect();
    clients.take("app", &socket).await;
    clients.take("sslmode=verify-full", &socket).await;
    clients.refuse("requirepeer=nobody", &socket, "requirepeer").await;
}

#[tokio::test]
async fn a_password_file_and_a_service_fill_the_gaps_in_libpqs_order() {
    let db = Postgres::start().await;
    let (clients, port) = (Clients::of(&db).await, db.port());
    let url = format!("postgres://carol@127.0.0.1:{port}/app");
    let lines =
        format!("# mine\n*:*:*:dave:wrong\n*:1:*:*:wrong\n127.0.0.1:{port}:*:carol:a\\:b\r\n*:*:*:*:wrong\n");

    clients.refuse(&url, &[], "password").await;
    clients.write("elsewhere", &lines, 0o600);
    clients.take(&url, &[("PGPASSFILE", "elsewhere")]).await;
    clients.write(".pgpass", &lines, 0o644);
    clients.refuse(&url, &[], "chmod 0600").await;
    clients.write(".pgpass", &lines, 0o600);
    clients.take(&url, &[]).await;
    clients.refuse(&url, &[("PGPASSWORD", "wrong")], "password authentication failed").await;

    let shop = format!("[shop]\n# ours\nhost=127.0.0.1\nport={port}\n  user=carol\ndbname=app\n");
    clients.write(".pg_service.conf", &format!("[other]\nport=1\n{shop}[last]\nsslmode=require\n"), 0o644);
    clients.write("etc/pg_service.conf", &shop.replace("shop", "shared"), 0o644);
    clients.take("service=shop", &[("PGUSER", "dave")]).await;
    clients.take("postgres://", &[("PGSERVICE", "shop")]).await;
    clients.take("service=shared", &[("PGSYSCONFDIR", "etc")]).await;
    clients.take("service=shared", &[("PGSERVICEFILE", "etc/pg_service.conf")]).await;
    clients.refuse("service=shop dbname=missing", &[], "\"missing\" does not exist").await;
    clients.refuse(&clients.url("service=last"), &[("PGSSLMODE", "disable")], "does not offer TLS").await;
    clients.refuse("service=missing", &[], "no service missing").await;

    for name in [".pgpass", ".pg_service.conf"] {
        let file = clients.cli.folder.path().join(name);
        std::fs::write(&file, [&b"# caf\xe9\n"[..], &std::fs::read(&file).unwrap()].concat()).unwrap();
    }
    clients.take("service=shop", &[]).await;
}

#[tokio::test]
async fn a_certificate_is_judged_as_psql_judges_it_and_never_leads_to_plain_text() {
    // The server would take plain text too, but for a login by certificate.
    let hba = "hostssl app carol 127.0.0.1/32 scram-sha-256\nhostssl all dave 127.0.0.1/32 cert map=clients\n\
               hostnossl all all 127.0.0.1/32 scram-sha-256";
    let options = Postgres::options().require_tls().hba(hba).setting("ssl_ca_file", "ca.crt");
    let db = options.setting("log_connections", "on").start().await;
    let (clients, data) = (Clients::of(&db).await, db.ca_file().with_file_name(""));
    let script = include_str!("../../programs/odd_certificates.sh");
    let made = Command::new("sh").args(["-c", script]).current_dir(&data).output().unwrap();
    assert!(made.status.success(), "{made:?}");
    std::fs::write(data.join("pg_ident.conf"), "clients carol dave\n").unwrap();
    db.owner("dave").await;
    let (superuser, data) = (db.superuser().await, data.display());
    let serve = async |name: &str| {
        superuser.execute(&format!("ALTER SYSTEM SET ssl_cert_file = '{name}.crt'")).await;
        superuser.execute(&format!("ALTER SYSTEM SET ssl_key_file = '{name}.key'")).await;
        superuser.execute("SELECT pg_reload_conf()").await;
        let is_loaded =
            async || db.superuser().await.value("SHOW ssl_key_file", &[]).await == format!("{name}.key");
        eventually("the server has that certificate", is_loaded).await;
    };
    let checked =
        |mode: &str| clients.url(&format!("sslmode={mode}&sslrootcert={data}ca.crt&sslcrl={data}ca.crl"));

    for name in ["version-1", "common-name", "large-curve"] {
        serve(name).await;
        for url in [
            clients.url(""),
            clients.url("channel_binding=require"),
            checked("prefer"),
            checked("verify-full"),
        ] {
            clients.take(&url, &[]).await;
        }
    }
    let by_certificate =
        clients.url(&format!("user=dave&sslmode=require&sslcert={data}client.crt&sslkey={data}locked.key"));
    clients.take(&format!("{by_certificate}&sslpassword=sesame"), &[]).await;
    clients.refuse(&format!("{by_certificate}&sslpassword=barley"), &[], "sslpassword").await;
    let key = format!("{data}locked.key");
    let by_certificate = format!("{by_certificate}&sslpassword=sesame");
    std::fs::set_permissions(&key, PermissionsExt::from_mode(0o644)).unwrap();
    clients.refuse(&by_certificate, &[], "chmod 0600").await;
    std::fs::set_permissions(&key, PermissionsExt::from_mode(0o640)).unwrap();
    let (psql_takes_it, complaint) = clients.both(&by_certificate, &[]).await;
    assert_eq!(psql_takes_it, complaint.is_none(), "a group may read a key only if root owns it");
    serve("other-name").await;
    clients.take(&checked("verify-ca"), &[]).await;
    clients.refuse(&checked("verify-full"), &[], "not for localhost").await;
    serve("revoked").await;
    clients.refuse(&checked("require"), &[], "revoked").await;

    let log = db.log();
    let logins = log.lines().filter(|line| line.contains("authorized") && line.contains("pg-agents-cli"));
    assert_eq!(
        logins.map(|line| line.contains("SSL enabled")).collect::<Vec<_>>(),
        vec![true; 14 + usize::from(psql_takes_it)]
    );
}

#[tokio::test]
async fn a_worker_passes_over_a_silent_host_a_standby_and_a_read_only_server() {
    let (mut standby, primary) = (Postgres::start().await, Postgres::start().await);
    let fenced = Postgres::start().await;
    for db in [&standby, &fenced] {
        db.superuser()
            .await
            .execute(&format!("ALTER ROLE worker PASSWORD '{}'", primary.worker_password()))
            .await;
    }
    fenced.superuser().await.execute("ALTER DATABASE app SET default_transaction_read_only = on").await;
    standby.superuser().await.execute("CHECKPOINT").await;
    std::fs::write(standby.ca_file().with_file_name("standby.signal"), "").unwrap();
    standby.restart().await;
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let on = |ports: &[u16]| {
        let hosts: Vec<_> = ports.iter().map(|port| format!("127.0.0.1:{port}")).collect();
        let url = format!(
            "postgres://worker:{}@{}/app?connect_timeout=3",
            primary.worker_password(),
            hosts.join(",")
        );
        Worker::on(&primary).env("DATABASE_URL", url)
    };

    has(&on(&[standby.port()]).refused().await, &["it is a standby"]);
    let _worker = on(&[silent.local_addr().unwrap().port(), standby.port(), fenced.port(), primary.port()])
        .start()
        .await;

    let workers = "SELECT count(*) FROM agents.workers";
    assert_eq!(primary.superuser().await.value(workers, &[]).await, json!(1));
    silent.set_nonblocking(true).unwrap();
    assert_eq!(silent.incoming().map_while(Result::ok).count(), 1, "later logins go straight to the primary");
}

#[tokio::test]
async fn init_prints_a_url_that_requires_tls_of_a_remote_host() {
    let db = Postgres::options().require_tls().without_extension().start().await;
    db.superuser().await.execute("ALTER ROLE postgres PASSWORD 'root'").await;
    let kept = ["require_auth=scram-sha-256", "channel_binding=require", "ssl_min_protocol_version=TLSv1.3"];
    let query = format!("hostaddr=127.0.0.1&requirepeer=postgres&{}", kept.join("&"));
    let own = format!("postgres://postgres:root@db.invalid:{}/app?{query}", db.port());

    let ran =
        Cli::without_database().launch("pg-agents", &["init"], &[("DATABASE_URL", &own)]).finish().await;

    let printed = ran.exited(0).says(&["hostssl \"app\"", "lacks your requirepeer,"]).stdout;
    has(&printed, &kept);
    let url = printed.trim().strip_prefix("DATABASE_URL=").unwrap();
    assert!(url.ends_with("sslmode=require"), "{url}");
    Worker::on(&db).env("DATABASE_URL", url).start().await;
}
