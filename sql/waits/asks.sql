-- Questions and approvals: an agent sleeps in a tool call until a person replies.

-- Whether an agent is still at work for this message of its owner's. A lookup function (sql/README.md).
CREATE FUNCTION has_shown_task(_agent_id uuid, _origin_id uuid) RETURNS boolean
LANGUAGE plpgsql STABLE PARALLEL SAFE SECURITY DEFINER SET search_path = agents_private, pg_temp
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN EXISTS (SELECT FROM open_tasks t WHERE t.agent_id = _agent_id AND t.is_shown AND (t.origin_id = _origin_id) IS TRUE);
END $$;

-- An ask whose task has failed is hidden until resume_agent.
CREATE VIEW open_asks WITH (security_invoker) AS
SELECT k.* FROM asks k
WHERE k.outcome IS NULL AND coalesce(k.deadline > clock_timestamp(), true)
  AND has_shown_task(k.agent_id, k.origin_id);

CREATE FUNCTION begin_ask(_caller caller, _call_id text, _tool text, _ask asks, _seconds numeric) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _task tasks := current_task(_caller.agent_id);
BEGIN
    INSERT INTO asks (id, kind, owner, user_id, agent_id, chat_id, origin_id, text, tool_name, args, is_for_end_user, deadline, path)
    VALUES (gen_random_uuid(), _ask.kind, _task.owner, _task.user_id, _task.agent_id, coalesce(_task.chat_id, _task.agent_id),
            _task.origin_id, _ask.text, _ask.tool_name, _ask.args, _ask.is_for_end_user,
            clock_timestamp() + _seconds * interval '1 second', _task.path)
    RETURNING * INTO _ask;
    IF _ask.kind = 'question' THEN
        PERFORM write_message(_caller, NULL, _ask.id, 'plaintext', jsonb_build_object('text', _ask.text));
    END IF;
    PERFORM add_wait(_caller, _call_id, _tool, CASE _ask.kind WHEN 'question' THEN 'user' ELSE 'approval' END::wait_reason,
                     ARRAY[_ask.id], coalesce(_ask.deadline, 'infinity'),
                     jsonb_strip_nulls(jsonb_build_object(_ask.kind::text || '_id', _ask.id, 'text', _ask.text, 'tool_name', _ask.tool_name))
                     || CASE WHEN _ask.args IS NULL THEN '{}' ELSE jsonb_build_object('args', _ask.args) END);
    PERFORM pg_notify('agents_changes', '');
END $$;

CREATE FUNCTION close_ask(_id uuid, _outcome ask_outcome, _reply text = NULL, _role text = NULL, _is_by_staff boolean = NULL)
RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE asks k SET outcome = _outcome, reply = _reply, decided_by = _role, closed_at = clock_timestamp(),
                      closed_xact = pg_current_xact_id(), is_by_staff = _is_by_staff
    WHERE k.id = _id AND k.outcome IS NULL;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    PERFORM pg_notify('agents_changes', '');
    RETURN true;
END $$;

-- The ask that a wait is for, closed if the wait is over. A reply that commits first wins.
CREATE FUNCTION settle_ask(_wait waits) RETURNS asks
LANGUAGE plpgsql AS $$
BEGIN
    IF is_wait_over(_wait) THEN
        PERFORM close_ask(_wait.targets[1], CASE WHEN _wait.until <= clock_timestamp() THEN 'expired' ELSE 'withdrawn' END::ask_outcome);
    END IF;
    RETURN (SELECT k FROM asks k WHERE k.id = _wait.targets[1]);
END $$;

-- A small model that has ask_user passes every question to it, even the user's own. So a live chat is told not to.
CREATE FUNCTION chat_guide(_spec jsonb) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN _spec @> '{"stream": true, "tools": ["ask_user"]}' AND NOT _spec ? 'output_schema'
            THEN 'You are in a chat. Answer the user''s greetings and questions yourself. If you know the answer, that needs no tool.' END;

CREATE FUNCTION refuse_users_own_question(_agent_id uuid, _question text) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _task tasks := current_task(_agent_id);
BEGIN
    PERFORM bad_input('the user asked you that', 'Answer it yourself, in plain text.') FROM messages m
    WHERE m.id = _task.message_id AND _task.sender_agent_id IS NULL
      AND lower(btrim(m.content ->> 'text', E' \n?.!')) = lower(btrim(_question, E' \n?.!'));
END $$;

