-- What the worker does for the built-in loop. Each write names the index that it expects to take,
-- so one that is sent again after a lost answer finds its event there, and does nothing twice.

CREATE TYPE place AS (
    seq int,
    item_id bigint
);

CREATE FUNCTION event_count(_agent_id uuid) RETURNS int
LANGUAGE plpgsql STABLE SET search_path = agents_private, pg_temp AS $$
BEGIN
    RETURN coalesce((SELECT max(e.seq) + 1 FROM events e WHERE e.agent_id = _agent_id),
                    (SELECT max(f.event_count) FROM forks f WHERE f.agent_id = _agent_id), 0);
END $$;

CREATE FUNCTION events_from(_agent_id uuid, _seq int) RETURNS json
LANGUAGE plpgsql STABLE SET search_path = agents_private, pg_temp AS $$
BEGIN
    RETURN (
        SELECT coalesce(json_agg(json_build_object(
            'seq', e.seq, 'event_type', e.event_type, 'detail', e.detail, 'item_ranges', e.item_ranges,
            'items', ARRAY(SELECT item_bodies(e.item_ranges))) ORDER BY e.seq), '[]')
        FROM transcript(_agent_id, _seq) e);
END $$;

CREATE FUNCTION append_event(_run runs, INOUT _at place, _event_type text, _item text, _detail jsonb,
                             _task_id bigint = NULL)
LANGUAGE plpgsql SET search_path = agents_private, pg_temp AS $$
BEGIN
    INSERT INTO events (agent_id, seq, owner, user_id, event_type, item_ranges, detail, task_id)
    VALUES (_run.agent_id, _at.seq, _run.owner, _run.user_id, _event_type, _at.item_id || '-' || _at.item_id,
            _detail, _task_id);
    INSERT INTO items VALUES (_at.item_id, _run.owner, _run.user_id, _run.agent_id, _item);
    _at.seq := _at.seq + 1;
    _at.item_id := _at.item_id + 1;
END $$;

-- All three APIs take a user's text in this form.
CREATE FUNCTION user_item(_text text) RETURNS text
LANGUAGE sql STABLE RETURN '{"role":"user","content":' || to_json(_text)::text || '}';

CREATE FUNCTION message_text(_message_id uuid, _most_bytes int = NULL) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = agents_private, pg_temp AS $$
BEGIN
    RETURN (
        SELECT CASE WHEN octet_length(m.content::text) > _most_bytes THEN '(too long to show here)'
                    WHEN m.schema_type = 'plaintext' AND m.content - 'text' = '{}' THEN m.content ->> 'text'
                    WHEN m.schema_type = 'task' THEN concat_ws(E'\n\n', m.content ->> 'text', m.content -> 'input')
                    ELSE m.content::text END || format(E'\n[message %s]', m.id)
        FROM messages m WHERE m.id = _message_id);
END $$;

-- The agent's next item follows its last one, so that its conversation stays one range over many runs.
CREATE FUNCTION next_item_id(_agent_id uuid) RETURNS bigint
LANGUAGE plpgsql SET search_path = agents_private, pg_temp AS $$
DECLARE
    _block_size CONSTANT bigint := 16777216;
    _known bigint := (SELECT split_part(e.item_ranges, '-', -1) FROM events e
                      WHERE e.agent_id = _agent_id AND e.event_type = 'message' ORDER BY e.seq DESC LIMIT 1);
    _next bigint;
BEGIN
    IF _known IS NOT NULL THEN
        SELECT max(i.id) + 1 INTO _next FROM items i WHERE i.id BETWEEN _known AND _known | (_block_size - 1);
    END IF;
    RETURN CASE WHEN _next % _block_size < _block_size / 2 THEN _next ELSE nextval('item_blocks') END;
END $$;

CREATE FUNCTION agents_worker.open_loop(_run_id uuid) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
DECLARE
    _agent_id uuid := (caller_of_run(_run_id)).agent_id;
    _definition definitions := definition_of_run(_run_id);
    _count int := event_count(_agent_id);
    _last events;
    _events json := '[]';
BEGIN
    IF _count > 0 THEN
        SELECT * INTO _last FROM events e WHERE e.agent_id = _agent_id ORDER BY e.seq DESC LIMIT 1;
        _events := events_from(_agent_id, coalesce(
            (SELECT (e.detail -> 'keeps_from')::int FROM transcript(_agent_id, 0) e
             WHERE e.event_type = 'compaction' ORDER BY e.seq DESC LIMIT 1), 0));
    END IF;
    RETURN (
        SELECT json_build_object(
            'cache_key', a.root_id, 'instructions', _definition.spec -> 'instructions',
            'model_params', coalesce(_definition.spec -> 'model_params', '{}'),
            'max_steps', (spec_defaults() || _definition.spec) -> 'max_steps',
            'output_schema', CASE WHEN a.output_schema_type <> 'plaintext' THEN a.output_schema END,
            'tools', tools_of(_definition), 'events', _events, 'next_seq', _count,
            'next_item_id', next_item_id(_agent_id),
            'is_new_fork', _count > 0 AND _last.seq IS NULL,
            -- Not if the last reply has already been taken as an earlier task's result.
            'resumes', _last.seq IS NOT NULL
                AND EXISTS (SELECT FROM open_tasks t WHERE t.agent_id = _agent_id AND t.is_shown)
                AND NOT (_last.event_type = 'assistant' AND EXISTS (
                    SELECT FROM tasks t
                    WHERE t.agent_id = _agent_id AND t.reply_id IS NOT NULL AND t.closed_at > _last.created_at)))
        FROM agents a WHERE a.id = _agent_id);
