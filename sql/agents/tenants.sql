-- Batches, and tenants: batches with no end user, under whose budget end users put their own trees.

-- An agent that only holds others, as an automation's and an eval's does. It is not stored yet.
CREATE FUNCTION new_batch(_caller caller, _parent agents) RETURNS agents
LANGUAGE plpgsql AS $$
BEGIN
    RETURN apply_definition(_caller, place_under(_caller, _parent),
                            (SELECT d FROM definitions d WHERE d.ref = lookup_definition('{}', 'basic')), NULL, NULL, 0);
END $$;

-- The batch, if the caller is an end user who may spawn under it. Knowing its id shows the caller nothing else of it.
CREATE FUNCTION tenant_for(_caller caller, _batch_id uuid) RETURNS agents
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF _caller.user_id IS NULL THEN
        RETURN NULL;
    END IF;
    RETURN (SELECT a FROM agents a
            WHERE a.id = _batch_id AND a.user_id IS NULL AND owns(_caller, a.owner, _caller.user_id)
              AND a.spawner_id IS NULL AND a.seal_id IS NULL
              AND (SELECT true FROM tasks t WHERE t.agent_id = a.id LIMIT 1) IS NULL
              AND (SELECT true FROM automations m WHERE m.id = a.root_id) IS NULL);
END $$;

-- Whether require_user_id lets this spawn through as a tenant: a budget with no definition and no task.
CREATE FUNCTION is_exempt_tenant(_agent agents, _definition_name text, _budget_usd numeric, _prompt text, _input jsonb, _options jsonb)
RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN _agent.user_id IS NULL AND _agent.spawner_id IS NULL AND coalesce(_definition_name, 'basic') = 'basic' AND _agent.definition_kind = 'loop'
       AND _budget_usd IS NOT NULL AND _prompt IS NULL AND _input IS NULL AND (_options ? 'attachments') IS NOT TRUE
       AND (limits_of(_agent.owner)).require_user_id;
END $$;

-- Otherwise a tenant would be a way to do work for no end user.
CREATE FUNCTION refuse_work_for_tenant(_agent agents) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF _agent.user_id IS NULL AND (SELECT true FROM tasks t WHERE t.agent_id = _agent.id LIMIT 1) IS NULL
       AND NOT _agent.is_daemon AND (limits_of(_agent.owner)).require_user_id THEN
        PERFORM not_allowed(format('owner "%s" may start work only for an end user, and this agent has none', owner_name(_agent.owner)),
            'Set agents.user_id, and spawn an agent under it with parent_id.');
    END IF;
END $$;

-- Whether end users have trees under an agent that has no end user, as under a tenant or a trigger's batch.
CREATE FUNCTION holds_end_users(_top agents) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _tree uuid[];
BEGIN
    IF _top.user_id IS NOT NULL OR (SELECT true FROM agents a WHERE a.owner = _top.owner AND a.user_id IS NOT NULL LIMIT 1) IS NULL THEN
        RETURN false;
    END IF;
    _tree := subtree(_top.id);
    RETURN (SELECT bool_or(a.user_id IS NOT NULL) FROM agents a WHERE a.id = ANY (_tree));
END $$;
