-- A table whose last two columns are filled in by an agent, whenever a ticket is added or its text changes.

-- If you have a table of the same name, the rest must not touch it.
\set ON_ERROR_STOP on

CREATE TYPE topic AS ENUM ('billing', 'bug', 'question');
CREATE TABLE support_tickets (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, body text NOT NULL, topic topic, summary text);
INSERT INTO support_tickets (body) VALUES ('I was charged twice in March.');

SELECT agents.create_agent_trigger('sort tickets', 'support_tickets', 'basic', '{
    "prompt": "Give this ticket a topic, and a summary of five words.",
    "events": ["insert", "update"],
    "columns": ["body"],
    "write": {"topic": "topic", "summary": "summary"},
    "backfill": true,
    "budget_usd": 2}');
