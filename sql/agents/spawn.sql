-- Spawning an agent.

-- The agent that a new one goes under, and a NULL row for a root.
CREATE FUNCTION parent_for(_caller caller, _parent_id uuid) RETURNS agents
LANGUAGE plpgsql AS $$
DECLARE
    _spawner_id uuid := coalesce(_caller.agent_id, _caller.via_agent_id);
    _parent agents;
BEGIN
    IF _spawner_id IS NOT NULL THEN
        SELECT * INTO _parent FROM agents a WHERE a.id = _spawner_id;
        IF _parent_id <> _spawner_id THEN
            PERFORM not_allowed('an agent''s spawns are always its own children', 'Leave parent_id out.');
        ELSIF _parent.owner <> ALL (_caller.owners) AND NOT _caller.is_admin THEN
            PERFORM not_allowed('this function belongs to another owner, and may not spawn for this agent',
                'A SECURITY DEFINER function spawns only for its own owner''s agents, unless an admin owns it.');
        END IF;
    ELSIF _parent_id IS NOT NULL THEN
        _parent := tenant_for(_caller, _parent_id);
        IF _parent.id IS NULL THEN
            _parent := agent_for(_caller, _parent_id, 'administer_grants');
        END IF;
    ELSE
        RETURN _parent;
    END IF;
    PERFORM hold_for_work(_parent);
    RETURN _parent;
END $$;

-- Fills in what an agent takes from its definition. Arguments win, but an agent's only lower a limit.
CREATE FUNCTION apply_definition(_caller caller, _agent agents, _definition definitions, _model text,
                                 _output_schema jsonb, _timeout_seconds int) RETURNS agents
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _spec jsonb := _definition.spec;
    _owners text[] := CASE WHEN _output_schema IS NULL THEN _definition.owner END || (_agent.owner || _caller.owners);
    _ceiling int := coalesce(_spec -> 'timeout_seconds', defaults_for(_spec) -> 'timeout_seconds');
BEGIN
    IF _model IS NOT NULL THEN
        PERFORM check_model(_model);
    END IF;
    IF _timeout_seconds < 0 THEN
        PERFORM bad_input(format('timeout_seconds is %s', _timeout_seconds), 'Give a number of seconds, or 0 for none.');
    END IF;
    _output_schema := coalesce(_output_schema, _spec -> 'output_schema');
    _agent.definition_ref := _definition.ref;
    _agent.definition_kind := _definition.kind;
    _agent.model := coalesce(_model, _spec ->> 'model', _agent.model, default_model());
    _agent.input_schema := CASE WHEN _spec ? 'input_schema'
        THEN resolve_schema(_definition.owner || _owners, 'input_schema', _spec -> 'input_schema') END;
    _agent.output_schema := CASE WHEN _output_schema IS NOT NULL
        THEN resolve_schema(_owners, 'output_schema', _output_schema) END;
    _agent.output_schema_type := schema_type_of(coalesce(_output_schema, '"plaintext"'));
    _agent.timeout_seconds := CASE WHEN _caller.agent_id IS NOT NULL AND _ceiling > 0
        THEN least(nullif(_timeout_seconds, 0), _ceiling) ELSE coalesce(_timeout_seconds, _ceiling) END;
    IF _spec ? 'on_complete' THEN
        _agent.on_complete := jsonb_build_object('function', _spec -> 'on_complete', 'role', _definition.owner,
                                                 'schemas', _definition.schemas);
    END IF;
    RETURN _agent;
END $$;

