-- The version that is installed.

CREATE FUNCTION agents.version() RETURNS text
LANGUAGE sql STABLE RETURN (SELECT e.extversion FROM pg_extension e WHERE e.extname = 'pg_agents');
COMMENT ON FUNCTION agents.version IS 'The version of pg_agents that this database has.';
