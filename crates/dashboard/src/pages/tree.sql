-- The agent $1 and those under it, each after its parent: the newest $2 children of each, with the newest $2 runs.
-- The walk goes level by level, and stops at $3 agents.
WITH RECURSIVE tree(id, parent_id, path) AS (
    SELECT $1, NULL::uuid, ARRAY[]::bigint[]
    UNION ALL
    SELECT c.id, t.id, t.path || c.number FROM tree t
    CROSS JOIN LATERAL (
        SELECT c.id, row_number() OVER (ORDER BY c.created_at, c.id) AS number
        FROM (SELECT c.id, c.created_at FROM agents.agents c WHERE c.parent_id = t.id
              ORDER BY c.created_at DESC, c.id DESC LIMIT $2) c) c
), shown AS MATERIALIZED (SELECT * FROM tree LIMIT $3)
SELECT json_build_object('nodes', ARRAY(
    SELECT json_build_object(
        'id', s.id, 'name', a.name, 'status', a.status, 'waiting_for', a.waiting_for, 'depth', cardinality(s.path),
        'cost_usd', (SELECT c.tree_cost_usd FROM agents.agent_costs c WHERE c.agent_id = s.id),
        'task', (SELECT left(coalesce(t.content ->> 'text', t.content::text), 200) FROM agents.messages t WHERE t.id = a.first_message_id),
        'has_more', (SELECT count(*) FROM (SELECT FROM agents.agents c WHERE c.parent_id = s.id
                                           ORDER BY c.created_at DESC LIMIT $2 + 1) c)
                    > (SELECT count(*) FROM shown c WHERE c.parent_id = s.id),
        'runs', ARRAY(
            SELECT json_build_object('status', u.status, 'from', extract(epoch FROM u.started_at),
                                     'to', extract(epoch FROM coalesce(u.ended_at, clock_timestamp())))
            FROM agents.agent_runs u WHERE u.agent_id = s.id ORDER BY u.started_at DESC LIMIT $2))
    FROM shown s
    CROSS JOIN LATERAL (SELECT a.name, a.status, a.waiting_for, a.first_message_id FROM agents.agents a WHERE a.id = s.id OFFSET 0) a
    ORDER BY s.path))
