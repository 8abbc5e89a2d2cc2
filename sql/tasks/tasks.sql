-- Tasks: giving one to an agent, and the agent's answer to it.
--
-- Code that runs for each row of a batch says "_ := f()", since "PERFORM f()" starts a whole query.

-- Stands for "none" in the queue's index, where a NULL would equal nothing.
CREATE FUNCTION nil_id() RETURNS uuid
LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN '00000000-0000-0000-0000-000000000000'::uuid;

CREATE FUNCTION end_user_key(_owner text, _user_id text) RETURNS uuid
LANGUAGE sql STABLE RETURN CASE WHEN _user_id IS NULL THEN nil_id() ELSE end_user_account(_owner, _user_id) END;

-- The queue's row for an agent, or NULL for one that no worker runs.
CREATE FUNCTION new_entry(_agent agents, _sender_id uuid, _not_before timestamptz, _is_batch boolean) RETURNS queue
LANGUAGE plpgsql AS $$
BEGIN
    IF _agent.definition_kind = 'external' THEN
        RETURN NULL;
    END IF;
    RETURN (nextval('ticks'), _agent.owner, _agent.id, _agent.definition_kind <> 'loop', _agent.priority,
            CASE WHEN _sender_id IS NULL OR _sender_id = ANY (_agent.waiters) THEN _agent.waiters ELSE _agent.waiters || _sender_id END,
            CASE WHEN greatest(_not_before, _agent.run_at) > clock_timestamp() THEN greatest(_not_before, _agent.run_at) END,
            end_user_key(_agent.owner, _agent.user_id), _is_batch, _agent.definition_ref, coalesce(_agent.model, ''), nil_id(), NULL)::queue;
END $$;

-- Tells the workers to look at an agent, or with _budget_id, to do so once that account may have room. _is_batch saves
-- a look at its tasks. The notification is only a hint; workers also poll.
CREATE FUNCTION enqueue(_agent agents, _sender_id uuid = NULL, _not_before timestamptz = NULL, _is_batch boolean = NULL,
                        _budget_id uuid = NULL) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _entry queue;
    _ text;
BEGIN
    IF _is_batch IS NULL THEN
        _is_batch := (SELECT bool_and(t.is_batch) FROM tasks t WHERE t.agent_id = _agent.id AND t.closed_at IS NULL) IS TRUE;
    END IF;
    _entry := new_entry(_agent, _sender_id, _not_before, _is_batch);
    IF _entry.id IS NOT NULL THEN
        IF _budget_id IS NOT NULL THEN
            _entry.budget_id := _budget_id;
            _entry.contested_usd := contested_usd(_budget_id);
        END IF;
        INSERT INTO queue VALUES (_entry.*);
    END IF;
    _ := pg_notify('agents_work', '');
END $$;

-- What an agent is working on: its oldest open task, preferably an active one, or else its latest.
CREATE FUNCTION current_task(_agent_id uuid) RETURNS tasks
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _task tasks;
BEGIN
    SELECT * INTO _task FROM open_tasks t WHERE t.agent_id = _agent_id ORDER BY t.set_aside_at IS NOT NULL, t.id LIMIT 1;
    IF NOT FOUND THEN
        SELECT * INTO _task FROM tasks t WHERE t.agent_id = _agent_id ORDER BY t.closed_at DESC, t.id DESC LIMIT 1;
    END IF;
    RETURN _task;
END $$;

-- The owner's message that an agent's work is for. Limits on runaway work count by it.
CREATE FUNCTION origin_of(_agent_id uuid) RETURNS uuid
LANGUAGE sql STABLE RETURN coalesce((current_task(_agent_id)).origin_id, _agent_id);

-- Counts a task that no agent sent, and says whether this transaction has given more than a person would.
CREATE FUNCTION has_given_many_tasks() RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    _tally text := current_setting('agents_private.tasks_given', true);
BEGIN
    IF length(_tally) >= 8 THEN
        RETURN true;
    END IF;
    _tally := set_config('agents_private.tasks_given', concat(_tally, '|'), true);
    RETURN false;
END $$;

-- The task that a message makes for an agent.
CREATE FUNCTION new_task(_caller caller, _agent agents, _message messages, _automation_id uuid) RETURNS tasks
LANGUAGE plpgsql AS $$
DECLARE
    _sender_id uuid := coalesce(_caller.agent_id, _caller.via_agent_id);
    _origin_id uuid := _message.id;
    _chat_id uuid := _automation_id;
    _limit bigint;
    _task tasks;
    _is_batch boolean;
