-- One stretch of the agents, newest first: $3 of them from before the cursor ($1 microseconds, $2), and of those
-- up to $10 that match. What is dear to test is tested only within the stretch, so no query runs long.
--   $4 words, in lower case   $5 whether to look in tasks too   $6 status   $7 definition   $8 parent   $9 roots only
-- It follows client::newest::OWNERS.
, stretch AS MATERIALIZED (
    SELECT a.*, ((extract(epoch FROM a.created_at) * 1e6)::bigint || '.' || a.id) AS cursor
    FROM owners o
    CROSS JOIN LATERAL (
        SELECT a.id, a.created_at, words.is_named
        FROM agents.agents a,
        LATERAL (SELECT $4 IS NULL OR starts_with(a.id::text, $4)
                        OR strpos(lower(concat_ws(' ', a.name, a.user_id, nullif(a.labels, '{}'))), $4) > 0) words(is_named)
        WHERE a.owner_key = o.owner AND (a.created_at, a.id) < ('epoch'::timestamptz + $1 * interval '1 microsecond', $2)
          AND ($5 OR words.is_named) AND ($8 IS NULL OR a.parent_id = $8) AND (NOT $9 OR a.parent_id IS NULL)
        ORDER BY a.created_at DESC, a.id DESC LIMIT $3) a
    ORDER BY a.created_at DESC, a.id DESC LIMIT $3
), matching AS (
    SELECT s.* FROM (SELECT * FROM stretch ORDER BY created_at DESC, id DESC OFFSET 0) s
    WHERE ($6 IS NULL OR (SELECT a.status FROM agents.agents a WHERE a.id = s.id) = $6)
      AND ($7 IS NULL OR (SELECT a.definition_id FROM agents.agents a WHERE a.id = s.id)
                         = ANY (ARRAY(SELECT d.id FROM agents.agent_definitions d WHERE $7 IN (d.known_as, d.id))))
      AND (s.is_named OR (
          SELECT strpos(lower(CASE t.schema_type WHEN 'plaintext' THEN t.content ->> 'text' ELSE t.content::text END), $4) > 0
          FROM agents.messages t
          WHERE t.id = (SELECT a.first_message_id FROM agents.agents a WHERE a.id = s.id)))
    LIMIT $10
)
SELECT json_build_object(
    'last', (SELECT json_build_object('cursor', s.cursor, 'created_at', s.created_at) FROM stretch s
             ORDER BY s.created_at DESC, s.id DESC OFFSET $3 - 1),
    'found', ARRAY(
        SELECT json_build_object(
            'cursor', m.cursor, 'id', a.id, 'name', a.name, 'status', a.status, 'waiting_for', a.waiting_for,
            'owner', a.owner, 'model', a.model, 'step_count', a.step_count, 'created_at', a.created_at,
            'cost_usd', (SELECT c.tree_cost_usd FROM agents.agent_costs c WHERE c.agent_id = a.id),
            'task', (SELECT left(coalesce(t.content ->> 'text', t.content::text), 200) FROM agents.messages t WHERE t.id = a.first_message_id),
            'parent', (SELECT json_build_object('id', p.id, 'name', p.name) FROM agents.agents p WHERE p.id = a.parent_id),
            'definition', coalesce((SELECT min(d.known_as) FROM agents.agent_definitions d WHERE d.id = a.definition_id),
                                   left(a.definition_id, 8)))
        FROM matching m
        CROSS JOIN LATERAL (SELECT * FROM agents.agents a WHERE a.id = m.id OFFSET 0) a
        ORDER BY m.created_at DESC, m.id DESC))
