//! `pg-agents dev`: a private Postgres, a worker and a model, in one foreground command.

mod children;
mod folder;
mod installer;
mod llama;
mod llama_install;
mod models;
mod ports;
mod postgres;
mod server_install;
mod worker;

use std::ffi::OsString;
use std::io::Write;
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, bail};
use client::terminal::Stream;
use dashboard::Address;
use tokio::process::Command;
use tokio::signal::unix::{SignalKind, signal};

use self::children::Children;
use self::folder::Folder;
use self::postgres::Postgres;
use self::server_install::ServerInstall;

#[derive(clap::Args, Debug)]
pub struct Args {
    /// Keeps the database in this folder, from one start to the next [default: a temporary one]
    #[arg(long, value_name = "FOLDER")]
    data_dir: Option<PathBuf>,

    /// Postgres's port on 127.0.0.1 [default: a free one]
    #[arg(long)]
    port: Option<u16>,

    /// The gateway's address [default: a free port on 127.0.0.1]
    #[arg(long, env = "PG_AGENTS_LISTEN", value_name = "ADDRESS")]
    listen: Option<SocketAddr>,

    /// The dashboard's address, or `off` [default: 127.0.0.1:5053, or else a free port]
    #[arg(long, env = "PG_AGENTS_DASHBOARD", value_name = "ADDRESS", value_parser = Address::parse)]
    dashboard: Option<Address>,

    /// The worker's config file
    #[arg(long, env = "PG_AGENTS_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,

    /// The pg_config of a Postgres that has the extension [default: the first that is found]
    #[arg(long, value_name = "PROGRAM")]
    pg_config: Option<PathBuf>,

    /// Runs this model, even if there is a provider's key: qwen3-4b-instruct, smollm3-3b, smollm2-135m-instruct or a GGUF file
    #[arg(long, env = "PG_AGENTS_LOCAL_MODEL", value_name = "MODEL", value_parser = models::Choice::parse)]
    local_model: Option<models::Choice>,

    /// Runs no local model, even if there is no provider's key: for tests on a scripted model
    #[arg(long, conflicts_with = "download_only")]
    no_local_model: bool,

    /// Installs llama.cpp and the local model, prints the paths of llama-server and of the model, and starts nothing
    #[arg(long, conflicts_with = "command")]
    download_only: bool,

    /// A command to run with DATABASE_URL set. Everything stops when it ends.
    #[arg(last = true)]
    command: Vec<OsString>,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    let folder = Folder::open(args.data_dir.as_deref())?;
    let mut children = Children::default();

    let outcome = tokio::select! {
        biased;
        _ = interrupt.recv() => None,
        _ = terminate.recv() => None,
        _ = hangup.recv() => None,
        outcome = serve(&args, &folder, &mut children) => Some(outcome),
    };
    children.stop().await;
    worker::remove_sandboxes(&folder).await;
    match outcome {
        None if args.download_only => bail!("stopped before the download ended"),
        None if !args.command.is_empty() => bail!("stopped before the command ended"),
        outcome => outcome.unwrap_or(Ok(())),
    }
}

async fn serve(args: &Args, folder: &Folder, children: &mut Children) -> anyhow::Result<()> {
    if args.download_only {
        let model = models::obtain(args.local_model.as_ref(), folder, children).await?;
        return Ok(writeln!(
            std::io::stdout(),
            "{}\n{}",
            model.llama_server.display(),
            model.file.display()
        )?);
    }
    let install = ServerInstall::find(args.pg_config.as_deref())?;
    let mut config = crate::config_file::read_file(args.config.as_deref())?;
    let dashboard = worker::place_dashboard(args.dashboard, &mut config)?;
    let postgres = Postgres::start(&install, folder, args.port, children).await?;

    let has_key = |name| std::env::var_os(name).is_some_and(|key| !key.is_empty());
    let has_provider = has_key("OPENAI_API_KEY") || has_key("ANTHROPIC_API_KEY");
    let local = if !args.no_local_model && (args.local_model.is_some() || !has_provider) {
        let model = models::obtain(args.local_model.as_ref(), folder, children).await?;
        Some(llama::Server::start(model, folder, children).await?)
    } else {
        None
    };
    llama::set_default(&postgres.superuser, local.as_ref()).await?;
    let gateway = worker::start(&postgres, local.as_ref(), config, args.listen, folder, children).await?;

    let kept = if args.data_dir.is_some() { "kept in" } else { "deleted on exit, in" };
    Stream::Err.say(format!("Model:    {}", postgres.default_model().await?));
    Stream::Err.say(format!("Gateway:  http://{gateway}"));
    if let Some(address) = dashboard {
        Stream::Err.say(format!(
            "Browse:   http://{address} (log in as postgres, with the connection string's password)"
        ));
    }
    Stream::Err.say(format!("Postgres: {}, {kept} {}", install.version, folder.path().display()));

    let Some((program, arguments)) = args.command.split_first() else {
        Stream::Err.say("Ready. Ctrl-C stops it all. Connect with psql to:");
        writeln!(std::io::stdout(), "{}", postgres.url()).context("could not print the connection string")?;
        return Err(children.failure().await);
    };
    let path = std::env::var_os("PATH").unwrap_or_default();
    let own_folder = std::env::current_exe()?.parent().map(PathBuf::from);
    let path = std::env::join_paths(
        own_folder.into_iter().chain(std::env::split_paths(&path)).chain([install.bin]),
    )?;
    let mut command = Command::new(program);
    command.args(arguments).env("DATABASE_URL", postgres.url()).env("PATH", path);
    children.run_in_foreground(&program.to_string_lossy(), command).await
}
