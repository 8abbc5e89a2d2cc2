-- Definitions: immutable specs, addressed by the hash of their content.

CREATE FUNCTION spec_defaults() RETURNS jsonb
LANGUAGE sql IMMUTABLE
RETURN '{"timeout_seconds": 300, "max_steps": 100, "memory_mb": 1024, "cpus": 1, "disk_mb": 1024,
         "image": "pg-agents/agent"}'::jsonb;

-- Whether a spec runs a program or an external process, and not the built-in loop.
CREATE FUNCTION is_program(_spec jsonb) RETURNS boolean
LANGUAGE sql IMMUTABLE RETURN _spec ? 'command' OR _spec @> '{"loop": "image"}' OR _spec @> '{"sandbox": "external"}';

-- One step of the built-in loop may think for 32,000 tokens, which takes a slow model 18 minutes.
CREATE FUNCTION defaults_for(_spec jsonb) RETURNS jsonb
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN is_program(_spec) OR _spec ? 'tool' THEN spec_defaults() ELSE spec_defaults() || '{"timeout_seconds": 3600}' END;

CREATE FUNCTION hash_of(_spec jsonb) RETURNS text
LANGUAGE sql STABLE RETURN encode(sha256(convert_to(_spec::text, 'UTF8')), 'hex');

CREATE FUNCTION refuse_stream_of_program() RETURNS void
LANGUAGE sql STABLE
RETURN bad_input('stream is for the built-in loop, and this agent runs a custom program',
                 'Leave it out. What a program prints is in agent_runs while it runs.');

