-- Has a trigger label the first :rows rows of the CSV on psql's stdin, whose columns are text, category and split.
-- It is meant for PolyAI's Banking77 (Casanueva and others, 2020; CC BY 4.0).

CREATE TEMP TABLE examples (text text, category text, split text, id int GENERATED ALWAYS AS IDENTITY);
\copy examples (text, category, split) FROM pstdin CSV HEADER
SELECT format('CREATE TYPE intent AS ENUM (%s)', string_agg(DISTINCT quote_literal(category), ', ')) FROM examples \gexec

CREATE TABLE tickets (id int PRIMARY KEY, text text, intent intent);
SELECT create_agent_trigger('label', 'tickets', 'basic', '{
    "prompt": "What is this message to a bank about?", "columns": ["text"], "write": {"intent": "intent"}}') AS batch \gset
INSERT INTO tickets SELECT id, text FROM examples WHERE id <= :rows;
CALL wait_for(ARRAY[:'batch'::uuid]);

SELECT r.error_code, r.error, count(*) FROM agent_results r WHERE r.error IS NOT NULL GROUP BY 1, 2;
SELECT count(t.intent) AS filled, count(*) AS total, count(*) FILTER (WHERE t.intent::text = e.category) AS labelled_rightly,
       l.calls, l.tokens_in, l.tokens_out, count(t.intent) >= 0.95 * count(*) AND l.calls <= 1.1 * count(*) AS passed
FROM tickets t JOIN examples e USING (id),
     (SELECT count(*), round(avg(input_tokens)), round(avg(output_tokens)) FROM llm_requests) l(calls, tokens_in, tokens_out)
GROUP BY l.calls, l.tokens_in, l.tokens_out \gset
\echo :filled of :total rows were filled in :calls calls, and :labelled_rightly rightly. A call took :tokens_in tokens in and :tokens_out out.
\if :passed
\else
    DO $$ BEGIN RAISE 'too few rows were filled, or they took too many calls'; END $$;
\endif
