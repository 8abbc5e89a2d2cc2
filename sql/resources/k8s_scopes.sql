-- Kubernetes scopes: tools for one namespace. The worker makes their calls, with a credential that no agent sees.

-- Each tool is also the permission to use it. A pod's name becomes part of a URL.
CREATE FUNCTION scope_tools() RETURNS TABLE (name text, description text, parameters jsonb)
LANGUAGE sql IMMUTABLE
BEGIN ATOMIC
    SELECT t.name, t.description, jsonb_build_object('type', 'object', 'required', t.required, 'properties', (
        SELECT jsonb_object_agg(p.key, p.value) FROM jsonb_each('{
            "pod": {"type": "string", "pattern": "^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$", "maxLength": 253},
            "container": {"type": "string"},
            "tail_lines": {"type": "integer", "minimum": 1, "maximum": 10000, "description": "200, if left out"},
            "previous": {"type": "boolean", "description": "From before its last restart"},
            "label_selector": {"type": "string", "description": "Such as app=web"}}') p
        WHERE p.key = ANY (t.required || t.optional)))
    FROM (VALUES
        ('list_pods', 'Lists the pods', '{}'::text[], '{label_selector}'::text[]),
        ('get_pod', 'Shows the containers and the status of a pod', '{pod}', '{}'),
        ('read_logs', 'Reads the end of the log of a pod', '{pod}', '{container,tail_lines,previous}'),
        ('list_events', 'Lists the events, or those of one pod,', '{}', '{pod}'),
        ('list_deployments', 'Lists the deployments', '{}', '{label_selector}'),
        ('delete_pod', 'Deletes a pod', '{pod}', '{}')) t(name, description, required, optional);
END;

CREATE FUNCTION describe_scope(_scope resources) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT json_agg(json_build_object(
                'name', t.name, 'parameters', t.parameters,
                'description', format('%s in the Kubernetes namespace %s.', t.description, _scope.spec ->> 'namespace')))
            FROM scope_tools() t WHERE _scope.spec -> 'permissions' ? t.name);
END $$;

-- What the worker needs to make a call. _tool is named as the model knows it.
CREATE FUNCTION scope_call(_caller caller, _scope resources, _tool text, _arguments jsonb) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    _name text := split_part(_tool, '__', 2);
BEGIN
    IF NOT _scope.spec -> 'permissions' ? _name THEN
        PERFORM not_allowed(format('this scope lacks the permission "%s"', _name), 'Use one of the tools that it gave you.');
    END IF;
    _arguments := fitted_arguments(_tool, (SELECT t.parameters FROM scope_tools() t WHERE t.name = _name), _arguments);
    PERFORM audit(_caller, 'use_scope', find_target(_scope.id), _detail => concat_ws(' ', _name, _arguments ->> 'pod'));
    RETURN jsonb_build_object('owner', _scope.owner, 'namespace', _scope.spec -> 'namespace', 'tool', _name, 'arguments', _arguments);
END $$;

CREATE FUNCTION create_k8s_scope(_caller caller, _namespace text, _permissions text[]) RETURNS uuid
LANGUAGE plpgsql AS $$
DECLARE
    _known text[] := ARRAY(SELECT t.name FROM scope_tools() t);
    _scope resources;
BEGIN
    IF _caller.agent_id IS NOT NULL AND NOT (definition_of_run(_caller.run_id)).spec @> '{"tools": ["create_k8s_scope"]}' THEN
        PERFORM not_allowed('this agent may not make a scope', 'Pass it one, or add create_k8s_scope to its definition''s tools.');
    ELSIF _namespace IS NULL OR _namespace !~ '^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$' THEN
        PERFORM bad_input('the namespace is missing or malformed', 'It has up to 63 lower-case letters, digits and hyphens.');
    ELSIF coalesce(cardinality(_permissions), 0) = 0 THEN
        PERFORM bad_input('permissions is empty', 'Name at least one of: ' || array_to_string(_known, ', ') || '.');
    END IF;
    PERFORM unknown_name('permission', p, _known) FROM unnest(_permissions) p WHERE (p = ANY (_known)) IS NOT TRUE;
    _permissions := ARRAY(SELECT k FROM unnest(_known) k WHERE k = ANY (_permissions));
    _scope := create_resource(_caller, 'k8s_scope', 'k8s', jsonb_build_object('namespace', _namespace, 'permissions', _permissions));
    -- With no worker alive there are no bounds to go by. Each call is checked again.
    IF NOT (SELECT bool_or(w.k8s_scopes @> jsonb_build_object(_scope.owner,
                       jsonb_build_object('namespaces', ARRAY[_namespace], 'permissions', _permissions)))
            FROM live_workers w) THEN
        PERFORM not_allowed(format('no worker lets "%s" have these permissions in the namespace %s', _scope.owner, _namespace),
            format('The operator lists them under [k8s_scopes.%s] in the worker''s config file.', _scope.owner));
    END IF;
    RETURN _scope.id;
END $$;

CREATE FUNCTION agents.create_k8s_scope(namespace text, permissions text[]) RETURNS uuid
LANGUAGE entry;
COMMENT ON FUNCTION agents.create_k8s_scope IS
    'Makes a resource that gives an agent tools, such as list_pods and read_logs, for one Kubernetes namespace.';