CREATE FUNCTION check_spec(_caller caller, _owner text, _spec jsonb) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _name text;
BEGIN
    PERFORM check_settings('spec', '{
        "type": {"type": "string", "minLength": 1, "maxLength": 200},
        "description": {"type": "string"},
        "instructions": {"type": "string"},
        "model": {"type": "string"},
        "extra_models": {"type": "array", "items": {"type": "string"}},
        "fallback_models": {"type": "array", "items": {"type": "string"}, "maxItems": 16},
        "model_params": {"type": "object"},
        "input_schema": {"type": ["object", "boolean", "string"]},
        "output_schema": {"type": ["object", "boolean", "string"]},
        "tools": {"type": "array", "items": {"type": "string"}},
        "image": {"type": "string", "pattern": "^[a-zA-Z0-9][a-zA-Z0-9_:@/-]*(\\.[a-zA-Z0-9_:@/-]+)*$", "maxLength": 500},
        "command": {"type": "array", "minItems": 1, "items": {"type": "string"}},
        "env": {"type": "object", "propertyNames": {"pattern": "^[A-Za-z_][A-Za-z0-9_]*$"}},
        "agents_md": {"type": "boolean"},
        "loop": {"enum": ["builtin", "image"]},
        "sandbox": {"enum": ["auto", "isolated", "external"]},
        "db_roles": {"type": "array", "items": {"type": "string", "minLength": 1}},
        "can_spawn": {"type": "array", "items": {"type": "string"}},
        "mcp_servers": {"type": "object", "maxProperties": 32},
        "allow_hosts": {"type": "array", "items": {"type": "string"}},
        "push_images": {"type": "boolean"},
        "budget_usd": {"type": "number", "minimum": 0, "maximum": 1e9},
        "timeout_seconds": {"type": "integer", "minimum": 0, "maximum": 2147483647},
        "max_steps": {"type": "integer", "minimum": 1, "maximum": 1000000},
        "max_attempts": {"type": "integer", "minimum": 1, "maximum": 1000},
        "provider_wait_seconds": {"type": "integer", "minimum": 0, "maximum": 1000000000},
        "memory_mb": {"type": "integer", "minimum": 8, "maximum": 10000000},
        "cpus": {"type": "number", "minimum": 0.01, "maximum": 1024},
        "disk_mb": {"type": "integer", "minimum": 1, "maximum": 10000000},
        "wake_on_reply": {"type": "boolean"},
        "stream": {"type": "boolean"},
        "batch_api": {"type": "boolean"},
        "require_approval": {"type": "array", "items": {"type": "string"}},
        "end_user_approves": {"type": "boolean"},
        "approval_timeout_seconds": {"type": "integer", "minimum": 1, "maximum": 1000000000},
        "question_timeout_seconds": {"type": "integer", "minimum": 1, "maximum": 1000000000},
        "completion_check": {"type": "string"},
        "on_complete": {"type": "string"}}', _spec);

    PERFORM check_env(_spec -> 'env') WHERE _spec ? 'env';
    PERFORM check_host(h) FROM unnest(texts(_spec -> 'allow_hosts')) h;
    PERFORM check_defined_servers(_caller, _spec -> 'mcp_servers') WHERE _spec ? 'mcp_servers';
    PERFORM check_model(m) FROM unnest(texts(_spec -> 'extra_models') || texts(_spec -> 'fallback_models') || (_spec ->> 'model')) m;
    PERFORM bad_input(format('"%s" is an embedding model, which neither has a fallback nor is one', m),
                      'The vectors of two models can''t be compared. Leave fallback_models out.')
    FROM unnest(texts(_spec -> 'fallback_models') || (_spec ->> 'model')) m WHERE _spec -> 'fallback_models' <> '[]' AND is_embedding_model(m);
    PERFORM resolve_schema(_caller.owners, k, _spec -> k) FROM unnest(ARRAY['input_schema', 'output_schema']) k;
    PERFORM check_tool_name(_owner, t) FROM unnest(texts(_spec -> 'tools')) t;
    -- A server's tools are not known until it has started.
    PERFORM unknown_name('require_approval tool', t, tool_names(_spec), 'It must be one of the definition''s tools.')
    FROM unnest(texts(_spec -> 'require_approval')) t
    WHERE t <> ALL (tool_names(_spec)) AND strpos(t, '__') = 0 AND _caller.agent_id IS NULL;
    FOR _name IN SELECT k FROM jsonb_object_keys(_spec -> 'env') k
                 WHERE k ~ '^(AGENT_(RUN_)?ID|MODEL|PG(HOST|PORT|USER|PASSWORD|DATABASE)|PG_AGENTS_.*|(OPENAI|ANTHROPIC)_(BASE_URL|API_KEY))$'
    LOOP
        PERFORM bad_input(format('env may not set %s', _name), 'The worker sets it for each run. Leave it out.');
    END LOOP;
    FOR _name IN SELECT k FROM jsonb_object_keys(_spec -> 'model_params') k
                 WHERE k IN ('model', 'input', 'messages', 'instructions', 'system', 'tools', 'stream') LOOP
        PERFORM bad_input(format('model_params may not set %s', _name), 'The built-in loop sets it. Leave it out.');
    END LOOP;
    IF is_program(_spec) THEN
        PERFORM bad_input('fallback_models is for the built-in loop, and a custom program chooses its own model',
            'List the models in extra_models, and have the program call them.')
        WHERE _spec -> 'fallback_models' <> '[]';
        PERFORM refuse_stream_of_program() WHERE _spec @> '{"stream": true}';
        PERFORM bad_input('agents_md is for the built-in loop, and this agent runs a custom program', 'Leave it out.')
        WHERE _spec @> '{"agents_md": true}';
    END IF;
    IF _spec -> 'tools' ? 'view_media' AND NOT _spec -> 'tools' ? 'exec'
       AND with_needed_sandbox(_owner, _spec) ->> 'sandbox' IS DISTINCT FROM 'isolated' THEN
        PERFORM bad_input('the tool "view_media" needs a sandbox', 'Add the tool exec, or "sandbox": "isolated".');
    END IF;
    IF _spec ->> 'loop' = 'image' AND NOT _spec ? 'image' OR _spec ->> 'loop' = 'builtin' AND _spec ? 'command' THEN
        PERFORM bad_input(format('"loop": "%s" contradicts the rest of the spec', _spec ->> 'loop'),
            '"image" needs an image, and "builtin" takes no command.');
    END IF;
END $$;

