//! The scripted model server as a program, for the benchmark and the checks of Compose and the packages.
//!
//! Usage: `scripted-provider [ADDRESS]`. It prints its base URL, gives every call the same short reply, and
//! keeps nothing. It asks for the key in `SCRIPTED_PROVIDER_KEY` if that is set, and
//! `SCRIPTED_PROVIDER_REPLY` sets the reply.

use std::env;

use anyhow::Context;
use pg_agents_tests::provider::{Options, Provider, Reply};

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let address = env::args().nth(1).unwrap_or_else(|| "127.0.0.1:0".to_owned());
    let options = Options {
        listen: address
            .parse()
            .with_context(|| format!("{address} is not an address such as 127.0.0.1:8080"))?,
        api_key: env::var("SCRIPTED_PROVIDER_KEY").ok(),
        // Rules about earlier replies need a memory, and other gateways must be able to call it too.
        enforce_rules: false,
        remember: false,
        ..Options::default()
    };
    let reply = env::var("SCRIPTED_PROVIDER_REPLY").unwrap_or("Hello from the scripted provider.".to_owned());
    let provider = Provider::start_with(options, move |_| Reply::text(&reply)).await;
    println!("{}", provider.url());
    std::future::pending().await
}
