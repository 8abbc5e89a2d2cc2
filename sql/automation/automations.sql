-- What triggers, schedules and daemons share: a name, a budget, and a place where their errors show.

CREATE FUNCTION owner_as_caller(_automation automations) RETURNS caller
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _role_id oid := owner_role(_automation.owner);
    _role text := pg_get_userbyid(_role_id);
BEGIN
    IF (pg_has_role(_role_id, 'agents_user', 'USAGE') OR pg_has_role(_role_id, 'agents_admin', 'USAGE')) IS NOT TRUE THEN
        PERFORM not_allowed(format('role "%s" is gone, or may no longer use agents', owner_name(_automation.owner)),
            'Grant it agents_user again, or drop what it made. After a restore, run activate_database().');
    END IF;
    RETURN (_role, _automation.owner || inherited_owners(_role), false, false, _automation.user_id, NULL, NULL, NULL,
            _automation.schemas, _automation.user_id IS NULL)::caller;
END $$;

-- The options that go on to each agent.
CREATE FUNCTION spawn_options(_options jsonb) RETURNS jsonb
LANGUAGE sql IMMUTABLE
RETURN (SELECT coalesce(jsonb_object_agg(e.key, e.value), '{}') FROM jsonb_each(_options) e
        WHERE e.key IN ('labels', 'type_config', 'priority', 'resources', 'on_complete', 'batch_api'));

-- An agent for an automation, not yet stored.
CREATE FUNCTION automated_agent(_caller caller, _automation automations, _definition definitions, _batch agents)
RETURNS agents
LANGUAGE plpgsql AS $$
DECLARE
    _options jsonb := spawn_options(_automation.options);
    _agent agents := apply_definition(_caller, place_under(_caller, _batch), _definition, _automation.options ->> 'model',
                                      _automation.options -> 'output_schema', NULL);
BEGIN
    _agent.budget_usd := _definition.spec -> 'budget_usd';
    _agent := CASE WHEN _options = '{}' THEN _agent ELSE apply_options(_caller, _agent, _options) END;
    IF uses_batch_api(_agent.batch_api, _definition.spec) THEN
        PERFORM check_batch_api(_agent, _definition);
    END IF;
    RETURN _agent;
END $$;

-- _keys are the options of this kind alone.
CREATE FUNCTION accept_automation_options(_keys jsonb, _options jsonb) RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM check_settings('options', _keys || '{
        "budget_usd": {"type": "number", "minimum": 0, "maximum": 1e9}, "budget_period": {"enum": ["day", "month", null]},
        "model": {"type": "string"}, "output_schema": {"type": ["object", "boolean", "string"]},
        "batch_api": {"type": "boolean"},
        "labels": {"type": "object"}, "type_config": true, "priority": true, "resources": true, "on_complete": true}', _options);
    RETURN _options || CASE WHEN _options ? 'output_schema'
        THEN jsonb_build_object('output_schema', accept_schema('output_schema', _options -> 'output_schema')) ELSE '{}' END;
END $$;

CREATE FUNCTION automation_budget(_options jsonb) RETURNS numeric
LANGUAGE plpgsql AS $$
DECLARE
    _budget_usd numeric := coalesce((_options -> 'budget_usd')::numeric, 1.00);
BEGIN
    PERFORM check_usd('budget_usd', _budget_usd);
    RETURN _budget_usd;
END $$;

-- Tries the options that each agent will get, so that a mistake shows now.
CREATE FUNCTION trial_agent(_caller caller, _automation automations) RETURNS agents
LANGUAGE plpgsql AS $$
DECLARE
    _agent agents := automated_agent(_caller, _automation, definition_for(_caller, _automation.owner, _automation.definition), NULL);
BEGIN
    PERFORM resource_for(_caller, as_id(r), NULL, 'use') FROM unnest(texts(_automation.options -> 'resources')) r
    WHERE (live_token(as_id(r))).id IS NULL;
    RETURN _agent;
END $$;

-- A daemon is its own agent; the others get an idle batch.
CREATE FUNCTION create_automation(_caller caller, _kind text, _name text, _definition text, _relation regclass,
                                  _keys jsonb, _options jsonb) RETURNS automations
LANGUAGE plpgsql AS $$
DECLARE
    _automation automations := (NULL, _kind, _caller.owners[1], _caller.user_id, _name, _definition, _relation,
                                coalesce(_options, '{}'), _caller.schemas, now(), NULL, NULL, NULL);
    _agent agents;