CREATE FUNCTION apply_options(_caller caller, _agent agents, _options jsonb) RETURNS agents
LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM check_settings('options', '{
        "labels": {"type": ["object", "array"]},
        "type_config": true,
        "priority": {"type": "integer", "minimum": -1000000, "maximum": 1000000},
        "run_at": {"type": "string"},
        "budget_period": {"enum": ["day", "month"]},
        "resources": {"type": "array", "items": {"type": "string"}, "maxItems": 100},
        "attachments": {"type": ["array", "null"]},
        "sealed": {"type": "boolean"},
        "stream": {"type": "boolean"},
        "batch_api": {"type": "boolean"},
        "completion_check": {"type": "string"},
        "on_complete": {"type": "string"}}', _options);
    IF _options ?| ARRAY['on_complete', 'completion_check', 'budget_period', 'sealed'] THEN
        PERFORM require_owner(_caller, 'set on_complete, completion_check, budget_period or sealed');
    END IF;
    IF _options ? 'attachments' THEN
        PERFORM attachments_for(_caller, ids_in(_options -> 'attachments'));
    END IF;
    IF _options @> '{"sealed": false}' AND _caller.via_agent_id IS NOT NULL THEN
        _agent.seal_id := (SELECT a.seal_id FROM agents a WHERE a.id = _agent.parent_id);
        _agent.parent_capabilities := all_capabilities();
    ELSIF _options @> '{"sealed": true}' THEN
        _agent.seal_id := _agent.id;
        _agent.parent_capabilities := '{}';
    END IF;
    _agent.stream := _options -> 'stream';
    IF _agent.stream AND NOT is_builtin_loop(_agent.definition_kind) THEN
        PERFORM refuse_stream_of_program();
    END IF;
    _agent.labels := coalesce(_options -> 'labels', '{}');
    _agent.type_config := _options -> 'type_config';
    _agent.priority := coalesce((_options -> 'priority')::int, _agent.priority);
    _agent.batch_api := _options -> 'batch_api';
    _agent.budget_period := _options ->> 'budget_period';
    IF _options ? 'on_complete' THEN
        _agent.on_complete := jsonb_build_object('role', _caller.owners[1], 'schemas', _caller.schemas, 'function',
            resolve_callback(_caller, 'on_complete', _options ->> 'on_complete', 'agents.agent_result'));
    END IF;
    IF _options ? 'completion_check' THEN
        _agent.completion_check := jsonb_build_object('role', _caller.owners[1], 'schemas', _caller.schemas, 'function',
            resolve_callback(_caller, 'completion_check', _options ->> 'completion_check', 'uuid, jsonb'));
    END IF;
    IF _options ? 'run_at' THEN
        BEGIN
            _agent.run_at := _options ->> 'run_at';
        EXCEPTION WHEN data_exception THEN
            PERFORM bad_input(format('run_at is not a time: %s', left(_options ->> 'run_at', 100)),
                'Write it like "2030-01-31T09:00:00Z".');
        END;
    END IF;
    RETURN _agent;
END $$;

-- What every child of this parent starts with. place_agent makes one agent of it.
CREATE FUNCTION child_template(_caller caller, _parent agents) RETURNS agents
LANGUAGE plpgsql AS $$
DECLARE
    _agent agents;
BEGIN
    _agent.owner := coalesce(_parent.owner, _caller.owners[1]);
    _agent.user_id := coalesce(_parent.user_id, _caller.user_id);
    _agent.parent_id := _parent.id;
    _agent.path := _parent.path;
    _agent.depth := coalesce(_parent.depth + 1, 0);
    _agent.is_daemon := false;
    _agent.priority := coalesce(_parent.priority, 0);
    _agent.labels := '{}';
    _agent.spawner_id := coalesce(_caller.agent_id, _caller.via_agent_id);
    _agent.seal_id := _parent.seal_id;
    -- A tenant that is given a task must not read its end users' trees.
    _agent.parent_capabilities := CASE WHEN _parent.id IS NULL OR _caller.via_agent_id IS NOT NULL
                                            OR _agent.user_id IS DISTINCT FROM _parent.user_id
                                       THEN '{}' ELSE all_capabilities() END;
    _agent.waiters := _parent.waiters;
    IF _agent.spawner_id IS NOT NULL THEN
        -- The run's waiters also have whoever sent the parent its task.
        _agent.waiters := coalesce((SELECT r.waiters FROM runs r WHERE r.agent_id = _parent.id AND r.ended_at IS NULL),
                                   _parent.waiters) || _parent.id;
        _agent.cause_id := (current_task(_parent.id)).message_id;
        _agent.origin_id := origin_of(_parent.id);
    ELSIF _parent.id IS NOT NULL THEN
        _agent.waiters := _agent.waiters || (SELECT ARRAY[_parent.id] FROM tasks t WHERE t.agent_id = _parent.id LIMIT 1);
    END IF;
    RETURN _agent;
