//! The worker's config file, whose values are the defaults of its flags.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use clap::Args;
use toml::Spanned;
use worker::config::Tables;

/// The config file's keys that are not flags.
const TABLES: [&str; 3] = ["providers", "secrets", "k8s_scopes"];

/// Gives each of the command's flags its `PG_AGENTS_*` variable, and the file's value as its default.
pub fn with_sources(command: clap::Command, file: &toml::Table) -> clap::Command {
    let mut command = command.mut_args(|flag| {
        let variable = format!("PG_AGENTS_{}", flag.get_id().as_str().to_uppercase());
        flag.env(variable)
    });
    for (key, value) in file.iter().filter(|(key, _)| !TABLES.contains(&key.as_str())) {
        command = command.mut_arg(key, |flag| flag.default_values(texts(value)));
    }
    command
}

/// A key's values, as they would follow its flag.
fn texts(value: &toml::Value) -> impl Iterator<Item = String> {
    let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    values.iter().map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_owned))
}

/// Refuses a file with an unknown key or a bad value. The error never quotes the line, which may hold a secret.
/// A key may be written with hyphens, as its flag is, and is returned with underscores.
pub fn read_file(path: Option<&Path>) -> anyhow::Result<toml::Table> {
    let Some(path) = path else { return Ok(toml::Table::new()) };
    let text = std::fs::read_to_string(path).with_context(|| format!("could not read {}", path.display()))?;
    let at = |offset, problem: &str| {
        let line = text[..text.floor_char_boundary(offset)].matches('\n').count() + 1;
        anyhow!("line {line} of {} {problem}", path.display())
    };
    let located = |mut error: toml::de::Error, what: &str| {
        // Without its input, an error names the key instead of quoting the line.
        error.set_input(None);
        let problem = format!("{what}: {}", error.to_string().trim_end().replace('\n', ", "));
        at(error.span().map_or(0, |span| span.start), &problem)
    };
    let keys: BTreeMap<Spanned<String>, toml::Value> =
        toml::from_str(&text).map_err(|error| located(error, "is not TOML"))?;
    let mut keys: Vec<_> = keys.iter().filter(|(key, _)| !TABLES.contains(&key.get_ref().as_str())).collect();
    keys.sort_by_key(|(key, _)| key.span().start);
    for (key, value) in keys {
        check_setting(key.get_ref(), value).map_err(|problem| at(key.span().start, &problem.to_string()))?;
    }
    toml::from_str::<Tables>(&text).map_err(|error| located(error, "is wrong"))?;
    Ok(text.parse::<toml::Table>()?.into_iter().map(|(key, value)| (key.replace('-', "_"), value)).collect())
}

/// Parses the value as its flag would, so that both have the same rules.
fn check_setting(key: &str, value: &toml::Value) -> anyhow::Result<()> {
    let command = crate::serve::Args::augment_args(clap::Command::new("worker").no_binary_name(true));
    let flags: Vec<_> = command.get_arguments().filter(|flag| flag.get_id() != "config").collect();
    let flag = flags.iter().find(|flag| *flag.get_id() == *key.replace('-', "_"));
    let Some(long) = flag.and_then(|flag| flag.get_long()) else {
        let keys: Vec<_> = flags.iter().map(|flag| flag.get_id().as_str()).chain(TABLES).collect();
        bail!("has the unknown key {key:?}. The keys are: {}", keys.join(", "));
    };
    ensure!(!value.is_table(), "makes {key} a table; write {key} = VALUE");
    let arguments: Vec<_> = texts(value).map(|text| format!("--{long}={text}")).collect();
    command.try_get_matches_from(arguments).map(drop).map_err(|error| {
        let message = error.to_string();
        let reason = message.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
        anyhow!("gives {key} a bad value: {}", reason.split_whitespace().collect::<Vec<_>>().join(" "))
    })
}
