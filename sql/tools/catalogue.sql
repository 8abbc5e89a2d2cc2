-- The built-in tools, as a model is told of them. The parameters are also what a call is checked against.

CREATE FUNCTION tool_catalogue() RETURNS TABLE (name text, description text, required text[], properties json)
LANGUAGE sql IMMUTABLE
BEGIN ATOMIC
    WITH spawning(properties) AS (
        SELECT '{"prompt": {"type": "string"}, "input": {"description": "JSON input"},
                 "definition": {"type": "string", "description": "Your own, if left out"},
                 "model": {"type": "string"}, "output_schema": {"type": ["object", "string"]},
                 "budget_usd": {"type": "number"}, "timeout_seconds": {"type": "integer"},
                 "attachments": {"type": "array", "items": {"type": "string"}, "description": "Ids of attachments to show it"},
                 "resources": {"type": "array", "items": {"type": "string"},
                               "description": "Volumes, servers and scopes to share with it"}}'::json
    ), granting(properties) AS (
        SELECT '{"target": {"type": "string"}, "grantee": {"type": "string"},
                 "capability": {"enum": ["read_transcript", "send_messages", "administer_grants", "use", "write"]}}'::json)
    VALUES
    ('submit', 'Gives your result for the oldest open task.', '{result}'::text[], '{"result": {}}'::json),
    ('report_failure', 'Says that the oldest open task cannot be done, and why.', '{message}',
     '{"message": {"type": "string"}}'),
    ('exec', 'Runs a program, with no shell and no network. Files in /workspace are kept.', '{command}',
     '{"command": {"type": "array", "items": {"type": "string"}, "description": "Such as [\"sh\", \"-c\", \"ls\"]"},
       "timeout_ms": {"type": "integer", "maximum": 300000}, "cwd": {"type": "string"}}'),
    ('read_file', 'Shows a text file, with a number and a tab before each line. Paths start from /workspace.', '{path}',
     '{"path": {"type": "string"}, "offset": {"type": "integer", "description": "The first line, from 1"},
       "limit": {"type": "integer", "description": "How many lines"}}'),
    ('edit_file', 'Replaces old_string in a file. It must match exactly, without line numbers, and only once unless replace_all is set.',
     '{path,old_string,new_string}',
     '{"path": {"type": "string"}, "old_string": {"type": "string"}, "new_string": {"type": "string"}, "replace_all": {"type": "boolean"}}'),
    ('write_file', 'Makes a text file and its folders, or replaces all of one.', '{path,content}',
     '{"path": {"type": "string"}, "content": {"type": "string"}}'),
    ('view_media', 'Shows you a file of your sandbox: a PNG, JPEG, GIF or WebP image, or a PDF.', '{path}',
     '{"path": {"type": "string"}}'),
    ('sql', 'Runs one PostgreSQL statement as your own role, commits it, and returns its rows as JSON.', '{query}',
     '{"query": {"type": "string"}}'),
    ('spawn_subagent', 'Starts a child agent on your budget, and returns its agent_id and a token. Whoever is '
     'given the token can read and message the child. Any tool takes a token in place of an id.', '{}',
     (TABLE spawning)),
    ('run_subagent', 'Starts a child agent and waits for its result. Several calls in one turn run in parallel.', '{}',
     (TABLE spawning)),
    ('await_completion', 'Waits for an agent, and returns its result.', '{agent}',
     '{"agent": {"type": "string"}, "timeout_seconds": {"type": "integer"}}'),
    ('await_many', 'Waits for several agents, and returns their results in order.', '{agents}',
     '{"agents": {"type": "array", "items": {"type": "string"}}, "timeout_seconds": {"type": "integer"}}'),
    ('get_status', 'Returns an agent''s status and latest result, without waiting.', '{agent}',
     '{"agent": {"type": "string"}}'),
    ('read_transcript', 'Returns an agent''s conversation.', '{agent}',
     '{"agent": {"type": "string"}, "since_index": {"type": "integer"}}'),
    ('send_message', 'Gives an agent a task: text, a stored message_id, or schema_type with content.', '{agent}',
     '{"agent": {"type": "string"}, "text": {"type": "string"}, "message_id": {"type": "string"},
       "schema_type": {"type": "string"}, "content": {},
       "attachments": {"type": "array", "items": {"type": "string"}, "description": "Ids, to go with text"}}'),
    ('upsert_message', 'Stores a message that fits a registered schema, and returns its id.', '{schema_type,content}',
     '{"schema_type": {"type": "string"}, "content": {}, "in_reply_to": {"type": "string"}, "id": {"type": "string"}}'),
    ('grant_access', 'Gives the agent grantee a capability on target, an agent or a resource.', '{target,grantee,capability}',
     (TABLE granting)),
    ('revoke_access', 'Takes a capability away, with all that was passed on from it.', '{target,grantee,capability}',
     (TABLE granting)),
    ('revoke_token', 'Ends a token, for all who have it.', '{token}', '{"token": {"type": "string"}}'),
    ('cancel_agent', 'Stops an agent and its descendants.', '{}',
     '{"agent": {"type": "string"}, "agent_id": {"type": "string", "description": "The same as agent"}}'),
    ('define_agent', 'Stores a definition with no right that you lack, and returns the hash to spawn it by.', '{spec}',
     '{"name": {"type": "string"}, "spec": {"type": "object",
       "description": "Such as instructions, tools, model, output_schema, max_steps"}}'),
    ('fork_and_continue', 'Makes one copy of you for each continuation, with this conversation and your files. '
     'Returns their agent_ids and tokens at once.', '{continuations}',
     '{"continuations": {"type": "array", "items": {"type": "string"}}, "timeout_seconds": {"type": "integer"}}'),
    ('create_shared_volume', 'Makes files that you can share: they appear under path for each agent that is given the '
     'volume, by its id in resources or by its token.', '{path,content}',
     '{"path": {"type": "string"}, "mode": {"enum": ["ro", "rw"]},
       "content": {"type": "object", "additionalProperties": {"type": "string"}, "description": "File names and their text"}}'),
    ('spawn_mcp_server', 'Starts an MCP server, whose tools you get from your next step. Share it as you would a volume.', '{spec}',
     '{"spec": {"type": "object",
                "description": "{\"command\": [...]}, {\"url\": ...} or {\"type\": \"runtime\"}, a container to share"}}'),
    ('attach_mcp_server', 'Gives you the tools of a server or a scope that you may use, from your next step.', '{server}',
     '{"server": {"type": "string"}}'),
    ('create_k8s_scope', 'Gives you tools for one Kubernetes namespace, from your next step. Share it as you would a volume.',
     '{namespace,permissions}',
     '{"namespace": {"type": "string"},
       "permissions": {"type": "array", "items": {"type": "string"}, "description": "Such as list_pods and read_logs"}}'),
    ('ask_user', 'Pauses your work until the user gives you a missing fact that only they know. '
     'Answer the user''s own questions yourself, in plain text.', '{question}',
     '{"question": {"type": "string"}, "timeout_seconds": {"type": "number", "minimum": 1, "maximum": 1000000000,
                                                           "description": "Leave out, unless you were given a deadline"}}'),
    ('withdraw_approval', 'Takes back a pending call of yours that the user no longer wants, so that it never runs.', '{approval_id}',
     '{"approval_id": {"type": "string"}}'),
    ('sleep', 'Sleeps at no cost, until the time is up or a new task comes.', '{seconds}',
     '{"seconds": {"type": "number", "minimum": 0, "maximum": 1000000000}}');
