-- For psql: the roles, a scripted model, and the few agents that are copied to make the rest of the database.
-- The tables are analyzed here, and their statistics go stale as they grow.

CREATE EXTENSION pg_stat_statements;
CREATE ROLE neighbour LOGIN IN ROLE agents_user;
CREATE ROLE admin LOGIN IN ROLE agents_admin;
ALTER ROLE neighbour SET search_path = public, agents;
ALTER ROLE admin SET search_path = public, agents;
CREATE TABLE originals (id uuid, copies int);
CREATE TABLE subjects (name text, value text);
GRANT ALL ON originals, subjects TO PUBLIC;

SELECT script_model('text-embedding-3-small', '[]', '{"dimensions": 4}');
SELECT script_model('scripted', jsonb_build_array(
    jsonb_build_object('context', 'Take steps', 'step', 3 * :units, 'text', 'Done')) || '[
    {"context": "Take steps", "calls": [{"tool": "upsert_message", "arguments": {"schema_type": "json", "content": 1}},
                                        {"tool": "upsert_message", "arguments": {"schema_type": "json", "content": 2}},
                                        {"tool": "upsert_message", "arguments": {"schema_type": "json", "content": 3}}]},
    {"when": "Ask me", "calls": [{"tool": "ask_user", "arguments": {"question": "Which?"}}]},
    {"when": "Nap once approved", "calls": [{"tool": "sleep", "arguments": {"seconds": 0}}]},
    {"when": "Give up", "calls": [{"tool": "report_failure", "arguments": {"message": "Too hard"}}]},
    {"context": "Pick billing", "result": {"team": "billing"}},
    {"context": "Pick bugs", "result": {"team": "bugs"}},
    {"text": "Done"}]', '{"default": true}');

-- A fifth are another owner's, and a fifth are end users'. The rest are those among which the owner's index is no help.
\connect - neighbour
INSERT INTO originals SELECT spawn_agent('Ticket'), 100 * :units;
SELECT array_agg(id) AS spawned FROM originals \gset
CALL wait_for(:'spawned');
\connect - bench
INSERT INTO originals SELECT spawn_agent('Ticket'), 300 * :units;
INSERT INTO originals
SELECT spawn_agent('Ticket from ' || set_config('agents.user_id', 'user ' || n, true)), 25 * :units FROM generate_series(1, 4) n;
\connect - postgres
SET agents.all_users = on;
SELECT array_agg(id) AS spawned FROM originals \gset
CALL wait_for(:'spawned');
ANALYZE;
