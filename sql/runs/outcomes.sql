-- How tasks and runs end. That is decided here, from the exit, the answers and the completion check.

-- Changes with each restart, crash and failover, after which commits that a worker saw may be gone.
-- A backend's crash leaves the postmaster running, but resets the statistics.
CREATE FUNCTION server_epoch() RETURNS bigint
LANGUAGE sql STABLE
RETURN (extract(epoch FROM greatest(pg_postmaster_start_time(), pg_stat_get_bgwriter_stat_reset_time())) * 1000000)::bigint;

-- Ends the run. Its agent starts again from what is stored.
CREATE FUNCTION refuse_lost_state(_what text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM wrong_state(format('the database lacks %s that this run has stored', _what),
        'A failover or a crash has lost the latest commits.');
END $$;

CREATE FUNCTION lock_live_run(_run_id uuid) RETURNS runs
LANGUAGE plpgsql AS $$
DECLARE
    _run runs;
BEGIN
    SELECT * INTO _run FROM live_runs r WHERE r.id = _run_id FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        PERFORM caller_of_run(NULL);
    ELSIF has_lost_role(_run) THEN
        PERFORM wrong_state('this run''s role is gone', 'The run is lost, and the next one gets a new role.');
    END IF;
    RETURN _run;
END $$;

-- Whether a task of this agent was ended by a budget that is not its own.
CREATE FUNCTION is_starved(_agent_id uuid, _error_code error_code, _error text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (_error_code = 'budget_exceeded' AND strpos(_error, _agent_id::text) = 0) IS TRUE;

-- Schedules a check of the waits for any of these agents.
CREATE FUNCTION recheck_waiters(_path uuid[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE waits w SET check_at = now(), until = CASE w.waiting_for WHEN 'work' THEN now() ELSE w.until END
    WHERE w.targets && _path;
    IF FOUND THEN
        PERFORM pg_notify('agents_work', '');
    END IF;
END $$;

CREATE TYPE closing AS (
    outcome task_outcome,
    reply_id uuid,
    error_code error_code,
    error text
);

-- Gives the sender of a task that has ended a turn, if its definition has wake_on_reply.
CREATE FUNCTION wake_sender(_task tasks) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _sender agents := (SELECT a FROM agents a WHERE a.id = _task.sender_agent_id);
    _message_id uuid := coalesce(_task.reply_id, gen_random_uuid());
BEGIN
    IF (SELECT d.spec @> '{"wake_on_reply": true}' FROM definitions d WHERE d.ref = _sender.definition_ref) IS NOT TRUE
       OR EXISTS (SELECT FROM stops_of(_sender.path, _task.id)) THEN
        RETURN;
    ELSIF _task.reply_id IS NULL THEN
        INSERT INTO messages (id, owner, user_id, schema_type, content)
        VALUES (_message_id, _sender.owner, _sender.user_id, 'plaintext', jsonb_build_object('text', ending_text(_task)));
    END IF;
    INSERT INTO tasks (owner, user_id, agent_id, path, message_id, origin_id, chat_id, is_wake, is_batch)
    VALUES (_sender.owner, _sender.user_id, _sender.id, _sender.path, _message_id, _task.origin_id, _task.chat_id, true, _task.is_batch);
    PERFORM enqueue(_sender);
END $$;

CREATE FUNCTION ending_text(_task tasks) RETURNS text
LANGUAGE sql STABLE
RETURN format('Your task for agent %s ended as %s', (_task).agent_id, concat_ws(': ', (_task).outcome, left((_task).error, 2000)));

-- A task that fails or times out stops the children that were spawned for it.
CREATE FUNCTION close_tasks(_task_ids bigint[], _closings closing[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _paths uuid[];
    _failed tasks[];
    _asking tasks[];
    _awaited tasks[];
    _with_webhooks tasks[];
    _drafted tasks[];
BEGIN
    WITH closed AS (
        UPDATE tasks t
        SET (outcome, reply_id, error_code, error) = (
                SELECT (c.closing).* FROM (SELECT _closings[array_position(_task_ids, t.id)] OFFSET 0) c(closing)),
            closed_at = now(), changed_xact = pg_current_xact_id()
        WHERE t.id = ANY (_task_ids) AND unindexed_is_null(t.closed_at) RETURNING t AS task, t.*
    ), called_back AS (
        INSERT INTO callbacks (task_id, owner, user_id, agent_id, function)
        SELECT c.id, c.owner, c.user_id, c.agent_id, coalesce(a.on_complete ->> 'function', '')
        FROM closed c, LATERAL (SELECT a.on_complete FROM agents a WHERE a.id = c.agent_id OFFSET 0) a
        WHERE a.on_complete IS NOT NULL)
    SELECT ARRAY(SELECT unnest(c.path) FROM closed c), ARRAY(SELECT c.task FROM closed c WHERE c.outcome IN ('failed', 'timed_out')),
           ARRAY(SELECT c.task FROM closed c WHERE c.outcome = 'cancelled' AND c.is_shown OR c.set_aside_at IS NOT NULL),
           ARRAY(SELECT c.task FROM closed c WHERE c.sender_agent_id IS NOT NULL AND c.outcome <> 'cancelled'),
           ARRAY(SELECT c.task FROM closed c WHERE (SELECT true FROM webhooks h WHERE h.owner = c.owner LIMIT 1)),
           ARRAY(SELECT c.task FROM closed c WHERE c.draft_at IS NOT NULL)
    INTO _paths, _failed, _asking, _awaited, _with_webhooks, _drafted;
    IF _drafted <> '{}' THEN
        PERFORM end_draft(t) FROM unnest(_drafted) t;
    END IF;
    IF _asking <> '{}' THEN
        PERFORM drop_asks_of(t) FROM unnest(_asking) t WHERE (SELECT true FROM waits w WHERE w.agent_id = t.agent_id LIMIT 1);
    END IF;
    IF _awaited <> '{}' OR _with_webhooks <> '{}' THEN
        PERFORM wake_sender(t) FROM unnest(_awaited) t;
        PERFORM emit_closed(t) FROM unnest(_with_webhooks) t;
    END IF;
    IF _failed <> '{}' THEN
        PERFORM note_starved_rows(_failed), forget_batch_answers(ARRAY(SELECT t.agent_id FROM unnest(_failed) t));
        PERFORM request_stop(child.a, 'cancel')
        FROM unnest(_failed) t, LATERAL (SELECT a FROM agents a WHERE a.parent_id = t.agent_id AND a.cause_id = t.message_id OFFSET 0) child;
    END IF;
    PERFORM recheck_waiters(_paths), pg_notify('agents_changes', '') WHERE _paths <> '{}';
END $$;

CREATE FUNCTION close_task(_task_id bigint, _outcome task_outcome, _reply_id uuid = NULL, _error_code error_code = NULL,
                           _error text = NULL) RETURNS void
LANGUAGE sql RETURN close_tasks(ARRAY[_task_id], ARRAY[(_outcome, _reply_id, _error_code, _error)::closing]);

-- Closes the tasks that a run has answered. Replies to the tasks in _ignored do not count.
CREATE FUNCTION close_answered(_run runs, _ignored bigint[] = '{}') RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _answer answers;
BEGIN
    FOR _answer IN
        DELETE FROM answers w USING open_tasks t
        WHERE t.agent_id = _run.agent_id AND w.task_id = t.id AND w.run_id = _run.id RETURNING w.*
    LOOP
        IF _answer.failure IS NOT NULL THEN
            PERFORM close_task(_answer.task_id, 'failed', NULL, 'reported_failure', _answer.failure);
        ELSIF _answer.task_id = ANY (_ignored) THEN
            CONTINUE;
        ELSIF coalesce(_answer.verdict, '') = '' AND (agent_of_run(_run.id)).writes_row THEN
            -- The job that writes an answer also closes its task.
            PERFORM close_task(_answer.task_id, 'failed', NULL, 'check_failed', 'the run ended before its result was written');
        ELSIF _answer.verdict = '' OR check_of(_run.id) IS NULL THEN
            PERFORM close_task(_answer.task_id, 'completed', _answer.reply_id);
        ELSE
            PERFORM close_task(_answer.task_id, 'failed', NULL, 'check_failed',
                coalesce(_answer.verdict, 'the completion check did not finish'));
        END IF;
    END LOOP;
END $$;

-- If a program has no output schema and exits with 0, what it printed is its answer.
CREATE FUNCTION answer_with_stdout(_run runs, _stdout text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM store_answer(_run.id, t, a, jsonb_build_object('text', rtrim(coalesce(_stdout, ''), E'\n')))
    FROM unanswered_tasks(_run) t, agent_of_run(_run.id) a
    WHERE t.id = ANY (_run.task_ids) AND a.output_schema_type = 'plaintext';
END $$;

-- Closes the tasks that a run was for, and queues the agent again if any stays open.
CREATE FUNCTION close_tasks_of_run(_run runs, _status run_status, _error_code error_code, _error text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _definition definitions := definition_of_run(_run.id);
    _is_loop boolean := is_builtin_loop(_definition.kind);
    _attempts int := coalesce((_definition.spec -> 'max_attempts')::int, CASE WHEN _is_loop THEN 3 ELSE 1 END);
    _task record;
BEGIN
    IF _status = 'completed' AND NOT _is_loop THEN
        PERFORM answer_with_stdout(_run, _run.stdout);
    END IF;
    PERFORM close_answered(_run, CASE WHEN _status <> 'completed' AND NOT _is_loop THEN _run.task_ids ELSE '{}' END);

    FOR _task IN SELECT t.id, t.state, t.lost_runs,
                        CASE WHEN t.set_aside_at IS NULL THEN t.is_shown OR t.id = ANY (_run.task_ids)
                             -- The run was for this task alone, and ended before it could bring it back.
                             ELSE _status <> 'completed' AND t.set_aside_at IS NOT DISTINCT FROM call_to_bring_back(t.agent_id)
                                  AND (SELECT true FROM active_tasks o WHERE o.agent_id = t.agent_id LIMIT 1) IS NULL END AS is_ours
                 FROM task_states t WHERE t.agent_id = _run.agent_id AND t.closed_at IS NULL ORDER BY t.id LOOP
        IF _task.state = 'cancelled' THEN
            PERFORM close_task(_task.id, 'cancelled');
        ELSIF NOT _task.is_ours THEN
            CONTINUE;
        ELSIF _status IN ('failed', 'timed_out') THEN
            PERFORM close_task(_task.id, _status::text::task_outcome, NULL, _error_code, _error);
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
    PERFORM enqueue(a, (current_task(a.id)).sender_agent_id,
                    CASE WHEN _status = 'waiting' AND _run.budget_id IS NULL THEN
                        CASE WHEN _error IS NULL THEN next_try_after(_run) ELSE begin_flex_wait(_run, _error) END END,
                    _budget_id => CASE WHEN _status = 'waiting' THEN _run.budget_id END)
    FROM agents a WHERE a.id = _run.agent_id AND EXISTS (SELECT FROM tasks t WHERE t.agent_id = _run.agent_id AND t.closed_at IS NULL);
END $$;

CREATE TYPE run_end AS (
    run_id uuid,
    status run_status,
    error_code error_code,
    error text,
    exit_code int,
    stdout text,
    stderr text,
    -- The server_epoch in which the run began.
    epoch bigint,
    -- The account on which its agent now sleeps.
    budget_id uuid
);

-- Corrects the end that a worker reports. A run that lost its role is lost. After a crash or a failover, a loop's
-- last steps may be gone, so it goes on from those that are stored. A program cannot, so its owner is warned.
CREATE FUNCTION checked_end(_run runs, _end run_end) RETURNS run_end
LANGUAGE plpgsql AS $$
BEGIN
    IF _end.status = 'waiting' AND _end.error IS NOT NULL THEN
        IF is_flex_overdue(_run) THEN
            _end.status := 'failed';
            _end.error_code := 'model_error';
            _end.error := format('no call was taken for provider_wait_seconds: %s. resume_agent tries again.', _end.error);
        END IF;
    ELSIF _end.status NOT IN ('completed', 'failed', 'lost') THEN
        RETURN _end;
    ELSIF _end.epoch <> server_epoch() AND is_builtin_loop((definition_of_run(_run.id)).kind) THEN
        _end.status := 'moved';
        _end.error := NULL;
    ELSIF has_lost_role(_run) THEN
        -- An end with an epoch is from a live worker, which stopped the run for this very reason.
        _end.error := concat_ws('; ', CASE WHEN _end.status = 'lost' AND _end.epoch IS NULL THEN _end.error END,
                                'its role was dropped or renamed');
        _end.status := 'lost';
    ELSIF _end.epoch <> server_epoch() AND _run.role_oid IS NOT NULL THEN
        PERFORM record_warning(_run.agent_id, 'Postgres restarted or failed over while the program ran. '
            'If that lost the latest commits, some of what the program wrote in SQL is gone.');
    END IF;
    RETURN _end;
END $$;

-- Returns the status of each.
CREATE FUNCTION end_runs(_ends run_end[]) RETURNS run_status[]
LANGUAGE plpgsql AS $$
DECLARE
    _ids uuid[] := ARRAY(SELECT e.run_id FROM unnest(_ends) e);
    _row record;
    _run runs;
    _end run_end;
    _paths uuid[] := '{}';
    _with_roles uuid[];
BEGIN
    -- Lock first: a claim that finds a run live and unlocked counts on the next query to see any new task.
    PERFORM FROM runs r WHERE r.id = ANY (_ids) ORDER BY r.id FOR NO KEY UPDATE;
    FOR _row IN
        SELECT r AS run, (SELECT true FROM stops_of(r.path, r.tick) LIMIT 1) AS is_stopped,
               (SELECT true FROM tasks t WHERE t.agent_id = r.agent_id AND t.closed_at IS NULL LIMIT 1) AS has_tasks
        FROM runs r WHERE r.id = ANY (_ids) AND r.status = 'running'
    LOOP
        _run := _row.run;
        _end := _ends[array_position(_ids, _run.id)];
        IF _row.has_tasks THEN
            _end := checked_end(_run, _end);
            _ends[array_position(_ids, _run.id)] := _end;
        END IF;
        -- An agent that waits for work under it must not wake itself by going to sleep.
        _paths := _paths || CASE WHEN _end.status <> 'waiting' THEN _run.path END;
        IF _run.role_oid IS NOT NULL THEN
            _with_roles := _with_roles || _run.id;
        END IF;
        IF _row.is_stopped THEN
            _end.status := 'cancelled';
            _end.error := NULL;
            _ends[array_position(_ids, _run.id)] := _end;
        END IF;
        IF _row.has_tasks THEN
            _run.stdout := _end.stdout;
            _run.budget_id := _end.budget_id;
            PERFORM close_tasks_of_run(_run, _end.status, _end.error_code, _end.error);
        END IF;
    END LOOP;
    IF _with_roles IS NOT NULL THEN
        PERFORM retire_roles(_with_roles);
    END IF;

    WITH forgotten AS (DELETE FROM run_keys k WHERE k.run_id = ANY (_ids))
    UPDATE runs r SET ended_at = clock_timestamp(), (status, error, stdout, stderr, exit_code) = (
        SELECT CASE WHEN e.status = 'completed'
                         AND (SELECT bool_or(t.outcome = 'failed') FROM tasks t WHERE t.id = ANY (r.task_ids))
                    THEN 'failed' ELSE e.status END,
               e.error, coalesce(e.stdout, r.stdout), coalesce(e.stderr, r.stderr),
               CASE e.status WHEN 'timed_out' THEN -1 ELSE e.exit_code END
        FROM (SELECT (e.run_end).* FROM (SELECT _ends[array_position(_ids, r.id)] OFFSET 0) e(run_end)) e)
    WHERE r.id = ANY (_ids) AND r.status = 'running';
    -- Closing its task was not enough: an agent is at rest only once its run has ended.
    PERFORM recheck_waiters(_paths);
    RETURN ARRAY(SELECT (SELECT r.status FROM runs r WHERE r.id = wanted.id) FROM unnest(_ids) wanted(id));
END $$;

CREATE FUNCTION end_run(_run_id uuid, _status run_status, _error_code error_code = NULL, _error text = NULL, _exit_code int = NULL)
RETURNS run_status[]
LANGUAGE sql RETURN end_runs(ARRAY[(_run_id, _status, _error_code, _error, _exit_code, NULL, NULL, NULL, NULL)::run_end]);

CREATE FUNCTION agents_worker.end_runs(_ends jsonb) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN to_json(end_runs(ARRAY(SELECT e FROM jsonb_populate_recordset(NULL::run_end, _ends) e)));
END $$;

CREATE FUNCTION agents_worker.save_logs(_run_id uuid, _stdout text, _stderr text) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    UPDATE runs r SET stdout = _stdout, stderr = _stderr WHERE r.id = _run_id AND r.status = 'running';
    RETURN FOUND;
END $$;
