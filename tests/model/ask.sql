-- Puts each question in the file :tables to an agent of its own, which has the sql tool and no instructions.

CREATE TEMP TABLE questions (id int GENERATED ALWAYS AS IDENTITY, question text, pattern text, agent_id uuid);
\ir :tables
CREATE ROLE reader;
GRANT SELECT ON ALL TABLES IN SCHEMA public TO reader;
SELECT define_agent('analyst', '{"tools": ["sql"], "db_roles": ["reader"]}') \gset

-- One at a time, so that none times out in the model's queue.
\o /dev/null
SELECT format('UPDATE questions SET agent_id = spawn_agent(question, ''analyst'') WHERE id = %s RETURNING agent_id', id),
       format('SELECT status FROM await_completion((SELECT agent_id FROM questions WHERE id = %s), 3600)', id)
FROM questions ORDER BY id \gexec
\o

-- Right means that the answer is in the result, and also in the rows of a query that the agent ran.
CREATE TEMP VIEW marks AS
SELECT q.id, q.question, coalesce(r.final_result ->> 'text', r.error) AS answer, c.queries,
       coalesce(r.final_result ->> 'text' ~* p.whole AND c.returned ~* p.whole, false) AS is_right
FROM questions q, get_status(q.agent_id) r, format('\m(%s)\M', q.pattern) p(whole),
     LATERAL (SELECT string_agg(t.args ->> 'query', E'\n' ORDER BY t.created_at) AS queries, string_agg(t.result::text, ' ') AS returned
              FROM tool_calls t WHERE t.agent_id = q.agent_id AND t.tool_name = 'sql') c;

\x on
SELECT question, queries, answer, is_right FROM marks ORDER BY id;
\x off
SELECT count(*) FILTER (WHERE is_right) AS answered_rightly, count(*) AS questions,
       (SELECT count(*) FROM llm_requests) AS model_calls, avg(is_right::int) >= 0.7 AS passed
FROM marks \gset
\echo :answered_rightly of :questions questions were answered rightly from a query, in :model_calls calls.
\if :passed
\else
    DO $$ BEGIN RAISE 'fewer than 7 in 10 were right'; END $$;
\endif
