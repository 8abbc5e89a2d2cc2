-- What the agent $1 was asked, what came of it, and what it has spent. Texts are cut off at $2 characters.
SELECT json_build_object(
    'owner', a.owner, 'user_id', a.user_id, 'model', a.model, 'step_count', a.step_count,
    'labels', nullif(a.labels, '{}')::text, 'created_at', a.created_at, 'last_active_at', a.last_active_at,
    'definition_id', a.definition_id,
    'definition', (SELECT min(d.known_as) FROM agents.agent_definitions d WHERE d.id = a.definition_id),
    'automation', (SELECT m.kind FROM agents.automations m WHERE m.agent_id = a.id),
    'task', (SELECT left(t.content::text, $2) FROM agents.messages t WHERE t.id = a.first_message_id),
    'result', left(r.final_result::text, $2),
    'error_code', r.error_code, 'error', left(r.error, $2),
    'callback_error', (SELECT left(b.function || ': ' || b.last_error, $2) FROM agents.callbacks b
                       WHERE b.agent_id = a.id AND b.last_error IS NOT NULL LIMIT 1),
    'warnings', ARRAY(SELECT json_build_object('text', w.text, 'created_at', max(w.created_at)) FROM agents.warnings w
                      WHERE w.agent_id = a.id GROUP BY w.text ORDER BY max(w.created_at) DESC LIMIT 10),
    'own_cost_usd', c.own_cost_usd, 'tree_cost_usd', c.tree_cost_usd, 'reserved_usd', c.reserved_usd,
    'budget_usd', c.budget_usd, 'budget_text', trim_scale(c.budget_usd)::text, 'budget_period', c.budget_period,
    'remaining_usd', c.remaining_usd)
FROM (SELECT * FROM agents.agents a WHERE a.id = $1 OFFSET 0) a, agents.agent_results r, agents.agent_costs c
WHERE r.agent_id = $1 AND c.agent_id = $1
