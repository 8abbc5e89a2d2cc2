-- Customers' notes, each with its embedding, and an agent that searches one customer's by meaning.

-- If you have a table of the same name, the rest must not touch it.
\set ON_ERROR_STOP on

CREATE EXTENSION IF NOT EXISTS vector;
SELECT options ->> 'dimensions' AS dimensions FROM agents.model_metadata WHERE model = 'text-embedding-3-small' \gset

CREATE TABLE notes (id int PRIMARY KEY, customer text NOT NULL, body text NOT NULL, embedding vector(:dimensions));
SELECT agents.create_agent_trigger('embed_notes', 'notes', 'basic', '{
    "model": "text-embedding-3-small", "events": ["insert", "update"],
    "columns": ["body"], "write": {"embedding": "embedding"}}') AS batch \gset

INSERT INTO notes VALUES
    (1, 'customer-1', 'The dentist moved my appointment to Thursday at nine.'),
    (2, 'customer-1', 'The mechanic wants 400 dollars to replace the brake pads.'),
    (3, 'customer-1', 'Grandma''s lasagne needs ricotta, basil and an hour in the oven.'),
    (4, 'customer-1', 'Our flight to Lisbon leaves on the 12th from gate 31.'),
    (5, 'customer-1', 'The puppy gets her second vaccination in March.'),
    (6, 'customer-1', 'Rent goes up by five percent in January.'),
    (7, 'customer-2', 'The car repair cost me 900 dollars.'),
    (8, 'customer-2', 'My holiday in Norway starts in June.');
CALL agents.wait_for(ARRAY[:'batch'::uuid]);

-- The agent's own privileges: it can read its customer's notes.
CREATE ROLE search_agents NOLOGIN;
SELECT agents.allow_lending('search_agents');
GRANT SELECT ON notes TO search_agents;
ALTER TABLE notes ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON notes TO search_agents USING (customer = (SELECT agents.current_end_user()));

-- The first call starts a child that embeds the query, and returns NULL. The agent sleeps until that has its result.
CREATE FUNCTION search_notes(query text) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    wanted vector := agents.get_embedding(agents.spawn_embedding(query, 'text-embedding-3-small'));
BEGIN
    IF wanted IS NULL THEN
        RETURN NULL;
    END IF;
    RETURN to_jsonb(ARRAY(SELECT jsonb_build_object('id', id, 'body', body) FROM notes
                          WHERE embedding IS NOT NULL ORDER BY embedding <=> wanted LIMIT 3));
END $$;
COMMENT ON FUNCTION search_notes IS 'Finds the three notes of the customer''s that are closest in meaning to the query, the closest first.';

SELECT agents.define_tool('search_notes', '{"function": "search_notes", "waits": true}');
SELECT agents.define_agent('search', '{
    "instructions": "Answer from the customer''s notes, which you can search. Be brief.",
    "tools": ["search_notes"],
    "db_roles": ["search_agents"],
    "budget_usd": 0.25}');
