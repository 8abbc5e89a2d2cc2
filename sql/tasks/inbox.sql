-- The built-in loop's tasks coming in and its results going out, for many runs at once. Both
-- functions answer a list of requests in order, with null for a run that has ended or is ahead of the database.

CREATE TYPE inbox_request AS (
    run_id uuid,
    seq int,
    item_id bigint,
    -- The task whose steps the worker is counting.
    task_id bigint
);

-- Shows the replies, and then the tasks.
CREATE FUNCTION show_inbox(_requests inbox_request[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _agent_ids uuid[] := ARRAY(SELECT (SELECT r.agent_id FROM runs r WHERE r.id = q.run_id FOR NO KEY UPDATE) FROM unnest(_requests) q);
    _news news[];
BEGIN
    -- A wake is needed only for a reply that has not been seen, and that no other task's turn will show.
    DELETE FROM tasks wake
    WHERE wake.agent_id = ANY (_agent_ids) AND wake.closed_at IS NULL AND wake.is_wake AND NOT wake.is_shown
      AND ((SELECT true FROM active_tasks t WHERE t.agent_id = wake.agent_id AND (NOT t.is_wake OR t.id < wake.id) LIMIT 1)
           OR (SELECT true FROM tasks t WHERE t.sender_agent_id = wake.agent_id AND NOT t.is_reply_seen
                                          AND t.outcome <> 'cancelled' LIMIT 1) IS NULL);
    _news := ARRAY(
        SELECT (r.agent_id, r.owner, r.user_id, q.seq + n.place, q.item_id + n.place, n.is_task, n.task_id, n.item)::news
        FROM unnest(_requests) q,
             LATERAL (SELECT r.*, (SELECT d.spec FROM definitions d WHERE d.ref = r.definition_ref) FROM runs r
                      WHERE r.id = q.run_id AND r.status = 'running' OFFSET 0) r,
             LATERAL (SELECT n.*, count(n.item) OVER (ORDER BY n.is_task, n.task_id NULLS FIRST) - 1 AS place
                      FROM news_for(r.agent_id, r.spec, q.seq > 0) n) n);
    PERFORM show_news(_news);
END $$;

-- How many steps have gone into the oldest open task. Backward scans (sql/README.md).
CREATE FUNCTION steps_taken(_task_id bigint) RETURNS int
LANGUAGE plpgsql STABLE SET enable_bitmapscan = off AS $$
DECLARE
    _task tasks := (SELECT t FROM tasks t WHERE t.id = _task_id);
    _since timestamptz := greatest(_task.created_at, (
        SELECT t.closed_at FROM tasks t WHERE t.agent_id = _task.agent_id AND t.closed_at IS NOT NULL ORDER BY t.closed_at DESC LIMIT 1));
BEGIN
    RETURN (SELECT count(*) FROM events e
            WHERE e.agent_id = _task.agent_id AND e.event_type = 'assistant'
              AND e.seq > coalesce((SELECT old.seq FROM events old WHERE old.agent_id = _task.agent_id AND old.created_at <= _since
                                    ORDER BY old.seq DESC LIMIT 1), -1));
END $$;

-- Called between steps. It writes only if there is an answer to close, a call to bring back or news to show, and then reads again.
CREATE FUNCTION agents_worker.take_inboxes(_requests jsonb) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _inboxes json;
    _answered uuid[];
    _with_calls inbox_request[];
    _with_news inbox_request[];
BEGIN
    LOOP
        SELECT json_agg(CASE WHEN r.agent_id IS NOT NULL THEN json_build_object(
                   'events', shown.events, 'task_id', inbox.task_id,
                   'steps', CASE WHEN q.seq = 0 THEN 0
                                 WHEN inbox.task_id <> coalesce(q.task_id, 0) THEN steps_taken(inbox.task_id) END) END
                   ORDER BY q.ordinality),
               array_agg(q.run_id) FILTER (WHERE inbox.work = 'close_answered'),
               array_agg((q.run_id, q.seq, q.item_id, q.task_id)::inbox_request)
                   FILTER (WHERE cardinality(shown.events) = 0 AND inbox.work = 'bring_back'),
               array_agg((q.run_id, q.seq, q.item_id, q.task_id)::inbox_request)
                   FILTER (WHERE cardinality(shown.events) = 0 AND inbox.work = 'show_news')
        INTO _inboxes, _answered, _with_calls, _with_news
        FROM jsonb_populate_recordset(NULL::inbox_request, _requests) WITH ORDINALITY q
        LEFT JOIN LATERAL (SELECT r.agent_id FROM live_runs r
                           WHERE r.id = q.run_id AND (SELECT * FROM transcript_reaches(r.agent_id, q.seq)) OFFSET 0) r ON true
        CROSS JOIN LATERAL inbox_of(r.agent_id, q.run_id) inbox
        CROSS JOIN LATERAL (
            SELECT ARRAY(SELECT event_json(e, ARRAY[i.body]) FROM events e,
                                LATERAL (SELECT i.body FROM items i WHERE i.id = q.item_id + e.seq - q.seq OFFSET 0) i
                         WHERE e.agent_id = r.agent_id AND e.seq >= q.seq ORDER BY e.seq) AS events
            OFFSET 0) shown;
        IF _answered IS NOT NULL THEN
            PERFORM close_answered(r) FROM runs r WHERE r.id = ANY (_answered);
        ELSIF _with_calls IS NOT NULL THEN
            PERFORM bring_back(q.run_id, q.seq, q.item_id) FROM unnest(_with_calls) q;
        ELSIF _with_news IS NOT NULL THEN
            PERFORM show_inbox(_with_news);
        ELSE
            RETURN _inboxes;
        END IF;
    END LOOP;
END $$;

CREATE FUNCTION agents_worker.open_task_texts(_run_id uuid) RETURNS text[]
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN ARRAY(SELECT task_text(r, t.message_id) FROM runs r, unanswered_tasks(r) t WHERE r.id = _run_id ORDER BY t.id);
END $$;

-- Closes each run's oldest open task with a result that has passed any completion check. A repeated request
-- answers no second task: a call of submit names its event's slot, and a reply in plain text names its task.
-- With may_end, a run that has no other task ends here too.
-- A result for a row comes from the job that has checked and written it, with is_written.
CREATE FUNCTION submit_results(_requests jsonb) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    _request record;
    _task tasks;
    _agent agents;
    _content jsonb;
    _reply messages;
    _problem text;
    _replies messages[] := '{}';
    _task_ids bigint[] := '{}';
    _closings closing[] := '{}';
    _outcomes json[] := '{}';
    _ends run_end[] := '{}';
    _places int[] := '{}';
    _statuses run_status[];
BEGIN
    FOR _request IN
        SELECT q.*, r.run, (SELECT with_schema_of_run(a, r.run) FROM agents a WHERE a.id = (r.run).agent_id) AS agent,
               (SELECT t FROM unanswered_tasks(r.run) t LIMIT 1) AS task,
               (SELECT count(*) = 1 FROM open_tasks t WHERE t.agent_id = (r.run).agent_id) AS is_last,
               (SELECT true FROM events e WHERE e.agent_id = (r.run).agent_id AND e.seq = (q.slot -> 'seq')::int) AS is_recorded
        FROM jsonb_to_recordset(_requests) q(run_id uuid, seq int, task_id bigint, result text, slot jsonb, may_end boolean, is_written boolean)
        LEFT JOIN LATERAL (SELECT ROW(r.*)::runs AS run FROM live_runs r
                           WHERE r.id = q.run_id AND (SELECT * FROM transcript_reaches(r.agent_id, q.seq)) FOR NO KEY UPDATE) r ON NOT has_lost_role(r.run)
    LOOP
        _task := _request.task;
        _agent := _request.agent;
        -- An older task is open again if a failover has lost its result.
        IF (_request.run).id IS NULL OR _task.id < _request.task_id THEN
            _outcomes := _outcomes || NULL::json;
            CONTINUE;
        ELSIF _request.is_recorded OR _request.slot IS NULL AND (_task.id = coalesce(_request.task_id, _task.id)) IS NOT TRUE THEN
            _outcomes := _outcomes || json_build_object('events', events_from((_request.run).agent_id, (_request.slot -> 'seq')::int));
            CONTINUE;
        END IF;

        _content := as_result(_agent, _request.result::jsonb);
        _problem := CASE WHEN _task.id IS NULL THEN 'this agent has no open task; each task takes one answer'
                         WHEN _request.is_written THEN NULL WHEN _agent.writes_row THEN 'it was not written; give it again'
                         ELSE result_problem(_agent, _content) END;
        IF _problem IS NOT NULL THEN
            _outcomes := _outcomes || json_build_object('problem', _problem);
            CONTINUE;
        END IF;
        _reply := new_reply(_task, _agent, _content);
        _replies := _replies || _reply;
        _task_ids := _task_ids || _task.id;
        _closings := _closings || ('completed', _reply.id, NULL, NULL)::closing;
        IF _request.may_end AND _request.is_last THEN
            _outcomes := _outcomes || NULL::json;
            _places := _places || cardinality(_outcomes);
            _ends := _ends || (_request.run_id, 'completed', NULL, NULL, NULL, NULL, NULL, NULL, NULL)::run_end;
            CONTINUE;
        END IF;
        _outcomes := _outcomes || json_build_object('was_last', _request.is_last, 'events', CASE WHEN _request.slot IS NOT NULL
            THEN record_result(_request.run, _request.slot, jsonb_build_object('message_id', _reply.id)::text, false) END);
    END LOOP;
    INSERT INTO messages SELECT * FROM unnest(_replies);
    PERFORM close_tasks(_task_ids, _closings);
    IF _ends <> '{}' THEN
        _statuses := end_runs(_ends);
        FOR _at IN 1..cardinality(_ends) LOOP
            _outcomes[_places[_at]] := json_build_object('was_last', true, 'run_status', _statuses[_at]);
        END LOOP;
    END IF;
    RETURN to_json(_outcomes);
END $$;

CREATE FUNCTION agents_worker.submit_results(_requests jsonb) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN submit_results(_requests);
END $$;
