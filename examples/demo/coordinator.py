"""The demo's coordinator. It runs in a container, as its own database role, and spawns one agent a row."""

import sys

import psycopg
from psycopg.types.json import Jsonb

# The worker has set the PG* variables.
db = psycopg.connect(autocommit=True)
[(task,)] = db.execute("SELECT content FROM inbox")

spawned = db.execute(
    """SELECT spawn_agent(%s || E'\\n\\n' || text, 'labeller', name => 'row ' || id,
                          options => jsonb_build_object('labels', jsonb_build_object('item', id)))
       FROM items ORDER BY id""",
    [task["text"]],
)
agents = [agent for (agent,) in spawned]
db.execute("CALL wait_for(%s, 3500)", [agents])

[(labelled,)] = db.execute("SELECT count(result) FROM items")
if not labelled:
    sys.exit("No row got a result.")
db.execute("SELECT submit(%s)", [Jsonb({"text": f"Labelled {labelled} of {len(agents)} rows."})])
