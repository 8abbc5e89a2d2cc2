//! A database, and who to log in as.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use tokio_postgres::config::{ChannelBinding, Config, SslMode, SslNegotiation};

use super::conninfo::{self, Settings};
use super::tls::Tls;
use super::transport::Server;
use crate::secret::Secret;

/// Where Debian's and the upstream builds of Postgres put their sockets.
const SOCKET_FOLDERS: &str = "/var/run/postgresql,/tmp";

#[derive(Clone)]
pub struct Target {
    pub(super) servers: Arc<[Server]>,
    pub(super) tls: Tls,
    pub(super) connect_timeout: Duration,
    pub(super) needs_primary: bool,
    pub(super) user: String,
    password: Option<Secret>,
    database: String,
    options: Option<String>,
    application_name: String,
    channel_binding: ChannelBinding,
}

impl Target {
    /// Reads a URL or `key=value` pairs. `None` means `DATABASE_URL`. The `PG*` variables fill the gaps.
    pub fn parse(url: Option<&str>) -> anyhow::Result<Target> {
        let variable = |name: &str| std::env::var(name).ok();
        let text = url.map(str::to_owned).or_else(|| variable("DATABASE_URL")).unwrap_or_default();
        conninfo::parse(&text, variable).and_then(Target::from_settings).context(
            "could not use the connection string (its form is postgres://USER:PASSWORD@HOST:PORT/DATABASE)",
        )
    }

    fn from_settings(mut settings: Settings) -> anyhow::Result<Target> {
        let user = settings.remove("user").or_else(own_user_name).context("it names no user")?;
        let seconds = settings.get("connect_timeout").map_or(Ok(10), |seconds| seconds.parse::<u32>());
        let seconds = seconds.context("connect_timeout is not a whole number of seconds")?;
        Ok(Target {
            servers: servers(&settings)?.into(),
            tls: Tls::new(&settings)?,
            // As in libpq, 0 means no limit.
            connect_timeout: Duration::from_secs(if seconds == 0 { u32::MAX } else { seconds }.into()),
            needs_primary: match settings.get("target_session_attrs").map(String::as_str) {
                None | Some("any") => false,
                Some("read-write" | "primary") => true,
                Some(_) => bail!("target_session_attrs must be any, read-write or primary"),
            },
            channel_binding: match settings.get("channel_binding").map(String::as_str) {
                None | Some("prefer") => ChannelBinding::Prefer,
                Some("disable") => ChannelBinding::Disable,
                Some("require") => ChannelBinding::Require,
                Some(_) => bail!("channel_binding must be disable, prefer or require"),
            },
            password: settings.remove("password").map(Secret::new),
            database: settings.remove("dbname").unwrap_or_else(|| user.clone()),
            options: settings.remove("options"),
            application_name: settings.remove("application_name").unwrap_or_else(|| "pg-agents".to_owned()),
            user,
        })
    }

    pub fn database(&self) -> &str {
        &self.database
    }

    pub fn first_server(&self) -> Option<(&str, u16)> {
        self.servers.first().map(|server| (server.host.as_str(), server.port))
    }

    /// The same database as another role, without the `options` that were meant for this one.
    pub fn as_role(&self, role: &str, password: &Secret) -> Target {
        Target { user: role.to_owned(), password: Some(password.clone()), options: None, ..self.clone() }
    }

    pub fn named(&self, application_name: &str) -> Target {
        Target { application_name: application_name.to_owned(), ..self.clone() }
    }

    /// Starts each session with this setting. Poolers refuse that, so it is for direct connections.
    pub fn with_setting(mut self, name: &'static str, value: &str) -> Target {
        let options = self.options.get_or_insert_default();
        options.push_str(&format!(" -c {name}="));
        // The server splits options at whatever its locale calls a space, unless a backslash comes first.
        options.extend(value.chars().filter(char::is_ascii).flat_map(|character| ['\\', character]));
        self
    }

    /// The login, for a transport that is already open and, if it is to be, encrypted.
    pub(super) fn config(&self) -> Config {
        let mut config = Config::new();
        config.user(&self.user).dbname(&self.database).application_name(&self.application_name);
        config.ssl_mode(SslMode::Require).ssl_negotiation(SslNegotiation::Direct);
        config.channel_binding(self.channel_binding);
        if let Some(password) = &self.password {
            config.password(password.expose());
        }
        if let Some(options) = &self.options {
            config.options(options);
        }
        config
    }
}

fn own_user_name() -> Option<String> {
    Some(nix::unistd::User::from_uid(nix::unistd::geteuid()).ok()??.name)
}

fn servers(settings: &Settings) -> anyhow::Result<Vec<Server>> {
    let list = |key| settings.get(key).map(|text| text.split(',').collect::<Vec<_>>());
    let hosts = list("host").or(list("hostaddr")).unwrap_or_else(|| SOCKET_FOLDERS.split(',').collect());
    let addresses = list("hostaddr").unwrap_or_else(|| hosts.clone());
    let ports = list("port").unwrap_or(vec![""]);
    ensure!(addresses.len() == hosts.len(), "give one hostaddr for each host");
    ensure!(ports.len() == 1 || ports.len() == hosts.len(), "give one port, or one for each host");
    let server = |((host, address), port): ((&str, &str), &str)| {
        let port = if port.is_empty() { Ok(5432) } else { port.parse() };
        let port = port.context("the port is not a number up to 65535; write a / in a password as %2F")?;
        Ok(Server { host: host.to_owned(), address: address.to_owned(), port })
    };
    hosts.into_iter().zip(addresses).zip(ports.into_iter().cycle()).map(server).collect()
}
