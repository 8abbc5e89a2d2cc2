-- How far the children of an agent have come, and why some failed.

-- A row for each child, at the cost of one lookup for most. status_of takes three.
CREATE FUNCTION child_progress(_batch_id uuid)
RETURNS TABLE (task_id bigint, state text, opened_at timestamptz, closed_at timestamptz, shows_cost boolean, spent_so_far numeric)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT t.id,
           CASE WHEN t.outcome = 'completed' THEN 'completed'
                WHEN t.outcome IS NOT NULL OR (SELECT true FROM stops_of(c.path, coalesce(t.id, c.tick)) LIMIT 1) THEN 'failed'
                WHEN t.id IS NOT NULL THEN 'unfinished'
                -- A child that was never given a task may be a batch itself.
                WHEN (SELECT true FROM agents k WHERE k.parent_id = c.id LIMIT 1)
                    THEN CASE WHEN is_at_rest(c.id) THEN 'completed' ELSE 'unfinished' END
                ELSE 'idle' END,
           coalesce(t.created_at, c.created_at), t.closed_at,
           t.id IS NULL OR t.outcome <> 'cancelled' AND t.error_code IS DISTINCT FROM 'budget_exceeded',
           CASE WHEN t.outcome IS NULL AND t.is_shown IS NOT false THEN (SELECT s.total_usd FROM accounts s WHERE s.id = c.id) END
    FROM agents c LEFT JOIN LATERAL latest_task(c.id) t ON true
    WHERE c.parent_id = _batch_id;
END;

-- It counts the children that its reader may not see too, and returns no row if there are none at all.
CREATE FUNCTION batch_totals(_batch_id uuid)
RETURNS TABLE (total bigint, unfinished bigint, completed bigint, failed bigint, cost_usd numeric, projected_cost_usd numeric,
               finishes_at timestamptz, per_second numeric)
LANGUAGE plpgsql STABLE ROWS 1 SECURITY DEFINER SET search_path = agents_private, pg_temp
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _minute_ago CONSTANT timestamptz := statement_timestamp() - interval '1 minute';
    _account accounts;
    _children record;
    _rows record;
    _finished_usd numeric;
BEGIN
    IF (SELECT embedding_model_of(m) FROM automations m WHERE m.id = _batch_id) IS NOT NULL THEN
        RETURN QUERY SELECT * FROM embedded_row_totals(_batch_id);
        RETURN;
    END IF;
    -- A trigger's rows that are no child: they have no agent yet, or share another row's.
    SELECT count(*) FILTER (WHERE r.state = 'pending') AS pending, count(*) FILTER (WHERE r.state = 'failed') AS failed,
           count(*) FILTER (WHERE r.is_reused AND r.state NOT IN ('pending', 'failed')) AS reused
    INTO _rows FROM agents.trigger_rows r WHERE r.batch_id = _batch_id AND (r.agent_id IS NULL OR r.is_reused);
    IF _rows.pending + _rows.failed = 0 AND NOT has_children(_batch_id) THEN
        RETURN;
    END IF;

    WITH children AS MATERIALIZED (SELECT * FROM child_progress(_batch_id)),
    -- The batch has had work ever since then, so an idle time before does not lower its rate.
    busy AS (SELECT coalesce(min(c.opened_at), _minute_ago) AS since FROM children c WHERE c.state = 'unfinished')
    SELECT count(*) AS total,
           count(*) FILTER (WHERE c.state = 'unfinished') AS unfinished,
           count(*) FILTER (WHERE c.state = 'completed') AS completed,
           count(*) FILTER (WHERE c.state = 'failed') AS failed,
           count(*) FILTER (WHERE c.state IN ('completed', 'failed') AND c.shows_cost) AS samples,
           coalesce(sum(c.spent_so_far) FILTER (WHERE c.state = 'unfinished'), 0) AS unfinished_usd,
           max(c.closed_at) AS last_closed_at,
           (SELECT b.since FROM busy b) AS busy_since,
           count(*) FILTER (WHERE c.closed_at > (SELECT b.since FROM busy b)) AS while_busy,
           count(*) FILTER (WHERE c.closed_at > _minute_ago) AS in_last_minute
    INTO _children FROM children c;

    _account := (SELECT s FROM accounts s WHERE s.id = _batch_id);
    total := _children.total + _rows.pending + _rows.failed + _rows.reused;
    unfinished := _children.unfinished + _rows.pending;
    completed := _children.completed + _rows.reused;
    failed := _children.failed + _rows.failed;
    cost_usd := trim_scale(coalesce(_account.total_usd, 0));
    IF unfinished = 0 THEN
        projected_cost_usd := cost_usd;
        finishes_at := _children.last_closed_at;
    ELSE
        _finished_usd := cost_usd - coalesce(_account.own_usd, 0) - _children.unfinished_usd;
        projected_cost_usd := CASE WHEN _children.samples > 0 THEN trim_scale(round(
            cost_usd + greatest(_finished_usd / (_children.samples + _rows.reused) * unfinished - _children.unfinished_usd, 0), 9)) END;
        -- The last minute follows a change of pace, but only if it has enough to go by.
        per_second := CASE WHEN _children.busy_since < _minute_ago AND _children.in_last_minute >= 20 THEN _children.in_last_minute / 60.0
                           ELSE nullif(_children.while_busy, 0)
                                / greatest(extract(epoch FROM statement_timestamp() - _children.busy_since), 0.001) END;
        finishes_at := statement_timestamp() + make_interval(secs => CASE WHEN per_second > 0 THEN least(unfinished / per_second, 1e10) END);
    END IF;
    RETURN NEXT;
