-- How tasks and runs end. The host alone decides, from the exit, the answers and the completion check.

CREATE FUNCTION lock_live_run(_run_id uuid) RETURNS runs
LANGUAGE plpgsql SET search_path = agents_private, pg_temp AS $$
DECLARE
    _run runs;
BEGIN
    SELECT * INTO _run FROM live_runs r WHERE r.id = _run_id FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        PERFORM caller_of_run(NULL);
    END IF;
    RETURN _run;
END $$;

-- Has the agents that wait for any of these, or for a batch that holds them, looked at.
CREATE FUNCTION nudge_waiters(_path uuid[]) RETURNS void
LANGUAGE plpgsql SET search_path = agents_private, pg_temp AS $$
BEGIN
    UPDATE waits w SET check_at = now() WHERE w.targets && _path;
END $$;

CREATE FUNCTION close_task(_task_id bigint, _outcome text, _reply_id uuid = NULL, _error_code text = NULL,
                           _error text = NULL) RETURNS void
LANGUAGE plpgsql SET search_path = agents_private, pg_temp AS $$
DECLARE
    _task tasks;
BEGIN
    UPDATE tasks t
    SET outcome = _outcome, reply_id = _reply_id, error_code = _error_code, error = _error, closed_at = now()
    WHERE t.id = _task_id AND t.closed_at IS NULL RETURNING * INTO _task;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    INSERT INTO callbacks (task_id, owner, user_id, agent_id)
    SELECT _task.id, a.owner, a.user_id, a.id FROM agents a WHERE a.id = _task.agent_id AND a.on_complete IS NOT NULL;
    IF _outcome IN ('failed', 'timed_out') THEN
        PERFORM request_stop(a, 'cancel') FROM agents a
        WHERE a.parent_id = _task.agent_id AND a.cause_id = _task.message_id;
    END IF;
    PERFORM nudge_waiters(_task.path);
END $$;

-- Closes the tasks that a run has answered. Replies to the tasks in _void do not count.
CREATE FUNCTION close_answered(_run runs, _void bigint[] = '{}') RETURNS void
LANGUAGE plpgsql SET search_path = agents_private, pg_temp AS $$
DECLARE
    _answer answers;
BEGIN
    FOR _answer IN
        DELETE FROM answers w USING open_tasks t
        WHERE t.agent_id = _run.agent_id AND w.task_id = t.id AND w.run_id = _run.id RETURNING w.*
    LOOP
        IF _answer.failure IS NOT NULL THEN
            PERFORM close_task(_answer.task_id, 'failed', NULL, 'reported_failure', _answer.failure);
        ELSIF _answer.task_id = ANY (_void) THEN
            CONTINUE;
        ELSIF _answer.verdict = '' OR NOT (definition_of_run(_run.id)).spec ? 'completion_check' THEN
            PERFORM close_task(_answer.task_id, 'completed', _answer.reply_id);
        ELSE
            PERFORM close_task(_answer.task_id, 'failed', NULL, 'check_failed',
                coalesce(_answer.verdict, 'the completion check did not finish'));
        END IF;
    END LOOP;
END $$;

-- Where no schema asks for more, a program that exits with 0 has answered with what it printed.
CREATE FUNCTION answer_with_stdout(_run runs, _stdout text) RETURNS void
LANGUAGE plpgsql SET search_path = agents_private, pg_temp AS $$
BEGIN
    PERFORM store_answer(_run.id, t, a, jsonb_build_object('text', rtrim(coalesce(_stdout, ''), E'\n')))
    FROM unanswered_tasks(_run.id) t JOIN agents a ON a.id = t.agent_id
    WHERE t.id = ANY (_run.task_ids) AND a.output_schema_type = 'plaintext';
END $$;

CREATE FUNCTION check_answers(_run runs, _stdout text) RETURNS void
LANGUAGE plpgsql SET search_path = agents_private, pg_temp AS $$
DECLARE
    _answer record;
BEGIN
    PERFORM answer_with_stdout(_run, _stdout);
    FOR _answer IN
        SELECT w.id, m.content FROM open_tasks t JOIN answers w ON w.task_id = t.id JOIN messages m ON m.id = w.reply_id
        WHERE t.agent_id = _run.agent_id AND w.run_id = _run.id AND w.verdict IS NULL
    LOOP
        UPDATE answers w SET verdict = verdict_on(_run, _answer.content) WHERE w.id = _answer.id;
    END LOOP;
END $$;

