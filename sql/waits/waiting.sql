-- Waiting in SQL for agents and replies. The functions poll; the procedures also commit between polls.

CREATE FUNCTION check_wait(_caller caller, _agent_ids uuid[], _timeout_seconds numeric) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM require_argument('agent_ids', _agent_ids IS NOT NULL);
    IF _timeout_seconds IS NULL OR _timeout_seconds NOT BETWEEN 0 AND 2147483647 THEN
        PERFORM bad_input(format('timeout_seconds is %s', coalesce(_timeout_seconds::text, 'NULL')),
            'Give the most seconds to wait; 0 returns at once.');
    END IF;
    PERFORM readable_agent(_caller, id) FROM unnest(_agent_ids) id;
    IF EXISTS (SELECT FROM agents me, unnest(me.path) above
               WHERE me.id = coalesce(_caller.agent_id, _caller.via_agent_id) AND above = ANY (_agent_ids)
                 AND (above = me.id OR NOT EXISTS (SELECT FROM tasks t WHERE t.agent_id = above))) THEN
        PERFORM wrong_state('an agent cannot wait for itself', 'Wait for other agents, or finish the task.');
    END IF;
END $$;

-- The start time rules out an equal transaction id from another cluster's dump.
CREATE FUNCTION is_uncommitted(_task tasks) RETURNS boolean
LANGUAGE sql STABLE RETURN (_task).xact = pg_current_xact_id_if_assigned() AND (_task).created_at >= now();

CREATE FUNCTION refuse_endless_wait(_is_uncommitted boolean) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF _is_uncommitted THEN
        PERFORM wrong_state('this wait could never end: the task was given in this transaction, so no worker sees it',
            'COMMIT first, or use CALL run_agent(...).');
    ELSIF current_setting('transaction_isolation') IN ('repeatable read', 'serializable') THEN
        PERFORM wrong_state('this wait could never end: the transaction''s snapshot is frozen',
            'Wait under READ COMMITTED, or use CALL wait_for(...).');
    END IF;
END $$;

CREATE FUNCTION warn_if_no_worker() RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM live_workers) THEN
        RAISE NOTICE 'no worker is alive, so no agent starts until one is' USING HINT = 'Start one with: pg-agents worker';
    END IF;
END $$;

-- Sleeps for a tenth of the time waited so far, between 2 and 100 ms.
CREATE FUNCTION sleep_between_polls(_since timestamptz) RETURNS void
LANGUAGE sql RETURN pg_sleep(least(greatest(extract(epoch FROM clock_timestamp() - _since) / 10, 0.002), 0.1));

-- A session that waits locks this, and is then spared the worker's SQL time-out. No role can name it.
-- A lock is released only by a rollback, so each wait is a block that ends by raising PA000.
CREATE VIEW waiting_marker WITH (security_invoker) AS SELECT WHERE false;

-- Returns the agents that are still busy when the time is up. Unless it is failing, it also waits for an
-- on_complete, until _callback_timeout after its task closed.
CREATE FUNCTION poll_until_at_rest(_agent_ids uuid[], _timeout interval, _callback_timeout interval) RETURNS uuid[]
LANGUAGE plpgsql AS $$
DECLARE
    _since timestamptz := clock_timestamp();
    _ids uuid[] := ARRAY(SELECT unnest(_agent_ids));
    _next int := 1;
    _explained_at timestamptz := _since;
BEGIN
    LOCK waiting_marker IN ROW SHARE MODE;
    WHILE _next <= cardinality(_ids) LOOP
        IF is_at_rest(_ids[_next]) AND NOT EXISTS (
            SELECT FROM callbacks c LEFT JOIN tasks t ON t.id = c.task_id
            WHERE c.last_error IS NULL AND _ids[_next] = ANY (t.path || c.agent_id)
              AND coalesce(t.closed_at > clock_timestamp() - _callback_timeout, true))
        THEN
            _next := _next + 1;
        ELSE
            EXIT WHEN clock_timestamp() >= _since + _timeout;
            IF clock_timestamp() > _explained_at + interval '250 ms' THEN
                PERFORM notice_paused_provider(_ids[_next:]);
                _explained_at := clock_timestamp();
            END IF;
            PERFORM sleep_between_polls(_since);
        END IF;
    END LOOP;
    RAISE SQLSTATE 'PA000';
EXCEPTION WHEN SQLSTATE 'PA000' THEN
    RETURN _ids[_next:];
END $$;

-- What a wait returns for an agent.
CREATE FUNCTION awaited_result(_agent_id uuid) RETURNS agents.agent_result
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _result agents.agent_result := result_of(_agent_id);
BEGIN
    IF _result.status IN ('pending', 'running', 'waiting') OR _result.status = 'idle' AND NOT is_at_rest(_agent_id) THEN
        _result.error_code := 'await_timeout';
        _result.error := 'the wait ended first; the agent goes on';
    END IF;
    RETURN _result;
