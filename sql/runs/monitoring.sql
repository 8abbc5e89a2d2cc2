-- What the worker reads for its metrics and traces.

CREATE FUNCTION agents_worker.backlog() RETURNS json
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _paused text[] := paused_models();
BEGIN
    RETURN json_build_object(
        -- An agent that has just met a pause is due again within a few seconds.
        'waiting_for_provider', (
            SELECT coalesce(sum(g.entries), 0)
            FROM (SELECT q.model, q.definition_ref, count(*) AS entries FROM queue q
                  WHERE q.model = ANY (_paused) AND coalesce(q.not_before, now()) < now() + interval '5 seconds' GROUP BY 1, 2 OFFSET 0) g
            WHERE waits_for_provider(g.model, g.definition_ref, NULL, _paused)),
        'waiting_for_budget', (SELECT count(*) FROM queue q WHERE q.budget_id <> nil_id()),
        'paused_models', ARRAY(
            SELECT json_build_object('provider', f.provider, 'model', f.model, 'fault', coalesce(
                (SELECT p.fault::text FROM provider_pauses p WHERE (p.provider, p.model, p.reason) = (f.provider, f.model, f.reason) LIMIT 1),
                'missing'))
            FROM model_faults f
            WHERE f.is_paused AND (NOT f.is_missing OR f.model IN (
                SELECT coalesce(nullif(q.model, ''), (SELECT default_model())) FROM queue q WHERE q.model = ANY (_paused)))),
        'due', (SELECT count(*) FROM queue q WHERE q.not_before IS NULL),
        'scheduled', (SELECT count(*) FROM queue q WHERE q.not_before IS NOT NULL),
        'workers', (SELECT count(*) FROM live_workers));
END $$;

-- Where each run's spans belong. Its parent is the run that sent its task, or else the root's first run.
CREATE FUNCTION agents_worker.trace_contexts(_run_ids uuid[]) RETURNS json
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN (
        SELECT coalesce(json_object_agg(r.id, json_build_object(
            'root_id', r.path[1], 'agent_id', r.agent_id, 'owner', owner_name(r.owner), 'is_external', r.worker_id IS NULL,
            'agent_name', (SELECT a.name FROM agents a WHERE a.id = r.agent_id),
            'definition_id', d.id,
            'definition_name', coalesce((SELECT min(n.name) FROM definition_names n WHERE (n.owner, n.ref) = (d.owner, d.ref)),
                                        (SELECT min(h.name) FROM definition_history h WHERE (h.owner, h.ref) = (d.owner, d.ref))),
            'model', coalesce(m.options ->> 'upstream_model', r.model), 'provider', m.options ->> 'provider',
            'parent_run_id', coalesce(
                (SELECT CASE WHEN sender.worker_id IS NOT NULL THEN sender.id END
                 FROM tasks t JOIN runs sender ON sender.agent_id = t.sender_agent_id AND sender.started_at <= t.created_at
                 WHERE t.id = r.task_ids[1] AND sender.path[1] = r.path[1] AND sender.started_at < r.started_at
                 ORDER BY sender.started_at DESC LIMIT 1),
                (SELECT CASE WHEN opener.worker_id IS NOT NULL THEN opener.id END
                 FROM runs opener WHERE opener.agent_id = r.path[1] AND opener.started_at < r.started_at
                 ORDER BY opener.started_at LIMIT 1)))), '{}')
        FROM runs r
        JOIN definitions d ON d.ref = r.definition_ref
        LEFT JOIN LATERAL (SELECT m.options FROM current_models m WHERE m.model = r.model LIMIT 1) m ON true
        WHERE r.id = ANY (_run_ids));
END $$;
