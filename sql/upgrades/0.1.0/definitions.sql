-- @table definition_history

CREATE INDEX ON definitions (id);
CREATE INDEX ON definition_names (ref);
