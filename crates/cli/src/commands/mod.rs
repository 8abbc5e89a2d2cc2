//! The commands that people run, as their own Postgres role. All but `init` call the public SQL API alone.

mod apply;
mod attach;
mod bar;
mod chat;
mod control;
mod costs;
mod doctor;
mod draft;
mod eval;
mod feed;
pub mod follow;
mod init;
mod installation;
pub mod interrupt;
mod keyboard;
mod listing;
mod logs;
mod lookup;
mod mount;
pub mod optimize;
mod outcome;
mod output;
mod progress;
mod requests;
mod run;
mod show;
mod spawn;
mod volume;
mod warnings;

use std::process::ExitCode;

use client::database::Database;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Give a new agent a task, watch it work, and print its result
    Run(Box<run::Args>),
    /// Chat with a new agent, or continue a chat
    Chat(chat::Args),
    /// List agents, the newest first
    Ls(listing::LsArgs),
    /// Show an agent and its descendants, with status and cost
    Tree(output::AgentArgs),
    /// Show an agent's task, status, cost and errors
    Show(output::AgentArgs),
    /// Print an agent's transcript and its program's output
    Logs(logs::Args),
    /// Follow a batch or a trigger, with its rate, cost and time left
    Progress(progress::Args),
    /// Score definitions on an eval's examples, and compare them
    Eval(eval::Args),
    /// Search for instructions that score higher on an eval
    Optimize(Box<optimize::Args>),
    /// Show what was spent
    Costs(costs::Args),
    /// Give an agent another task
    Send(control::SendArgs),
    /// Answer an agent's question, or list the pending ones
    Answer(requests::AnswerArgs),
    /// Approve or deny a tool call, or list the pending ones
    Approve(requests::ApproveArgs),
    /// Stop an agent and its descendants
    Cancel(output::AgentArgs),
    /// Reopen the failed, timed-out and cancelled tasks of an agent and its descendants
    Resume(control::ResumeArgs),
    /// Load definitions, tools, triggers and the like from YAML
    Apply(apply::Args),
    /// Copy a folder into a volume, or copy files out of a volume or an agent's workspace
    #[command(subcommand)]
    Volume(volume::Command),
    /// Install pg_agents in a database, or upgrade, repair or remove it
    Init(init::Args),
    /// Check the installation, and say how to fix what is wrong
    Doctor(doctor::Args),
}

pub async fn run(command: Command) -> anyhow::Result<ExitCode> {
    let open = Database::open;
    match command {
        Command::Run(args) => return run::run(&open().await?, *args).await,
        Command::Chat(args) => return chat::run(&open().await?, args).await,
        Command::Send(args) => return control::send(&open().await?, args).await,
        Command::Progress(args) => return progress::run(&open().await?, args).await,
        Command::Eval(args) => return eval::run(&open().await?, args).await,
        Command::Optimize(args) => return optimize::run(&open().await?, *args).await,
        Command::Doctor(args) => return doctor::run(args).await,
        Command::Ls(args) => listing::ls(&open().await?, args).await?,
        Command::Tree(args) => listing::tree(&open().await?, args).await?,
        Command::Show(args) => show::run(&open().await?, args).await?,
        Command::Logs(args) => logs::run(&open().await?, args).await?,
        Command::Costs(args) => costs::run(&open().await?, args).await?,
        Command::Answer(args) => requests::answer(&open().await?, args).await?,
        Command::Approve(args) => requests::approve(&open().await?, args).await?,
        Command::Cancel(args) => control::cancel(&open().await?, args).await?,
        Command::Resume(args) => control::resume(&open().await?, args).await?,
        Command::Apply(args) => apply::run(args).await?,
        Command::Volume(command) => volume::run(&open().await?, command).await?,
        Command::Init(args) => init::run(args).await?,
    }
    Ok(ExitCode::SUCCESS)
}
