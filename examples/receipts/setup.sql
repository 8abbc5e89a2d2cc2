-- A table of scanned receipts, whose typed columns an agent fills in from the scan.

-- If you have a table of the same name, the rest must not touch it.
\set ON_ERROR_STOP on

CREATE TYPE expense AS ENUM ('meals', 'travel', 'office', 'other');
CREATE TABLE receipts (
    id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    scan bytea NOT NULL,
    merchant text,
    bought_on date,
    total numeric(10, 2) CHECK (total >= 0),
    category expense
);

SELECT agents.create_agent_trigger('read receipts', 'receipts', 'basic', '{
    "prompt": "Read this receipt. The total includes tax and tips.",
    "events": ["insert", "update"],
    "columns": ["scan"],
    "write": {"merchant": "merchant", "bought_on": "bought_on", "total": "total", "category": "category"},
    "budget_usd": 2}');