BEGIN
    IF _sender_id IS NOT NULL THEN
        _task := current_task(_sender_id);
        _origin_id := coalesce(_task.origin_id, _sender_id);
        _chat_id := coalesce(_task.chat_id, _sender_id);
        _is_batch := _task.is_batch IS TRUE;
    ELSE
        -- A batch's row is an automation's, or the first task of a new agent under idle ones, or one of many.
        _is_batch := _automation_id IS NOT NULL OR _agent.parent_id IS NOT NULL AND _agent.waiters IS NULL AND _agent.created_at >= now()
            OR has_given_many_tasks();
    END IF;
    IF _caller.agent_id IS NOT NULL THEN
        -- Two agents could otherwise keep each other busy for ever on a free model.
        _limit := 10::bigint * (limits_of(_caller.owners[1])).max_descendants;
        IF (SELECT count(t.sender_agent_id) FROM tasks t WHERE t.origin_id = _origin_id AND t.chat_id IS NOT NULL) >= _limit THEN
            PERFORM past_limit(format('agents have given each other %s tasks for one of the owner''s', _limit),
                'Finish with what you have. The limit is ten times the owner''s max_descendants.');
        END IF;
    END IF;
    RETURN (nextval('ticks'), _agent.owner, _agent.user_id, _agent.id, _agent.path, _message.id,
            (_message.owner, _message.user_id) IS DISTINCT FROM (_agent.owner, _agent.user_id),
            _caller.agent_id, _origin_id, _chat_id, false, NULL, pg_current_xact_id(), false, 0, NULL, NULL, NULL, NULL, false,
            clock_timestamp(), NULL, pg_current_xact_id(), _is_batch, NULL, NULL, NULL)::tasks;
END $$;

-- Gives an agent a task. _owner_has_webhooks = false skips the look-up of webhooks.
CREATE FUNCTION deliver(_caller caller, _agent agents, _message messages, _automation_id uuid = NULL,
                        _owner_has_webhooks boolean = true) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _task tasks := new_task(_caller, _agent, _message, _automation_id);
    _ text;
BEGIN
    INSERT INTO tasks VALUES (_task.*);
    _ := enqueue(_agent, _task.sender_agent_id, NULL, _task.is_batch);
    _ := pg_notify('agents_changes', '');
    IF _owner_has_webhooks THEN
        PERFORM emit_created(_task, _message) WHERE EXISTS (SELECT FROM webhooks h WHERE h.owner = _agent.owner);
    END IF;
END $$;

-- A message for one agent. An owner's belongs to that agent's tree.
CREATE FUNCTION new_message(_caller caller, _agent agents, _id uuid, _schema_type text, _content jsonb, _attachments uuid[])
RETURNS messages
LANGUAGE plpgsql AS $$
DECLARE
    _ text := check_json('the message', _content::text);
BEGIN
    RETURN (_id, CASE WHEN _caller.agent_id IS NULL THEN _agent.owner ELSE _caller.owners[1] END,
            CASE WHEN _caller.agent_id IS NULL THEN _agent.user_id ELSE _caller.user_id END,
            _schema_type, _content, _caller.agent_id, NULL::uuid, clock_timestamp(), _attachments)::messages;
END $$;

CREATE FUNCTION insert_message(_message messages) RETURNS messages
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO messages VALUES (_message.*);
    IF _message.attachments IS NOT NULL THEN
        PERFORM use_media(_message.attachments, _message.owner, _message.user_id, _message.id, NULL);
    END IF;
    RETURN _message;
END $$;

CREATE FUNCTION write_message(_caller caller, _agent agents, _id uuid, _schema_type text, _content jsonb, _attachments uuid[] = NULL)
RETURNS messages
LANGUAGE sql RETURN insert_message(new_message(_caller, _agent, _id, _schema_type, _content, _attachments));

CREATE FUNCTION recipient(_caller caller, _agent_id uuid) RETURNS agents
LANGUAGE plpgsql AS $$
DECLARE
    _agent agents := agent_for(_caller, _agent_id, 'send_messages');
BEGIN
    IF _agent_id = _caller.agent_id THEN
        PERFORM not_allowed('an agent may not give itself a task', 'Do the work in this task, or spawn a child.');
    ELSIF (SELECT d.spec ->> 'tool' FROM definitions d WHERE d.ref = _agent.definition_ref) IS NOT NULL THEN
        PERFORM wrong_state('a tool task is one call, and takes no message', 'Make another with spawn_tool.');
    END IF;
    PERFORM refuse_work_for_tenant(_agent), hold_for_work(_agent);
    RETURN _agent;
END $$;

CREATE FUNCTION send_message(_caller caller, _agent_id uuid, _message_id uuid) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _agent agents := recipient(_caller, _agent_id);
    _message messages := message_for(_caller, _message_id);
BEGIN
    IF NOT EXISTS (SELECT FROM open_tasks t WHERE t.agent_id = _agent_id AND t.message_id = _message_id) THEN
        PERFORM deliver(_caller, _agent, _message);
    END IF;
