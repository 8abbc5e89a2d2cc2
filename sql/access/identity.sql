-- Who is calling. Rights follow current_user; the agent of a session follows session_user.

CREATE TYPE caller AS (
    role text,
    -- The keys of the owners whose trees it shares, its own first. For an agent, its owner's.
    owners text[],
    is_admin boolean,
    -- It has the rights of our tables' owner: a superuser, or a member of agents_owner.
    is_superuser boolean,
    user_id text,
    -- Set when the rights are an agent's own.
    agent_id uuid,
    run_id uuid,
    -- Set when an owner's function runs for an agent: SECURITY DEFINER, or a callback.
    via_agent_id uuid,
    schemas text[],
    -- agents.all_users is on, and no end user is set.
    all_users boolean
);

CREATE FUNCTION role_name(_run_id uuid) RETURNS text
LANGUAGE sql IMMUTABLE RETURN 'agent_' || replace(_run_id::text, '-', '');

CREATE FUNCTION run_of_role(_role text) RETURNS uuid
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN length(_role) = 38 AND _role ~ '^agent_[0-9a-f]+$' THEN substr(_role, 7)::uuid END;

CREATE FUNCTION role_oid(_role text) RETURNS oid
LANGUAGE sql STABLE RETURN to_regrole(quote_ident(_role))::oid;

-- The stop requests that apply to something created at _tick, by the agent at _path.
CREATE FUNCTION stops_of(_path uuid[], _tick bigint) RETURNS SETOF stop_requests
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT s.* FROM stop_requests s
    WHERE s.agent_id = ANY (_path) AND (s.kind = 'terminate' OR s.kind = 'cancel' AND s.id > _tick);
END;

CREATE VIEW live_runs WITH (security_invoker) AS
SELECT r.* FROM runs r
WHERE r.status = 'running'
  AND coalesce(r.deadline > clock_timestamp(), true)
  AND NOT EXISTS (SELECT FROM stops_of(r.path, r.tick));

CREATE FUNCTION agents.current_agent_run_id() RETURNS uuid
LANGUAGE plpgsql STABLE PARALLEL RESTRICTED SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
DECLARE
    _run_id uuid := run_of_role(session_user::text);
BEGIN
    IF _run_id IS NOT NULL THEN
        RETURN (SELECT r.id FROM live_runs r WHERE r.id = _run_id AND r.role_oid = role_oid(session_user::text));
    ELSIF callback_agent() IS NOT NULL THEN
        RETURN (SELECT r.id FROM live_runs r WHERE r.agent_id = callback_agent());
    END IF;
    RETURN NULL;
END $$;
COMMENT ON FUNCTION agents.current_agent_run_id IS 'The live run that this session belongs to, or NULL.';

CREATE FUNCTION agents.current_agent_id() RETURNS uuid
LANGUAGE plpgsql STABLE PARALLEL RESTRICTED SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
DECLARE
    _run_id uuid;
BEGIN
    IF callback_agent() IS NOT NULL OR run_of_role(session_user::text) IS NULL THEN
        RETURN callback_agent();
    END IF;
    _run_id := agents.current_agent_run_id();
    RETURN (SELECT r.agent_id FROM runs r WHERE r.id = _run_id);
END $$;
COMMENT ON FUNCTION agents.current_agent_id IS
    'The agent that this session or callback acts for, or NULL. A session has one only while its run is live.';

CREATE FUNCTION agents.current_agent_type() RETURNS text
LANGUAGE plpgsql STABLE PARALLEL RESTRICTED SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
DECLARE
    _agent_id uuid := agents.current_agent_id();
BEGIN
    RETURN (SELECT coalesce(d.spec ->> 'type', 'generic')
            FROM agents a JOIN definitions d ON d.ref = a.definition_ref WHERE a.id = _agent_id);
END $$;
COMMENT ON FUNCTION agents.current_agent_type IS 'The type label of the current agent''s definition, or NULL.';

CREATE FUNCTION named_end_user() RETURNS text
LANGUAGE sql STABLE PARALLEL SAFE RETURN nullif(current_setting('agents.user_id', true), '');

CREATE FUNCTION agents.current_end_user() RETURNS text
LANGUAGE plpgsql STABLE PARALLEL RESTRICTED SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
DECLARE
    _run_id uuid := run_of_role(session_user::text);
BEGIN
    IF callback_agent() IS NOT NULL THEN
        RETURN (SELECT a.user_id FROM agents a WHERE a.id = callback_agent());
    ELSIF _run_id IS NOT NULL THEN
        -- Also for a run that has just been stopped: many policies read NULL as "no limit".
        RETURN (SELECT r.user_id FROM runs r WHERE r.id = _run_id);
    END IF;
    RETURN named_end_user();
END $$;
COMMENT ON FUNCTION agents.current_end_user IS
    'The end user: that of an agent''s tree, or else the setting agents.user_id. Call it in your policies.';

CREATE FUNCTION asks_for_all_users() RETURNS boolean
LANGUAGE plpgsql STABLE PARALLEL SAFE SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
DECLARE
    _setting text := lower(coalesce(current_setting('agents.all_users', true), ''));
