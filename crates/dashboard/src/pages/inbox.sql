-- What waits for a person, oldest first: $1 and one more, after the first $2. Arguments are never cut off.
SELECT to_json(ARRAY(
    SELECT json_build_object(
        'id', w.id, 'text', w.text, 'tool_name', w.tool_name, 'args', jsonb_pretty(w.args), 'created_at', w.created_at,
        'deadline', nullif(w.deadline, 'infinity'), 'agent', json_build_object('id', w.agent_id, 'name', a.name),
        'owner', a.owner, 'user_id', a.user_id)
    FROM ((SELECT q.id, q.agent_id, q.text, NULL AS tool_name, NULL::jsonb AS args, q.created_at, q.deadline
           FROM agents.questions q ORDER BY q.created_at, q.id LIMIT $1 + $2 + 1)
          UNION ALL
          (SELECT p.id, p.agent_id, NULL, p.tool_name, p.args, p.created_at, p.deadline
           FROM agents.approvals p ORDER BY p.created_at, p.id LIMIT $1 + $2 + 1)
          ORDER BY created_at, id LIMIT $1 + 1 OFFSET $2) w
    CROSS JOIN LATERAL (SELECT a.name, a.owner, a.user_id FROM agents.agents a WHERE a.id = w.agent_id OFFSET 0) a
    ORDER BY w.created_at, w.id))