END $$;

CREATE FUNCTION agents.send_message(agent_id uuid, message_id uuid) RETURNS void
LANGUAGE entry;
COMMENT ON FUNCTION agents.send_message IS 'Gives a stored message to an agent as a task, and wakes it.';

CREATE FUNCTION send_text(_caller caller, _agent_id uuid, _text text, _attachments uuid[] = NULL) RETURNS uuid
LANGUAGE plpgsql AS $$
DECLARE
    _agent agents := recipient(_caller, _agent_id);
    _id uuid := id_near(_agent.id);
BEGIN
    PERFORM require_argument('text', _text IS NOT NULL);
    PERFORM deliver(_caller, _agent, write_message(_caller, _agent, _id, 'plaintext', jsonb_build_object('text', _text),
                                                   attachments_for(_caller, _attachments)));
    RETURN _id;
END $$;

CREATE FUNCTION agents.send_text(agent_id uuid, text text) RETURNS uuid
LANGUAGE entry;
COMMENT ON FUNCTION agents.send_text(uuid, text) IS 'Gives an agent a plaintext task, and returns the message''s id.';

-- A second function and not a default, since an upgrade can't drop the first while a user's object depends on it.
CREATE FUNCTION agents.send_text(agent_id uuid, text text, attachments uuid[]) RETURNS uuid
LANGUAGE entry;
COMMENT ON FUNCTION agents.send_text(uuid, text, uuid[]) IS 'Gives an agent a plaintext task with images or PDFs, and returns the message''s id.';

CREATE FUNCTION is_builtin_loop(_definition_kind text) RETURNS boolean
LANGUAGE sql IMMUTABLE RETURN _definition_kind IN ('loop', 'sandboxed_loop');

-- The open tasks that a run has not answered yet. The built-in loop answers only what it has been shown.
CREATE FUNCTION unanswered_tasks(_run runs) RETURNS SETOF tasks
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT t.* FROM active_tasks t
    WHERE t.agent_id = (_run).agent_id
      AND (t.is_shown OR (SELECT NOT is_builtin_loop(d.kind) FROM definitions d WHERE d.ref = (_run).definition_ref))
      AND (SELECT true FROM answers w WHERE w.task_id = t.id AND w.run_id = (_run).id LIMIT 1) IS NULL
    ORDER BY t.id;
END;

CREATE FUNCTION task_to_answer(_caller caller, _action text) RETURNS tasks
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _task tasks;
BEGIN
    PERFORM require_agent(_caller, _action);
    SELECT t.* INTO _task FROM runs r, unanswered_tasks(r) t WHERE r.id = _caller.run_id ORDER BY t.id LIMIT 1;
    IF NOT FOUND THEN
        PERFORM wrong_state('this agent has no open task', 'Each task takes one answer. agents.inbox lists the open ones.');
    END IF;
    RETURN _task;
END $$;

-- An agent with the output schema that one of its runs was given.
CREATE FUNCTION with_schema_of_run(_agent agents, _run runs) RETURNS agents
LANGUAGE sql STABLE
RETURN CASE WHEN (_agent).definition_ref = (_run).definition_ref THEN _agent
            ELSE jsonb_populate_record(_agent, (_agent).earlier_outputs -> (_run).definition_ref::text) END;

CREATE FUNCTION agent_of_run(_run_id uuid) RETURNS agents
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT with_schema_of_run(a, r) FROM runs r JOIN agents a ON a.id = r.agent_id WHERE r.id = _run_id);
END $$;

