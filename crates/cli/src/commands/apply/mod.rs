//! `apply`: makes the database match YAML files, in one transaction.

mod automations;
mod manifest;
mod node;

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::ensure;
use client::database::Database;
use client::table;
use client::table::Column::Text;
use client::terminal::{Stream, Style, print_json};
use manifest::{Entry, Kind};
use pg::params;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::output::Output;

#[derive(clap::Args)]
pub struct Args {
    /// YAML with definitions, tools, schemas, triggers, schedules, daemons and webhooks, or - for stdin
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// Check the files against the database and say what would change, but store nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Copy, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
enum Change {
    Created,
    Changed,
    Unchanged,
}

#[derive(Serialize)]
struct Report<'a> {
    kind: String,
    name: &'a str,
    change: Change,
    /// The keys whose values changed.
    keys: BTreeSet<String>,
    /// A new webhook's.
    #[serde(skip_serializing_if = "Option::is_none")]
    secret: Option<String>,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let entries = manifest::read(&args.files)?;
    let db = Database::open().await?;
    db.script("BEGIN").await?;
    let mut before = Vec::new();
    for entry in &entries {
        before.push(stored(&db, entry).await?);
    }
    let mut reports = Vec::new();
    let mut new_definitions: Vec<_> = (entries.iter().zip(&before))
        .filter_map(|(entry, before)| (entry.kind == Kind::Definition && before.is_none()).then_some(entry))
        .collect();
    for (entry, before) in entries.iter().zip(before) {
        if entry.kind == Kind::Definition {
            define_new(&db, std::mem::take(&mut new_definitions)).await?;
        }
        let secret = load(&db, entry, before.as_ref()).await.map_err(|refusal| entry.locate(refusal))?;
        let (change, keys) = match (before, stored(&db, entry).await?) {
            (Some(before), Some(after)) if before != after => {
                (Change::Changed, changed_keys(&before, &after))
            }
            (Some(_), _) => (Change::Unchanged, BTreeSet::new()),
            (None, _) => (Change::Created, BTreeSet::new()),
        };
        let secret = secret.filter(|_| !args.dry_run);
        reports.push(Report { kind: entry.kind.to_string(), name: &entry.name, change, keys, secret });
    }
    db.script(if args.dry_run { "ROLLBACK" } else { "COMMIT" }).await?;

    if args.output.json {
        print_json(&serde_json::to_string(&reports)?);
    } else {
        print(&reports);
    }
    if args.dry_run {
        Stream::Err.say("That was a dry run, so nothing was kept.");
    }
    Ok(())
}

fn print(reports: &[Report]) {
    let rows = reports.iter().map(|Report { kind, name, change, keys, .. }| {
        let style = if *change == Change::Unchanged { Style::Dim } else { Style::Green };
        let keys = Vec::from_iter(keys.iter().map(String::as_str)).join(", ");
        let name = if keys.is_empty() { name.to_string() } else { format!("{name} ({keys})") };
        [style.of(change), Style::Normal.of(kind), Style::Normal.of(name)]
    });
    table::print([Text("CHANGE"), Text("KIND"), Text("NAME")], rows);
    for Report { name, secret, .. } in reports {
        if let Some(secret) = secret {
            Stream::Out
                .say(format!("The signing secret of the webhook \"{name}\", shown only this once: {secret}"));
        }
    }
}

fn changed_keys(before: &Value, after: &Value) -> BTreeSet<String> {
    let keys = [before, after].into_iter().filter_map(Value::as_object).flat_map(Map::keys);
    keys.filter(|key| before.get(key) != after.get(key)).cloned().collect()
}

/// What the caller has under the entry's name, with the keys that it has in a file.
async fn stored(db: &Database, entry: &Entry) -> anyhow::Result<Option<Value>> {
    let own = |value: &str, view: &str| {
        format!("SELECT {value} FROM agents.{view} v WHERE v.name = $1 AND v.owner = current_user::text")
    };
    let automation = |more: &str| {
        own(&format!("v.options || jsonb_build_object('definition', v.definition{more})"), "automations")
            + " AND v.kind = $2 AND v.user_id IS NOT DISTINCT FROM agents.current_end_user()"
    };
    let query = match entry.kind {
        Kind::Script => {
            "SELECT v.options || jsonb_build_object('default', v.is_default) FROM agents.model_metadata v
                         WHERE v.model = $1 AND v.options ? 'replies'"
                .to_owned()
        }
        Kind::Schema => own("v.json_schema", "message_schemas"),
        Kind::Tool => own("v.spec", "tools"),
        Kind::Definition => own("v.spec", "agent_definitions"),
        Kind::Webhook => own("jsonb_build_object('url', v.url, 'events', v.events)", "webhooks"),
        Kind::Trigger => automation(
            ", 'on_table', (SELECT c.oid::regclass::text FROM pg_class c WHERE c.oid = v.relation),
             'table_columns', v.columns_hash",
        ),
        Kind::Schedule => automation(""),
        Kind::Daemon => automation(
            ", 'pending', v.relation::text,
             'definition_id', (SELECT a.definition_id FROM agents.agents a WHERE a.id = v.agent_id)",
        ),
    };
    db.value(&format!("SELECT ({query})"), params![entry.name, entry.kind.to_string()]).await
}

/// A definition must come after the new ones in its `can_spawn`, wherever they are in the files.
async fn define_new(db: &Database, mut waiting: Vec<&Entry>) -> anyhow::Result<()> {
    while !waiting.is_empty() {
        let needs = |entry: &Entry, child: &Entry| {
            child.name != entry.name
                && entry.spec["can_spawn"].as_array().is_some_and(|names| names.contains(&json!(child.name)))
        };
        let ready = waiting.iter().position(|entry| !waiting.iter().any(|child| needs(entry, child)));
        let entry = waiting.remove(ready.unwrap_or(0));
        let mut spec = entry.spec.clone();
        // New definitions that name each other: one is first stored without its children, so that the name exists.
        if let (None, Some(keys)) = (ready, spec.as_object_mut()) {
            keys.remove("can_spawn");
        }
        db.execute(DEFINE_AGENT, params![entry.name, spec]).await.map_err(|refusal| entry.locate(refusal))?;
    }
    Ok(())
}

const DEFINE_AGENT: &str = "SELECT agents.define_agent($1, $2)";

/// Returns the signing secret of a new webhook.
async fn load(db: &Database, entry: &Entry, stored: Option<&Value>) -> anyhow::Result<Option<String>> {
    let call = async |sql| db.execute(sql, params![entry.name, entry.spec]).await;
    match entry.kind {
        Kind::Script => {
            ensure!(entry.spec["replies"].is_array(), "replies must be a list");
            call("SELECT agents.script_model($1, $2 -> 'replies', $2 - 'replies')").await?
        }
        Kind::Schema => call("SELECT agents.register_message_schema($1, $2, $2 ->> 'description')").await?,
        Kind::Tool => call("SELECT agents.define_tool($1, $2)").await?,
        Kind::Definition => call(DEFINE_AGENT).await?,
        Kind::Webhook => return automations::webhook(db, entry, stored.is_some()).await,
        Kind::Trigger => automations::trigger(db, entry, stored).await?,
        Kind::Schedule => automations::schedule(db, entry, stored).await?,
        Kind::Daemon => automations::daemon(db, entry, stored).await?,
    }
    Ok(None)
}