-- A built-in loop that works on files gets a sandbox, even if it runs no commands.
CREATE FUNCTION with_needed_sandbox(_owner text, _spec jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF is_program(_spec) OR _spec ->> 'sandbox' <> 'auto' OR _spec -> 'tools' ? 'exec'
       OR NOT _spec @> '{"agents_md": true}' AND file_tools_among(_owner, texts(_spec -> 'tools')) = '{}' THEN
        RETURN _spec;
    END IF;
    RETURN _spec || '{"sandbox": "isolated"}';
END $$;

-- Keeps a spec that an agent writes within that agent's own rights and limits.
CREATE FUNCTION narrow_spec(_caller caller, _own definitions, _spec jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _ceilings jsonb := defaults_for(_own.spec) || '{"max_attempts": 3}' || _own.spec;
    _key text;
BEGIN
    FOR _key IN
        SELECT k FROM jsonb_object_keys(_spec) k
        WHERE true IS DISTINCT FROM CASE
            -- An approved function runs as the owner, so require_approval is a right too.
            WHEN k IN ('db_roles', 'can_spawn', 'extra_models', 'allow_hosts', 'require_approval')
                THEN texts(_spec -> k) <@ texts(_own.spec -> k)
            WHEN k = 'fallback_models' THEN texts(_spec -> k) <@ (texts(_own.spec -> k) || texts(_own.spec -> 'extra_models')
                                                                  || (SELECT r.model FROM runs r WHERE r.id = _caller.run_id))
            WHEN k = 'tools' THEN texts(_spec -> k) <@ tools_of_caller(_caller) AND NOT EXISTS (
                SELECT FROM unnest(texts(_spec -> k)) t WHERE _own.owner = '' AND (user_tool(_caller.owners[1], t)).name IS NOT NULL)
            WHEN k IN ('command', 'loop') THEN runs_commands(_own) OR _spec ->> k = 'builtin'
            WHEN k = 'env' THEN holds_secrets_of(_own, _spec)
            -- A copy of its own server may keep its secrets. On another image, the same command would be another program.
            WHEN k = 'mcp_servers' THEN (spec_defaults() || _spec) -> 'image' = _ceilings -> 'image' OR NOT EXISTS (
                SELECT FROM jsonb_each(_spec -> k) s WHERE NOT s.value ? 'image' AND NOT holds_secrets_of(_own, s.value))
            WHEN k = 'image' THEN may_run_image(_caller, _spec ->> k)
            WHEN k IN ('push_images', 'end_user_approves') THEN _spec -> k IN ('false', _own.spec -> k)
            WHEN k = 'sandbox' THEN _spec ->> k <> 'external' OR _own.kind = 'external'
            ELSE k NOT IN ('completion_check', 'on_complete') END
    LOOP
        PERFORM not_allowed(format('this spec''s "%s" asks for a right that its author lacks', _key),
            'An agent can pass on only rights that it has. Leave the key out, or narrow it.');
    END LOOP;
    FOREACH _key IN ARRAY ARRAY['timeout_seconds', 'max_steps', 'max_attempts', 'memory_mb', 'cpus', 'disk_mb'] LOOP
        -- A time-out of 0 means no limit.
        IF _ceilings -> _key <> '0' AND ((defaults_for(_spec) || _spec) -> _key > _ceilings -> _key OR _spec -> _key = '0')
        THEN
            _spec := _spec || jsonb_build_object(_key, _ceilings -> _key);
        END IF;
    END LOOP;
    IF _own.spec ? 'require_approval' THEN
        _spec := _spec || jsonb_build_object('require_approval', _own.spec -> 'require_approval');
    END IF;
    RETURN _spec;
END $$;

CREATE FUNCTION definition_of_run(_run_id uuid) RETURNS definitions
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT d FROM runs r JOIN definitions d ON d.ref = r.definition_ref WHERE r.id = _run_id);
END $$;

-- Looks a name or a hash up among _owners' definitions, then among the built-ins.
CREATE FUNCTION lookup_definition(_owners text[], _name text) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _path text[] := _owners || ''::text;
    _ref bigint;
BEGIN
    SELECT n.ref INTO _ref FROM definition_names n WHERE n.owner = ANY (_path) AND n.name = _name
    ORDER BY array_position(_path, n.owner) LIMIT 1;
    IF NOT FOUND THEN
        SELECT d.ref INTO _ref FROM definitions d WHERE d.owner = ANY (_path) AND d.id = _name
        ORDER BY array_position(_path, d.owner), d.author_agent_id NULLS FIRST LIMIT 1;
    END IF;
    RETURN _ref;
END $$;

CREATE FUNCTION spawnable_definitions(_run_id uuid) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT s.ref FROM runs r JOIN definitions own ON own.ref = r.definition_ref
        CROSS JOIN LATERAL (
            SELECT own.ref
            UNION
            SELECT lookup_definition('{}', 'basic')
            UNION
            SELECT lookup_definition(owners_of(coalesce(nullif(own.owner, ''), r.owner)), n)
            FROM unnest(texts(own.spec -> 'can_spawn')) n
            UNION
            SELECT d.ref FROM definitions d
            WHERE d.author_agent_id = ANY (r.agent_id || ARRAY(SELECT f.source_id FROM forks f WHERE f.agent_id = r.agent_id))
        ) s(ref)
        WHERE r.id = _run_id AND s.ref IS NOT NULL);
END $$;

CREATE FUNCTION definition_for(_caller caller, _owner text, _name text) RETURNS definitions
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _owners text[] := _owner || _caller.owners;
    _allowed bigint[];
    _ref bigint;