-- A model with no output schema answers in text, so other JSON is turned into text. A program's, a tool's or an
-- embedding model's is kept.
CREATE FUNCTION as_text_result(_agent agents, _result jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT (SELECT is_builtin_loop(d.kind) AND NOT d.spec ? 'tool' FROM definitions d WHERE d.ref = _agent.definition_ref)
       OR is_embedding_model(_agent.model) THEN
        RETURN _result;
    ELSIF _result = jsonb_build_object('text', _result -> 'text') THEN
        _result := _result -> 'text';
    END IF;
    IF _result = 'null' THEN
        PERFORM bad_input('the result is null', 'Give your answer as a string.');
    END IF;
    RETURN jsonb_build_object('text', _result #>> '{}');
END $$;

-- Where there is no output schema, a bare string stands for {"text": ...}.
CREATE FUNCTION as_result(_agent agents, _result jsonb) RETURNS jsonb
LANGUAGE sql STABLE
RETURN CASE WHEN (_agent).output_schema_type <> 'plaintext' OR _result IS NULL THEN _result
            WHEN jsonb_typeof(_result) = 'string' THEN jsonb_build_object('text', _result)
            ELSE as_text_result(_agent, _result) END;

-- An agent's completion check under a definition, as {function, role, schemas}, or NULL.
CREATE FUNCTION check_for(_agent_id uuid, _definition_ref bigint) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(
        (SELECT a.completion_check FROM agents a WHERE a.id = _agent_id),
        (SELECT jsonb_build_object('function', d.spec -> 'completion_check', 'role', d.owner, 'schemas', d.schemas)
         FROM definitions d WHERE d.ref = _definition_ref AND d.spec ? 'completion_check'));
END $$;

CREATE FUNCTION check_of(_run_id uuid) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT check_for(r.agent_id, r.definition_ref) FROM runs r WHERE r.id = _run_id);
END $$;

-- The trigger whose row an agent's result is for, as {id, owner}, or NULL.
CREATE FUNCTION trigger_to_write(_agent agents) RETURNS json
LANGUAGE sql STABLE
RETURN CASE WHEN (_agent).writes_row THEN json_build_object('id', (_agent).parent_id, 'owner', (_agent).owner) END;

-- NULL if it fits.
CREATE FUNCTION result_problem(_agent agents, _content jsonb) RETURNS text
LANGUAGE sql STABLE
RETURN 'the result does not fit its schema ' || result_violation(coalesce((_agent).output_schema, 'true')::text, _content::text);

CREATE FUNCTION check_reply(_caller caller, _content jsonb, _is_checked boolean = false) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _agent agents := agent_of_run(_caller.run_id);
    _is_loop boolean := is_builtin_loop(_agent.definition_kind);
BEGIN
    IF _is_loop AND NOT _is_checked AND check_of(_caller.run_id) IS NOT NULL THEN
        PERFORM wrong_state('this agent''s results must pass a completion check', 'Answer with the submit tool.');
    ELSIF _is_loop AND NOT _is_checked AND _agent.writes_row THEN
        PERFORM wrong_state('this agent''s results are written to a table', 'Answer with the submit tool.');
    END IF;
    PERFORM require_argument('result', _content IS NOT NULL);
    IF _is_loop AND as_result(_agent, _content) <> _content THEN
        PERFORM bad_input('this agent''s results are text', 'Answer with the submit tool, or with a plaintext message.');
    END IF;
    PERFORM bad_input(p, 'Change the value at that path to what the schema asks for.')
    FROM result_problem(_agent, _content) p WHERE p IS NOT NULL;
END $$;

CREATE FUNCTION new_reply(_task tasks, _agent agents, _content jsonb) RETURNS messages
LANGUAGE sql
RETURN (id_near((_agent).id), (_agent).owner, (_agent).user_id,
        CASE WHEN (_agent).output_schema IS NULL AND jsonb_typeof(_content -> 'text') IS DISTINCT FROM 'string'
             THEN 'json' ELSE (_agent).output_schema_type END,
        _content, (_agent).id, (_task).message_id, clock_timestamp(), NULL::uuid[])::messages;

-- A run's own session must not lock its task, so it leaves an answer for close_answered.
CREATE FUNCTION store_answer(_run_id uuid, _task tasks, _agent agents, _content jsonb) RETURNS uuid
LANGUAGE plpgsql AS $$
DECLARE
    _reply messages := new_reply(_task, _agent, _content);
BEGIN
    INSERT INTO messages VALUES (_reply.*);
    INSERT INTO answers (task_id, run_id, reply_id) VALUES (_task.id, _run_id, _reply.id);
    RETURN _reply.id;
END $$;

CREATE FUNCTION submit(_caller caller, _result jsonb) RETURNS uuid
LANGUAGE plpgsql AS $$
DECLARE
    _task tasks := task_to_answer(_caller, 'submit a result');
    _agent agents := agent_of_run(_caller.run_id);
BEGIN
    _result := as_result(_agent, _result);
    PERFORM check_reply(_caller, _result);
    RETURN store_answer(_caller.run_id, _task, _agent, _result);
END $$;

CREATE FUNCTION agents.submit(result jsonb) RETURNS uuid
LANGUAGE entry;
COMMENT ON FUNCTION agents.submit IS
    'An agent''s reply to its oldest open task. It must fit the agent''s output schema.';

CREATE FUNCTION report_failure(_caller caller, _message text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _task tasks := task_to_answer(_caller, 'report a failure');
BEGIN
    PERFORM require_argument('message', _message IS NOT NULL);
    PERFORM check_json('the message', to_jsonb(_message)::text);
    INSERT INTO answers (task_id, run_id, failure) VALUES (_task.id, _caller.run_id, _message);
END $$;

CREATE FUNCTION agents.report_failure(message text) RETURNS void
LANGUAGE entry;
COMMENT ON FUNCTION agents.report_failure IS 'An agent''s word that it cannot do its oldest open task, and why.';
