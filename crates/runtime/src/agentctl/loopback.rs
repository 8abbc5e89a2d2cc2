//! The loopback ports that are forwarded to the link, so that stock SDKs and Postgres drivers work unchanged.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use pg_agents_runtime::link::{HTTP_PORT, IMAGES_PORT, PROXY_PORT, SQL_PORT, Service, credentials};
use tokio::net::TcpListener;

use crate::link::Link;

pub const HOST: &str = "127.0.0.1";
const PORTS: [(u16, Service); 4] = [
    (SQL_PORT, Service::Sql),
    (HTTP_PORT, Service::Http),
    (PROXY_PORT, Service::Proxy),
    (IMAGES_PORT, Service::Images),
];

impl Link {
    /// Starts forwarding, and returns the variables that point clients at the ports.
    pub async fn forward_ports(
        &self,
        services: &[Service],
        run_key: &str,
    ) -> io::Result<BTreeMap<String, String>> {
        for (port, service) in PORTS.into_iter().filter(|(_, service)| services.contains(service)) {
            tokio::spawn(self.clone().forward(TcpListener::bind((HOST, port)).await?, service));
        }
        if !services.contains(&Service::Sql) {
            return Ok(BTreeMap::new());
        }
        let gateway = format!("http://{HOST}:{HTTP_PORT}");
        let variables = [
            ("PGHOST", HOST.to_owned()),
            ("PGPORT", SQL_PORT.to_string()),
            ("PGSSLMODE", "disable".to_owned()),
            ("PGPASSWORD", run_key.to_owned()),
            ("OPENAI_BASE_URL", format!("{gateway}/v1")),
            ("OPENAI_API_BASE", format!("{gateway}/v1")),
            ("OPENAI_API_KEY", run_key.to_owned()),
            ("PG_AGENTS_MCP_URL", format!("{gateway}/mcp")),
            ("PG_AGENTS_CREDENTIALS_URL", credentials::route_url()),
            ("ANTHROPIC_BASE_URL", gateway),
            ("ANTHROPIC_API_KEY", run_key.to_owned()),
        ];
        Ok(variables.into_iter().map(|(name, value)| (name.to_owned(), value)).collect())
    }

    async fn forward(self, listener: TcpListener, service: Service) {
        loop {
            let Ok((mut client, _)) = listener.accept().await else {
                // Out of file descriptors, until some connection closes.
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            let link = self.clone();
            tokio::spawn(async move {
                client.set_nodelay(true)?;
                tokio::io::copy_bidirectional(&mut client, &mut link.open(service).await?).await
            });
        }
    }
}
