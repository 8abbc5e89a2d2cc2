-- The logins on which workers call runners: one for each worker and owner, so that what an owner's code leaves in a
-- session reaches nobody else. A login is in agents_agent for pg_hba.conf and CONNECT, and has no run.

CREATE FUNCTION agents_worker.make_runner_login(_worker_id uuid, _owner text, _password text, _connections int) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _role text := 'agents_runner_' || replace(gen_random_uuid()::text, '-', '');
BEGIN
    PERFORM require_owner_role(_owner);
    UPDATE runner_logins l SET worker_id = NULL WHERE (l.worker_id, l.owner) = (_worker_id, _owner);
    PERFORM create_login(_role, _password, '{agents_agent}');
    EXECUTE format('ALTER ROLE %I CONNECTION LIMIT %s', _role, _connections);
    INSERT INTO runner_logins VALUES (_role, _owner, _worker_id, this_database());
    RETURN _role;
END $$;

CREATE FUNCTION agents_worker.release_runner_login(_role text) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    UPDATE runner_logins l SET worker_id = NULL WHERE l.role_name = _role;
    RETURN FOUND;
END $$;

-- Drops the logins that no live worker has. Roles belong to the cluster, so a copy only forgets its original's.
CREATE FUNCTION sweep_runner_logins() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _login runner_logins;
BEGIN
    FOR _login IN SELECT * FROM runner_logins l WHERE (SELECT true FROM workers w WHERE w.id = l.worker_id) IS NULL
                  LIMIT 20 FOR UPDATE SKIP LOCKED LOOP
        IF _login.database_id = this_database() THEN
            PERFORM drop_logins(ARRAY[_login.role_name]);
        END IF;
        DELETE FROM runner_logins l
        WHERE l.role_name = _login.role_name AND (l.database_id <> this_database() OR role_oid(l.role_name) IS NULL);
    END LOOP;
END $$;

CREATE FUNCTION require_owner_role(_owner text) RETURNS oid
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _role oid := owner_role(_owner);
BEGIN
    IF _role IS NULL THEN
        PERFORM wrong_state(format('the role of owner "%s" no longer exists', _owner),
            'Terminate and purge its agents. After a restore, create the role and run activate_database().');
    END IF;
    RETURN _role;
END $$;

-- The owner whose jobs this session's login is for.
CREATE FUNCTION owner_of_session() RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _owner text := (SELECT l.owner FROM runner_logins l WHERE l.role_name = session_user::text COLLATE "default");
BEGIN
    IF _owner IS NULL THEN
        PERFORM not_allowed('only a worker runs jobs', 'Call your function yourself.');
    END IF;
    RETURN _owner;
END $$;