END $$;

-- Gives a new agent its id and its place in the tree. One that an owner's function spawns for an agent is sealed.
CREATE FUNCTION place_agent(_caller caller, _agent agents) RETURNS agents
LANGUAGE plpgsql AS $$
BEGIN
    _agent.tick := nextval('ticks');
    _agent.id := id_at(_agent.tick);
    _agent.created_at := clock_timestamp();
    _agent.path := _agent.path || _agent.id;
    _agent.root_id := _agent.path[1];
    IF _caller.via_agent_id IS NOT NULL THEN
        _agent.seal_id := _agent.id;
    END IF;
    RETURN _agent;
END $$;

CREATE FUNCTION place_under(_caller caller, _parent agents) RETURNS agents
LANGUAGE sql RETURN place_agent(_caller, child_template(_caller, _parent));

-- The owner's limit that an agent exceeds, or NULL. Spawns can race, so a claim checks again.
CREATE FUNCTION limit_problem(_agent agents, _limits owner_limits) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF _agent.depth > _limits.max_depth THEN
        RETURN format('a tree may be %s levels deep (max_depth)', _limits.max_depth);
    ELSIF _agent.origin_id IS NULL THEN
        RETURN NULL;
    ELSIF (SELECT count(*) FROM agents a WHERE a.origin_id = _agent.origin_id) < _limits.max_descendants THEN
        RETURN NULL;
    -- A later spawn may have committed, and begun, before this one did.
    ELSIF (SELECT count(*) FROM agents a
           WHERE a.origin_id = _agent.origin_id AND a.id <> _agent.id
             AND (a.tick < _agent.tick OR (SELECT true FROM events e WHERE e.agent_id = a.id LIMIT 1)
                  OR (SELECT true FROM runs r WHERE r.agent_id = a.id AND r.ended_at IS NULL)))
          >= _limits.max_descendants THEN
        RETURN format('agents may spawn %s others for one task of the owner''s (max_descendants)',
                      _limits.max_descendants);
    END IF;
    RETURN NULL;
END $$;

CREATE FUNCTION check_limits(_agent agents, _known_limits owner_limits = NULL, _needs_end_user boolean = true) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _limits owner_limits := coalesce(_known_limits, limits_of(_agent.owner));
    _problem text := limit_problem(_agent, _limits);
BEGIN
    IF _problem IS NOT NULL THEN
        PERFORM past_limit(_problem, 'Do the work with fewer agents, or have an admin raise it with set_owner_limits.');
    ELSIF _limits.require_user_id AND _agent.user_id IS NULL AND _needs_end_user THEN
        PERFORM not_allowed(format('owner "%s" may spawn only for an end user', owner_name(_agent.owner)),
            'First run: SET LOCAL agents.user_id = ''...''; A tenant needs none: give it a budget_usd, and no definition or task.');
    ELSIF length(_agent.user_id) > 200 THEN
        PERFORM check_name('agents.user_id', _agent.user_id);
    END IF;
END $$;

CREATE FUNCTION spawned_before(_agent agents) RETURNS uuid
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT a.id FROM agents a
            WHERE a.owner = _agent.owner AND a.idempotency_key = _agent.idempotency_key
              AND (a.user_id, a.spawner_id, a.seal_id = a.id)
                  IS NOT DISTINCT FROM (_agent.user_id, _agent.spawner_id, _agent.seal_id = _agent.id));
END $$;

-- What the spawns of a batch share: an agent with all but its own name, options and task, and its definition.
CREATE TYPE spawn_template AS (agent agents, definition definitions, has_webhooks boolean, made_at timestamptz);

CREATE FUNCTION make_spawn_template(_caller caller, _definition_name text, _model text, _output_schema jsonb, _budget_usd numeric,
                           _timeout_seconds int, _parent_id uuid) RETURNS spawn_template