BEGIN
    IF _caller.agent_id IS NULL THEN
        _ref := lookup_definition(_owners, _name);
        IF _ref IS NULL THEN
            PERFORM unknown_name('definition', _name,
                ARRAY(SELECT n.name FROM definition_names n WHERE n.owner = ANY (_owners || ''::text)),
                'agents.agent_definitions lists them, and define_agent adds one.');
        END IF;
    ELSE
        _allowed := spawnable_definitions(_caller.run_id);
        SELECT d.ref INTO _ref FROM definitions d
        WHERE d.ref = ANY (_allowed)
          AND (d.id = _name OR EXISTS (SELECT FROM definition_names n WHERE (n.owner, n.name, n.ref) = (d.owner, _name, d.ref)))
        ORDER BY d.ref DESC LIMIT 1;
        IF _ref IS NULL THEN
            PERFORM not_allowed(format('this agent may not spawn a definition "%s"', left(_name, 100)),
                format('It may spawn: %s. An owner allows others with can_spawn.',
                    (SELECT string_agg(coalesce(n.name, d.id), ', ' ORDER BY n.name) FROM definitions d
                     LEFT JOIN definition_names n ON (n.owner, n.ref) = (d.owner, d.ref) WHERE d.ref = ANY (_allowed))));
        END IF;
    END IF;
    RETURN (SELECT d FROM definitions d WHERE d.ref = _ref);
END $$;

CREATE FUNCTION store_definition(_owner text, _author_id uuid, _spec jsonb, _schemas text[]) RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO definitions (id, owner, author_agent_id, spec, schemas)
    VALUES (hash_of(_spec), _owner, _author_id, _spec, _schemas) ON CONFLICT DO NOTHING;
    RETURN hash_of(_spec);
END $$;

-- Converts servers and schemas from other tools' formats. _stored is the spec that this one replaces.
CREATE FUNCTION normalize_spec(_spec jsonb, _stored jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF jsonb_typeof(_spec) IS DISTINCT FROM 'object' THEN
        RETURN _spec;
    END IF;
    RETURN normalize_servers(_spec) || (
        SELECT coalesce(jsonb_object_agg(k, accept_schema(k, _spec -> k, _stored -> k)), '{}')
        FROM unnest(ARRAY['input_schema', 'output_schema']) k WHERE _spec ? k);
END $$;

CREATE FUNCTION define_agent(_caller caller, _name text, _spec jsonb) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    _own definitions := definition_of_run(_caller.run_id);
    -- A definition that an agent writes has the same owner as the agent's own.
    _owner text := coalesce(nullif(_own.owner, ''), _caller.owners[1]);
    _child text;
BEGIN
    _spec := normalize_spec(_spec, (SELECT d.spec FROM definition_names n JOIN definitions d ON d.ref = n.ref
                                    WHERE (n.owner, n.name) = (_owner, _name) AND _caller.agent_id IS NULL));
    PERFORM check_spec(_caller, _owner, _spec);
    _spec := with_trimmed_numbers(with_needed_sandbox(_owner, _spec));

    IF _caller.agent_id IS NOT NULL THEN
        _spec := narrow_spec(_caller, _own, _spec);
    ELSE
        PERFORM require_no_end_user(_caller, 'define an agent');
        IF _spec @> '{"tools": ["sql"]}' AND NOT (is_extension() OR allows_agent_sql()) THEN
            RAISE WARNING 'these agents will not get the tool "sql", since this database has no session guard'
                USING HINT = 'Use function tools. Or an admin can allow it with: pg-agents init --allow-agent-sql';
        END IF;
        PERFORM check_name('the definition''s name', _name), check_db_roles(_owner, texts(_spec -> 'db_roles'));
        FOREACH _child IN ARRAY array_remove(texts(_spec -> 'can_spawn'), _name) LOOP
            PERFORM definition_for(_caller, _owner, _child);
        END LOOP;
        SELECT _spec || coalesce(jsonb_object_agg(c.key, resolve_callback(_caller, c.key, _spec ->> c.key, c.arguments)), '{}')
        INTO _spec
        FROM (VALUES ('completion_check', 'uuid, jsonb'), ('on_complete', 'agents.agent_result')) c(key, arguments)
        WHERE _spec ? c.key;
    END IF;

    PERFORM check_approvals(_owner, _spec);
    PERFORM store_definition(_owner, _caller.agent_id, _spec, _caller.schemas);
    IF _caller.agent_id IS NULL THEN
        INSERT INTO definition_history (owner, name, ref)
        SELECT n.owner, n.name, n.ref FROM definition_names n JOIN definitions d ON d.ref = n.ref
        WHERE (n.owner, n.name) = (_owner, _name) AND d.id <> hash_of(_spec)
        ON CONFLICT (owner, ref, name) DO UPDATE SET replaced_at = excluded.replaced_at;
        INSERT INTO definition_names
        SELECT _owner, _name, d.ref FROM definitions d
        WHERE d.owner = _owner AND d.id = hash_of(_spec) AND d.author_agent_id IS NULL
        ON CONFLICT (owner, name) DO UPDATE SET ref = excluded.ref;
    END IF;
    RETURN hash_of(_spec);
END $$;

CREATE FUNCTION agents.define_agent(name text, spec jsonb) RETURNS text
LANGUAGE entry;
COMMENT ON FUNCTION agents.define_agent IS
    'Stores a definition, points the name at it, and returns its hash. An agent''s definition has only the hash.';
