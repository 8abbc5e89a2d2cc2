-- The tools for teams. Each only turns JSON arguments into a call of the function that SQL callers use.

CREATE FUNCTION as_id(_text text) RETURNS uuid
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN _text ~* '^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$' THEN _text::uuid END;

-- Takes an id or a token. A token is redeemed on its first use only, so that revoke_access holds.
CREATE FUNCTION named_target(_caller caller, _name text) RETURNS uuid
LANGUAGE plpgsql AS $$
DECLARE
    _token tokens := live_token(as_id(_name));
BEGIN
    IF as_id(_name) IS NULL THEN
        PERFORM no_such_agent();
    END IF;
    RETURN CASE WHEN _token.id IS NULL THEN as_id(_name)
                WHEN _caller.agent_id IS NULL THEN _token.target_agent_id
                WHEN _token.creator_agent_id = _caller.agent_id OR EXISTS (
                    SELECT FROM audit_log l
                    WHERE l.actor_agent_id = _caller.agent_id AND l.token_id = _token.id AND l.action = 'redeem')
                THEN _token.target_agent_id
                ELSE redeem_token(_caller, as_id(_name)) END;
END $$;

CREATE FUNCTION spawn_child(_caller caller, _arguments jsonb) RETURNS uuid
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT _arguments ?| ARRAY['prompt', 'input'] THEN
        PERFORM bad_input('the child has no task', 'Give it a prompt, an input or both.');
    END IF;
    RETURN spawn_agent(_caller, _arguments ->> 'prompt',
        coalesce(_arguments ->> 'definition', (definition_of_run(_caller.run_id)).id), _arguments -> 'input',
        _arguments ->> 'model', _arguments -> 'output_schema', (_arguments -> 'budget_usd')::numeric,
        (_arguments -> 'timeout_seconds')::int, NULL, NULL, NULL,
        jsonb_strip_nulls(jsonb_build_object('resources', _arguments -> 'resources', 'attachments', _arguments -> 'attachments')));
END $$;

CREATE FUNCTION fork_self(_caller caller, _arguments jsonb) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    _ids uuid[] := fork_agent(_caller, _caller.agent_id, texts(_arguments -> 'continuations'));
    _seconds int := _arguments -> 'timeout_seconds';
BEGIN
    UPDATE agents a SET timeout_seconds = least(_seconds, nullif(a.timeout_seconds, 0))
    WHERE a.id = ANY (_ids) AND _seconds > 0;
    RETURN jsonb_build_object('agent_ids', _ids,
                              'tokens', ARRAY(SELECT create_token(_caller, id, NULL, NULL) FROM unnest(_ids) id));
END $$;

CREATE FUNCTION send_any(_caller caller, _arguments jsonb) RETURNS uuid
LANGUAGE plpgsql AS $$
DECLARE
    _agent_id uuid := named_target(_caller, _arguments ->> 'agent');
    _message_id uuid := as_id(_arguments ->> 'message_id');
BEGIN
    IF num_nonnulls(_arguments -> 'text', _arguments -> 'message_id', _arguments -> 'content') <> 1 THEN
        PERFORM bad_input('there is not exactly one message', 'Give text, or message_id, or schema_type with content.');
    ELSIF _arguments ? 'text' THEN
        RETURN send_text(_caller, _agent_id, _arguments ->> 'text', ids_in(_arguments -> 'attachments'));
    ELSIF ids_in(_arguments -> 'attachments') IS NOT NULL THEN
        PERFORM bad_input('attachments go only with text', 'Give text. A stored message keeps its own attachments.');
    ELSIF _arguments ? 'content' THEN
        _message_id := upsert_message(_caller, coalesce(_arguments ->> 'schema_type', 'json'), _arguments -> 'content', NULL, NULL);
    END IF;
    PERFORM send_message(_caller, _agent_id, _message_id);
    RETURN _message_id;
END $$;

-- Another agent's result, as a tool returns it. Its reply is then not shown a second time.
CREATE FUNCTION result_for_model(_caller caller, _result agents.agent_result) RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE tasks t SET is_reply_seen = true
    WHERE t.id = (SELECT l.id FROM latest_task(_result.agent_id) l)
      AND t.sender_agent_id = _caller.agent_id AND _result.status NOT IN ('pending', 'running', 'waiting')
      -- An agent's own session could hold the row, and keep a worker from it.
      AND run_of_role(session_user::text) IS NULL;
    RETURN to_jsonb(_result) - 'input' - 'labels';