END;

CREATE FUNCTION builtin_tools() RETURNS text[]
LANGUAGE sql IMMUTABLE RETURN ARRAY(SELECT t.name FROM tool_catalogue() t);

CREATE FUNCTION tool_names(_spec jsonb) RETURNS text[]
LANGUAGE sql IMMUTABLE RETURN texts(_spec -> 'tools') || ARRAY['submit', 'report_failure'];

-- Those of these names that mean a built-in file tool. An owner's tool of the same name takes its place.
CREATE FUNCTION file_tools_among(_owner text, _names text[]) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT t FROM unnest('{read_file,edit_file,write_file}'::text[]) t
                 WHERE t = ANY (_names) AND (user_tool(_owner, t)).name IS NULL);
END $$;

CREATE FUNCTION waiting_tools() RETURNS text[]
LANGUAGE sql IMMUTABLE RETURN ARRAY['run_subagent', 'await_completion', 'await_many', 'sleep'];

-- Describes these tools for a model: the built-ins in their order, then the owner's.
CREATE FUNCTION describe_tools(_owner text, _names text[], _can_spawn text[]) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _own tools[] := ARRAY(SELECT t FROM (SELECT DISTINCT unnest(_names)) n(name), user_tool(_owner, n.name) t
                          WHERE t.name IS NOT NULL ORDER BY t.name);
    _spawnable text;