END $$;

CREATE FUNCTION await_many(_caller caller, _agent_ids uuid[], _timeout_seconds int)
RETURNS SETOF agents.agent_result
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM check_wait(_caller, _agent_ids, _timeout_seconds);
    IF _timeout_seconds > 0 AND EXISTS (SELECT FROM unnest(_agent_ids) id WHERE NOT is_at_rest(id)) THEN
        PERFORM refuse_endless_wait(pg_current_xact_id_if_assigned() IS NOT NULL AND EXISTS (
            SELECT FROM unnest(_agent_ids) a(id)
            WHERE has_uncommitted_rows(a.id) OR EXISTS (SELECT FROM awaited_tasks(a.id) t WHERE is_uncommitted(t))));
        PERFORM warn_if_no_worker();
        -- This may be a callback's own wait, which holds up its owner's other callbacks.
        PERFORM poll_until_at_rest(_agent_ids, make_interval(secs => _timeout_seconds), interval '2 seconds');
        -- The right to read may have been revoked in the meantime.
        PERFORM readable_agent(_caller, id) FROM unnest(_agent_ids) id;
    END IF;
    RETURN QUERY SELECT r.* FROM unnest(_agent_ids) WITH ORDINALITY a(id, place), awaited_result(a.id) r
                 ORDER BY a.place;
END $$;

CREATE FUNCTION agents.await_many(agent_ids uuid[], timeout_seconds int = 300) RETURNS SETOF agents.agent_result
LANGUAGE entry;
COMMENT ON FUNCTION agents.await_many IS 'Waits for several agents, and returns their results in the order given.';

CREATE FUNCTION await_completion(_caller caller, _agent_id uuid, _timeout_seconds int) RETURNS agents.agent_result
LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT r FROM await_many(_caller, ARRAY[_agent_id], _timeout_seconds) r);
END $$;

CREATE FUNCTION agents.await_completion(agent_id uuid, timeout_seconds int = 300) RETURNS agents.agent_result
LANGUAGE entry;
COMMENT ON FUNCTION agents.await_completion IS
    'Waits for an agent, or for the descendants of an idle one. If time runs out, error_code is await_timeout.';

CREATE VIEW agents.messages WITH (security_invoker) AS
SELECT m.id, m.schema_type, m.content, m.created_by_agent_id, m.in_reply_to, m.created_at, m.attachments FROM messages m;
COMMENT ON VIEW agents.messages IS 'Typed, immutable messages: prompts, inputs and results.';

CREATE FUNCTION await_reply(_caller caller, _message_id uuid, _timeout_seconds int) RETURNS agents.messages
LANGUAGE plpgsql AS $$
DECLARE
    _since timestamptz := clock_timestamp();
    _task record;
BEGIN
    PERFORM check_wait(_caller, '{}', _timeout_seconds), message_for(_caller, _message_id);
    LOCK waiting_marker IN ROW SHARE MODE;
    LOOP
        -- A reply is passed on before its run ends, unless a completion check has yet to see it.
        SELECT t.agent_id, t.state, t.error, (SELECT is_uncommitted(raw) FROM tasks raw WHERE raw.id = t.id) AS is_uncommitted,
               coalesce(t.reply_id, (
                   SELECT w.reply_id FROM answers w
                   WHERE w.task_id = t.id AND t.state IS NULL AND check_of(w.run_id) IS NULL
                   ORDER BY w.id LIMIT 1)) AS reply_id
        INTO _task FROM task_states t
        WHERE t.message_id = _message_id AND NOT t.is_wake AND t.agent_id IS DISTINCT FROM _caller.agent_id
          AND (owns(_caller, t.owner, t.user_id) OR t.sender_agent_id = _caller.agent_id
               OR holds(_caller.agent_id, t.agent_id, 'read_transcript'))
        ORDER BY unindexed(t.id) DESC LIMIT 1;
        IF NOT FOUND THEN
            PERFORM wrong_state('this wait could never end: the message was sent to no other agent',
                'Send it with send_message first.');
        END IF;
        EXIT WHEN _task.reply_id IS NOT NULL;
        IF _task.state IS NOT NULL THEN
            PERFORM wrong_state(format('no reply will come: the task ended as %s', concat_ws(': ', _task.state, _task.error)),
                'resume_agent reopens it.');
        END IF;
        EXIT WHEN clock_timestamp() >= _since + make_interval(secs => _timeout_seconds);
        PERFORM notice_paused_provider(ARRAY[_task.agent_id]) WHERE clock_timestamp() > _since + interval '500 ms';
        PERFORM refuse_endless_wait(_task.is_uncommitted), sleep_between_polls(_since);
    END LOOP;
    RAISE SQLSTATE 'PA000';
EXCEPTION WHEN SQLSTATE 'PA000' THEN
    RETURN (SELECT m FROM agents.messages m WHERE m.id = _task.reply_id);
