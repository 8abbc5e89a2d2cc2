//! Fills a database with copies of agents that really ran, by writing the private tables as a superuser.

use futures_util::{StreamExt, stream};
use uuid::Uuid;

use crate::process::cores;
use crate::rig::{Rig, timed};

/// Each table's rows for the agent `@`.
const ROWS: [(&str, &str); 11] = [
    ("events", "agent_id = @"),
    ("items", "agent_id = @"),
    ("ledger", "agent_id = @"),
    ("tasks", "agent_id = @"),
    ("agents", "id = @"),
    (
        "messages",
        "created_by_agent_id = @ OR id = ANY (ARRAY(SELECT message_id FROM tasks WHERE agent_id = @))",
    ),
    ("runs", "agent_id = @"),
    ("answers", "task_id = ANY (ARRAY(SELECT id FROM tasks WHERE agent_id = @))"),
    ("accounts", "id = @"),
    ("waits", "agent_id = @"),
    ("queue", "agent_id = @"),
];

/// Makes each agent one of so many, and leaves the database vacuumed and at rest. No worker may be running.
pub async fn multiply(rig: &Rig, originals: &[(Uuid, usize)]) {
    copy(rig, originals).await;
    for statement in ["VACUUM ANALYZE", "CHECKPOINT"] {
        timed(&rig.superuser, statement).await;
    }
}

/// As `multiply`, but leaves the statistics as they were.
pub async fn copy(rig: &Rig, originals: &[(Uuid, usize)]) {
    eprintln!("Copying rows");
    rig.superuser.execute(include_str!("cloning.sql")).await;
    let (mut statements, mut copies) = (Vec::new(), 0);
    for (agent, count) in originals {
        let first = copies + 1;
        copies += count - 1;
        statements.extend(ROWS.map(|(table, rows)| {
            let rows = rows.replace('@', &format!("'{agent}'"));
            format!("SET search_path = agents_private; SELECT public.copy_rows('{table}', $${rows}$$, {first}, {copies})")
        }));
    }
    let copy = async |statement: String| {
        timed(&rig.db.superuser().await, &statement).await;
    };
    stream::iter(statements).for_each_concurrent(cores(), copy).await;
    let move_on = format!(
        "SELECT setval('agents_private.ticks', public.copied_tick(0, {copies} + 1)),
                setval('agents_private.item_blocks', public.copied_item(0, {copies} + 1))"
    );
    timed(&rig.superuser, &move_on).await;
}
