//! Calls to the outside that the operator has allowed.

mod hosts;
pub mod http_tool;
mod secrets;

use std::sync::LazyLock;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC};

pub use hosts::Hosts;
pub use secrets::{Bound, SecretSettings, Secrets};

pub const SHOWN_BYTES: usize = 100_000;
/// What is percent-encoded in a part of a URL.
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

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

/// What a model is shown of an answer from outside.
pub fn cut_short(mut text: String) -> String {
    if text.len() > SHOWN_BYTES {
        text.truncate(text.floor_char_boundary(SHOWN_BYTES));
        text.push_str("\n[The answer was cut off here.]");
    }
    text
}
