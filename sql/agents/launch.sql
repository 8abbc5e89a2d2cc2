-- Storing agents that have been checked, each with its resources and its first task.

-- Returns false if another transaction took the idempotency key first.
CREATE FUNCTION insert_agent(_agent agents) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF _agent.idempotency_key IS NULL THEN
        INSERT INTO agents VALUES (_agent.*);
    ELSE
        INSERT INTO agents VALUES (_agent.*) ON CONFLICT DO NOTHING;
    END IF;
    RETURN FOUND;
END $$;

CREATE FUNCTION attach_resources(_caller caller, _agent agents, _definition definitions, _options jsonb) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pass_resource(_caller, _agent, r) FROM unnest(texts(_options -> 'resources')) r;
    IF _definition.spec ? 'mcp_servers' THEN
        PERFORM create_defined_servers(_caller, _agent, _definition);
    END IF;
END $$;

-- A new agent's first message, or NULL if it is to stay idle.
CREATE FUNCTION first_message(_caller caller, _agent agents, _definition definitions, _prompt text, _input jsonb, _options jsonb)
RETURNS messages
LANGUAGE plpgsql AS $$
DECLARE
    _attachments uuid[] := CASE WHEN _options ? 'attachments' THEN ids_in(_options -> 'attachments') END;
BEGIN
    IF _prompt IS NULL AND _input IS NULL AND _attachments IS NULL THEN
        RETURN NULL;
    END IF;
    RETURN new_message(_caller, _agent, CASE WHEN _definition.spec ? 'tool' THEN _agent.id ELSE id_near(_agent.id) END,
        CASE WHEN _input IS NULL THEN 'plaintext' WHEN _prompt IS NOT NULL THEN 'task'
             ELSE coalesce(nullif(schema_type_of(_definition.spec -> 'input_schema'), 'task'), 'json') END,
        CASE WHEN _input IS NULL THEN jsonb_build_object('text', coalesce(_prompt, ''))
             WHEN _prompt IS NOT NULL THEN jsonb_build_object('text', _prompt, 'input', _input)
             ELSE _input END, _attachments);
END $$;

-- Returns what insert_agent does.
CREATE FUNCTION launch(_caller caller, _agent agents, _definition definitions, _prompt text, _input jsonb, _options jsonb,
                       _automation_id uuid = NULL, _owner_has_webhooks boolean = true) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    _message messages := first_message(_caller, _agent, _definition, _prompt, _input, _options);
    _ text;
BEGIN
    IF _input IS NOT NULL THEN
        _agent.input_message_id := _message.id;
    END IF;
    IF NOT insert_agent(_agent) THEN
        RETURN false;
    ELSIF _options ? 'resources' OR _definition.spec ? 'mcp_servers' THEN
        PERFORM attach_resources(_caller, _agent, _definition, _options);
    END IF;
    IF _message.id IS NOT NULL THEN
        _ := deliver(_caller, _agent, insert_message(_message), _automation_id, _owner_has_webhooks);
    END IF;
    RETURN true;
END $$;

CREATE TYPE spawn AS (agent agents, prompt text, input jsonb);

-- As launch, for agents with no idempotency key. Starting an INSERT costs more than its row, so each table gets one.
CREATE FUNCTION launch_all(_caller caller, _spawns spawn[], _definition definitions, _options jsonb,
                           _automation_id uuid = NULL, _owner_has_webhooks boolean = true) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    -- Otherwise each agent has more rows than these four, or its task counts against a limit.
    _is_plain boolean := NOT (_options ?| '{resources,attachments}' OR _definition.spec ? 'mcp_servers' OR _owner_has_webhooks)
        AND _caller.agent_id IS NULL;
    _agent agents;
    _spawn spawn;
    _message messages;
    _task tasks;
    _agents agents[] := '{}';
    _messages messages[] := '{}';
    _tasks tasks[] := '{}';
    _entries queue[] := '{}';
BEGIN
    FOREACH _spawn IN ARRAY _spawns LOOP
        _agent := _spawn.agent;
        IF NOT _is_plain THEN
            PERFORM launch(_caller, _agent, _definition, _spawn.prompt, _spawn.input, _options, _automation_id, _owner_has_webhooks);
            CONTINUE;
        END IF;
        _message := first_message(_caller, _agent, _definition, _spawn.prompt, _spawn.input, _options);
        IF _spawn.input IS NOT NULL THEN
            _agent.input_message_id := _message.id;
        END IF;
        _agents := _agents || _agent;
        CONTINUE WHEN _message.id IS NULL;
        _task := new_task(_caller, _agent, _message, _automation_id);
        _messages := _messages || _message;
        _tasks := _tasks || _task;
        _entries := _entries || new_entry(_agent, NULL, NULL, _task.is_batch);
    END LOOP;
    IF _agents <> '{}' THEN
        INSERT INTO agents SELECT * FROM unnest(_agents);
        INSERT INTO messages SELECT * FROM unnest(_messages);
        INSERT INTO tasks SELECT * FROM unnest(_tasks);
        INSERT INTO queue SELECT * FROM unnest(_entries) e WHERE e.id IS NOT NULL;
        PERFORM pg_notify('agents_work', ''), pg_notify('agents_changes', '');
    END IF;
END $$;