LANGUAGE plpgsql AS $$
DECLARE
    _parent agents := parent_for(_caller, _parent_id);
    _agent agents := child_template(_caller, _parent);
    _definition definitions := definition_for(_caller, _agent.owner, coalesce(_definition_name, 'basic'));
    _ceiling numeric := _definition.spec -> 'budget_usd';
BEGIN
    IF _budget_usd IS NOT NULL THEN
        PERFORM check_usd('budget_usd', _budget_usd);
    END IF;
    _agent.budget_usd := CASE WHEN _caller.agent_id IS NOT NULL THEN least(_budget_usd, _ceiling)
        ELSE coalesce(_budget_usd, _ceiling, CASE WHEN _parent.id IS NULL THEN 1.00 END) END;
    IF _caller.agent_id IS NOT NULL AND _definition.ref = _parent.definition_ref THEN
        _agent.model := _parent.model;
    END IF;
    IF _output_schema IS NOT NULL THEN
        _output_schema := accept_schema('output_schema', _output_schema);
    END IF;
    _agent := apply_definition(_caller, _agent, _definition, _model, _output_schema, _timeout_seconds);
    IF _caller.agent_id IS NOT NULL AND _agent.on_complete IS NOT NULL THEN
        -- on_complete trusts the schema. It does not run for the helpers that an agent makes from its own definition.
        IF _definition.ref = _parent.definition_ref THEN
            _agent.on_complete := NULL;
        ELSIF _output_schema IS NOT NULL AND _definition.spec ? 'output_schema' THEN
            PERFORM not_allowed('this definition''s results go to its on_complete, so their schema is fixed',
                'Leave output_schema out.');
        END IF;
    END IF;
    RETURN (_agent, _definition, EXISTS (SELECT FROM webhooks h WHERE h.owner = _agent.owner), clock_timestamp())::spawn_template;
END $$;

CREATE FUNCTION agent_from(_caller caller, _template spawn_template, _options jsonb) RETURNS agents
LANGUAGE plpgsql AS $$
DECLARE
    _agent agents := place_agent(_caller, _template.agent);
BEGIN
    IF _options <> '{}' THEN
        _agent := apply_options(_caller, _agent, _options);
    END IF;
    IF uses_batch_api(_agent.batch_api, (_template.definition).spec) THEN
        PERFORM check_batch_api(_agent, _template.definition);
    END IF;
    RETURN _agent;
END $$;

CREATE FUNCTION spawn_agent(_caller caller, _prompt text, _definition_name text, _input jsonb, _model text,
                            _output_schema jsonb, _budget_usd numeric, _timeout_seconds int, _name text,
                            _parent_id uuid, _idempotency_key text, _options jsonb) RETURNS uuid
LANGUAGE plpgsql AS $$
DECLARE
    _key record := (_caller, _definition_name, _model, _output_schema, _budget_usd, _timeout_seconds, _parent_id);
    _template spawn_template := cached_spawn_template(_key);
    _agent agents;
    -- A template expires after 20 ms, so that a long query sees what others commit.
    _is_first boolean := (_template.made_at > clock_timestamp() - interval '20 ms') IS NOT TRUE;
    _is_exempt boolean := false;
    _id uuid;
    _ text;
BEGIN
    IF _is_first THEN
        _template := make_spawn_template(_caller, _definition_name, _model, _output_schema, _budget_usd, _timeout_seconds, _parent_id);
    END IF;
    _agent := agent_from(_caller, _template, _options);
    IF _name IS NOT NULL THEN
        _ := check_name('name', _name);
        _agent.name := _name;
    END IF;
    IF _idempotency_key IS NOT NULL THEN
        _ := check_name('idempotency_key', _idempotency_key);
        _agent.idempotency_key := _idempotency_key;
        _id := spawned_before(_agent);
        IF _id IS NOT NULL THEN
            RETURN _id;
        END IF;
    END IF;
    IF _input IS NOT NULL THEN
        _ := check_fits('input', _agent.input_schema, _input);
    END IF;
    -- A cached template has passed the limits, but each spawn by an agent counts towards max_descendants.
    IF _is_first OR _agent.origin_id IS NOT NULL THEN
        _is_exempt := is_exempt_tenant(_agent, _definition_name, _budget_usd, _prompt, _input, _options);
        PERFORM check_limits(_agent, _needs_end_user => NOT _is_exempt);
    END IF;
    IF launch(_caller, _agent, _template.definition, _prompt, _input, _options, NULL, _template.has_webhooks) THEN
        IF NOT _is_exempt THEN
            _ := cache_spawn_template(_key, _template);
        END IF;
        RETURN _agent.id;
    END IF;
    RETURN spawned_before(_agent);
