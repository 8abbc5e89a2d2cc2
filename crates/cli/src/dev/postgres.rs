//! The private cluster: on loopback only, with random passwords.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context, ensure};
use base::secret::Secret;
use nix::sys::signal::Signal;
use nix::unistd::{Uid, User};
use tokio::process::Command;
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, NoTls};

use super::children::Children;
use super::folder::Folder;
use super::ports;
use super::server_install::ServerInstall;

pub struct Postgres {
    pub superuser: Client,
    address: SocketAddr,
    password: Secret,
    worker_password: Secret,
}

impl Postgres {
    pub async fn start(
        install: &ServerInstall,
        folder: &Folder,
        port: Option<u16>,
        children: &mut Children,
    ) -> anyhow::Result<Postgres> {
        let server = Server { bin: &install.bin, folder, user: server_user()? };
        let password = server.cluster(children).await?;
        let address = ports::free(ports::loopback(port.unwrap_or(0)))?;
        let mut command = server.command("postgres");
        command.args(["-D", "postgres/data", "-h", "127.0.0.1", "-k", "", "-p", &address.port().to_string()]);
        children.start("Postgres", command, Signal::SIGINT, Some(&folder.join("postgres.log")))?;

        let url = &url(address, "postgres", &password);
        let connect = || async move {
            match tokio_postgres::connect(url, NoTls).await {
                Err(error) if error.code() != Some(&SqlState::INVALID_PASSWORD) => Err(error.into()),
                answer => Ok(answer),
            }
        };
        let (superuser, connection) =
            children.until_ready("Postgres", connect).await?.with_context(|| {
                format!(
                    "the superuser's password was changed. Put it in {}",
                    folder.join("password").display()
                )
            })?;
        tokio::spawn(connection);

        superuser.batch_execute(include_str!("setup.sql")).await.context("could not create the extension")?;
        let worker_password = Secret::random();
        let verifier = postgres_protocol::password::scram_sha_256(worker_password.expose().as_bytes());
        superuser.batch_execute(&format!("ALTER ROLE worker PASSWORD '{verifier}'")).await?;
        Ok(Postgres { superuser, address, password, worker_password })
    }

    /// The superuser's.
    pub fn url(&self) -> String {
        url(self.address, "postgres", &self.password)
    }

    pub fn worker_url(&self) -> String {
        url(self.address, "worker", &self.worker_password)
    }

    /// The default model and its provider, in words.
    pub async fn default_model(&self) -> anyhow::Result<String> {
        let query =
            "SELECT format('%s, served by %s', model, provider) FROM agents.model_metadata WHERE is_default";
        let row = self.superuser.query_opt(query, &[]).await?;
        Ok(row
            .map_or_else(|| "none is the default; set one with register_model".to_owned(), |row| row.get(0)))
    }
}

fn url(address: SocketAddr, role: &str, password: &Secret) -> String {
    let password: String = url::form_urlencoded::byte_serialize(password.expose().as_bytes()).collect();
    format!("postgres://{role}:{}@{address}/postgres?sslmode=disable", password.replace('+', "%20"))
}

/// Postgres refuses to run as root.
fn server_user() -> anyhow::Result<Option<User>> {
    if !Uid::effective().is_root() {
        return Ok(None);
    }
    let user = User::from_name("postgres")?.or(User::from_name("nobody")?);
    user.context("Postgres cannot run as root. Add a user named postgres, or run this as another user.")
        .map(Some)
}

struct Server<'a> {
    bin: &'a Path,
    folder: &'a Folder,
    user: Option<User>,
}

impl Server<'_> {
    /// With a bare environment, so that no provider's key and no `PG*` setting reaches the server.
    fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(self.bin.join(program));
        let kept = std::env::vars_os()
            .filter(|(name, _)| ["PATH", "LD_LIBRARY_PATH", "TZ"].iter().any(|k| name == k));
        command.env_clear().envs(kept).current_dir(self.folder.path());
        if let Some(user) = &self.user {
            command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
        }
        command
    }

    fn chown(&self, path: &Path) -> anyhow::Result<()> {
        let Some(user) = &self.user else { return Ok(()) };
        Ok(nix::unistd::chown(path, Some(user.uid), Some(user.gid))?)
    }

    /// Makes the cluster unless it is there, and returns the superuser's password.
    async fn cluster(&self, children: &mut Children) -> anyhow::Result<Secret> {
        if let Some(user) = &self.user {
            ensure!(
                self.command("initdb")
                    .arg("--version")
                    .output()
                    .await
                    .is_ok_and(|output| output.status.success()),
                "Postgres runs as the user {}, who cannot reach {} or {}. Use --data-dir or --pg-config to \
                 choose places outside root's home.",
                user.name,
                self.folder.path().display(),
                self.bin.display()
            );
        }
        let home = self.folder.join("postgres");
        if home.join("data").exists() {
            let path = self.folder.join("password");
            let password =
                fs::read_to_string(&path).with_context(|| format!("could not read {}", path.display()))?;
            return Ok(Secret::new(password.trim_end()));
        }

        // Made under another name, so that a cluster that was cut short is never taken for a whole one.
        if home.join("new").exists() {
            fs::remove_dir_all(home.join("new"))?;
        }
        fs::create_dir_all(&home)?;
        self.chown(&home)?;
        let password = Secret::random();
        self.chown(&self.folder.write("password", password.expose())?)?;
        let mut initdb = self.command("initdb");
        initdb.args(["--username=postgres", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8"]);
        initdb.args(["--locale=C.UTF-8", "postgres/new"]);
        children.run("initdb", initdb, Some(&self.folder.join("postgres.log"))).await?;
        fs::rename(home.join("new"), home.join("data"))?;
        Ok(password)
    }
}
