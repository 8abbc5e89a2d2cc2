//! Calls to the outside that the operator has allowed.

mod hosts;
pub mod http_tool;
mod secrets;

use std::sync::LazyLock;
use std::time::Duration;

pub use hosts::Hosts;
pub use secrets::{Bound, SecretSettings, Secrets};

#[derive(clap::Args)]
#[group(id = "outbound")]
pub struct Settings {
    /// A host that tools, webhooks and sandboxes may reach; it repeats, and *.example.com covers subdomains
    #[arg(long, value_name = "HOST[:PORT]", value_delimiter = ',', value_parser = hosts::check)]
    pub allow_host: Vec<String>,
}

impl Settings {
    pub fn hosts(&self) -> Hosts {
        Hosts::parse(&self.allow_host).unwrap_or_default()
    }
}

/// It follows no redirects, which could lead to a host that is not listed.
pub fn client() -> reqwest::Client {
    static CLIENT: LazyLock<reqwest::Client> = LazyLock::new(|| {
        let builder = || {
            reqwest::Client::builder()
                .redirect(reqwest::redirect::Policy::none())
                .connect_timeout(Duration::from_secs(10))
                .user_agent(concat!("pg-agents/", env!("CARGO_PKG_VERSION")))
        };
        // A machine with no root certificates can still speak plain HTTP.
        builder().build().or_else(|_| builder().tls_certs_only([]).build()).expect("TLS is set up in main")
    });
    CLIENT.clone()
}

/// Why a request failed, without its URL, which may hold a secret.
pub fn failure(error: reqwest::Error) -> String {
    format!("{:#}", anyhow::Error::from(error.without_url()))
}
