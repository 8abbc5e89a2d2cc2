-- The automation whose batch is $1, or else $2 of them and one more, after the first $3.
SELECT to_json(ARRAY(
    SELECT json_build_object(
        'id', m.agent_id, 'kind', m.kind, 'name', m.name, 'owner', m.owner, 'definition', m.definition,
        'definition_id', (SELECT d.id FROM (SELECT d.id, d.owner FROM agents.agent_definitions d WHERE d.name = m.definition
                                            UNION ALL
                                            SELECT d.id, d.owner FROM agents.agent_definitions d WHERE d.id = m.definition) d
                          WHERE coalesce(d.owner = m.owner, true) ORDER BY d.owner NULLS LAST LIMIT 1),
        'source', coalesce((SELECT c.oid::regclass::text FROM pg_class c WHERE c.oid = m.relation), m.options ->> 'cron'),
        'options', m.options::text,
        'is_paused', m.options @> '{"paused": true}', 'next_fire_at', m.next_fire_at,
        'last_error', m.last_error, 'last_error_at', m.last_error_at, 'created_at', m.created_at,
        'cost_usd', c.tree_cost_usd, 'budget_usd', c.budget_usd, 'budget_period', c.budget_period, 'remaining_usd', c.remaining_usd)
    FROM (SELECT * FROM agents.automations m WHERE $1 IS NULL OR m.agent_id = $1 ORDER BY m.name, m.agent_id LIMIT $2 + 1 OFFSET $3) m
    CROSS JOIN LATERAL (SELECT * FROM agents.agent_costs c WHERE c.agent_id = m.agent_id OFFSET 0) c
    ORDER BY m.name, m.agent_id))