END $$;

CREATE FUNCTION agents.await_reply(message_id uuid, timeout_seconds int = 300) RETURNS agents.messages
LANGUAGE entry;
COMMENT ON FUNCTION agents.await_reply IS
    'Waits for the reply to a message. Returns NULL if time runs out, and raises 55000 if the task failed.';

CREATE FUNCTION wait_briefly(_caller caller, _agent_ids uuid[], _timeout_seconds int, _since timestamptz,
                             OUT busy uuid[])
LANGUAGE plpgsql AS $$
DECLARE
    _deadline timestamptz := _since + make_interval(secs => _timeout_seconds);
BEGIN
    PERFORM check_wait(_caller, _agent_ids, coalesce(_timeout_seconds, 0));
    busy := nullif(poll_until_at_rest(_agent_ids, least(interval '200 ms', _deadline - clock_timestamp()), NULL), '{}');
    PERFORM warn_of_eval_runs(_agent_ids[:cardinality(_agent_ids) - coalesce(cardinality(busy), 0)]);
    IF busy IS NOT NULL AND clock_timestamp() >= _deadline THEN
        RAISE WARNING 'the wait ended after % seconds, and agent % has not finished', _timeout_seconds, busy[1]
            USING HINT = 'The agents go on. Leave timeout_seconds out to wait for as long as they take.';
        busy := NULL;
    ELSIF busy IS NOT NULL AND clock_timestamp() < _since + interval '400 ms' THEN
        PERFORM warn_if_no_worker();
    END IF;
    PERFORM notice_paused_provider(busy) WHERE busy IS NOT NULL;
END $$;

CREATE FUNCTION agents.wait_briefly(agent_ids uuid[], timeout_seconds int, since timestamptz) RETURNS uuid[]
LANGUAGE entry;
COMMENT ON FUNCTION agents.wait_briefly IS
    'One turn of wait_for: waits up to 200 ms, and returns the agents still to be waited for, or NULL.';

-- A procedure that commits can have no SET clause, so each of ours qualifies every name.
CREATE PROCEDURE agents.commit_now()
LANGUAGE plpgsql AS $$
DECLARE
    _why_no_commit pg_catalog.text;
BEGIN
    -- An error of the real COMMIT could not be caught. These two always fail, and in every language they fail with
    -- the same message only if the real one would.
    BEGIN
        COMMIT;
    EXCEPTION WHEN invalid_transaction_termination THEN
        _why_no_commit := SQLERRM;
    END;
    BEGIN
        ROLLBACK;
    EXCEPTION WHEN invalid_transaction_termination THEN
        IF SQLERRM OPERATOR(pg_catalog.=) _why_no_commit THEN
            RAISE USING ERRCODE = '55000', MESSAGE = 'this procedure commits, so it cannot run inside a transaction block or a function',
                HINT = 'Send the CALL by itself, with autocommit on. In a transaction, use spawn_agent, COMMIT, and then await_completion.';
        END IF;
    END;
    COMMIT;
END $$;
COMMENT ON PROCEDURE agents.commit_now IS
    'COMMIT, for the other procedures, with an error that says what to do inside a transaction block.';

CREATE PROCEDURE agents.wait_for(agent_ids uuid[], timeout_seconds int = NULL)
LANGUAGE plpgsql AS $$
DECLARE
    _since pg_catalog.timestamptz := pg_catalog.clock_timestamp();
BEGIN
    LOOP
        CALL agents.commit_now();
        agent_ids := agents.wait_briefly(agent_ids, timeout_seconds, _since);
        EXIT WHEN agent_ids IS NULL;
    END LOOP;
    CALL agents.commit_now();
END $$;
COMMENT ON PROCEDURE agents.wait_for IS 'Commits, then waits for agents and their on_complete calls, holding no snapshot.';

CREATE PROCEDURE agents.run_agent(prompt text = NULL, definition text = 'basic', input jsonb = NULL,
                                  model text = NULL, output_schema jsonb = NULL, budget_usd numeric = NULL,
                                  timeout_seconds int = NULL, name text = NULL, parent_id uuid = NULL,
                                  idempotency_key text = NULL, options jsonb = '{}',
                                  INOUT agent_id uuid = NULL, INOUT status text = NULL,
                                  INOUT final_result jsonb = NULL, INOUT error text = NULL)
LANGUAGE plpgsql AS $$
BEGIN
    agent_id := agents.spawn_agent(prompt, definition, input, model, output_schema, budget_usd, timeout_seconds,
                                   name, parent_id, idempotency_key, options);
    CALL agents.wait_for(ARRAY[agent_id]);
    SELECT r.status, r.final_result, r.error INTO status, final_result, error
    FROM agents.get_status(run_agent.agent_id) r;
END $$;
COMMENT ON PROCEDURE agents.run_agent IS 'Spawns an agent, commits, and waits for its result.';
