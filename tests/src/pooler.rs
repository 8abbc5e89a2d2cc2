//! PgBouncer in transaction mode, in front of one test's Postgres.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::Path;
use std::process::Child;

use tempfile::TempDir;

use crate::postgres::{as_server, read_log, server_folder, show_on_failure};
use crate::{DATABASE, Postgres, eventually};

pub struct Pooler {
    process: Child,
    folder: TempDir,
    url: String,
}

impl Pooler {
    /// It knows only the worker's login. Its few connections take turns, so no session state can last by luck.
    pub async fn before(db: &Postgres) -> Self {
        let folder = server_folder();
        let free = TcpListener::bind("127.0.0.1:0").and_then(|listener| listener.local_addr());
        let (port, password) = (free.expect("a free port").port(), db.worker_password());
        let settings = format!(
            "[databases]\n{DATABASE} = host=127.0.0.1 port={}\n\
             [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n\
             auth_type = scram-sha-256\nauth_file = users\n\
             pool_mode = transaction\ndefault_pool_size = 4\nserver_round_robin = 1\n",
            db.port()
        );
        fs::write(folder.path().join("pgbouncer.ini"), settings).expect("pgbouncer.ini");
        fs::write(folder.path().join("users"), format!("\"worker\" \"{password}\"\n")).expect("a user list");

        // Debian puts it where an ordinary user's PATH does not look.
        let program = Some("/usr/sbin/pgbouncer").filter(|path| Path::new(path).exists());
        let mut command = as_server(program.unwrap_or("pgbouncer"), folder.path());
        command.arg("pgbouncer.ini").stderr(File::create(folder.path().join("log")).expect("a log file"));
        let process = command.spawn().expect("pgbouncer is installed: run the tests with `make test`");
        let url = format!("postgres://worker:{password}@127.0.0.1:{port}/{DATABASE}");
        let mut pooler = Self { process, folder, url };
        eventually("PgBouncer is up", async || {
            assert!(matches!(pooler.process.try_wait(), Ok(None)), "PgBouncer exited");
            pooler.log().contains("process up")
        })
        .await;
        pooler
    }

    pub fn worker_url(&self) -> &str {
        &self.url
    }

    pub fn log(&self) -> String {
        read_log(&self.folder.path().join("log"))
    }
}

impl Drop for Pooler {
    fn drop(&mut self) {
        show_on_failure("PgBouncer", &self.log());
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
