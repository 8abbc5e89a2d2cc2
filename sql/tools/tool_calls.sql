-- One tool call of the built-in loop's. A built-in tool runs here; for any other, the worker is told what to do.

-- A call that leaves the database can't commit with its result, so it is marked first, and never made twice.
CREATE FUNCTION mark_call_started(_caller caller, _wait waits, _call_id text, _tool text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF _wait.waiting_for = 'work' THEN
        PERFORM wrong_state('this call was interrupted, and was not made again', 'It may have had its effect, or not.');
    END IF;
    PERFORM add_wait(_caller, _call_id, _tool, 'work', '{}', now());
END $$;

-- A function tool with "waits" sleeps when it returns NULL. It is called again when a task under the agent ends,
-- when one of the owner's daemons becomes idle, and each time the wait's age has doubled.
CREATE FUNCTION poll_later(_run runs, _call_id text, _tool text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _since timestamptz := (SELECT w.since FROM waits w WHERE (w.agent_id, w.call_id) = (_run.agent_id, _call_id));
BEGIN
    PERFORM add_wait(caller_of_run(_run.id), _call_id, _tool, 'work', ARRAY[_run.agent_id, owner_account(_run.owner)],
                     now() + least(greatest(now() - _since, interval '1 second'), interval '5 minutes'));
END $$;

CREATE FUNCTION runs_as_owner(_definition definitions, _tool text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN needs_approval(_definition, _tool) OR (_definition).spec ? 'tool' AND (_definition).author_agent_id IS NULL;

-- Returns {"result": ...}, {"asleep": true}, or the worker's next step.
CREATE FUNCTION step_tool(_caller caller, _call_id text, _tool text, _server_id uuid, _arguments jsonb) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    _definition definitions := definition_of_run(_caller.run_id);
    _own tools := user_tool(_definition.owner, CASE WHEN _server_id IS NULL THEN _tool END);
    _wait waits := (SELECT w FROM waits w WHERE (w.agent_id, w.call_id) = (_caller.agent_id, _call_id));
    _server resources;
    _unnumbered_tool text := _tool;
    _result jsonb;
BEGIN
    IF _wait.tool <> _tool OR _wait.set_aside_at IS NOT NULL THEN
        PERFORM bad_input('another call has this call''s id', 'Give each call an id of its own.');
    ELSIF is_ask(_wait) IS TRUE AND is_in_the_way(_wait) AND NOT is_wait_over(_wait) THEN
        -- As an error, so that no answer in the same reply is taken.
        RETURN jsonb_build_object('result', set_aside(_wait), 'is_error', true, 'is_set_aside', true);
    ELSIF _server_id IS NOT NULL THEN
        _server := resource_for(_caller, _server_id, NULL, 'use');
        -- A second server of one name has a number in its tools' names.
        _unnumbered_tool := (SELECT _server.name || '__' || substr(_tool, length(t.prefix) + 1) FROM attachments t
                  WHERE (t.agent_id, t.resource_id) = (_caller.agent_id, _server_id));
    ELSE
        _arguments := checked_arguments(_definition.owner, _tool, _arguments);
    END IF;
    -- A request stands even if the agent has since moved to a definition that needs none.
    IF coalesce(_wait.waiting_for = 'approval', needs_approval(_definition, _tool) OR needs_approval(_definition, _unnumbered_tool)) THEN
        _arguments := seek_approval(_caller, _definition, _wait, _call_id, _tool, _arguments);
        IF _arguments IS NULL THEN
            RETURN '{"asleep": true}';
        ELSIF _arguments ? 'refusal' THEN
            RETURN jsonb_build_object('result', _arguments -> 'refusal', 'is_error', true);
        END IF;
        _arguments := _arguments -> 'approved';
        _wait := NULL;
    END IF;

    IF _server_id IS NOT NULL THEN
        _result := CASE _server.kind WHEN 'k8s_scope' THEN jsonb_build_object('scope', scope_call(_caller, _server, _tool, _arguments))
                                     ELSE jsonb_build_object('server', _arguments) END;
        PERFORM mark_call_started(_caller, _wait, _call_id, _tool);
        RETURN _result;
    ELSIF _own.spec ? 'http' THEN
        PERFORM mark_call_started(_caller, _wait, _call_id, _tool);
        RETURN jsonb_build_object('http', _own.spec -> 'http' || jsonb_build_object('owner', _own.owner, 'arguments', _arguments));
    ELSIF _own.spec ? 'function' THEN
        IF _wait.waiting_for IS NOT DISTINCT FROM 'work' AND is_interrupted(_wait) THEN
            RETURN '{"result": {"interrupted": "a new task came"}}';
        END IF;
        _result := jsonb_build_object('text', function_query(_own, _arguments),
                                      'is_stable', (SELECT p.provolatile <> 'v' FROM pg_proc p WHERE p.oid = function_of(_own)));
        RETURN CASE WHEN runs_as_owner(_definition, _tool)
                    THEN jsonb_build_object('callback', jsonb_build_object(
                        'role', _definition.owner, 'function', _own.spec -> 'function', 'arguments', _arguments::text))
                    ELSE jsonb_build_object('query', _result) END;
    ELSIF _tool = 'sql' THEN
        RETURN jsonb_build_object('sql', _arguments -> 'query');
    END IF;
    _result := CASE WHEN _tool = 'ask_user' THEN ask_user(_caller, _definition, _wait, _call_id, _arguments)
                    WHEN _tool = ANY (waiting_tools()) THEN run_waiting_tool(_caller, _wait, _call_id, _tool, _arguments)
                    ELSE run_tool(_caller, _tool, _arguments) END;
    RETURN CASE WHEN _result IS NULL THEN '{"asleep": true}' ELSE jsonb_build_object('result', _result) END;
END $$;

-- A built-in tool's effect commits with its result or its error. {"events": []} means sleep.
--
-- A tool acts as its agent, and so can meet a row that another caller has not committed. With a short lock_timeout
-- it gives its connection back at once, and is retried.
CREATE FUNCTION agents_worker.call_tool(_run_id uuid, _slot jsonb, _tool text, _server_id uuid, _arguments text) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '50ms'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _run runs := lock_live_run(_run_id);
    _seq int := _slot -> 'seq';
    _step jsonb;
    _hint text;
BEGIN
    IF event_count(_run.agent_id) <> _seq THEN
        RETURN json_build_object('events', events_from(_run.agent_id, _seq));
    END IF;
    BEGIN
        _step := step_tool(caller_of_run(_run_id), _slot #>> '{detail,call_id}', _tool, _server_id, _arguments::jsonb);
    EXCEPTION WHEN data_exception OR insufficient_privilege OR program_limit_exceeded OR object_not_in_prerequisite_state THEN
        -- A lock time-out is in the last class, but the worker should retry it.
        IF SQLSTATE = '55P03' THEN
            RAISE;
        END IF;
        GET STACKED DIAGNOSTICS _hint = PG_EXCEPTION_HINT;
        PERFORM warn_if_tool_is_missing(_run, _tool, _server_id);
        _step := jsonb_strip_nulls(jsonb_build_object('is_error', true,
            'result', jsonb_build_object('error', SQLERRM, 'hint', nullif(_hint, ''))));
    END;
    IF _step ? 'asleep' THEN
        RETURN '{"events": []}';
    ELSIF NOT _step ? 'result' THEN
        RETURN _step;
    ELSIF _tool IN ('report_failure', 'upsert_message') THEN
        PERFORM close_answered(_run);
    ELSIF _step ? 'is_set_aside' THEN
        _slot := jsonb_set(_slot, '{detail,is_set_aside}', 'true');
    END IF;
    RETURN json_build_object('events', record_result(_run, _slot, (_step -> 'result')::text, _step ? 'is_error'));
END $$;

-- What a function tool returned, as its event. NULL, from one that waits, records nothing.
CREATE FUNCTION record_returned(_run runs, _slot jsonb, _text text) RETURNS json
LANGUAGE plpgsql AS $$
BEGIN
    IF _text IS NULL THEN
        PERFORM poll_later(_run, _slot #>> '{detail,call_id}', _slot ->> 'tool');
        RETURN '[]';
    END IF;
    RETURN record_result(_run, _slot, CASE WHEN octet_length(_text) <= 110000 THEN _text
                                           ELSE left(_text, 100000) || E'\n[The result was cut off here.]' END, false);
END $$;