BEGIN
    IF _setting NOT IN ('on', 'true', 'yes', '1', 'off', 'false', 'no', '0', '') THEN
        PERFORM bad_input(format('agents.all_users is "%s"', left(_setting, 100)), 'Set it to on or off.');
    END IF;
    RETURN _setting IN ('on', 'true', 'yes', '1');
END $$;

CREATE FUNCTION run_as_caller(_run_id uuid, _agent_id uuid, _owner text, _user_id text) RETURNS caller
LANGUAGE sql STABLE
RETURN (role_name(_run_id), ARRAY[_owner], false, false, _user_id, _agent_id, _run_id, NULL, '{}', false)::caller;

CREATE FUNCTION caller_of_run(_run_id uuid) RETURNS caller
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _caller caller;
BEGIN
    _caller := (SELECT run_as_caller(r.id, r.agent_id, r.owner, r.user_id) FROM live_runs r WHERE r.id = _run_id);
    IF _caller.run_id IS NULL THEN
        PERFORM not_allowed('this run has ended', 'An agent''s role and key last for one run.');
    END IF;
    RETURN _caller;
END $$;

CREATE FUNCTION may_use_agents(_role oid) RETURNS boolean
LANGUAGE sql STABLE
RETURN pg_has_role(_role, 'agents_user', 'USAGE') OR pg_has_role(_role, 'agents_admin', 'USAGE') OR pg_has_role(_role, current_user, 'USAGE');

CREATE FUNCTION refuse_stranger(_role text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM not_allowed(format('role "%s" may not use agents', _role), format('Run: GRANT agents_user TO %I;', _role));
END $$;

-- Every entry point calls this first, with the role and the search path that it was called under.
CREATE FUNCTION identify(_role name, _schemas name[]) RETURNS caller
LANGUAGE plpgsql AS $$
DECLARE
    _role_oid oid := role_oid(_role::text);
    _caller caller;
BEGIN
    _caller.role := _role;
    -- NULL passes the check of any domain.
    IF _role_oid IS NULL THEN
        PERFORM not_allowed('this call names no caller', 'Call the function in the schema agents.');
    ELSIF run_of_role(_caller.role) IS NOT NULL THEN
        RETURN caller_of_run(CASE WHEN _caller.role = session_user THEN agents.current_agent_run_id() END);
    END IF;
    IF _caller.role = 'agents_user' THEN
        -- Any member could SET ROLE to it, to escape its own limits.
        PERFORM not_allowed('the group role agents_user cannot own agents', 'Use a role that is a member of it: RESET ROLE.');
    END IF;
    _caller.is_superuser := pg_has_role(_role_oid, current_user, 'USAGE');
    _caller.is_admin := _caller.is_superuser OR pg_has_role(_role_oid, 'agents_admin', 'USAGE');
    IF NOT may_use_agents(_role_oid) THEN
        PERFORM refuse_stranger(_caller.role);
    END IF;
    _caller.owners := coalesce(registered_key(_role_oid), register_owner(_role_oid)) || inherited_owners(_caller.role);
    _caller.schemas := _schemas;
    IF callback_agent() IS NOT NULL THEN
        _caller.via_agent_id := callback_agent();
    ELSIF run_of_role(session_user::text) IS NOT NULL THEN
        _caller.via_agent_id := (caller_of_run(agents.current_agent_run_id())).agent_id;
    END IF;
    _caller.user_id := CASE WHEN _caller.via_agent_id IS NULL THEN named_end_user() ELSE agents.current_end_user() END;
    -- The tables' owner sees every row in the views, so the functions allow the same.
    _caller.all_users := _caller.user_id IS NULL
        AND (_caller.is_superuser OR current_setting('agents.all_users', true) IS NOT NULL AND asks_for_all_users());
    RETURN _caller;
END $$;

CREATE FUNCTION acts_for(_caller caller, _user_id text) RETURNS boolean
LANGUAGE sql IMMUTABLE RETURN (_caller).all_users OR (_caller).user_id IS NOT DISTINCT FROM _user_id;

CREATE FUNCTION owns(_caller caller, _owner text, _user_id text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (_caller).agent_id IS NULL
   AND ((_caller).is_superuser OR _owner = ANY ((_caller).owners))
   AND acts_for(_caller, _user_id);

-- For a change to what all of an owner's end users share.
CREATE FUNCTION require_no_end_user(_caller caller, _action text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF _caller.user_id IS NOT NULL THEN
        PERFORM not_allowed(format('a session with an end user may not %s', _action),
            'That would reach every end user. Do it with agents.user_id unset.');
    END IF;
END $$;

CREATE FUNCTION require_admin(_caller caller, _action text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT _caller.is_admin THEN
        PERFORM not_allowed(format('only an admin may %s', _action), 'Use a role that is a member of agents_admin.');
    END IF;
    PERFORM require_no_end_user(_caller, _action);
END $$;

CREATE FUNCTION require_owner(_caller caller, _action text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF _caller.agent_id IS NOT NULL THEN
        PERFORM not_allowed(format('an agent may not %s', _action), 'That is for the agent''s owner to do.');
    END IF;
END $$;

CREATE FUNCTION require_agent(_caller caller, _action text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF _caller.agent_id IS NULL THEN
        PERFORM not_allowed(format('only an agent may %s', _action),
            'Call it from an agent''s own session. CALL start_external_run(...) gives you one.');
    END IF;
END $$;
