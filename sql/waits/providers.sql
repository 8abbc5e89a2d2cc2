-- Tasks that wait for a provider: showing why, and ending the wait.

CREATE VIEW agents.provider_status WITH (security_invoker) AS
WITH faults AS MATERIALIZED (SELECT * FROM model_faults),
waiting AS MATERIALIZED (
    SELECT coalesce(a.model, (SELECT default_model())) AS model, count(*) AS agents
    FROM (SELECT DISTINCT t.agent_id FROM tasks t WHERE t.outcome IS NULL AND EXISTS (SELECT FROM faults f WHERE f.is_paused)) t
    CROSS JOIN LATERAL (SELECT * FROM agent_states a WHERE a.id = t.agent_id
                          AND coalesce(a.model, '') = ANY ((SELECT paused_models())::text[]) OFFSET 0) a
    WHERE a.waiting_for = 'provider' GROUP BY 1)
SELECT p.provider, CASE WHEN bool_or(p.is_paused) THEN 'paused' ELSE 'up' END AS state,
       (array_agg(CASE WHEN p.is_paused THEN p.reason ELSE 'at some workers only, ' || p.reason END
                  ORDER BY p.is_paused DESC NULLS LAST, p.since DESC NULLS LAST))[1] AS reason,
       coalesce(sum(p.agents), 0)::bigint AS waiting,
       coalesce(array_agg(p.model ORDER BY p.model) FILTER (WHERE p.is_paused), '{}') AS models,
       min(p.since) FILTER (WHERE p.is_paused) AS since
FROM (SELECT f.provider, f.model, f.is_paused, f.since, f.reason, w.agents
      FROM faults f LEFT JOIN waiting w ON w.model = f.model WHERE NOT f.is_missing OR w.agents > 0
      UNION ALL
      SELECT unnest(p.providers), NULL, NULL, NULL, NULL, NULL
      FROM worker_providers p JOIN live_workers w ON w.id = p.worker_id) p
GROUP BY p.provider;
COMMENT ON VIEW agents.provider_status IS
    'Whether each provider takes calls, which of its models do not and why, and how many of your agents wait for them.';

-- Tells a waiting person why work in or under these agents stands still, once for each statement and reason.
CREATE FUNCTION notice_paused_provider(_agent_ids uuid[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _reason text;
BEGIN
    SELECT f.reason INTO _reason
    FROM unnest(_agent_ids[:5]) awaited(id)
    CROSS JOIN LATERAL (SELECT t.agent_id FROM tasks t
                        WHERE t.outcome IS NULL AND t.path[1] = (SELECT a.root_id FROM agents a WHERE a.id = awaited.id)
                          AND awaited.id = ANY (t.path) LIMIT 20) t
    CROSS JOIN LATERAL (SELECT * FROM agents a WHERE a.id = t.agent_id OFFSET 0) a
    JOIN (SELECT * FROM model_faults f WHERE f.is_paused OFFSET 0) f ON f.model = coalesce(a.model, (SELECT default_model()))
    WHERE agents.current_agent_run_id() IS NULL
      AND (needs_model_now(a.definition_ref, a.run_at, (SELECT paused_models())) OR a.definition_kind = 'program' AND NOT f.is_missing)
    ORDER BY f.model LIMIT 1;
    IF statement_timestamp() || _reason <> coalesce(current_setting('agents.last_notice', true), '') THEN
        PERFORM set_config('agents.last_notice', statement_timestamp() || _reason, false);
        RAISE NOTICE 'waiting, because %', _reason USING HINT = 'The agents go on by themselves. See agents.provider_status.';
    END IF;
END $$;

-- The queue's rows that may have waited their provider_wait_seconds. A lane is read only once its pause is that old.
CREATE FUNCTION stalled_entries(_paused text[], _faults jsonb) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT q.id
        FROM (SELECT DISTINCT h.owner, h.budget_id, h.definition_ref, h.model FROM unnest(queue_heads(NULL)) h
              WHERE waits_for_provider(h.model, h.definition_ref, NULL, _paused)
                AND (SELECT (_faults -> coalesce(nullif(h.model, ''), default_model()) ->> 'since')::timestamptz
                            + make_interval(secs => provider_wait_seconds(d.spec)) <= now()
                     FROM definitions d WHERE d.ref = h.definition_ref)) lane,
             LATERAL (SELECT q.id FROM queue q
                      WHERE (q.owner, q.budget_id, q.definition_ref, q.model) = (lane.owner, lane.budget_id, lane.definition_ref, lane.model)
                        AND q.not_before IS NULL OFFSET 0) q
        UNION ALL
        -- These are between two probes (next_try_after).
        SELECT q.id FROM queue q WHERE q.not_before <= clock_timestamp() + interval '3 seconds' AND q.model = ANY (_paused));
END $$;

-- Fails up to 500 tasks that have waited their provider_wait_seconds, and returns whether there may be more.
CREATE FUNCTION agents_worker.end_provider_waits() RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _paused text[] := paused_models();
    _faults jsonb := (SELECT jsonb_object_agg(f.model, f) FROM model_faults f WHERE f.is_paused);
    _stalled bigint[] := CASE WHEN _faults IS NOT NULL THEN stalled_entries(_paused, _faults) END;
    _task_ids bigint[];
    _closings closing[];
    _entry_ids bigint[];
BEGIN
    SELECT array_agg(o.id), array_agg(o.closing), array_agg(o.entry_id) INTO _task_ids, _closings, _entry_ids FROM (
        SELECT t.id, ('failed', NULL, 'model_error', format('no call was taken for %s s (provider_wait_seconds): %s',
                                                            a.seconds, a.fault ->> 'reason'))::closing, q.id
        FROM queue q
        CROSS JOIN LATERAL (
            SELECT a.run_at, _faults -> coalesce(a.model, default_model()) AS fault,
                   (SELECT provider_wait_seconds(d.spec) FROM definitions d WHERE d.ref = a.definition_ref) AS seconds,
                   (SELECT max((_faults -> m ->> 'since')::timestamptz) FROM definitions d, unnest(texts(d.spec -> 'fallback_models')) m
                    WHERE d.ref = a.definition_ref) AS fallbacks_paused_since
            FROM agents a WHERE a.id = q.agent_id AND waits_for_provider(a.model, a.definition_ref, a.run_at, _paused) OFFSET 0) a
        CROSS JOIN LATERAL (SELECT t.id, t.created_at FROM active_tasks t WHERE t.agent_id = q.agent_id OFFSET 0) t
        WHERE q.id = ANY (_stalled)
          AND greatest((a.fault ->> 'since')::timestamptz, a.fallbacks_paused_since, t.created_at, a.run_at)
              + make_interval(secs => a.seconds) <= now()
          AND (SELECT true FROM runs r WHERE r.agent_id = q.agent_id AND r.ended_at IS NULL) IS NULL
          AND (SELECT true FROM waits w WHERE w.agent_id = q.agent_id AND w.set_aside_at IS NULL AND NOT should_wake(w) LIMIT 1) IS NULL
        LIMIT 500 FOR UPDATE OF q SKIP LOCKED) o(id, closing, entry_id);
    IF _task_ids IS NULL THEN
        RETURN false;
    END IF;
    PERFORM close_tasks(_task_ids, _closings);
    DELETE FROM queue q
    WHERE q.id = ANY (_entry_ids) AND (SELECT true FROM tasks t WHERE t.agent_id = q.agent_id AND t.closed_at IS NULL LIMIT 1) IS NULL;
    RETURN cardinality(_task_ids) = 500;
END $$;
