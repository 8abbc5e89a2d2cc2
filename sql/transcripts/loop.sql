-- What the worker does for the built-in loop. Each write names the index that its event should get. So a retry
-- finds its event already there, and a write is refused if a failover has shortened the transcript.

CREATE FUNCTION event_count(_agent_id uuid) RETURNS int
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT * FROM transcript_length(_agent_id));
END $$;

CREATE FUNCTION has_events(_agent_id uuid, _seq int) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT * FROM transcript_reaches(_agent_id, _seq));
END $$;

-- A new tool result also has _quiet_task_id and _server_count, which each save the worker a call. See record_result.
CREATE FUNCTION event_json(_event events, _items text[], _quiet_task_id bigint = NULL, _server_count bigint = NULL) RETURNS json
LANGUAGE sql STABLE
RETURN json_build_object('seq', (_event).seq, 'event_type', (_event).event_type, 'detail', (_event).detail,
                         'item_ranges', (_event).item_ranges, 'items', _items, 'quiet_task_id', _quiet_task_id, 'server_count', _server_count);

CREATE FUNCTION stored_events(_agent_id uuid, _seq int) RETURNS json
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN to_json(ARRAY(SELECT event_json(e, i.items)
                         FROM transcript(_agent_id, _seq) e,
                              LATERAL (SELECT ARRAY(SELECT * FROM item_bodies(e.item_ranges)) OFFSET 0) i(items)
                         ORDER BY e.seq));
END $$;

-- The answer to a write whose index is not the next one.
CREATE FUNCTION events_from(_agent_id uuid, _seq int) RETURNS json
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT has_events(_agent_id, _seq) THEN
        PERFORM refuse_lost_state('steps');
    END IF;
    RETURN stored_events(_agent_id, _seq);
END $$;

-- Returns the event, in a list of one. The caller has locked the run and checked _seq.
CREATE FUNCTION append_event(_run runs, _seq int, _item_id bigint, _event_type event_type, _item text, _detail jsonb,
                             _quiet_task_id bigint = NULL, _server_count bigint = NULL) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    _event events;
BEGIN
    WITH stored AS (INSERT INTO items VALUES (_item_id, _run.owner, _run.user_id, _run.agent_id, _item))
    INSERT INTO events (agent_id, seq, owner, user_id, event_type, item_ranges, detail)
    VALUES (_run.agent_id, _seq, _run.owner, _run.user_id, _event_type, _item_id || '-' || _item_id, _detail)
    RETURNING * INTO _event;
    RETURN json_build_array(event_json(_event, ARRAY[_item], _quiet_task_id, _server_count));
END $$;

-- The agent's next item follows its last one, so that its conversation stays one range over many runs. If there is
-- no room, it goes in the block that the run's claim took, since a failover could hand out a later block twice.
CREATE FUNCTION next_item_id(_agent_id uuid, _run_block bigint) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    _block_size CONSTANT bigint := 16777216;
    _known bigint := split_part((last_event(_agent_id, 'message')).item_ranges, '-', -1);
    _next bigint;
BEGIN
    IF _known IS NOT NULL THEN
        SELECT max(i.id) + 1 INTO _next FROM items i WHERE i.id BETWEEN _known AND _known | (_block_size - 1);
    END IF;
    RETURN CASE WHEN _next % _block_size < _block_size / 2 THEN _next ELSE coalesce(
        (SELECT max(i.id) + 1 FROM items i WHERE i.id BETWEEN _run_block AND _run_block | (_block_size - 1)), _run_block) END;
END $$;

CREATE FUNCTION agents_worker.loop_setup(_definition_ref bigint) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN (SELECT json_build_object('instructions', nullif(concat_ws(E'\n\n', d.spec ->> 'instructions', chat_guide(d.spec), guide.text), ''),
                                     'tools', describe_tools(d.owner, array_remove(tool_names(d.spec), withheld.tool), texts(d.spec -> 'can_spawn')),
                                     'warnings', array_remove(missing_tool_warnings(d) || withheld.warning, NULL),
                                     'is_fixed', tool_names(d.spec) <@ builtin_tools() AND NOT tools.has_sql
                                         AND NOT EXISTS (SELECT FROM unnest(tool_names(d.spec)) t WHERE (user_tool(d.owner, t)).name IS NOT NULL),
                                     'file_tools', file_tools_among(d.owner, tool_names(d.spec)),
                                     'agents_md', d.spec @> '{"agents_md": true}',
                                     'sql_needs_approval', needs_approval(d, 'sql'),
                                     'model_params', coalesce(d.spec -> 'model_params', '{}'),
                                     'max_steps', (spec_defaults() || d.spec) -> 'max_steps')
            FROM definitions d
            CROSS JOIN LATERAL (SELECT (d.spec -> 'tools' ? 'sql' AND NOT d.spec ? 'tool') IS TRUE) tools(has_sql)
            LEFT JOIN LATERAL (SELECT 'sql', format('The tool "sql" was left out: %s. %s', p ->> 'message', p ->> 'hint')
                               FROM (SELECT agent_sql_problem(d) WHERE tools.has_sql OFFSET 0) problem(p)
                               WHERE p IS NOT NULL OFFSET 0) withheld(tool, warning) ON true
            LEFT JOIN LATERAL (SELECT table_guide(d) WHERE tools.has_sql AND withheld.tool IS NULL OFFSET 0) guide(text) ON true
            WHERE d.ref = _definition_ref);
END $$;