-- Returns NULL to sleep, and is called again when the agent wakes.
CREATE FUNCTION ask_user(_caller caller, _definition definitions, _wait waits, _call_id text, _arguments jsonb) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    _ask asks;
BEGIN
    IF _wait.call_id IS NULL THEN
        PERFORM refuse_users_own_question(_caller.agent_id, _arguments ->> 'question') WHERE chat_guide(_definition.spec) IS NOT NULL;
        _ask.kind := 'question';
        _ask.text := _arguments ->> 'question';
        _ask.is_for_end_user := true;
        PERFORM begin_ask(_caller, _call_id, 'ask_user', _ask,
            least((_arguments -> 'timeout_seconds')::numeric, (_definition.spec -> 'question_timeout_seconds')::numeric));
        RETURN NULL;
    END IF;
    _ask := settle_ask(_wait);
    RETURN CASE _ask.outcome WHEN 'answered' THEN jsonb_build_object('answer', _ask.reply)
                             WHEN 'expired' THEN '{"timed_out": "nobody answered before the deadline"}'
                             WHEN 'withdrawn' THEN '{"interrupted": "a new message came, which may be the answer"}' END;
END $$;

CREATE FUNCTION needs_approval(_definition definitions, _tool text) RETURNS boolean
LANGUAGE sql IMMUTABLE RETURN coalesce((_definition).spec -> 'require_approval' ? _tool, false);

CREATE FUNCTION needs_server_approval(_definition definitions) RETURNS boolean
LANGUAGE sql IMMUTABLE RETURN EXISTS (SELECT FROM unnest(texts((_definition).spec -> 'require_approval')) t WHERE t LIKE '%\_\_%');

-- Another agent could use a server's tools without the approval that this one needs.
CREATE FUNCTION check_sharing(_caller caller, _target target) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF _target.kind IN ('mcp_server', 'k8s_scope') AND needs_server_approval(definition_of_run(_caller.run_id)) THEN
        PERFORM not_allowed('this agent needs approval for some tools of servers or scopes, and so may share none',
            'Make the calls yourself.');
    END IF;
END $$;

-- Returns NULL to sleep, {"approved": the arguments that were shown} or {"refusal": what to tell the model}.
CREATE FUNCTION seek_approval(_caller caller, _definition definitions, _wait waits, _call_id text, _tool text,
                              _arguments jsonb) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    _ask asks;
BEGIN
    IF _wait.call_id IS NULL THEN
        PERFORM check_json('the arguments', _arguments::text), refuse_repeated_request(_caller.agent_id, _tool, _arguments);
        _ask.kind := 'approval';
        _ask.tool_name := _tool;
        _ask.args := _arguments;
        _ask.is_for_end_user := _definition.spec @> '{"end_user_approves": true}';
        PERFORM begin_ask(_caller, _call_id, _tool, _ask, (_definition.spec -> 'approval_timeout_seconds')::numeric);
        RETURN NULL;
    END IF;
    _ask := settle_ask(_wait);
    RETURN CASE WHEN _ask.outcome = 'approved' THEN jsonb_build_object('approved', _ask.args)
                WHEN _ask.outcome IS NOT NULL THEN jsonb_build_object('refusal', jsonb_build_object(
                    'error', CASE _ask.outcome WHEN 'refused' THEN concat_ws(': ', 'a person refused this call', _ask.reply)
                                               WHEN 'withdrawn' THEN concat_ws(': ', 'this call was withdrawn', _ask.reply)
                                               ELSE 'nobody approved this call before the deadline' END,
                    'hint', 'It was not run.')) END;
END $$;

-- How an agent of this spec could bypass one of its approvals, or NULL. Each run checks again.
CREATE FUNCTION approval_problem(_owner text, _spec jsonb) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _needs_approval text[] := texts(_spec -> 'require_approval');
    _runs_commands boolean := is_program(_spec) OR _spec @> '{"tools": ["exec"]}';
    _tool text;
    _own tools;
    _role text;
BEGIN
    FOREACH _tool IN ARRAY _needs_approval LOOP
        _own := user_tool(_owner, _tool);
        IF _own.spec ? 'function' THEN
            SELECT r INTO _role FROM unnest('{public,agents_agent}' || texts(_spec -> 'db_roles')) r
            WHERE CASE WHEN r = 'public' OR role_oid(r) IS NOT NULL
                       THEN has_function_privilege(r::name, function_of(_own), 'EXECUTE') END LIMIT 1;
            IF FOUND THEN
                RETURN format('the agent could call %s without approval. Run: REVOKE EXECUTE ON FUNCTION %1$s FROM %s;',
                              _own.spec ->> 'signature', CASE _role WHEN 'public' THEN 'PUBLIC' ELSE quote_ident(_role) END);
            END IF;
        ELSIF _own.name IS NULL AND _tool = ANY (builtin_tools()) AND (
            _tool IN ('exec', 'read_file', 'edit_file', 'write_file', 'view_media', 'submit', 'report_failure') OR _runs_commands
            OR _spec @> '{"tools": ["sql"]}' AND 'sql' <> ALL (_needs_approval)) THEN
            RETURN format('the agent could do what the tool "%s" does without approval, by a command or in SQL. '
                          'Take exec and sql from it, or make a function tool of what needs approval.', _tool);
        END IF;
    END LOOP;
    RETURN NULL;
