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

-- The status is that of the first step that has one, and the later steps are not evaluated.
CREATE VIEW agent_states WITH (security_invoker) AS
SELECT a.*, s.status, s.last_task_id,
       CASE WHEN s.status = 'waiting' THEN
           coalesce((SELECT w.waiting_for FROM waits w
                     WHERE w.agent_id = a.id
                       AND (w.set_aside_at IS NULL OR (SELECT true FROM active_tasks t WHERE t.agent_id = a.id LIMIT 1) IS NULL) LIMIT 1),
                    CASE WHEN NOT s.has_open_task THEN 'work'
                         WHEN waits_for_budget(a.id) THEN 'budget' ELSE 'provider' END::wait_reason)::text END AS waiting_for
FROM agents a
LEFT JOIN LATERAL (
    SELECT last.id AS last_task_id, last.id IS NOT NULL AND last.outcome IS NULL AS has_open_task,
           coalesce(if_terminated, if_running, if_never_given_a_task, if_a_task_is_open, if_daemon, last.outcome::text, 'cancelled') AS status
    FROM (SELECT) one
    -- An open task, or else the one that closed last. A task that commits late has an early id.
    LEFT JOIN LATERAL (SELECT t.id, t.outcome FROM tasks t WHERE t.agent_id = a.id ORDER BY t.closed_at DESC, t.id DESC LIMIT 1) last ON true
    CROSS JOIN LATERAL (SELECT
        (SELECT 'terminated' FROM stop_requests s WHERE s.agent_id = ANY (a.path) AND s.kind = 'terminate' LIMIT 1) AS if_terminated,

        (SELECT 'running' FROM runs r
         WHERE r.agent_id = a.id AND r.ended_at IS NULL AND NOT EXISTS (SELECT FROM stops_of(r.path, r.tick))) AS if_running,

        CASE WHEN last.id IS NULL THEN CASE
            WHEN (SELECT s.kind = 'cancel' FROM stop_requests s
                  WHERE s.agent_id = ANY (a.path) AND s.id > a.tick ORDER BY unindexed(s.id) DESC LIMIT 1) THEN 'cancelled'
            WHEN a.is_daemon THEN 'waiting' ELSE 'idle' END END AS if_never_given_a_task,

        (SELECT CASE WHEN bool_and(t.set_aside_at IS NOT NULL) THEN 'waiting'
                     WHEN bool_or(t.is_shown AND t.set_aside_at IS NULL)
                          AND (SELECT bool_and(t.is_shown OR t.is_wake) OR w.waiting_for = 'approval' AND bool_and(t.is_shown OR t.chat_id IS NOT NULL)
                                      OR w.waiting_for = 'provider'
                               FROM waits w WHERE w.agent_id = a.id AND w.set_aside_at IS NULL LIMIT 1)
                     THEN 'waiting'
                     WHEN waits_for_provider(a.model, a.definition_ref, a.run_at, (SELECT paused_models())) THEN 'waiting'
                     WHEN waits_for_budget(a.id) THEN 'waiting'
                     ELSE 'pending' END
         FROM open_tasks t WHERE last.outcome IS NULL AND t.agent_id = a.id HAVING count(*) > 0) AS if_a_task_is_open,

        CASE WHEN a.is_daemon THEN CASE
            WHEN (SELECT s.kind = 'cancel' FROM stop_requests s
                  WHERE s.agent_id = a.id AND s.id > last.id ORDER BY s.id DESC LIMIT 1) THEN 'cancelled'
            WHEN last.outcome = 'completed' THEN 'waiting' END END AS if_daemon) steps
    OFFSET 0) s ON true;

-- With the events that a fork shares. It returns a set so that Postgres inlines it.
CREATE FUNCTION transcript_length(_agent_id uuid) RETURNS SETOF int
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT coalesce((SELECT max(e.seq) + 1 FROM events e WHERE e.agent_id = _agent_id),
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

CREATE VIEW results WITH (security_invoker) AS
SELECT a.id AS agent_id, a.status,
       (SELECT m.content FROM messages m WHERE m.id = t.reply_id) AS final_result,
       t.reply_id AS result_message_id, t.error_code::text, leak_barrier(t.error) AS error, d.*, a.labels
FROM agent_states a
CROSS JOIN LATERAL result_details(a.id, a.input_message_id) d
LEFT JOIN tasks t ON t.id = a.last_task_id AND a.status NOT IN ('pending', 'running', 'waiting');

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
    RETURN NOT EXISTS (SELECT FROM awaited_tasks(_agent_id)) AND NOT has_rows_to_run(_agent_id) AND NOT has_trials_to_score(_agent_id)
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