END $$;

-- Whoever sees an agent may know this, even if the children are another end user's.
CREATE FUNCTION has_children(_agent_id uuid) RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = agents_private, pg_temp SET enable_seqscan = off AS $$
BEGIN
    RETURN EXISTS (SELECT FROM agents c WHERE c.parent_id = _agent_id);
END $$;

CREATE VIEW agents.batch_progress WITH (security_invoker) AS
SELECT b.id AS agent_id, p.* FROM agents b CROSS JOIN LATERAL batch_totals(b.id) p
-- This only spares the heavier call for each agent that is no batch.
WHERE has_children(b.id) OR b.id = ANY (ARRAY(SELECT m.id FROM automations m WHERE m.kind = 'trigger'));
COMMENT ON VIEW agents.batch_progress IS
    'For each agent with children: how many have finished, what they cost, and when the rest should be done.';

-- The caller's policies then decide which of them it may read.
CREATE FUNCTION failed_tasks(_batch_id uuid) RETURNS bigint[]
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = agents_private, pg_temp
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN ARRAY(SELECT c.task_id FROM child_progress(_batch_id) c WHERE c.state = 'failed');
END $$;

-- Errors that differ only in ids and numbers are one kind.
CREATE VIEW agents.batch_errors WITH (security_invoker) AS
SELECT f.batch_id AS agent_id, f.error_code, min(f.error) AS error, count(*) AS count,
       (array_agg(f.agent_id ORDER BY f.error))[1] AS example_agent_id
FROM (SELECT b.id AS batch_id, t.agent_id, coalesce(t.error_code::text, t.outcome::text, 'cancelled') AS error_code,
             coalesce(leak_barrier(t.error), t.outcome::text, 'cancelled') AS error
      FROM agents b, unnest(failed_tasks(b.id)) failed(id),
           LATERAL (SELECT * FROM tasks t WHERE t.id = failed.id OFFSET 0) t
      WHERE has_children(b.id) AND b.id <> ALL (ARRAY(SELECT m.id FROM automations m WHERE m.kind = 'trigger'))
      UNION ALL
      -- A trigger's row may have failed with no agent, or have been retried since.
      SELECT r.batch_id, r.agent_id, (SELECT t.error_code::text FROM latest_task(r.agent_id) t), r.error
      FROM agents.trigger_rows r WHERE r.state = 'failed') f
GROUP BY f.batch_id, f.error_code, regexp_replace(left(f.error, 200), '[0-9a-f]{8}-[0-9a-f-]{27}|[0-9]+', '', 'g');
COMMENT ON VIEW agents.batch_errors IS 'Why the children of each agent failed: each kind of error, with its count and an example.';
