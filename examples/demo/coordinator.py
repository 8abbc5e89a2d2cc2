"""The demo's coordinator. It runs in a container, as its own database role, and spawns one agent a row."""

import sys

import psycopg
from psycopg.types.json import Jsonb

# The worker has set the PG* variables.
db = psycopg.connect(autocommit=True)
[(task,)] = db.execute("SELECT content FROM inbox")

schema = {
    "type": "object",
    "properties": {
        "topic": {"type": "string", "minLength": 1, "maxLength": 30},
        "kind": {"enum": task["kinds"]},
    },
    "required": ["topic", "kind"],
    "additionalProperties": False,
}
question = f"Give the topic of this {task['noun']} in two words, and its kind ({', '.join(task['kinds'])})."

spawned = db.execute(
    """SELECT spawn_agent(%s || E'\n\n' || text, 'labeller', output_schema => %s, name => 'row ' || id,
                          options => jsonb_build_object('labels', jsonb_build_object('item', id)))
       FROM items ORDER BY id""",
    [question, Jsonb(schema)],
)
agents = [agent for (agent,) in spawned]
db.execute("CALL wait_for(%s, 3500)", [agents])

[(labelled,)] = db.execute("SELECT count(result) FROM items")
if not labelled:
    sys.exit("No row got a result.")
db.execute("SELECT submit(%s)", [Jsonb({"text": f"Labelled {labelled} of {len(agents)} rows."})])
