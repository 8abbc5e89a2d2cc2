-- on_complete calls, as jobs.

-- An agent's calls are made in the order of its tasks, but none waits for one that is failing.
CREATE FUNCTION is_next_callback(_callback callbacks) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT true FROM callbacks earlier
            WHERE earlier.agent_id = _callback.agent_id AND unindexed(earlier.task_id) < _callback.task_id
              AND earlier.last_error IS NULL LIMIT 1) IS NULL;
END $$;

-- The owner whose rights a call has: the one that named the function.
CREATE FUNCTION owner_of_call(_callback callbacks, _on_complete jsonb) RETURNS text
LANGUAGE sql IMMUTABLE RETURN coalesce(_on_complete ->> 'role', (_callback).owner);

-- The first 500 due calls of each function, less those that the worker has begun, and the external runs to check.
-- So a slow function's backlog hides no other's. A skip scan (sql/README.md).
CREATE FUNCTION agents_worker.due_callbacks(_begun bigint[]) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN json_build_object(
        'callbacks', ARRAY(
            WITH RECURSIVE functions AS (
                (SELECT c.owner, c.function FROM callbacks c ORDER BY c.owner, c.function LIMIT 1)
                UNION ALL
                SELECT following.* FROM functions f, LATERAL (
                    SELECT c.owner, c.function FROM callbacks c WHERE (c.owner, c.function) > (f.owner, f.function)
                    ORDER BY c.owner, c.function LIMIT 1) following)
            SELECT json_build_object('task_id', due.task_id, 'function', f.function, 'is_retry', due.attempts > 0, 'owner',
                                     owner_of_call(due.callback, (SELECT a.on_complete FROM agents a WHERE a.id = (due.callback).agent_id)))
            FROM functions f, LATERAL (
                SELECT c AS callback, c.task_id, c.attempts FROM callbacks c
                WHERE c.owner = f.owner AND c.function = f.function AND c.next_attempt_at <= now()
                  AND (c.task_id = ANY (_begun) OR is_next_callback(c))
                ORDER BY c.next_attempt_at LIMIT 500) due
            WHERE due.task_id <> ALL (_begun)),
        'exited_runs', ARRAY(SELECT json_build_object('run_id', e.run_id, 'check', check_of(e.run_id),
                                                      'trigger', trigger_to_write(agent_of_run(e.run_id))) FROM exited_runs e));
END $$;

-- The call's effect commits with the deletion of its row, so it happens once.
-- The outcome is false if it is not due, or if another worker is making it.
CREATE FUNCTION begin_on_complete_job(_owner text, _args jsonb) RETURNS job_step
LANGUAGE plpgsql AS $$
DECLARE
    _task_id bigint := _args -> 'task_id';
    _due record;
    _step job_step;
    _result agents.agent_result;
BEGIN
    -- The agent may have moved on to another task since.
    SELECT c AS callback, a.on_complete AS code,
           (c.agent_id, t.outcome::text, (SELECT m.content FROM messages m WHERE m.id = t.reply_id), t.reply_id, t.error_code::text, t.error,
            d.message_count, d.cost_usd, d.input, a.labels)::agents.agent_result AS result
    INTO _due FROM callbacks c
    LEFT JOIN agents a ON a.id = c.agent_id LEFT JOIN tasks t ON t.id = c.task_id, result_details(c.agent_id, a.input_message_id) d
    WHERE c.task_id = _task_id AND c.next_attempt_at <= clock_timestamp() AND owner_of_call(c, a.on_complete) = _owner AND is_next_callback(c)
    FOR UPDATE OF c SKIP LOCKED;
    IF NOT FOUND THEN
        RETURN job_done('false');
    END IF;
    DELETE FROM callbacks c WHERE c.task_id = _task_id;
    IF _due.code ? 'eval' THEN
        _step := begin_eval_job(_due.callback, _due.code ->> 'eval');
    END IF;
    IF NOT _step IS NULL THEN
        RETURN _step;
    ELSIF _due.code -> 'function' IS NULL THEN
        RETURN job_done('true');
    END IF;
    _result := _due.result;
    IF _result.status = 'cancelled' AND (result_of(_result.agent_id)).status = 'terminated' THEN
        _result.status := 'terminated';
    END IF;
    RETURN owner_query(format('SELECT %s($1::agents.agent_result)', _due.code ->> 'function'),
                       texts(_due.code -> 'schemas'), _result.agent_id, _result::text);
END $$;

-- Doubles from a second to an hour.
CREATE FUNCTION backoff(_failures int) RETURNS interval
LANGUAGE sql IMMUTABLE RETURN least(2 ^ least(_failures, 12), 3600) * interval '1 second';

-- A transient fault, such as a locked row, is retried within 5 seconds. It counts as failing only from the tenth attempt,
-- so until then waits go on, and the agent's later calls keep their order.
CREATE FUNCTION agents_worker.postpone_callback(_task_id bigint, _error text, _is_transient boolean) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _callback callbacks;
BEGIN
    UPDATE callbacks c
    SET attempts = c.attempts + 1,
        last_error = CASE WHEN _is_transient AND c.attempts + 1 < 10 THEN c.last_error ELSE left(_error, 10000) END,
        next_attempt_at = now() + CASE WHEN _is_transient THEN least(backoff(c.attempts) / 10, '5 s') ELSE backoff(c.attempts) END
    WHERE c.task_id = _task_id RETURNING * INTO _callback;
    RETURN _callback.task_id IS NOT NULL;
END $$;