END $$;

-- Records the tasks and the replies that the model has not been shown.
CREATE FUNCTION show_news(_run runs, INOUT _at place)
LANGUAGE plpgsql SET search_path = agents_private, pg_temp AS $$
DECLARE
    _task tasks;
BEGIN
    FOR _task IN
        WITH seen AS (
            UPDATE tasks t SET is_reply_seen = true
            WHERE t.sender_agent_id = _run.agent_id AND NOT t.is_reply_seen AND t.outcome IS NOT NULL RETURNING t.*)
        SELECT * FROM seen s WHERE NOT EXISTS (SELECT FROM tasks again WHERE again.reopens = s.id) ORDER BY s.id
    LOOP
        _at := append_event(_run, _at, 'message', user_item(CASE WHEN _task.reply_id IS NULL
            THEN format('Your task for agent %s ended as %s', _task.agent_id, concat_ws(': ', _task.outcome, left(_task.error, 2000)))
            ELSE format(E'Agent %s replied:\n%s', _task.agent_id, message_text(_task.reply_id, 8000)) END), '{}');
    END LOOP;
    FOR _task IN
        WITH shown AS (
            UPDATE tasks t SET is_shown = true
            WHERE t.id = ANY (ARRAY(SELECT o.id FROM open_tasks o WHERE o.agent_id = _run.agent_id AND NOT o.is_shown))
            RETURNING t.*)
        SELECT * FROM shown s ORDER BY s.id
    LOOP
        _at := append_event(_run, _at, 'message', user_item(message_text(_task.message_id)), '{}', _task.id);
    END LOOP;
END $$;

-- How many steps have gone into the oldest open task.
CREATE FUNCTION steps_taken(_task tasks) RETURNS int
LANGUAGE plpgsql STABLE SET search_path = agents_private, pg_temp AS $$
DECLARE
    _since timestamptz := greatest(_task.created_at, (SELECT max(t.closed_at) FROM tasks t WHERE t.agent_id = _task.agent_id));
BEGIN
    RETURN (SELECT count(*) FROM events e
            WHERE e.agent_id = _task.agent_id AND e.event_type = 'assistant'
              AND e.seq > coalesce((SELECT old.seq FROM events old WHERE old.agent_id = _task.agent_id AND old.created_at <= _since
                                    ORDER BY old.seq DESC LIMIT 1), -1));
END $$;

-- Between steps. It writes nothing unless there is news. _known_task_id is the task whose steps the worker counts.
CREATE FUNCTION agents_worker.take_inbox(_run_id uuid, _seq int, _item_id bigint, _known_task_id bigint) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
DECLARE
    _agent_id uuid := (caller_of_run(_run_id)).agent_id;
    _at place := (_seq, _item_id);
    _oldest tasks;
    _news record;
BEGIN
    IF EXISTS (SELECT FROM tasks t JOIN answers w ON w.task_id = t.id WHERE t.agent_id = _agent_id AND t.closed_at IS NULL) THEN
        PERFORM close_answered(lock_live_run(_run_id));
    END IF;
    SELECT * INTO _oldest FROM open_tasks t WHERE t.agent_id = _agent_id ORDER BY t.id LIMIT 1;
    IF NOT FOUND THEN
        RETURN '{"events": []}';
    END IF;
    SELECT (SELECT true FROM tasks t WHERE t.agent_id = _agent_id AND t.closed_at IS NULL AND NOT t.is_shown LIMIT 1)
           OR (SELECT true FROM tasks t
               WHERE t.sender_agent_id = _agent_id AND NOT t.is_reply_seen AND t.outcome IS NOT NULL LIMIT 1) AS has_news,
           (SELECT true FROM events e WHERE e.agent_id = _agent_id AND e.seq = _seq) AS was_recorded
    INTO _news;
    IF _news.has_news AND _news.was_recorded IS NULL THEN
        _at := show_news(lock_live_run(_run_id), _at);
    END IF;
    RETURN json_build_object(
        'events', CASE WHEN _news.was_recorded OR _at.seq > _seq THEN events_from(_agent_id, _seq) ELSE '[]' END,
        'task', json_build_object('id', _oldest.id, 'message_id', _oldest.message_id,
                                  'steps', CASE WHEN _oldest.id IS DISTINCT FROM _known_task_id THEN steps_taken(_oldest) END));
