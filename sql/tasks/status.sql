-- The one place where status is derived, from tasks, runs and stop requests.

-- Views pass free text through this, or EXPLAIN could reveal hidden rows (leak barrier, in sql/README.md).
CREATE FUNCTION leak_barrier(_text text) RETURNS text
LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN _text || '';

-- A stopped task counts as cancelled from the moment the request commits, before a worker closes it.
CREATE VIEW task_states WITH (security_invoker) AS
SELECT t.*,
       coalesce(t.outcome, (SELECT 'cancelled'::task_outcome FROM stops_of(t.path, t.id) LIMIT 1)) AS state
FROM tasks t;

CREATE VIEW open_tasks WITH (security_invoker) AS
SELECT t.* FROM tasks t WHERE t.closed_at IS NULL AND NOT EXISTS (SELECT FROM stops_of(t.path, t.id));

-- Those that the agent is to work on now.
CREATE VIEW active_tasks WITH (security_invoker) AS
SELECT t.* FROM open_tasks t WHERE t.set_aside_at IS NULL;

-- For an agent that has an open task and no run. Agents, who can't read the queue, see this of their children.
CREATE FUNCTION waits_for_budget(_agent_id uuid) RETURNS boolean
LANGUAGE plpgsql STABLE PARALLEL SAFE SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
BEGIN
    RETURN (SELECT true FROM queue q WHERE q.agent_id = _agent_id AND q.budget_id <> nil_id() LIMIT 1) IS NOT NULL;
END $$;

-- An open task, or else the one that closed last. A task that commits late has an early id.
CREATE FUNCTION latest_task(_agent_id uuid) RETURNS SETOF tasks
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT * FROM tasks t WHERE t.agent_id = _agent_id ORDER BY t.closed_at DESC, t.id DESC LIMIT 1;
END;

-- The status, from the first step that has one, or NULL for an agent that only needs a worker and its provider.
-- A lookup function (sql/README.md).
CREATE FUNCTION status_of(_agent_id uuid, _path uuid[], _tick bigint, _is_daemon boolean) RETURNS text
LANGUAGE plpgsql STABLE PARALLEL SAFE SECURITY DEFINER SET search_path = agents_private, pg_temp
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _run record;
    _task record;
BEGIN
    PERFORM FROM stop_requests s WHERE s.agent_id = ANY (_path) AND s.kind = 'terminate' LIMIT 1;
    IF FOUND THEN
        RETURN 'terminated';
    END IF;
    SELECT r.tick INTO _run FROM runs r WHERE r.agent_id = _agent_id AND r.ended_at IS NULL;
    IF FOUND THEN
        IF NOT EXISTS (SELECT FROM stops_of(_path, _run.tick)) THEN
            RETURN 'running';
        END IF;
    END IF;
    SELECT t.id, t.outcome INTO _task FROM latest_task(_agent_id) t;
    IF NOT FOUND THEN
        RETURN CASE WHEN (SELECT s.kind = 'cancel' FROM stop_requests s
                          WHERE s.agent_id = ANY (_path) AND s.id > _tick ORDER BY unindexed(s.id) DESC LIMIT 1) THEN 'cancelled'
                    WHEN _is_daemon THEN 'waiting' ELSE 'idle' END;
    ELSIF _task.outcome IS NULL THEN
        RETURN (SELECT CASE WHEN count(*) = 0 THEN 'cancelled'
                            WHEN bool_and(t.set_aside_at IS NOT NULL) THEN 'waiting'
                            WHEN bool_or(t.is_shown AND t.set_aside_at IS NULL)
                                 AND (SELECT bool_and(t.is_shown OR t.is_wake) OR w.waiting_for = 'provider'
                                             OR w.waiting_for = 'approval' AND bool_and(t.is_shown OR t.chat_id IS NOT NULL)
                                      FROM waits w WHERE w.agent_id = _agent_id AND w.set_aside_at IS NULL LIMIT 1) THEN 'waiting'
                            WHEN waits_for_budget(_agent_id) THEN 'waiting' END
                FROM open_tasks t WHERE t.agent_id = _agent_id);
    ELSIF _is_daemon THEN
        RETURN CASE WHEN (SELECT s.kind = 'cancel' FROM stop_requests s
                          WHERE s.agent_id = _agent_id AND s.id > _task.id ORDER BY s.id DESC LIMIT 1) THEN 'cancelled'
                    WHEN _task.outcome = 'completed' THEN 'waiting' ELSE _task.outcome::text END;
    END IF;
    RETURN _task.outcome;
END $$;

-- For an agent whose status is 'waiting'.
CREATE FUNCTION wait_reason_of(_agent_id uuid) RETURNS text
LANGUAGE plpgsql STABLE PARALLEL SAFE SECURITY DEFINER SET search_path = agents_private, pg_temp
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN coalesce((SELECT w.waiting_for FROM waits w
                     WHERE w.agent_id = _agent_id
                       AND (w.set_aside_at IS NULL OR (SELECT true FROM active_tasks t WHERE t.agent_id = _agent_id LIMIT 1) IS NULL) LIMIT 1),
                    CASE WHEN (SELECT t.outcome IS NULL FROM latest_task(_agent_id) t) IS NOT TRUE THEN 'work'
                         WHEN waits_for_budget(_agent_id) THEN 'budget' ELSE 'provider' END::wait_reason);
