//! llama.cpp's server, as a provider of the worker's and the default model.

use std::net::SocketAddr;

use anyhow::Context;
use base::secret::Secret;
use nix::sys::signal::Signal;
use serde::Deserialize;
use serde_json::json;
use tokio::process::Command;
use tokio_postgres::Client;

use super::children::Children;
use super::folder::Folder;
use super::models::LocalModel;
use super::ports;

pub const PROVIDER: &str = "llama.cpp";

/// What `/props` says of the loaded model.
#[derive(Deserialize)]
struct Properties {
    default_generation_settings: Generation,
    chat_template_caps: Template,
}

#[derive(Deserialize)]
struct Generation {
    n_ctx: u32,
}

#[derive(Deserialize)]
struct Template {
    supports_tools: bool,
}

pub struct Server {
    model: String,
    address: SocketAddr,
    key: Secret,
    properties: Properties,
}

impl Server {
    pub async fn start(
        model: LocalModel,
        folder: &Folder,
        children: &mut Children,
    ) -> anyhow::Result<Server> {
        let (address, key) = (ports::free(ports::loopback(0))?, Secret::random());
        let mut command = Command::new(&model.llama_server);
        command.arg("--model").arg(&model.file).args([
            "--host",
            "127.0.0.1",
            "--port",
            &address.port().to_string(),
        ]);
        // One call at a time has the whole context, and the gateway queues the rest.
        command.args(["--parallel", "1"]).env("LLAMA_API_KEY", key.expose());
        // Its own defaults can take more memory than a laptop has.
        for (name, value) in [("LLAMA_ARG_CTX_SIZE", "16384"), ("LLAMA_ARG_CACHE_RAM", "1024")] {
            if std::env::var_os(name).is_none() {
                command.env(name, value);
            }
        }
        // Its own default, 0.8, is meant for chat, and labels and queries should vary less.
        command.arg("--temp").arg(std::env::var_os("LLAMA_ARG_TEMPERATURE").unwrap_or("0.2".into()));
        children.start("llama.cpp", command, Signal::SIGTERM, Some(&folder.join("llama.log")))?;

        let client = ports::client()?;
        let ask = || async {
            let response =
                client.get(format!("http://{address}/props")).bearer_auth(key.expose()).send().await?;
            Ok(response.error_for_status()?.bytes().await?)
        };
        let properties = serde_json::from_slice(&children.until_ready("llama.cpp", ask).await?)
            .context("llama.cpp did not describe its model")?;
        Ok(Server { model: model.name, address, key, properties })
    }

    /// Its entry under `[providers]` in the worker's config.
    pub fn provider(&self) -> toml::Table {
        let (base_url, key) = (format!("http://{}/v1", self.address), self.key.expose());
        toml::toml! {
            base_url = base_url
            api_key = key
            max_in_flight = 1
        }
    }
}

/// Makes the local model the default. With none, a model from an earlier start stops being the default.
pub async fn set_default(superuser: &Client, server: Option<&Server>) -> anyhow::Result<()> {
    let Some(server) = server else {
        let retire = "SELECT agents.register_model(model, api, 0, 0, jsonb_build_object('provider', provider, 'default', false))
                      FROM agents.model_metadata WHERE is_default AND provider = $1";
        superuser.execute(retire, &[&PROVIDER]).await?;
        return Ok(());
    };
    let context_window = server.properties.default_generation_settings.n_ctx;
    let options = json!({
        "provider": PROVIDER,
        "default": true,
        "tool_style": if server.properties.chat_template_caps.supports_tools { "native" } else { "json" },
        "context_window": context_window,
        "media": [],
        "max_output_tokens": context_window / 8,
    });
    let register = "SELECT agents.register_model($1, 'chat', 0, 0, $2)";
    superuser.execute(register, &[&server.model, &options]).await.context("could not register the model")?;
    Ok(())
}
