//! SQL for the newest agents that the caller sees, which reads few of the older ones.

/// Opens a query with `owners`, by a skip scan. The index by age begins with the owner, so that a small owner never
/// reads a large one's rows. So it gives an order only within one owner.
pub const OWNERS: &str = "WITH RECURSIVE owners(owner) AS (
    (SELECT a.owner_key FROM agents.agents a ORDER BY a.owner_key LIMIT 1)
    UNION ALL
    SELECT (SELECT a.owner_key FROM agents.agents a WHERE a.owner_key > o.owner ORDER BY a.owner_key LIMIT 1)
    FROM owners o WHERE o.owner IS NOT NULL)";

/// The `id` of the newest `limit` agents `a` that meet the condition, newest first. The planner expects fewer owners
/// in an array, and so does not start the JIT compiler.
pub fn agents(condition: &str, limit: &str) -> String {
    format!(
        "{OWNERS} SELECT a.id FROM unnest(ARRAY(TABLE owners)) o(owner),
             LATERAL (SELECT a.id, a.created_at FROM agents.agents a WHERE a.owner_key = o.owner AND {condition}
                      ORDER BY a.created_at DESC LIMIT {limit}) a
         ORDER BY a.created_at DESC LIMIT {limit}"
    )
}

/// The same for those of the newest `among` that have one of these statuses. It derives none once it has enough.
pub fn with_status(statuses: &str, among: &str, limit: &str) -> String {
    format!(
        "SELECT n.id FROM ({} OFFSET 0) n
         WHERE (SELECT a.status FROM agents.agents a WHERE a.id = n.id) = ANY ({statuses}) LIMIT {limit}",
        agents("true", among)
    )
}
