-- The built-in tools, as a model is told of them. The parameters are also what a call is checked against.

CREATE FUNCTION tool_catalogue() RETURNS TABLE (name text, description text, required text[], properties json)
LANGUAGE sql IMMUTABLE
BEGIN ATOMIC
    WITH spawning(properties) AS (
        SELECT '{"prompt": {"type": "string"}, "input": {"description": "JSON input"},
                 "definition": {"type": "string", "description": "Your own, if left out"},
                 "model": {"type": "string"}, "output_schema": {"type": ["object", "string"]},
                 "budget_usd": {"type": "number"}, "timeout_seconds": {"type": "integer"},
                 "resources": {"type": "array", "items": {"type": "string"},
                               "description": "Volumes and servers to share with it"}}'::json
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
       "schema_type": {"type": "string"}, "content": {}}'),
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
    ('sleep', 'Sleeps at no cost, until the time is up or a new task comes.', '{seconds}',
     '{"seconds": {"type": "number", "minimum": 0, "maximum": 1000000000}}');
END;

CREATE FUNCTION builtin_tools() RETURNS text[]
LANGUAGE sql IMMUTABLE RETURN ARRAY(SELECT t.name FROM tool_catalogue() t);

CREATE FUNCTION tool_names(_spec jsonb) RETURNS text[]
LANGUAGE sql IMMUTABLE RETURN texts(_spec -> 'tools') || ARRAY['submit', 'report_failure'];

CREATE FUNCTION tools_of(_definition definitions) RETURNS json
LANGUAGE plpgsql STABLE SET search_path = agents_private, pg_temp AS $$
DECLARE
    _names text[] := tool_names(_definition.spec);
    _spawnable text;
BEGIN
    IF _names && ARRAY['spawn_subagent', 'run_subagent'] THEN
        SELECT ' Definitions: ' || string_agg(concat_ws(': ', n.name, d.spec ->> 'description'), '; ' ORDER BY n.name)
        INTO _spawnable
        FROM unnest(texts(_definition.spec -> 'can_spawn') || 'basic'::text) n(name)
        JOIN definitions d ON d.ref = lookup_definition(owners_of(_definition.owner), n.name);
    END IF;
    RETURN (
        SELECT json_agg(json_build_object(
            'name', t.name,
            'description', t.description || CASE WHEN t.name LIKE '%subagent' THEN _spawnable ELSE '' END,
            'parameters', json_build_object('type', 'object', 'properties', t.properties, 'required', t.required)))
        FROM tool_catalogue() t WHERE t.name = ANY (_names));
END $$;

-- Returns the arguments without their nulls, which models send for "left out".
CREATE FUNCTION checked_arguments(_tool text, _arguments jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = agents_private, pg_temp AS $$
DECLARE
    _spec record;
    _missing text;
BEGIN
    SELECT * INTO _spec FROM tool_catalogue() t WHERE t.name = _tool;
    IF jsonb_typeof(_arguments) = 'object' THEN
        SELECT coalesce(jsonb_object_agg(a.key, a.value), '{}') INTO _arguments
        FROM jsonb_each(_arguments) a WHERE a.value <> 'null' OR a.key = 'result';
    END IF;
    PERFORM check_settings('arguments', _spec.properties::jsonb, _arguments);
    FOREACH _missing IN ARRAY _spec.required LOOP
        IF NOT _arguments ? _missing THEN
            PERFORM bad_input(format('the argument "%s" is missing', _missing), format('%s needs it.', _tool));
        END IF;
    END LOOP;
    RETURN _arguments;
END $$;
