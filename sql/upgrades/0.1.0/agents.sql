CREATE INDEX ON agents (owner) WHERE name IS NOT NULL;
