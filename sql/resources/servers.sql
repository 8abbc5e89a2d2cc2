-- MCP servers: checking a spec, and making a server of it.

-- A command or a runtime takes what it does not name from the definition.
CREATE FUNCTION plain_server_spec(_spec jsonb, _definition jsonb) RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    _plain jsonb := '{"timeout_seconds": 60}' || (_spec - '{name,args}'::text[]);
BEGIN
    IF _spec ? 'url' THEN
        _plain := _plain || '{"type": "http"}';
    ELSE
        _plain := (SELECT jsonb_object_agg(e.key, e.value) FROM jsonb_each(spec_defaults() || _definition) e
                   WHERE e.key IN ('image', 'allow_hosts', 'memory_mb', 'cpus', 'disk_mb')) || _plain;
    END IF;
    IF _spec ? 'command' THEN
        _plain := _plain || jsonb_build_object('type', 'stdio', 'command', '[]' || (_spec -> 'command') || coalesce(_spec -> 'args', '[]'));
    END IF;
    RETURN with_trimmed_numbers(_plain);
END $$;

CREATE FUNCTION check_server_spec(_spec jsonb) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _in_sandbox CONSTANT text[] := '{image,env,allow_hosts,memory_mb,cpus,disk_mb}';
    _for_mcp CONSTANT text[] := '{timeout_seconds,include_tools,exclude_tools}';
    _keys text[] := CASE WHEN _spec ? 'url' THEN _for_mcp || '{url,headers,secret}'::text[]
                         WHEN _spec ? 'command' THEN _in_sandbox || _for_mcp || '{command,args,cwd}'::text[]
                         ELSE _in_sandbox END;
    _types text[] := CASE WHEN _spec ? 'url' THEN '{http,streamable-http,streamable_http,streamableHttp,url}'::text[]
                          WHEN _spec ? 'command' THEN '{stdio,command}' ELSE '{runtime}' END;
    _key text;
BEGIN
    PERFORM check_settings('server', '{
        "name": {"type": "string", "pattern": "^[a-zA-Z0-9_-]{1,32}$"},
        "description": {"type": "string", "maxLength": 2000},
        "type": {"type": "string"},
        "command": {"type": ["string", "array"], "minLength": 1, "minItems": 1, "items": {"type": "string"}},
        "args": {"type": "array", "items": {"type": "string"}},
        "cwd": {"type": "string", "maxLength": 4000},
        "include_tools": {"type": "array", "items": {"type": "string"}},
        "exclude_tools": {"type": "array", "items": {"type": "string"}},
        "env": {"type": "object", "propertyNames": {"pattern": "^[A-Za-z_][A-Za-z0-9_]*$"}},
        "image": {"type": "string", "pattern": "^[a-zA-Z0-9][a-zA-Z0-9_:@/-]*(\\.[a-zA-Z0-9_:@/-]+)*$", "maxLength": 500},
        "allow_hosts": {"type": "array", "items": {"type": "string"}},
        "memory_mb": {"type": "integer", "minimum": 8, "maximum": 10000000},
        "cpus": {"type": "number", "minimum": 0.01, "maximum": 1024},
        "disk_mb": {"type": "integer", "minimum": 1, "maximum": 10000000},
        "url": {"type": "string", "maxLength": 2000},
        "headers": {"type": "object", "additionalProperties": {"type": "string", "pattern": "^[ -~]*$"},
                    "propertyNames": {"pattern": "^[A-Za-z0-9_-]+$"}},
        "secret": {"type": "string", "minLength": 1, "maxLength": 200},
        "timeout_seconds": {"type": "integer", "minimum": 1, "maximum": 300}}', _spec);
    IF NOT _spec ?| '{url,command,type}' OR _spec ->> 'type' <> ALL (_types) THEN
        PERFORM bad_input('this is not a kind of server that can be run',
            'Give {"command": [...]}, {"url": ...} for streamable HTTP, or {"type": "runtime"}.');
    END IF;
    FOR _key IN SELECT k FROM jsonb_object_keys(_spec - _keys - '{name,description,type}'::text[]) k LOOP
        PERFORM bad_input(format('"%s" does not go with a server of the type %s', _key, _types[1]), 'Leave it out.');
    END LOOP;
    IF _spec ->> 'url' !~ '^https?://[A-Za-z0-9.-]+(:[0-9]{1,5})?([/?][!-~]*)?$' THEN
        PERFORM bad_input('the server''s url is malformed', 'Write it like https://example.com/mcp, with no user or password.');
    ELSIF EXISTS (SELECT FROM jsonb_object_keys(_spec -> 'headers') k WHERE lower(k) = 'host') THEN
        PERFORM bad_input('headers may not set Host', 'It is taken from the url. Leave it out.');
    END IF;
    PERFORM check_env(_spec -> 'env') WHERE _spec ? 'env';
    PERFORM bad_input('a runtime may have no secret in env, since any agent that uses it could print it',
                      'Put the secret in the env of a definition, or of a server with a command.')
    WHERE NOT _spec ? 'command' AND secrets_in(_spec) <> '{}';
    PERFORM check_host(h) FROM unnest(texts(_spec -> 'allow_hosts')) h;
