-- For psql: what the operations work on, made with the public API. :units is 10 at the usual size.
-- Each variable that ends up in the table subjects is a $name in operations.txt.

\connect - bench
SELECT define_agent('chatty', '{"budget_usd": 1000}'),
       define_agent('stepper', '{"tools": ["upsert_message"], "max_steps": 1000, "budget_usd": 1000}'),
       define_agent('asker', '{"tools": ["ask_user", "sleep"], "require_approval": ["sleep"]}'),
       define_agent('billing', '{"instructions": "Pick billing"}'), define_agent('bugs', '{"instructions": "Pick bugs"}'),
       define_agent('outside', jsonb_build_object('sandbox', 'external', 'timeout_seconds', 0, 'tools', d.spec -> 'tools'))
FROM agent_definitions d WHERE d.name = 'general';
SELECT define_agent('versioned', jsonb_build_object('instructions', 'Version ' || n)), define_agent('named ' || n, jsonb_build_object('type', 'kind ' || n)),
       register_message_schema('schema_' || n, '{}'), create_schedule('schedule ' || n, '0 0 29 2 *', 'basic', 'Hi'),
       create_shared_volume('/volume' || n, '{"a": "b"}'), create_attachment('GIF89a\001\000\001\000'::bytea || int4send(n))
FROM generate_series(1, 6 * :units) n;

CREATE VIEW nothing AS SELECT WHERE false;
CREATE FUNCTION echo(word text) RETURNS text RETURN word;
CREATE FUNCTION fail(r agent_result) RETURNS int RETURN (r).status::int;
SELECT create_daemon('daemon', 'basic', 'nothing', '{"poll_seconds": 3600}'), define_tool('echo', '{"function": "echo", "description": "Echoes"}'),
       create_webhook('hook', :'provider', '{task.waiting}');

-- Spawns an agent, and waits for its question or its call that needs approval.
CREATE PROCEDURE ask(prompt text, INOUT ask_id uuid = NULL) LANGUAGE plpgsql AS $$
DECLARE
    asker uuid := agents.spawn_agent(prompt, 'asker');
BEGIN
    WHILE ask_id IS NULL LOOP
        COMMIT;
        PERFORM pg_sleep(0.005);
        ask_id := coalesce((SELECT id FROM agents.questions WHERE agent_id = asker), (SELECT id FROM agents.approvals WHERE agent_id = asker));
    END LOOP;
END $$;

-- Those of one size, whatever the units.
SELECT spawn_agent('Ticket', name => 'one') AS one, spawn_agent('Ticket', 'chatty') AS other, spawn_agent('Ticket', 'versioned') AS moved,
       spawn_agent('Ticket', options => '{"on_complete": "fail"}') AS unheard, spawn_embedding('Hi') AS embedding,
       create_shared_volume('/small', '{"a": "b"}', 'rw') AS small \gset
SET agents.user_id = 'ann';
SELECT spawn_agent('Hi') AS anns \gset
SET agents.user_id = 'bea';
SELECT count(spawn_agent('Hi')) FROM generate_series(1, 5 * :units);
RESET agents.user_id;

-- Two chats, of which one is written to. They come before the batches, behind which each turn would queue.
SELECT spawn_agent(definition => 'chatty') AS chat, spawn_agent(definition => 'chatty') AS talk \gset
SELECT format('SELECT send_text(%L, ''Hi''), send_text(%L, ''Hi'') FROM generate_series(1, 3)', :'chat', :'talk'),
       format('CALL wait_for(''{%s,%s}'')', :'chat', :'talk')
FROM generate_series(1, :units) \gexec

-- A finished batch of which a tenth failed, one that has not begun, and an agent with idle children.
SELECT spawn_agent(name => 'batch', budget_usd => 1000) AS batch, spawn_agent(name => 'queued') AS queued,
       spawn_agent('Lead', 'outside') AS live, spawn_agent('Take steps', 'stepper') AS steps \gset
SELECT count(spawn_agent(CASE n % 10 WHEN 0 THEN 'Give up ' ELSE 'Ticket ' END || n, parent_id => :'batch')),
       count(spawn_agent('Ticket ' || n, parent_id => :'queued', options => '{"run_at": "2999-01-01"}'))
