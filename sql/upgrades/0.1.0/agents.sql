CREATE INDEX ON agents (owner) WHERE name IS NOT NULL;
CREATE INDEX ON agents (output_schema_type) WHERE output_schema_type NOT IN ('plaintext', 'json', 'task');
CREATE INDEX ON messages (schema_type) WHERE schema_type NOT IN ('plaintext', 'json', 'task');
CREATE INDEX ON runs (owner, user_id) WHERE user_id IS NOT NULL;
