-- Moving agents on to another definition, or to a newer version of theirs.

CREATE FUNCTION set_definition(_caller caller, _agent_id uuid, _definition_name text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _agent agents;
    _old definitions;
    _new definitions;
    _was agents;
BEGIN
    PERFORM require_owner(_caller, 'change an agent''s definition');
    _was := agent_for(_caller, _agent_id, 'administer_grants');
    PERFORM require_not_terminated(_was);
    IF _was.on_complete ? 'eval' THEN
        PERFORM wrong_state('an eval''s agent keeps the definition that it measures', 'Call run_eval with the other definition.');
    END IF;
    SELECT * INTO _old FROM definitions d WHERE d.ref = _was.definition_ref;
    _new := definition_for(_caller, _was.owner, _definition_name);
    IF is_builtin_loop(_old.kind) <> is_builtin_loop(_new.kind) OR (_old.kind = 'external') <> (_new.kind = 'external') THEN
        PERFORM wrong_state('an agent cannot move between the built-in loop, a program and an external process',
            'Pick a definition of the same kind, or spawn a new agent.');
    END IF;

    -- What the spawn's arguments set is kept, unless either definition sets it.
    _agent := _was;
    _agent.model := CASE WHEN NOT _old.spec ? 'model' THEN _was.model END;
    _agent.on_complete := CASE WHEN NOT _old.spec ? 'on_complete' THEN _was.on_complete END;
    _agent := apply_definition(_caller, _agent, _new, NULL, NULL,
        CASE WHEN NOT (_old.spec || _new.spec) ? 'timeout_seconds' THEN _was.timeout_seconds END);
    IF NOT (_old.spec || _new.spec) ? 'output_schema' THEN
        _agent.output_schema := _was.output_schema;
        _agent.output_schema_type := _was.output_schema_type;
    END IF;
    -- A fork, or an agent's helper from its own definition, was made without that definition's on_complete.
    IF _old.spec ? 'on_complete' AND _was.on_complete IS NULL THEN
        _agent.on_complete := NULL;
    END IF;
    UPDATE agents a
    SET definition_ref = _new.ref, definition_kind = _new.kind, model = _agent.model, input_schema = _agent.input_schema,
        output_schema = _agent.output_schema, output_schema_type = _agent.output_schema_type,
        timeout_seconds = _agent.timeout_seconds, on_complete = _agent.on_complete,
        earlier_outputs = coalesce(a.earlier_outputs, '{}') || jsonb_build_object(a.definition_ref,
            jsonb_build_object('output_schema', a.output_schema, 'output_schema_type', a.output_schema_type))
    WHERE a.id = _agent_id;
    -- Its row in the queue may wait for a model that it no longer uses.
    PERFORM enqueue(_agent) FROM open_tasks t WHERE t.agent_id = _agent_id LIMIT 1;
END $$;

CREATE FUNCTION agents.set_definition(agent_id uuid, definition text) RETURNS void
LANGUAGE entry;
COMMENT ON FUNCTION agents.set_definition IS 'Moves an agent on to another definition, from its next run (owners).';

-- The earlier versions of a name. One that another name still points at may be that name's agents', and is left out.
CREATE FUNCTION earlier_versions(_owner text, _name text) RETURNS bigint[]
LANGUAGE sql STABLE
RETURN ARRAY(SELECT h.ref FROM definition_history h
             WHERE (h.owner, h.name) = (_owner, _name)
               AND (SELECT true FROM definition_names n WHERE (unindexed(n.owner), n.ref) = (h.owner, h.ref) LIMIT 1) IS NULL);

CREATE FUNCTION upgrade_agents(_caller caller, _name text) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    _newest definitions;
    _earlier bigint[];
    _agent record;
    _moved bigint := 0;
    _has_kept boolean := false;
BEGIN
    PERFORM require_owner(_caller, 'change an agent''s definition');
    _newest := definition_for(_caller, _caller.owners[1], _name);
    IF _newest.id = _name THEN
        PERFORM bad_input('a hash has no other versions', 'Pass the definition''s name. definition_versions lists them.');
    END IF;
    _earlier := earlier_versions(_newest.owner, _name);
    -- A trigger keeps track of its own agents' versions, and an eval's agents measure one.
    FOR _agent IN SELECT a.id, a.user_id FROM agents a
                  -- IS TRUE makes it a hashed lookup, where = ANY would go through all versions for each agent.
                  WHERE a.owner = ANY (_caller.owners) AND (a.definition_ref IN (SELECT unnest(_earlier))) IS TRUE AND a.writes_row IS NULL
                    AND a.on_complete -> 'eval' IS NULL
                    AND NOT EXISTS (SELECT FROM stop_requests s WHERE s.agent_id = ANY (a.path) AND s.kind = 'terminate')
                  ORDER BY a.id LOOP
        IF acts_for(_caller, _agent.user_id) THEN
            PERFORM set_definition(_caller, _agent.id, _newest.id);
            _moved := _moved + 1;
        ELSE
            _has_kept := true;
        END IF;
    END LOOP;
    IF _has_kept AND _caller.user_id IS NULL THEN
        RAISE NOTICE 'the agents of end users were not moved' USING HINT = 'First run: SET agents.all_users = on;';
    END IF;
    RETURN _moved;
END $$;

CREATE FUNCTION agents.upgrade_agents(definition text) RETURNS bigint
LANGUAGE entry;
COMMENT ON FUNCTION agents.upgrade_agents IS
    'Moves the agents of a definition''s earlier versions to its newest, as set_definition does, and returns how many (owners).';