END $$;

-- With no join, Postgres derives a status only for the rows that are left after ORDER BY and LIMIT.
CREATE VIEW agent_states WITH (security_invoker) AS
SELECT a.*, CASE WHEN a.status = 'waiting' THEN wait_reason_of(a.id) END AS waiting_for
FROM (SELECT a.*, coalesce(status_of(a.id, a.path, a.tick, a.is_daemon),
                           CASE WHEN waits_for_provider(a.model, a.definition_ref, a.run_at, (SELECT paused_models()))
                                THEN 'waiting' ELSE 'pending' END) AS status
      FROM agents a) a;

-- With the events that a fork shares. It returns a set so that Postgres inlines it.
CREATE FUNCTION transcript_length(_agent_id uuid) RETURNS SETOF int
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT coalesce((SELECT e.seq + 1 FROM events e WHERE e.agent_id = _agent_id ORDER BY e.seq DESC LIMIT 1),
                    (SELECT max(f.event_count) FROM forks f WHERE f.agent_id = _agent_id), 0);
END;

-- Whether all the events before this index are stored. NULL expects none.
CREATE FUNCTION transcript_reaches(_agent_id uuid, _seq int) RETURNS SETOF boolean
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT _seq IS NULL OR _seq <= (SELECT * FROM transcript_length(_agent_id));
END;

-- The parts of a result that do not depend on the agent's status, which costs far more.
CREATE FUNCTION result_details(_agent_id uuid, _input_message_id uuid) RETURNS TABLE (message_count int, cost_usd numeric, input jsonb)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT (SELECT * FROM transcript_length(_agent_id)),
           coalesce((SELECT trim_scale(c.total_usd) FROM accounts c WHERE c.id = _agent_id), 0),
           (SELECT CASE m.schema_type WHEN 'task' THEN m.content -> 'input' ELSE m.content END FROM messages m WHERE m.id = _input_message_id);
END;

-- A lookup function (sql/README.md). Under an end user's policy, latest_task would sort all of a chat's tasks.
CREATE FUNCTION latest_task_id(_agent_id uuid) RETURNS bigint
LANGUAGE plpgsql STABLE PARALLEL SAFE SECURITY DEFINER SET search_path = agents_private, pg_temp
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN (SELECT t.id FROM latest_task(_agent_id) t);
END $$;

CREATE VIEW results WITH (security_invoker) AS
SELECT a.id AS agent_id, s.status,
       (SELECT m.content FROM messages m WHERE m.id = t.reply_id) AS final_result,
       t.reply_id AS result_message_id, t.error_code::text, leak_barrier(t.error) AS error, d.*, a.labels
FROM agents a
CROSS JOIN LATERAL (SELECT s.status FROM agent_states s WHERE s.id = a.id OFFSET 0) s
CROSS JOIN LATERAL result_details(a.id, a.input_message_id) d
LEFT JOIN LATERAL (SELECT * FROM tasks t WHERE t.id = (SELECT latest_task_id(a.id)) OFFSET 0) t
    ON s.status NOT IN ('pending', 'running', 'waiting');

CREATE FUNCTION result_of(_agent_id uuid) RETURNS agents.agent_result
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _result agents.agent_result;
BEGIN
    SELECT * INTO _result FROM results r WHERE r.agent_id = _agent_id;
    RETURN _result;
END $$;

-- The open tasks that a wait for this agent waits for: its own, or its descendants' if it never had one.
CREATE FUNCTION awaited_tasks(_agent_id uuid) RETURNS SETOF tasks
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT t.* FROM open_tasks t WHERE t.agent_id = _agent_id
    UNION ALL
    SELECT t.* FROM open_tasks t
    WHERE NOT EXISTS (SELECT FROM tasks own WHERE own.agent_id = _agent_id)
      AND t.outcome IS NULL AND t.path[1] = (SELECT a.root_id FROM agents a WHERE a.id = _agent_id) AND _agent_id = ANY (t.path);
END;

CREATE FUNCTION is_at_rest(_agent_id uuid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN NOT EXISTS (SELECT FROM awaited_tasks(_agent_id)) AND NOT has_rows_to_run(_agent_id) AND NOT is_eval_run_busy(_agent_id)
       AND NOT EXISTS (SELECT FROM runs r WHERE r.agent_id = _agent_id AND r.ended_at IS NULL)
       AND (EXISTS (SELECT FROM tasks t WHERE t.agent_id = _agent_id)
            OR NOT EXISTS (SELECT FROM runs r WHERE r.ended_at IS NULL AND _agent_id = ANY (r.path)));
END $$;

CREATE FUNCTION get_status(_caller caller, _agent_id uuid) RETURNS agents.agent_result
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM readable_agent(_caller, _agent_id);
    RETURN result_of(_agent_id);
END $$;

CREATE FUNCTION agents.get_status(agent_id uuid) RETURNS agents.agent_result
LANGUAGE entry;
COMMENT ON FUNCTION agents.get_status IS 'An agent''s status and latest result, without waiting.';