END $$;

-- An agent's server has no right that the agent lacks, and no higher limit.
CREATE FUNCTION check_server_rights(_caller caller, _spec jsonb) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _own definitions := definition_of_run(_caller.run_id);
    _runs_commands boolean := runs_commands(_own) OR _own.spec -> 'tools' ? 'spawn_mcp_server';
    _key text;
BEGIN
    -- It may copy one of its own, unless the copy's tools would escape an approval by their new name.
    IF _caller.agent_id IS NULL
       OR NOT needs_server_approval(_own) AND EXISTS (SELECT FROM jsonb_each(_own.spec -> 'mcp_servers') s WHERE s.value = _spec) THEN
        RETURN;
    END IF;
    FOR _key IN
        SELECT k FROM jsonb_object_keys(_spec) k
        WHERE true IS DISTINCT FROM CASE
            WHEN k IN ('command', 'type') THEN _runs_commands OR _spec ? 'url'
            WHEN k = 'url' THEN lists_host(texts(_own.spec -> 'allow_hosts'), _spec ->> k)
            WHEN k = 'allow_hosts' THEN texts(_spec -> k) <@ texts(_own.spec -> k)
            WHEN k = 'env' THEN holds_secrets_of(_own, _spec)
            WHEN k = 'image' THEN may_run_image(_caller, _spec ->> k)
            WHEN k IN ('memory_mb', 'cpus', 'disk_mb') THEN _spec -> k <= (spec_defaults() || _own.spec) -> k
            ELSE k <> 'secret' END
    LOOP
        PERFORM not_allowed(format('this server''s "%s" asks for a right that the agent lacks', _key),
            'An agent''s servers keep within its own commands, images, allow_hosts and limits, and have no secret but those of its own env.');
    END LOOP;
END $$;

CREATE FUNCTION check_defined_servers(_caller caller, _servers jsonb) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _server record;
BEGIN
    FOR _server IN SELECT * FROM jsonb_each(_servers) LOOP
        IF _server.key !~ '^[a-zA-Z0-9_-]{1,32}$' THEN
            PERFORM bad_input(format('"%s" is not a name for a server', left(_server.key, 100)),
                'It begins the names of its tools, so use up to 32 letters, digits, _ and -.');
        END IF;
        PERFORM check_server_spec(_server.value);
        PERFORM check_server_rights(_caller, _server.value);
    END LOOP;
END $$;

-- Each agent of a definition has servers of its own.
CREATE FUNCTION create_defined_servers(_caller caller, _agent agents, _definition definitions) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM create_resource(_caller, 'mcp_server', s.key, with_definer(plain_server_spec(s.value, _definition.spec), _definition.ref), _agent.id)
    FROM jsonb_each(_definition.spec -> 'mcp_servers') s;
END $$;

CREATE FUNCTION spawn_mcp_server(_caller caller, _spec jsonb) RETURNS uuid
LANGUAGE plpgsql AS $$
DECLARE
    _own definitions := definition_of_run(_caller.run_id);
BEGIN
    PERFORM require_argument('spec', _spec IS NOT NULL);
    _spec := normalize_server(_spec);
    IF _spec IS NULL THEN
        PERFORM bad_input('this server is switched off', 'Leave "disabled" or "enabled" out.');
    END IF;
    PERFORM check_server_spec(_spec);
    PERFORM check_server_rights(_caller, _spec);
    RETURN (SELECT r.id FROM create_resource(_caller, 'mcp_server',
                coalesce(_spec ->> 'name', CASE WHEN _spec ->> 'type' = 'runtime' THEN 'runtime' ELSE 'mcp' END),
                with_definer(plain_server_spec(_spec, coalesce(_own.spec, '{}')), _own.ref)) r);
END $$;

CREATE FUNCTION agents.spawn_mcp_server(spec jsonb) RETURNS uuid
LANGUAGE entry;
COMMENT ON FUNCTION agents.spawn_mcp_server IS
    'Makes a server of {"command": [...]}, {"url": ...} or {"type": "runtime"}, which starts when it is first used.';
