//! `costs`: the ledger, summed by model, definition, agent, tree or day.

use client::database::{Database, json_array};
use client::table::Column::{Number, Text};
use client::terminal::{Stream, Style, print_json};
use client::{format, table};
use pg::params;
use rust_decimal::Decimal;
use serde::Deserialize;
use uuid::Uuid;

use super::lookup::{self, TREE};
use super::output::Output;

/// The definition that the call `c` ran under, which its agent may have left since. The names are read once, and not
/// for each call in the ledger.
const DEFINITION_NAME: &str = "coalesce(
    (SELECT jsonb_object_agg(d.id, d.name) FROM (SELECT d.id, min(d.known_as) AS name FROM agents.agent_definitions d GROUP BY d.id) d)
    ->> c.definition_id, left(c.definition_id, 8), 'unknown')";

const CALLS_IN_TREE: &str =
    "tree, LATERAL (SELECT * FROM agents.llm_request_costs c WHERE c.agent_id = tree.id OFFSET 0) c";

#[derive(clap::Args)]
pub struct Args {
    /// Only this agent and its descendants
    agent: Option<String>,
    /// What to sum by. Days are in UTC
    #[arg(long, value_enum, default_value = "model")]
    by: By,
    /// Only the last N days, including today [default: all time]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(1..=100_000))]
    days: Option<i32>,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum By {
    Model,
    Definition,
    Agent,
    Root,
    Day,
}

#[derive(Default, Deserialize)]
struct Sum {
    #[serde(alias = "model", alias = "definition", alias = "agent", alias = "root", alias = "day")]
    key: String,
    name: Option<String>,
    calls: i64,
    input_tokens: i64,
    cached_input_tokens: i64,
    output_tokens: i64,
    cost_usd: Decimal,
    estimated_usd: Decimal,
}

pub async fn run(db: &Database, args: Args) -> anyhow::Result<()> {
    let (top, tree, calls) = match &args.agent {
        Some(agent) => (Some(lookup::agent(db, agent).await?), TREE, CALLS_IN_TREE),
        None => (None, "", "agents.llm_request_costs c"),
    };
    let name = ", (SELECT a.name FROM agents.agents a WHERE a.id = s.key) AS name";
    let (title, key, name) = match args.by {
        By::Model => ("model", "c.model", ""),
        By::Definition => ("definition", DEFINITION_NAME, ""),
        By::Agent => ("agent", "c.agent_id", name),
        By::Root => ("root", "(SELECT a.root_id FROM agents.agents a WHERE a.id = c.agent_id)", name),
        By::Day => ("day", "(c.created_at AT TIME ZONE 'UTC')::date", ""),
    };
    let order = if matches!(args.by, By::Day) { "s.key" } else { "s.cost_usd DESC, s.key" };
    let sql = format!(
        "{tree}
         SELECT s.key AS {title} {name}, s.calls, s.input_tokens, s.cached_input_tokens, s.output_tokens, s.cost_usd,
                s.estimated_usd
         FROM (SELECT {key} AS key, count(*) AS calls, coalesce(sum(c.input_tokens), 0) AS input_tokens,
                      coalesce(sum(c.cached_input_tokens), 0) AS cached_input_tokens,
                      coalesce(sum(c.output_tokens), 0) AS output_tokens, trim_scale(sum(c.cost_usd)) AS cost_usd,
                      coalesce(trim_scale(sum(c.cost_usd) FILTER (WHERE c.estimated)), 0) AS estimated_usd
               FROM {calls}
               WHERE $2 IS NULL OR c.created_at >= date_trunc('day', now(), 'UTC') - ($2 - 1) * interval '24 hours'
               GROUP BY 1) s
         ORDER BY {order}"
    );
    let sums = db.many_lookups::<Sum>(&sql, params![top, args.days]).await?;
    if args.output.json {
        print_json(&json_array(&sums));
        return Ok(());
    }

    let total = sums.iter().fold(Sum { key: "total".to_owned(), ..Sum::default() }, |total, sum| Sum {
        calls: total.calls + sum.calls,
        input_tokens: total.input_tokens + sum.input_tokens,
        cached_input_tokens: total.cached_input_tokens + sum.cached_input_tokens,
        output_tokens: total.output_tokens + sum.output_tokens,
        cost_usd: total.cost_usd + sum.cost_usd,
        estimated_usd: total.estimated_usd + sum.estimated_usd,
        ..total
    });
    let cells = |style: Style, sum: &Sum| {
        let key = sum.key.parse::<Uuid>().map_or_else(|_| sum.key.clone(), format::short);
        [
            style.of(sum.name.as_ref().map_or_else(|| key.clone(), |name| format!("{key} {name}"))),
            style.of(sum.calls),
            style.of(sum.input_tokens),
            style.of(sum.cached_input_tokens),
            style.of(sum.output_tokens),
            style.of(format::usd(sum.cost_usd)),
        ]
    };
    let title = title.to_uppercase();
    table::print(
        [Text(&title), Number("CALLS"), Number("INPUT"), Number("CACHED"), Number("OUTPUT"), Number("COST")],
        sums.iter().map(|sum| cells(Style::Normal, sum)).chain([cells(Style::Bold, &total)]),
    );
    if !total.estimated_usd.is_zero() {
        let estimated = format::usd(total.estimated_usd);
        Stream::Out
            .say(format!("{estimated} of that is an upper bound, for calls whose usage never arrived."));
    }
    Ok(())
}