-- Settles the tasks that a run was there to do, and returns the run's status.
CREATE FUNCTION judge_tasks(_run runs, _status text, _error_code text, _error text) RETURNS text
LANGUAGE plpgsql SET search_path = agents_private, pg_temp AS $$
DECLARE
    _definition definitions := definition_of_run(_run.id);
    _is_loop boolean := _definition.kind LIKE '%loop';
    _attempts int := coalesce((_definition.spec -> 'max_attempts')::int, CASE WHEN _is_loop THEN 3 ELSE 1 END);
    _task record;
BEGIN
    IF _status = 'completed' AND NOT _is_loop THEN
        PERFORM answer_with_stdout(_run, _run.stdout);
    END IF;
    PERFORM close_answered(_run, CASE WHEN _status <> 'completed' AND NOT _is_loop THEN _run.task_ids ELSE '{}' END);

    FOR _task IN SELECT t.id, t.state, t.lost_runs, t.is_shown OR t.id = ANY (_run.task_ids) AS is_ours
                 FROM task_states t WHERE t.agent_id = _run.agent_id AND t.closed_at IS NULL ORDER BY t.id LOOP
        IF _task.state = 'cancelled' THEN
            PERFORM close_task(_task.id, 'cancelled');
        ELSIF NOT _task.is_ours THEN
            CONTINUE;
        ELSIF _status IN ('failed', 'timed_out') THEN
            PERFORM close_task(_task.id, _status, NULL, _error_code, _error);
        ELSIF _status = 'completed' THEN
            PERFORM close_task(_task.id, 'failed', NULL, 'no_result',
                'the agent ended without a result. It has an output_schema, so it must call submit.');
        ELSIF _status = 'lost' AND _task.lost_runs + 1 >= _attempts THEN
            PERFORM close_task(_task.id, 'failed', NULL, 'lost',
                format('%s, and max_attempts is %s. resume_agent tries again.', _error, _attempts));
        ELSIF _status = 'lost' THEN
            UPDATE tasks t SET lost_runs = t.lost_runs + 1 WHERE t.id = _task.id;
        END IF;
    END LOOP;

    IF _status = 'completed' AND EXISTS (SELECT FROM tasks t WHERE t.id = ANY (_run.task_ids) AND t.outcome = 'failed') THEN
        RETURN 'failed';
    END IF;
    RETURN _status;
END $$;

-- _status is how the run ended by itself: completed, failed, timed_out, cancelled, lost, waiting or moved.
CREATE FUNCTION end_run(_run_id uuid, _status text, _error_code text = NULL, _error text = NULL,
                        _exit_code int = NULL, _stdout text = NULL, _stderr text = NULL) RETURNS void
LANGUAGE plpgsql SET search_path = agents_private, pg_temp AS $$
DECLARE
    _run runs;
BEGIN
    -- A claim that finds this run live, and unlocked, leaves any new task to the last step below.
    SELECT * INTO _run FROM runs r WHERE r.id = _run_id AND r.status = 'running' FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    IF _run.role_oid IS NOT NULL THEN
        PERFORM drop_role(_run_id);
    END IF;
    IF EXISTS (SELECT FROM stops_of(_run.path, _run.tick)) THEN
        _status := 'cancelled';
        _error := NULL;
    END IF;
    _run.stdout := coalesce(_stdout, _run.stdout);
    _status := judge_tasks(_run, _status, _error_code, _error);

    UPDATE runs r
    SET status = _status, ended_at = clock_timestamp(), error = _error, stdout = _run.stdout,
        stderr = coalesce(_stderr, r.stderr), exit_code = CASE _status WHEN 'timed_out' THEN -1 ELSE _exit_code END
    WHERE r.id = _run_id;
    DELETE FROM run_keys k WHERE k.run_id = _run_id;
    PERFORM nudge_waiters(_run.path);
    PERFORM enqueue(a) FROM agents a
    WHERE a.id = _run.agent_id AND EXISTS (SELECT FROM tasks t WHERE t.agent_id = _run.agent_id AND t.closed_at IS NULL);
END $$;

CREATE FUNCTION agents_worker.end_run(_run_id uuid, _ending jsonb) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
BEGIN
    PERFORM end_run(_run_id, _ending ->> 'status', _ending ->> 'error_code', _ending ->> 'error',
                    (_ending ->> 'exit_code')::int, _ending ->> 'stdout', _ending ->> 'stderr');
    RETURN true;
END $$;

CREATE FUNCTION agents_worker.save_logs(_run_id uuid, _stdout text, _stderr text) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
BEGIN
    UPDATE runs r SET stdout = _stdout, stderr = _stderr WHERE r.id = _run_id AND r.status = 'running';
    RETURN FOUND;
END $$;