END $$;

-- Cut off at about 100 KB, so that one call cannot fill a model's context.
CREATE FUNCTION transcript_page(_caller caller, _name text, _since int) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    _agent_id uuid := named_target(_caller, _name);
    _row record;
    _rows jsonb[] := '{}';
    _bytes int := 0;
BEGIN
    FOR _row IN SELECT * FROM read_transcript(_caller, _agent_id, _since, _given_token_id => (live_token(as_id(_name))).id) LOOP
        IF _bytes > 100000 THEN
            RETURN to_jsonb(_rows || jsonb_build_object('notice', format('cut off; go on with since_index %s', _row.index)));
        END IF;
        _row.content := left(_row.content, 100000);
        _rows := _rows || to_jsonb(_row);
        _bytes := _bytes + octet_length(to_jsonb(_row)::text);
    END LOOP;
    RETURN to_jsonb(_rows);
END $$;

CREATE FUNCTION token_to_share(_caller caller, _id uuid) RETURNS uuid
LANGUAGE sql RETURN CASE WHEN NOT needs_server_approval(definition_of_run((_caller).run_id)) THEN create_token(_caller, _id, NULL, NULL) END;

-- Runs a tool that answers at once.
CREATE FUNCTION run_tool(_caller caller, _tool text, _arguments jsonb) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    _id uuid;
BEGIN
    CASE _tool
    WHEN 'spawn_subagent' THEN
        _id := spawn_child(_caller, _arguments);
        RETURN jsonb_build_object('agent_id', _id, 'token', create_token(_caller, _id, NULL, NULL));
    WHEN 'create_shared_volume' THEN
        _id := create_shared_volume(_caller, _arguments ->> 'path', _arguments -> 'content', coalesce(_arguments ->> 'mode', 'ro'));
        RETURN jsonb_build_object('volume_id', _id, 'token', create_token(_caller, _id, NULL, NULL));
    WHEN 'spawn_mcp_server' THEN
        _id := spawn_mcp_server(_caller, _arguments -> 'spec');
        RETURN jsonb_build_object('server_id', _id, 'token', token_to_share(_caller, _id));
    WHEN 'create_k8s_scope' THEN
        _id := create_k8s_scope(_caller, _arguments ->> 'namespace', texts(_arguments -> 'permissions'));
        RETURN jsonb_build_object('scope_id', _id, 'token', token_to_share(_caller, _id));
    WHEN 'attach_mcp_server' THEN
        PERFORM attach_mcp_server(_caller, as_id(_arguments ->> 'server'));
    WHEN 'fork_and_continue' THEN
        RETURN fork_self(_caller, _arguments);
    WHEN 'get_status' THEN
        RETURN result_for_model(_caller, get_status(_caller, named_target(_caller, _arguments ->> 'agent')));
    WHEN 'read_transcript' THEN
        RETURN transcript_page(_caller, _arguments ->> 'agent', (_arguments -> 'since_index')::int);
    WHEN 'send_message' THEN
        RETURN jsonb_build_object('message_id', send_any(_caller, _arguments));
    WHEN 'upsert_message' THEN
        RETURN jsonb_build_object('message_id', upsert_message(_caller, _arguments ->> 'schema_type',
            _arguments -> 'content', (_arguments ->> 'in_reply_to')::uuid, (_arguments ->> 'id')::uuid));
    WHEN 'define_agent' THEN
        RETURN jsonb_build_object('definition', define_agent(_caller, _arguments ->> 'name', _arguments -> 'spec'));
    WHEN 'grant_access' THEN
        PERFORM grant_access(_caller, named_target(_caller, _arguments ->> 'target'),
                             named_target(_caller, _arguments ->> 'grantee'), _arguments ->> 'capability');
    WHEN 'revoke_access' THEN
        PERFORM revoke_access(_caller, named_target(_caller, _arguments ->> 'target'),
                              named_target(_caller, _arguments ->> 'grantee'), _arguments ->> 'capability');
    WHEN 'revoke_token' THEN
        PERFORM revoke_token(_caller, as_id(_arguments ->> 'token'));
    WHEN 'cancel_agent' THEN
        PERFORM cancel_agent(_caller, named_target(_caller, coalesce(_arguments ->> 'agent', _arguments ->> 'agent_id')));
    WHEN 'withdraw_approval' THEN
        PERFORM withdraw_own_approval(_caller, as_id(_arguments ->> 'approval_id'));
    WHEN 'report_failure' THEN
        PERFORM report_failure(_caller, _arguments ->> 'message');
    WHEN 'read_file', 'edit_file', 'write_file' THEN
        -- The built-in ones run in the sandbox. So this was the owner's tool of that name.
        PERFORM wrong_state(format('the tool "%s" has been dropped', _tool), 'Go on without it.');
    END CASE;
    RETURN '{"ok": true}';
