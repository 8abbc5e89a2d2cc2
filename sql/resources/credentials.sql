-- Credentials: the right to have a worker add one of the operator's secrets to a sandbox's requests.
-- Postgres knows a secret's name, owners and hosts, from workers.secrets, and never its value.

CREATE FUNCTION create_credential(_caller caller, _secret text) RETURNS uuid
LANGUAGE plpgsql AS $$
DECLARE
    _credential resources;
BEGIN
    PERFORM require_owner(_caller, 'make a credential'), require_argument('secret', _secret IS NOT NULL);
    -- The argument is not repeated in an error, since it may be a secret's value by mistake.
    IF _secret !~ '^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$' THEN
        PERFORM bad_input('this is not the name of a secret',
            'Pass the NAME of a [secrets.NAME] table in the worker''s config file: up to 64 letters, digits, _, . and -.');
    END IF;
    _credential := create_resource(_caller, 'credential', _secret, '{}');
    -- With no worker alive there is no list to go by. Each use is checked again.
    IF NOT (SELECT bool_or(w.secrets #> ARRAY[_credential.owner, _secret] IS NOT NULL) FROM live_workers w) THEN
        PERFORM not_allowed(format('no worker has a secret of that name for "%s"', _credential.owner),
            'Pass a secret''s name, not its value. The operator lists its owners and hosts under [secrets.NAME] in the worker''s config file.');
    END IF;
    RETURN _credential.id;
END $$;

CREATE FUNCTION agents.create_credential(secret text) RETURNS uuid
LANGUAGE entry;
COMMENT ON FUNCTION agents.create_credential IS
    'Makes a resource of one of the operator''s secrets. A sandbox that holds it can call that secret''s hosts, and never sees it.';

-- Oldest first. A request could carry data out of a seal, so a sealed agent has none, whatever it was granted.
CREATE FUNCTION credentials_of(_agent_id uuid) RETURNS SETOF resources
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT r.* FROM resources_of(_agent_id, 'credential') r
    WHERE (SELECT a.seal_id IS NULL FROM agents a WHERE a.id = _agent_id);
END $$;

-- With the hosts that this run's worker has for each. The owner is warned of one that has none.
CREATE FUNCTION describe_credentials(_run runs) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    _held jsonb[] := ARRAY(
        SELECT jsonb_build_object('id', c.id, 'secret', c.name, 'owner', c.owner, 'hosts', coalesce(
            (SELECT w.secrets #> ARRAY[c.owner, c.name] FROM workers w WHERE w.id = _run.worker_id), '[]'))
        FROM credentials_of(_run.agent_id) c);
BEGIN
    PERFORM record_warning(_run.agent_id, format(
        'The credential %s can''t be used: this run''s worker has no secret "%s" with hosts for "%s".', c ->> 'id', c ->> 'secret', c ->> 'owner'))
    FROM unnest(_held) c WHERE c -> 'hosts' = '[]';
    RETURN to_jsonb(_held);
END $$;

-- A server's sandbox has none.
CREATE FUNCTION agents_worker.held_credentials(_run_id uuid) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN coalesce((SELECT describe_credentials(r) FROM runs r WHERE r.id = _run_id), '[]');
END $$;

-- Checks and records one request, before it is made.
CREATE FUNCTION agents_worker.use_credential(_run_id uuid, _credential_id uuid, _request text) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _caller caller := caller_of_run(_run_id);
    _target target := find_target((SELECT c.id FROM credentials_of(_caller.agent_id) c WHERE c.id = _credential_id));
BEGIN
    IF _target.id IS NULL THEN
        PERFORM no_such_agent();
    ELSIF _target.owner = _caller.owners[1] THEN
        -- The path is the end user's data, though the credential may serve all of them.
        _target.user_id := _caller.user_id;
    END IF;
    PERFORM audit(_caller, 'use_credential', _target, _detail => left(_request, 300));
    RETURN true;
END $$;