END $$;

CREATE FUNCTION agents.spawn_agent(prompt text = NULL, definition text = 'basic', input jsonb = NULL,
                                   model text = NULL, output_schema jsonb = NULL, budget_usd numeric = NULL,
                                   timeout_seconds int = NULL, name text = NULL, parent_id uuid = NULL,
                                   idempotency_key text = NULL, options jsonb = '{}') RETURNS uuid
LANGUAGE entry;
COMMENT ON FUNCTION agents.spawn_agent IS
    'Makes an agent, which starts when this transaction commits. With no prompt and no input it stays idle.';

CREATE FUNCTION spawn_agents(_caller caller, _prompts text[], _definition_name text, _inputs jsonb[], _model text,
                             _output_schema jsonb, _budget_usd numeric, _timeout_seconds int, _parent_id uuid, _options jsonb)
RETURNS uuid[]
LANGUAGE plpgsql AS $$
DECLARE
    _template spawn_template := make_spawn_template(_caller, _definition_name, _model, _output_schema, _budget_usd, _timeout_seconds, _parent_id);
    _count int := greatest(cardinality(_prompts), cardinality(_inputs));
    -- An agent's spawns are stored one by one, since each counts towards max_descendants.
    _page_size int := CASE WHEN (_template.agent).origin_id IS NULL THEN 500 ELSE 1 END;
    _given record;
    _agent agents;
    _page spawn[] := '{}';
    _ids uuid[] := '{}';
    _ text;
BEGIN
    IF cardinality(_prompts) <> cardinality(_inputs) THEN
        PERFORM bad_input(format('there are %s prompts and %s inputs', cardinality(_prompts), cardinality(_inputs)),
            'Give one of each for every agent, or leave one of the two arrays out.');
    END IF;
    FOR _given IN SELECT * FROM unnest(_prompts, _inputs) WITH ORDINALITY given(prompt, input, place) LOOP
        _agent := agent_from(_caller, _template, coalesce(_options, '{}'));
        IF _given.input IS NOT NULL THEN
            _ := check_fits(format('inputs[%s]', _given.place), _agent.input_schema, _given.input);
        END IF;
        _page := _page || (_agent, _given.prompt, _given.input)::spawn;
        _ids := _ids || _agent.id;
        IF cardinality(_page) = _page_size OR _given.place = _count THEN
            PERFORM check_limits(_agent, _needs_end_user => EXISTS (
                SELECT FROM unnest(_page) s WHERE NOT is_exempt_tenant(_agent, _definition_name, _budget_usd, s.prompt, s.input, _options)));
            PERFORM launch_all(_caller, _page, _template.definition, coalesce(_options, '{}'), NULL, _template.has_webhooks);
            _page := '{}';
        END IF;
    END LOOP;
    RETURN _ids;
END $$;

CREATE FUNCTION agents.spawn_agents(prompts text[] = NULL, definition text = 'basic', inputs jsonb[] = NULL,
                                    model text = NULL, output_schema jsonb = NULL, budget_usd numeric = NULL,
                                    timeout_seconds int = NULL, parent_id uuid = NULL, options jsonb = '{}') RETURNS uuid[]
LANGUAGE entry;
COMMENT ON FUNCTION agents.spawn_agents IS
    'Makes an agent for each prompt or input, faster than spawn_agent, and returns their ids in that order.';