END $$;

-- Replaces the call's wait for an approval, if it had one.
CREATE FUNCTION add_wait(_caller caller, _call_id text, _tool text, _waiting_for wait_reason, _targets uuid[], _until timestamptz,
                         _details jsonb = '{}') RETURNS waits
LANGUAGE plpgsql AS $$
DECLARE
    _wait waits;
BEGIN
    INSERT INTO waits (agent_id, call_id, owner, user_id, tool, waiting_for, targets, until)
    VALUES (_caller.agent_id, _call_id, _caller.owners[1], _caller.user_id, _tool, _waiting_for, _targets, _until)
    ON CONFLICT (agent_id, call_id) DO UPDATE SET waiting_for = _waiting_for, targets = _targets, until = _until, check_at = NULL
    RETURNING * INTO _wait;
    IF _waiting_for <> 'work' AND NOT is_wait_over(_wait) THEN
        PERFORM emit('task.waiting', current_task(_caller.agent_id), jsonb_build_object('waiting_for', _waiting_for) || _details);
    END IF;
    RETURN _wait;
END $$;

-- The agents that a tool waits for. run_subagent spawns its own.
CREATE FUNCTION wait_targets(_caller caller, _tool text, _arguments jsonb) RETURNS uuid[]
LANGUAGE plpgsql AS $$
DECLARE
    _targets uuid[] := CASE _tool
        WHEN 'run_subagent' THEN ARRAY[spawn_child(_caller, _arguments)]
        WHEN 'await_completion' THEN ARRAY[named_target(_caller, _arguments ->> 'agent')]
        ELSE ARRAY(SELECT named_target(_caller, n) FROM unnest(texts(_arguments -> 'agents')) n) END;
BEGIN
    PERFORM check_wait(_caller, _targets, coalesce((_arguments -> 'timeout_seconds')::numeric, 0));
    IF EXISTS (WITH RECURSIVE awaited(id) AS (
                   SELECT unnest(_targets)
                   UNION
                   SELECT unnest(w.targets) FROM awaited a JOIN waits w ON w.agent_id = a.id
                   WHERE (SELECT true FROM open_tasks t WHERE t.agent_id = a.id LIMIT 1) AND NOT is_wait_over(w) AND w.set_aside_at IS NULL)
               SELECT FROM awaited a WHERE a.id = _caller.agent_id) THEN
        PERFORM wrong_state('that agent is waiting for this one, so the wait could never end', 'Finish your task instead.');
    END IF;
    RETURN _targets;
END $$;

-- Runs a tool that waits. It returns NULL to sleep, and is called again when the agent wakes.
CREATE FUNCTION run_waiting_tool(_caller caller, _wait waits, _call_id text, _tool text, _arguments jsonb) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    _seconds numeric := CASE WHEN _tool <> 'run_subagent' THEN coalesce(_arguments -> 'seconds', _arguments -> 'timeout_seconds') END;
    _results jsonb;
BEGIN
    IF _wait.call_id IS NULL THEN
        _wait := add_wait(_caller, _call_id, _tool, CASE _tool WHEN 'sleep' THEN 'timer' ELSE 'agents' END::wait_reason,
                          wait_targets(_caller, _tool, _arguments),
                          coalesce(clock_timestamp() + _seconds * interval '1 second', 'infinity'));
    END IF;
    IF NOT is_wait_over(_wait) THEN
        RETURN NULL;
    ELSIF _tool = 'sleep' THEN
        RETURN CASE WHEN _wait.until <= clock_timestamp() THEN '{"slept": true}' ELSE '{"interrupted": "a new task came"}' END;
    END IF;
    SELECT coalesce(jsonb_agg(result_for_model(_caller, awaited_result((readable_agent(_caller, t.id)).id)) ORDER BY t.place), '[]')
    INTO _results FROM unnest(_wait.targets) WITH ORDINALITY t(id, place);
    RETURN CASE _tool WHEN 'await_many' THEN _results ELSE _results -> 0 END;
END $$;