BEGIN
    IF coalesce(_caller.agent_id, _caller.via_agent_id) IS NOT NULL THEN
        PERFORM not_allowed(format('a %s cannot be made by or for an agent', _kind), 'Its owner makes it, in a session of its own.');
    END IF;
    PERFORM check_name(format('the %s''s name', _kind), _name);
    _automation.options := accept_automation_options(_keys, _automation.options);
    _agent := trial_agent(_caller, _automation);
    IF _kind <> 'daemon' THEN
        _agent := new_batch(_caller, NULL);
    END IF;
    _agent.name := _name;
    _agent.is_daemon := _kind = 'daemon';
    _agent.timeout_seconds := 0;
    _agent.budget_usd := automation_budget(_options);
    _agent.budget_period := CASE WHEN _options ? 'budget_period' THEN _options ->> 'budget_period' ELSE 'day' END;
    -- A trigger's agents get their end user from the writer, so its batch needs none.
    PERFORM check_limits(_agent) WHERE _kind <> 'trigger';
    PERFORM insert_agent(_agent);
    -- Otherwise its first agent would open the account, perhaps for one end user.
    INSERT INTO accounts (id, owner, user_id) VALUES (_agent.id, _agent.owner, _agent.user_id);

    _automation.id := _agent.id;
    INSERT INTO automations SELECT _automation.* ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        PERFORM wrong_state(format('there is a %s "%s" already', _kind, _name),
            format('Change it with alter_%s, or pick another name.', CASE _kind WHEN 'trigger' THEN 'agent_trigger' ELSE _kind::text END));
    END IF;
    INSERT INTO automation_states (id, owner, user_id) VALUES (_agent.id, _agent.owner, _agent.user_id);
    PERFORM pg_notify('agents_automation', '');
    RETURN _automation;
END $$;

-- Merges options into an automation's, and stores it. A null removes one, but a budget_period of null is for a lifetime.
CREATE FUNCTION alter_automation(_caller caller, _automation automations, _keys jsonb, _options jsonb, _definition text)
RETURNS automations
LANGUAGE plpgsql AS $$
DECLARE
    _before jsonb := _automation.options;
    _removed text[] := '{}';
BEGIN
    IF _caller.via_agent_id IS NOT NULL THEN
        PERFORM not_allowed(format('a %s cannot be altered for an agent', _automation.kind), 'Its owner alters it, in a session of its own.');
    END IF;
    _options := coalesce(_options, '{}');
    IF jsonb_typeof(_options) = 'object' THEN
        _removed := ARRAY(SELECT e.key FROM jsonb_each(_options) e WHERE e.value = 'null' AND e.key <> 'budget_period');
        _options := _options - _removed;
    END IF;
    _automation.options := (_before - _removed) || accept_automation_options(_keys, _options);
    _automation.definition := coalesce(_definition, _automation.definition);
    -- Code is read with the search path of whoever named it.
    IF EXISTS (SELECT FROM jsonb_each(_options) e WHERE e.key IN ('when', 'on_complete') AND e.value IS DISTINCT FROM _before -> e.key) THEN
        _automation.schemas := _caller.schemas;
    END IF;
    PERFORM trial_agent(owner_as_caller(_automation), _automation);
    UPDATE agents a
    SET budget_usd = CASE WHEN _options ? 'budget_usd' OR 'budget_usd' = ANY (_removed) THEN automation_budget(_options) ELSE a.budget_usd END,
        budget_period = CASE WHEN _options ? 'budget_period' THEN _options ->> 'budget_period' ELSE a.budget_period END
    WHERE a.id = _automation.id AND (_options ?| '{budget_usd,budget_period}' OR 'budget_usd' = ANY (_removed));
    UPDATE automations m SET definition = _automation.definition, options = _automation.options, schemas = _automation.schemas
    WHERE m.id = _automation.id;
    RETURN _automation;
END $$;

-- By its name, or by the id that its creation returned.
CREATE FUNCTION automation_for(_caller caller, _kind text, _name text) RETURNS automations
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _automation automations;
BEGIN
    PERFORM require_owner(_caller, format('change a %s', _kind));
    SELECT * INTO _automation FROM automations m
    WHERE m.kind = _kind AND may_drop(_caller, m.owner, m.user_id)
      AND (m.id = as_id(_name) OR m.name = _name AND m.user_id IS NOT DISTINCT FROM _caller.user_id
                                  AND (m.owner = ANY (_caller.owners) OR owner_role(m.owner) IS NULL))
    ORDER BY array_position(_caller.owners, m.owner) LIMIT 1;
    IF NOT FOUND THEN
        PERFORM unknown_name(_kind, _name,
            ARRAY(SELECT m.name FROM automations m WHERE m.kind = _kind AND m.name <> _name AND may_drop(_caller, m.owner, m.user_id)),
            'agents.automations lists them. Name an end user''s by its agent_id.');
    END IF;
    RETURN _automation;
END $$;