END $$;

CREATE FUNCTION check_approvals(_owner text, _spec jsonb) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _problem text := approval_problem(_owner, _spec);
BEGIN
    IF _problem IS NOT NULL THEN
        PERFORM bad_input(_problem, 'A tool in require_approval must be the agent''s only way to that effect.');
    END IF;
END $$;

CREATE FUNCTION reply_to_ask(_caller caller, _id uuid, _kind ask_kind, _outcome ask_outcome, _reply text) RETURNS asks
LANGUAGE plpgsql AS $$
DECLARE
    _ask asks := (SELECT k FROM asks k WHERE k.id = _id AND k.kind = _kind);
    _is_for_user boolean := _ask.is_for_end_user OR _outcome = 'withdrawn';
BEGIN
    IF _ask.id IS NULL OR NOT owns(_caller, _ask.owner, _ask.user_id) THEN
        PERFORM not_allowed(format('no such %s, or no right to reply to it', _kind),
            format('agents.%ss lists those that wait for you. An end user''s needs agents.user_id or agents.all_users. '
                   'An agent replies to none.', _kind));
    ELSIF _caller.user_id IS NOT NULL AND NOT _is_for_user THEN
        PERFORM not_allowed('an end user may not decide this approval',
            'Decide it with agents.all_users on and agents.user_id unset, or give the definition "end_user_approves": true.');
    END IF;
    PERFORM check_json('the reply', to_jsonb(_reply)::text);
    IF NOT EXISTS (SELECT FROM open_asks k WHERE k.id = _id)
       OR NOT close_ask(_id, _outcome, _reply, _caller.role, NOT _is_for_user OR _caller.user_id IS DISTINCT FROM _ask.user_id) THEN
        PERFORM wrong_state(format('this %s no longer waits: it is %s', _kind, (
            SELECT coalesce(k.outcome::text, CASE WHEN k.deadline <= clock_timestamp() THEN 'expired' ELSE 'cancelled' END)
            FROM asks k WHERE k.id = _id)), 'Each takes one reply. To say more, send the agent a message.');
    END IF;
    PERFORM enqueue(a, (current_task(a.id)).sender_agent_id) FROM agents a WHERE a.id = _ask.agent_id;
    RETURN _ask;
END $$;

-- The id of the message that answers a question.
CREATE FUNCTION answer_id(_ask_id uuid) RETURNS uuid
LANGUAGE sql IMMUTABLE RETURN encode(substr(sha256(uuid_send(_ask_id)), 1, 16), 'hex')::uuid;

CREATE FUNCTION answer(_caller caller, _question_id uuid, _text text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _ask asks;
    _id uuid := answer_id(_question_id);
BEGIN
    PERFORM require_argument('text', _text IS NOT NULL);
    _ask := reply_to_ask(_caller, _question_id, 'question', 'answered', _text);
    INSERT INTO messages (id, owner, user_id, schema_type, content, in_reply_to)
    VALUES (_id, _ask.owner, _ask.user_id, 'plaintext', jsonb_build_object('text', _text), _ask.id)
    ON CONFLICT DO NOTHING;
    PERFORM emit('message.created', current_task(_ask.agent_id),
                 jsonb_build_object('message_id', _id, 'in_reply_to', _ask.id, 'content', jsonb_build_object('text', _text)));
END $$;

CREATE FUNCTION agents.answer(question_id uuid, text text) RETURNS void
LANGUAGE entry;
COMMENT ON FUNCTION agents.answer IS 'Answers an agent''s question, and wakes it. A question takes one answer.';

CREATE FUNCTION decide_approval(_caller caller, _approval_id uuid, _approved boolean, _reason text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _ask asks;
BEGIN
    PERFORM require_argument('approved', _approved IS NOT NULL);
    _ask := reply_to_ask(_caller, _approval_id, 'approval', CASE WHEN _approved THEN 'approved' ELSE 'refused' END::ask_outcome, _reason);
    PERFORM audit(_caller, CASE WHEN _approved THEN 'approve' ELSE 'refuse' END, find_target(_ask.agent_id),
                  _detail => _ask.tool_name);
END $$;

CREATE FUNCTION agents.decide_approval(approval_id uuid, approved boolean, reason text = NULL) RETURNS void
LANGUAGE entry;
COMMENT ON FUNCTION agents.decide_approval IS
    'Approves or refuses a tool call. An approved one runs once, with exactly the arguments in agents.approvals.';
