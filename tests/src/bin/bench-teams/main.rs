//! Measures what teams gain: time from children in parallel, and tokens from forks. `bench/run` starts it.
//!
//! Usage: `bench-teams [--check]`. With `--check` it runs both on a tiny scale, and judges nothing.

mod children;
mod forks;

use std::process::ExitCode;
use std::time::Duration;

/// How many children, and how many forks.
const TEAM: usize = 10;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let is_check = match &arguments[..] {
        [] => false,
        [flag] if flag == "--check" => true,
        _ => {
            eprintln!("usage: bench-teams [--check]");
            return ExitCode::from(2);
        }
    };
    let (delay, context) = if is_check { (Duration::ZERO, 50) } else { (Duration::from_secs(3), 2_000) };

    eprintln!("Running one child, then {TEAM}");
    let [one, many] = children::seconds_for([1, TEAM], delay).await;
    eprintln!("Running {TEAM} forks, then {TEAM} agents, on llama.cpp. This takes some minutes.");
    let tokens = forks::uncached_tokens(context).await;
    if is_check {
        println!("Every child and every fork finished, and llama.cpp counted their tokens.");
        return ExitCode::SUCCESS;
    }

    let ratio = many / one;
    let saving = 100.0 * (1.0 - (tokens.source + tokens.forks) as f64 / tokens.separate as f64);
    let (is_parallel, is_thrifty) = (ratio < 2.0, saving >= 85.0);
    let verdict = |met| if met { "met" } else { "MISSED" };
    println!("\nChildren on a model that takes {delay:?}, from their parent's spawn to its result:");
    println!("  1 child {one:.2} s, {TEAM} children {many:.2} s");
    println!("  {ratio:.2}x the time; target under 2x  {}", verdict(is_parallel));
    println!(
        "\nUncached input tokens for {TEAM} questions on {context} tokens of context, by llama.cpp's count:"
    );
    println!(
        "  forks {} and their source {}, separate agents {}",
        tokens.forks, tokens.source, tokens.separate
    );
    println!("  {saving:.1}% fewer, with the source counted; target 85%  {}", verdict(is_thrifty));
    if is_parallel && is_thrifty { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