-- Its state is deleted later, with its agents, since a worker may be writing it.
CREATE FUNCTION drop_automation(_caller caller, _kind text, _name text) RETURNS automations
LANGUAGE plpgsql AS $$
DECLARE
    _automation automations := automation_for(_caller, _kind, _name);
BEGIN
    DELETE FROM automations m WHERE m.id = _automation.id;
    DELETE FROM automation_errors e WHERE e.automation_id = _automation.id;
    RETURN _automation;
END $$;

CREATE FUNCTION note_error(_automation automations, _error text, _quoted_user_id text = NULL) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    -- A repeated error is recorded once an hour.
    IF NOT EXISTS (SELECT FROM (SELECT * FROM automation_errors e WHERE e.automation_id = _automation.id
                                ORDER BY e.created_at DESC LIMIT 1) last
                   WHERE last.error = left(_error, 2000) AND last.created_at > now() - interval '1 hour') THEN
        INSERT INTO automation_errors (automation_id, owner, user_id, error, quoted_user_id)
        VALUES (_automation.id, _automation.owner, _automation.user_id, left(_error, 2000), _quoted_user_id);
    END IF;
END $$;

CREATE FUNCTION agents_worker.note_automation_error(_id uuid, _error text) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    PERFORM note_error(m, _error) FROM automations m WHERE m.id = _id;
    RETURN FOUND;
END $$;

CREATE FUNCTION check_relation(_caller caller, _what text, _relation regclass, _kinds "char"[], _privileges text[]) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _privilege text;
BEGIN
    IF NOT EXISTS (SELECT FROM pg_class c WHERE c.oid = _relation AND c.relkind = ANY (_kinds) AND c.relpersistence <> 't'
                   AND c.relnamespace <> 'agents_private'::regnamespace) THEN
        PERFORM bad_input(format('%s is NULL, temporary or of the wrong kind', _what),
            format('Name a lasting %s.', CASE WHEN 'v' = ANY (_kinds) THEN 'view or table' ELSE 'table' END));
    END IF;
    FOREACH _privilege IN ARRAY _privileges LOOP
        IF NOT has_table_privilege(role_oid(_caller.role), _relation, _privilege) THEN
            PERFORM not_allowed(format('role "%s" lacks %s on %s', _caller.role, _privilege, _relation),
                format('Run: GRANT %s ON %s TO %I;', _privilege, _relation, _caller.role));
        END IF;
    END LOOP;
END $$;

-- What a worker should look at: the schedules and deliveries that are due, and every daemon.
CREATE FUNCTION agents_worker.due_automation(_busy_webhooks uuid[]) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN json_build_object(
        'schedules', ARRAY(SELECT s.id FROM automation_states s WHERE s.next_fire_at <= now() ORDER BY s.next_fire_at LIMIT 1000),
        'again_in', (SELECT extract(epoch FROM min(s.next_fire_at) - now()) FROM automation_states s WHERE s.next_fire_at > now()),
        'daemons', ARRAY(SELECT json_build_object('id', m.id, 'owner', m.owner, 'poll_seconds', coalesce(m.options -> 'poll_seconds', '1'),
                                                  'is_woken', (SELECT s.is_woken FROM automation_states s WHERE s.id = m.id))
                         FROM automations m WHERE m.kind = 'daemon'),
        'webhooks', claim_deliveries(_busy_webhooks));
END $$;

CREATE VIEW agents.automations WITH (security_invoker) AS
SELECT m.id AS agent_id, m.kind, m.name, shown_owner(m.owner, (SELECT changed_names())) AS owner, m.user_id, m.definition,
       m.relation, m.options, s.next_fire_at, coalesce(s.stalls, 0) AS stalls,
       e.error AS last_error, e.created_at AS last_error_at, m.created_at,
       jsonb_hash_extended(m.binding, 0) AS columns_hash
FROM automations m
LEFT JOIN automation_states s ON s.id = m.id
LEFT JOIN LATERAL (
    SELECT format('its %s has been dropped', CASE m.kind WHEN 'trigger' THEN 'table' ELSE 'view' END) AS error, now() AS created_at
    WHERE m.relation IS NOT NULL AND NOT EXISTS (SELECT FROM pg_class c WHERE c.oid = m.relation)
    UNION ALL
    (SELECT CASE WHEN e.quoted_user_id IS NULL OR asks_for_all_users() THEN e.error
                 ELSE 'an end user''s row failed; set agents.all_users to see why' END, e.created_at
     FROM automation_errors e WHERE e.automation_id = m.id ORDER BY e.created_at DESC LIMIT 1)
    LIMIT 1) e ON true;
COMMENT ON VIEW agents.automations IS
    'Triggers, schedules and daemons, each with its latest error. agent_id is its batch, or the daemon itself. '
    'A trigger''s columns_hash changes when it takes up other columns of its table.';