FROM generate_series(1, 50 * :units) n;
SELECT count(spawn_agent(parent_id => :'live')) FROM generate_series(1, 5 * :units);
SELECT spawn_agent('Ticket', 'chatty', parent_id => :'live') AS child, spawn_agent(parent_id => :'live') AS sibling \gset
SELECT count(spawn_agent(prompt, 'asker')) FROM unnest('{Ask me,Nap once approved}'::text[]) prompt, generate_series(1, 10 * :units);
SELECT count(create_token(:'other')) FROM generate_series(1, 10 * :units);

SELECT create_shared_volume('/large', (SELECT jsonb_object_agg(n || '.txt', 'File ' || n) FROM generate_series(1, 20 * :units) n), 'rw') AS volume \gset
SELECT set_baseline(:'volume'), write_file(:'volume', '1.txt', 'Changed');

CREATE TABLE tickets (id serial PRIMARY KEY, body text, summary text);
CREATE TABLE repeats (id serial PRIMARY KEY, body text);
CREATE TABLE untouched (id serial PRIMARY KEY, body text, summary text);
INSERT INTO tickets (body) SELECT 'Ticket ' || n FROM generate_series(1, 30 * :units) n;
INSERT INTO repeats (body) SELECT 'Ticket ' || n / 2 FROM generate_series(1, 4 * :units) n;
INSERT INTO untouched TABLE tickets;
SELECT create_agent_trigger('fill', 'tickets', 'basic',
           '{"columns": ["body"], "write": {"text": "summary"}, "backfill": true, "budget_usd": 1000}') AS trigger,
       create_agent_trigger('reuse', 'repeats', 'basic', '{"columns": ["body"], "reuse": true, "backfill": true}') AS reuse \gset

CREATE TABLE labelled AS
SELECT 'Ticket ' || n AS body, (ARRAY['billing', 'bugs'])[n % 2 + 1] AS team, CASE n % 3 WHEN 0 THEN 'train' ELSE 'valid' END AS split
FROM generate_series(1, 9 * :units) n;
SELECT create_eval('routing', 'labelled', '{"columns": ["body"], "expected": {"team": "team"}, "split": "split"}');
SELECT run_eval('routing', 'billing', budget_usd => 1000) AS first_run, run_eval('routing', 'bugs', budget_usd => 1000) AS second_run \gset
CREATE TABLE few AS TABLE labelled LIMIT 9;
SELECT create_eval('few', 'few', '{"columns": ["body"], "expected": {"team": "team"}, "split": "split"}');
SELECT optimize_definition('few', 'billing', 20) AS search \gset

CALL wait_for(ARRAY[:'one', :'batch', :'steps', :'child', :'trigger', :'reuse', :'first_run', :'second_run', :'embedding', :'search']::uuid[]);
CALL ask('Ask me') \gset question_
CALL ask('Nap once approved') \gset approval_

INSERT INTO subjects VALUES
    ('one', :'one'), ('other', :'other'), ('moved', :'moved'), ('embedding', :'embedding'), ('small', :'small'), ('anns', :'anns'),
    ('batch', :'batch'), ('queued', :'queued'), ('live', :'live'), ('child', :'child'), ('sibling', :'sibling'), ('steps', :'steps'),
    ('volume', :'volume'), ('trigger', :'trigger'), ('chat', :'chat'), ('talk', :'talk'), ('search', :'search'),
    ('question', :'question_ask_id'), ('approval', :'approval_ask_id'), ('provider', :'provider'), ('units', :units),
    ('message', (SELECT message_id FROM tasks WHERE agent_id = :'one')),
    ('last_said', (SELECT message_id FROM tasks WHERE agent_id = :'chat' ORDER BY created_at DESC LIMIT 1)),
    ('last_index', (SELECT message_count - 2 FROM get_status(:'steps'))),
    ('run', (SELECT id FROM agent_runs WHERE agent_id = :'one')),
    ('call', (SELECT id FROM llm_request_costs WHERE agent_id = :'one')),
    ('last_call', (SELECT id FROM llm_request_costs WHERE agent_id = :'steps' ORDER BY created_at DESC LIMIT 1)),
    ('attachment', (SELECT id FROM attachments LIMIT 1)),
    ('definition', (SELECT id FROM agent_definitions WHERE name = 'versioned')),
    ('eval', (SELECT id FROM evals WHERE name = 'routing')),
    ('children', ARRAY(SELECT id FROM agents WHERE parent_id = :'batch')::text);