BEGIN
    IF _names && ARRAY['spawn_subagent', 'run_subagent'] THEN
        SELECT ' Definitions: ' || string_agg(concat_ws(': ', n.name, d.spec ->> 'description'), '; ' ORDER BY n.name)
        INTO _spawnable
        FROM unnest(_can_spawn || 'basic'::text) n(name) JOIN definitions d ON d.ref = lookup_definition(owners_of(_owner), n.name);
    END IF;
    RETURN to_json(ARRAY(
        SELECT json_build_object(
            'name', t.name,
            'description', t.description || CASE WHEN t.name IN ('spawn_subagent', 'run_subagent') THEN _spawnable ELSE '' END,
            'parameters', json_build_object('type', 'object', 'properties', t.properties, 'required', t.required))
        FROM tool_catalogue() t WHERE t.name = ANY (_names) AND t.name NOT IN (SELECT o.name FROM unnest(_own) o)
        UNION ALL
        SELECT json_build_object('name', o.name, 'description', o.spec -> 'description', 'parameters', o.spec -> 'parameters')
        FROM unnest(_own) o));
END $$;

-- An agent's servers, each with its tools' prefix. A revoked one keeps its tools, so the model learns why they fail.
CREATE FUNCTION attached_servers(_agent_id uuid) RETURNS TABLE (id uuid, agent_id uuid, prefix text)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT r.id, t.agent_id, t.prefix FROM attachments t JOIN live_resources r ON r.id = t.resource_id
    WHERE t.agent_id = _agent_id ORDER BY r.tick;
END $$;

CREATE FUNCTION checked_arguments(_owner text, _tool text, _arguments jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _schema jsonb := coalesce((user_tool(_owner, _tool)).spec -> 'parameters', (
        SELECT jsonb_build_object('properties', t.properties, 'required', t.required) FROM tool_catalogue() t WHERE t.name = _tool));
BEGIN
    IF _schema IS NULL THEN
        PERFORM wrong_state(format('the tool "%s" has been dropped', _tool), 'Go on without it.');
    END IF;
    RETURN fitted_arguments(_tool, _schema, _arguments);
END $$;

-- Returns the arguments without their nulls, which models send for "left out".
CREATE FUNCTION fitted_arguments(_tool text, _schema jsonb, _arguments jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _name text;
BEGIN
    IF jsonb_typeof(_arguments) IS DISTINCT FROM 'object' THEN
        PERFORM bad_input('arguments is not a JSON object', 'Pass an object, such as ''{}''.');
    END IF;
    SELECT coalesce(jsonb_object_agg(a.key, a.value), '{}') INTO _arguments
    FROM jsonb_each(_arguments) a WHERE a.value <> 'null' OR _tool = 'submit';
    FOR _name IN SELECT k FROM jsonb_object_keys(_arguments) k
                 WHERE NOT _schema -> 'properties' ? k AND coalesce(_schema -> 'additionalProperties', 'false') = 'false' LOOP
        PERFORM unknown_name('arguments key', _name, ARRAY(SELECT jsonb_object_keys(_schema -> 'properties')));
    END LOOP;
    FOR _name IN SELECT k FROM unnest(texts(_schema -> 'required')) k WHERE NOT _arguments ? k LOOP
        PERFORM bad_input(format('the argument "%s" is missing', _name), format('%s needs it.', _tool));
    END LOOP;
    PERFORM check_fits('arguments', _schema, _arguments);
    RETURN _arguments;
END $$;
