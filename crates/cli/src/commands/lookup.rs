//! Finding the agent that a person means, and its descendants.

use anyhow::{Context, bail};
use client::database::Database;
use client::format::{duration, excerpt};
use client::status::Status;
use pg::params;
use serde::Deserialize;
use uuid::Uuid;

/// A shorter prefix is more likely a typo than an id.
const SHORTEST_PREFIX: usize = 4;

/// Opens a query with `tree`: the agent `$1`, and all that are under it. Run it with `many_lookups`.
pub const TREE: &str = "WITH RECURSIVE tree(id, depth) AS (
    SELECT $1, 0
    UNION ALL
    SELECT child.id, tree.depth + 1
    FROM tree, LATERAL (SELECT a.id FROM agents.agents a WHERE a.parent_id = tree.id OFFSET 0) child)";

/// The name of the definition of `a`, a row of `agents`. One that an agent wrote has only its hash. It uses an
/// index only if `a` is fenced (sql/README.md).
pub const DEFINITION: &str = "coalesce(
    (SELECT min(d.known_as) FROM agents.agent_definitions d WHERE d.id = a.definition_id), left(a.definition_id, 8))";

/// The first and the last id that begin with this text.
pub fn id_range(prefix: &str) -> Option<(Uuid, Uuid)> {
    let digits = Some(prefix.replace('-', "")).filter(|digits| digits.len() >= SHORTEST_PREFIX)?;
    Some((format!("{digits:0<32}").parse().ok()?, format!("{digits:f<32}").parse().ok()?))
}

#[derive(Deserialize)]
struct Candidate {
    id: Uuid,
    status: Status,
    age: f64,
}

pub async fn agent(db: &Database, reference: &str) -> anyhow::Result<Uuid> {
    optional_agent(db, reference).await?.with_context(|| {
        format!(
            "no agent of yours is called \"{}\"\n  Give a name, or at least {SHORTEST_PREFIX} characters of an \
             id. `pg-agents ls --all` lists them.",
            excerpt(reference, 100)
        )
    })
}

/// A whole id beats an automation's name, which beats another name, which beats a prefix.
pub async fn optional_agent(db: &Database, reference: &str) -> anyhow::Result<Option<Uuid>> {
    let select = |condition| {
        format!(
            "SELECT a.id, a.status, extract(epoch FROM now() - a.created_at) AS age FROM agents.agents a
             WHERE {condition} ORDER BY a.created_at DESC LIMIT 10"
        )
    };
    let mut found = Vec::new();
    if reference.parse::<Uuid>().is_err() {
        found = db.rows::<Candidate>(&select("a.name = $1"), params![reference]).await?;
    }
    if found.len() > 1 {
        // A dropped trigger or schedule leaves its batch behind, under the same name as its successor's.
        let of_automation = select("a.id IN (SELECT m.agent_id FROM agents.automations m WHERE m.name = $1)");
        if let [only] = &db.rows::<Candidate>(&of_automation, params![reference]).await?[..] {
            return Ok(Some(only.id));
        }
    }
    if found.is_empty()
        && let Some((first, last)) = id_range(reference)
    {
        found = db.rows(&select("a.id BETWEEN $1 AND $2"), params![first, last]).await?;
    }
    match &found[..] {
        [] => Ok(None),
        [only] => Ok(Some(only.id)),
        several => {
            let line =
                |it: &Candidate| format!("\n  {}  {}, made {} ago", it.id, it.status, duration(it.age));
            let lines: String = several.iter().map(|row| line(row)).collect();
            bail!("\"{reference}\" matches more than one agent; give an id. The newest are:{lines}")
        }
    }
}