CREATE FUNCTION agents_worker.attached_servers(_run_id uuid) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _agent_id uuid := (caller_of_run(_run_id)).agent_id;
BEGIN
    PERFORM warn_of_lost_servers(_agent_id);
    RETURN to_json(ARRAY(SELECT s FROM attached_servers(_agent_id) s));
END $$;

-- The first event that the latest summary keeps, or NULL. It reads only as far back as the context reaches.
CREATE FUNCTION summary_keeps_from(_agent_id uuid) RETURNS int
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _part record;
    _seq int;
BEGIN
    FOR _part IN SELECT _agent_id AS id, 2147483647 AS event_count
                 UNION ALL
                 SELECT f.source_id, f.event_count FROM forks f WHERE f.agent_id = _agent_id ORDER BY 2 DESC LOOP
        _seq := (last_event(_part.id, 'compaction', _part.event_count)).detail -> 'keeps_from';
        EXIT WHEN _seq IS NOT NULL;
    END LOOP;
    RETURN _seq;
END $$;

-- Where an agent that has a transcript left off.
CREATE FUNCTION agents_worker.loop_history(_run_id uuid, _run_block bigint) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _agent_id uuid := (caller_of_run(_run_id)).agent_id;
    _last events;
BEGIN
    PERFORM wait_for_late_replies(_agent_id);
    SELECT * INTO _last FROM events e WHERE e.agent_id = _agent_id ORDER BY e.seq DESC LIMIT 1;
    RETURN json_build_object(
        'events', stored_events(_agent_id, coalesce(
            (SELECT s.context_from FROM automation_states s WHERE s.id = _agent_id),
            summary_keeps_from(_agent_id), 0)),
        'next_seq', event_count(_agent_id),
        'next_item_id', next_item_id(_agent_id, _run_block),
        'is_new_fork', _last.seq IS NULL,
        -- Not if the last reply has already been taken as an earlier task's result.
        'resumes', _last.seq IS NOT NULL
            AND EXISTS (SELECT FROM active_tasks t WHERE t.agent_id = _agent_id AND t.is_shown)
            AND NOT (_last.event_type = 'assistant' AND EXISTS (
                SELECT FROM tasks t
                WHERE t.agent_id = _agent_id AND t.reply_id IS NOT NULL AND t.closed_at > _last.created_at)));
END $$;

-- _slot says where a tool's result goes and how it looks: seq, item_id, tool, detail, and the provider's
-- item as the parts before and after the text.
CREATE FUNCTION record_result(_run runs, _slot jsonb, _text text, _is_error boolean) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    _ask_id uuid;
    _has_webhooks boolean;
    -- The oldest open task, if take_inboxes has no work.
    _quiet_task_id bigint;
    -- It grows when the call has attached a server or a scope.
    _server_count bigint;
BEGIN
    WITH ended AS (
        DELETE FROM waits w WHERE (w.agent_id, w.call_id) = (_run.agent_id, _slot #>> '{detail,call_id}') AND w.set_aside_at IS NULL RETURNING w.*)
    SELECT (SELECT w.targets[1] FROM ended w WHERE w.waiting_for IN ('user', 'approval')),
           EXISTS (SELECT FROM webhooks h WHERE h.owner = _run.owner),
           (SELECT count(*) FROM attachments t WHERE t.agent_id = _run.agent_id)
    INTO _ask_id, _has_webhooks, _server_count;
    -- A new session takes 1.5 ms to plan this look at the inbox, which the worker's own connections do for far less.
    IF NOT _slot @> '{"is_new_session": true}' THEN
        SELECT i.task_id INTO _quiet_task_id FROM inbox_of(_run.agent_id, _run.id) i WHERE i.work IS NULL;
    END IF;
    IF _ask_id IS NOT NULL THEN
        PERFORM close_ask(_ask_id, 'withdrawn');
    END IF;
    IF _has_webhooks AND NOT _slot -> 'detail' ? 'is_set_aside' THEN
        PERFORM emit_tool_call(_run, _slot #>> '{detail,call_id}', _text, _is_error);
    END IF;
    RETURN append_event(_run, (_slot -> 'seq')::int, (_slot -> 'item_id')::bigint, 'tool_result',
        (_slot ->> 'before') || left(substr(to_json(_text)::text, 2), -1) || (_slot ->> 'after'),
        _slot -> 'detail' || CASE WHEN _is_error THEN '{"is_error": true}' ELSE '{}' END::jsonb, _quiet_task_id, _server_count);
END $$;

CREATE FUNCTION agents_worker.record_result(_run_id uuid, _slot jsonb, _text text, _is_error boolean, _files jsonb)
RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _run runs := lock_live_run(_run_id);
    _seq int := _slot -> 'seq';
BEGIN
    IF event_count(_run.agent_id) <> _seq THEN
        RETURN events_from(_run.agent_id, _seq);
    ELSIF _files <> '[]' THEN
        PERFORM append_file_changes(_run.agent_id, _run.path[1], _files);
    END IF;
    RETURN record_result(_run, _slot, _text, _is_error);
END $$;

CREATE FUNCTION agents_worker.record_notice(_run_id uuid, _seq int, _item_id bigint, _text text) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _run runs := lock_live_run(_run_id);
BEGIN
    RETURN CASE WHEN event_count(_run.agent_id) <> _seq THEN events_from(_run.agent_id, _seq)
                ELSE append_event(_run, _seq, _item_id, 'notice', user_item(_text), '{}') END;
END $$;
