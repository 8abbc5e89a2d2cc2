//! `pg-agents prices`: keeps the shipped models' prices current, from the genai-prices table.

mod convert;
mod source;

use std::io::Write;
use std::time::Duration;

use anyhow::Context;
use client::database::Database;
use client::terminal::Stream;
use serde_json::Value;
use tokio_postgres::types::Json;

const TABLE_URL: &str = "https://genai-prices.pydantic.dev/v1/prices";
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Load today's OpenAI and Anthropic prices. Needs agents_admin; models that you registered are kept
    Refresh {
        /// The genai-prices table
        #[arg(long, value_name = "URL_OR_FILE", default_value = TABLE_URL)]
        from: String,
        /// Print the extension's sql/budgets/prices.sql, and change no database
        #[arg(long)]
        print_sql: bool,
    },
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let Command::Refresh { from, print_sql } = args.command;
    let table = read(&from).await.with_context(|| {
        format!("could not read the price table {from}; --from takes another URL, or a downloaded copy")
    })?;
    let providers = source::parse(&table).with_context(|| format!("{from} is not a genai-prices table"))?;
    let today = jiff::tz::Offset::UTC.to_datetime(jiff::Timestamp::now()).date();
    let (models, skipped) = convert::current_models(&providers, today);
    for (model, reason) in skipped {
        Stream::Err.say(format!("Skipped {model}: {reason:#}. Use register_model to price it yourself."));
    }
    anyhow::ensure!(!models.is_empty(), "{from} has no current OpenAI or Anthropic model");

    if print_sql {
        return Ok(std::io::stdout().write_all(install_script(&models).as_bytes())?);
    }
    let Database(client) = Database::open().await?;
    client
        .execute("SELECT agents.load_prices($1::jsonb)", &[&Json(&models)])
        .await
        .context("could not store the prices")?;
    Stream::Out.say(format!("Loaded the prices of {} models from genai-prices.", models.len()));
    Ok(())
}

async fn read(from: &str) -> anyhow::Result<Vec<u8>> {
    if !from.starts_with("https://") && !from.starts_with("http://") {
        return Ok(tokio::fs::read(from).await?);
    }
    let response = reqwest::Client::builder().timeout(DOWNLOAD_TIMEOUT).build()?.get(from).send().await?;
    Ok(response.error_for_status()?.bytes().await?.into())
}

/// One model a line, so that a change of price is a change of one line.
fn install_script(models: &[Value]) -> String {
    let credit = include_str!("credit.txt").lines().map(|line| format!("-- {line}").trim_end().to_owned());
    let credit = credit.collect::<Vec<_>>().join("\n");
    // A model's name has only letters, digits, dots and dashes, so it can't end the quoting.
    let models = models.iter().map(Value::to_string).collect::<Vec<_>>().join(",\n");
    format!(
        "{credit}\n\nSELECT agents_private.store_prices('shipped', $prices$[\n{models}\n]$prices$::pg_catalog.jsonb);\n"
    )
}

#[cfg(test)]
mod tests {
    use worker::default_model;

    #[test]
    fn each_default_model_is_shipped_with_a_price() {
        let shipped = include_str!("../../../../sql/budgets/prices.sql");
        for provider in ["openai", "anthropic"] {
            let model = default_model(provider).expect("a default");
            assert!(shipped.contains(&format!(r#"{{"model":"{model}","#)), "{model} is not shipped");
        }
    }
}
