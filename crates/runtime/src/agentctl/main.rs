//! `agentctl`: PID 1 of every sandbox, and the commands that it offers to the programs in one.

mod agents_md;
mod commands;
mod confine;
mod edit;
mod enter;
mod exec;
mod file_tools;
mod files;
mod init;
mod link;
mod link_host;
mod loopback;
mod overlay;
mod pod;
mod process;
mod push;
mod sandbox;
mod server;
mod text_file;
mod view;
mod volumes;

use std::process::ExitCode;

use pg_agents_runtime::entry::{ENTER, MOUNT_OVERLAY, TRY_OVERLAY, UNMOUNT_OVERLAYS, UNPACK};
use pg_agents_runtime::link::STAND_BY;

const USAGE: &str = "\
usage: agentctl task            print the oldest open task, as JSON
       agentctl sql QUERY       run SQL as this agent, and print its rows with tabs between the columns
       agentctl submit JSON     answer the oldest open task
       agentctl fail MESSAGE    report that it cannot be done
       agentctl push-image [--from IMAGE] [--add SOURCE PATH]... [--env NAME=VALUE]... [-- COMMAND...]
                                add files to an image (by default this one), push it, and print its name
Pass - to read QUERY, JSON or MESSAGE from stdin.";

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().skip(1).map(|it| it.to_string_lossy().into_owned()).collect();
    let outcome = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["init"] => init::run(false),
        [STAND_BY] => init::run(true),
        [process::BECOME, input, program, ref rest @ ..] => process::become_program(input, program, rest),
        [ENTER, entry, program, ref rest @ ..] => enter::run(entry, program, rest),
        [TRY_OVERLAY, folder] => enter::try_overlay(folder),
        [MOUNT_OVERLAY, lower, place, size_mb] => overlay::mount_on_host(lower, place, size_mb),
        [UNMOUNT_OVERLAYS, folder] => overlay::unmount_all(folder),
        [UNPACK, folder] => overlay::unpack(folder),
        ["set-up-pod", version, agentctl, ref folders @ ..] => pod::prepare(version, agentctl, folders),
        ["check-network"] => pod::check_network(),
        ["task"] => commands::task(),
        ["sql", query] => commands::sql(query),
        ["submit", result] => commands::submit(result),
        ["fail", message] => commands::fail(message),
        ["push-image", ref rest @ ..] if !matches!(rest, [] | ["--help" | "-h"]) => push::run(rest),
        ["push-image", _] | ["help" | "--help" | "-h"] => {
            println!("{USAGE}");
            Ok(())
        }
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    if let Err(error) = outcome {
        eprintln!("agentctl: {error:#}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