END $$;

CREATE FUNCTION agents_worker.open_task_texts(_run_id uuid) RETURNS text[]
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
BEGIN
    RETURN ARRAY(SELECT message_text(t.message_id) FROM unanswered_tasks(_run_id) t);
END $$;

-- _slot says where a tool's result goes and how it looks: seq, item_id, detail, and the provider's
-- item as the parts before and after the text.
CREATE FUNCTION record_result(_run runs, _slot jsonb, _text text, _is_error boolean) RETURNS void
LANGUAGE plpgsql SET search_path = agents_private, pg_temp AS $$
DECLARE
    _quoted text := to_json(_text);
BEGIN
    PERFORM append_event(_run, ((_slot -> 'seq')::int, (_slot -> 'item_id')::bigint)::place, 'tool_result',
        (_slot ->> 'before') || left(substr(_quoted, 2), -1) || (_slot ->> 'after'),
        _slot -> 'detail' || CASE WHEN _is_error THEN '{"is_error": true}' ELSE '{}' END::jsonb);
    DELETE FROM waits w WHERE (w.agent_id, w.call_id) = (_run.agent_id, _slot #>> '{detail,call_id}');
END $$;

CREATE FUNCTION agents_worker.record_result(_run_id uuid, _slot jsonb, _text text, _is_error boolean, _files jsonb)
RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
DECLARE
    _run runs := lock_live_run(_run_id);
    _seq int := _slot -> 'seq';
BEGIN
    IF event_count(_run.agent_id) = _seq THEN
        PERFORM record_result(_run, _slot, _text, _is_error);
        IF _files <> '[]' THEN
            PERFORM save_files(_run, _files);
        END IF;
    END IF;
    RETURN events_from(_run.agent_id, _seq);
END $$;

CREATE FUNCTION agents_worker.record_notice(_run_id uuid, _seq int, _item_id bigint, _text text) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
DECLARE
    _run runs := lock_live_run(_run_id);
BEGIN
    IF event_count(_run.agent_id) = _seq THEN
        PERFORM append_event(_run, (_seq, _item_id)::place, 'notice', user_item(_text), '{}');
    END IF;
    RETURN events_from(_run.agent_id, _seq);
END $$;

-- Runs a tool, and records its result or its error in the same transaction. Returns no event to sleep.
-- The worker has already put a result to the completion check.
CREATE FUNCTION agents_worker.call_tool(_run_id uuid, _slot jsonb, _tool text, _arguments_text text) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
DECLARE
    _run runs := lock_live_run(_run_id);
    _caller caller := caller_of_run(_run_id);
    _seq int := _slot -> 'seq';
    _arguments jsonb;
    _result jsonb;
    _is_error boolean := false;
    _hint text;
BEGIN
    IF event_count(_run.agent_id) <> _seq THEN
        RETURN events_from(_run.agent_id, _seq);
    END IF;
    BEGIN
        _arguments := checked_arguments(_tool, _arguments_text::jsonb);
        _result := CASE
            WHEN _tool = 'submit' THEN jsonb_build_object('message_id', answer_oldest(_caller, _arguments -> 'result', true))
            WHEN _tool IN ('run_subagent', 'await_completion', 'await_many', 'sleep')
                THEN run_waiting_tool(_caller, _slot #>> '{detail,call_id}', _tool, _arguments)
            ELSE run_tool(_caller, _tool, _arguments) END;
    EXCEPTION WHEN data_exception OR insufficient_privilege OR program_limit_exceeded OR object_not_in_prerequisite_state THEN
        -- A lock that timed out is in the last class, but the worker should try that again.
        IF SQLSTATE = '55P03' THEN
            RAISE;
        END IF;
        GET STACKED DIAGNOSTICS _hint = PG_EXCEPTION_HINT;
        _result := jsonb_strip_nulls(jsonb_build_object('error', SQLERRM, 'hint', nullif(_hint, '')));
        _is_error := true;
    END;
    IF _result IS NULL THEN
        RETURN '[]';
    END IF;
    PERFORM record_result(_run, _slot, _result::text, _is_error);
    IF _tool IN ('submit', 'report_failure', 'upsert_message') THEN
        PERFORM close_answered(_run);
    END IF;
    RETURN events_from(_run.agent_id, _seq);
END $$;

-- Takes a reply that called no tool as the result of _task_id, unless that has been answered.
CREATE FUNCTION agents_worker.offer_result(_run_id uuid, _task_id bigint, _result text) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
DECLARE
    _run runs := lock_live_run(_run_id);
BEGIN
    IF (SELECT t.id = coalesce(_task_id, t.id) FROM unanswered_tasks(_run_id) t LIMIT 1) THEN
        PERFORM answer_oldest(caller_of_run(_run_id), _result::jsonb, true);
        PERFORM close_answered(_run);
    END IF;
    RETURN true;
END $$;
