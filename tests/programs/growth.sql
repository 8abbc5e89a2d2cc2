-- The crowd of suite/growth.rs: roots, and a batch's children. Then a small batch.

SELECT spawn_agent() FROM generate_series(1, 6000);
SELECT spawn_agents(array_fill('Hi'::text, '{6000}'), parent_id => spawn_agent(), options => '{"run_at": "2999-01-01", "labels": {"crowd": "yes"}}');
SELECT spawn_agents(array_fill('Hi'::text, '{20}'), parent_id => spawn_agent(name => 'batch'), options => '{"run_at": "2999-01-01"}');
SELECT define_agent('version ' || n % 100, jsonb_build_object('type', n::text)) FROM generate_series(1, 200) n;
SELECT create_schedule(n::text, '0 0 29 2 *', 'basic', 'Hi') FROM generate_series(1, 40) n;
SELECT register_message_schema('unused', '{}');

-- Two end users.
SET agents.user_id = 'ann';
SELECT spawn_agent('Hi', options => '{"run_at": "2999-01-01"}');
SET agents.user_id = 'bea';
SELECT spawn_agent(name => 'chat');
RESET agents.user_id;
