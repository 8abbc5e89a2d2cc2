-- A run's keys and its Postgres role: creating it, dropping it, and ending overdue sessions.

CREATE FUNCTION new_secret() RETURNS text
LANGUAGE sql RETURN 'pga_' || replace(gen_random_uuid()::text || gen_random_uuid()::text, '-', '');

-- Returns {key, recorder}. Only their hashes are stored, and a run's keys never change.
CREATE FUNCTION issue_keys(_run_id uuid) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    _key text := new_secret();
    _recorder text := new_secret();
BEGIN
    INSERT INTO run_keys (run_id, key_hash, recorder_hash)
    VALUES (_run_id, sha256(convert_to(_key, 'UTF8')), sha256(convert_to(_recorder, 'UTF8'))) ON CONFLICT (run_id) DO NOTHING;
    RETURN json_build_object('key', _key, 'recorder', _recorder);
END $$;

-- Whether the run's role was dropped or renamed.
CREATE FUNCTION has_lost_role(_run runs) RETURNS boolean
LANGUAGE sql STABLE
RETURN (_run).role_oid IS NOT NULL AND (_run).role_oid IS DISTINCT FROM role_oid(role_name((_run).id));

CREATE FUNCTION count_run_roles() RETURNS bigint
LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT count(*) FROM pg_roles a WHERE a.rolname > 'agent_' AND a.rolname < 'agent_g');
END $$;

-- A database that is dropped leaves its runs' roles behind, but takes their search_path with it.
CREATE FUNCTION drop_roles_of_dropped_databases() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM drop_logins(array_agg(left_behind.role)) FROM (
        SELECT a.rolname::text AS role FROM pg_roles a
        WHERE a.rolname > 'agent_' AND a.rolname < 'agent_g' AND run_of_role(a.rolname::text) IS NOT NULL
          AND EXISTS (SELECT FROM pg_auth_members m WHERE m.member = a.oid AND m.roleid = 'agents_agent'::regrole)
          AND a.oid NOT IN (SELECT s.setrole FROM pg_db_role_setting s, unnest(s.setconfig) setting WHERE starts_with(setting, 'search_path='))
        -- Each role takes a lock.
        LIMIT 1000) left_behind
    HAVING count(*) > 0;
END $$;

-- A worker gets the error of a server that is out of connections, and so waits.
CREATE FUNCTION require_room_for_roles(_runs runs[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF count_run_roles() + cardinality(_runs) <= max_run_roles() THEN
        RETURN;
    END IF;
    PERFORM sweep_roles(), drop_roles_of_dropped_databases();
    IF count_run_roles() + cardinality(_runs) > max_run_roles() THEN
        RAISE USING ERRCODE = CASE WHEN (_runs[1]).worker_id IS NULL THEN '54000' ELSE '53300' END,
            MESSAGE = format('%s runs have a role already (max_run_roles)', max_run_roles()),
            HINT = 'Wait for one to end, or raise it with: pg-agents init --max-run-roles N';
    END IF;
END $$;

-- The caller has locked the runs.
CREATE FUNCTION make_roles(_runs runs[], _passwords text[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _login record;
BEGIN
    PERFORM check_db_roles(d.owner, texts(d.spec -> 'db_roles'))
    FROM definitions d WHERE d.ref = ANY (ARRAY(SELECT r.definition_ref FROM unnest(_runs) r));
    PERFORM require_room_for_roles(_runs);
    FOR _login IN
        SELECT role_name(r.id) AS role, _passwords[r.ordinality] AS password,
               (SELECT texts(d.spec -> 'db_roles') FROM definitions d WHERE d.ref = r.definition_ref) AS lent,
               (SELECT a.seal_id IS NOT NULL FROM agents a WHERE a.id = r.agent_id) AS is_sealed
        FROM unnest(_runs) WITH ORDINALITY r
    LOOP
        PERFORM create_login(_login.role, _login.password, _login.lent || 'agents_agent'::text);
        -- The owner's own tables come first, since one of them may well be called tasks or messages.
        EXECUTE format('ALTER ROLE %I IN DATABASE %I SET search_path = public, agents', _login.role, current_database());
        IF is_extension() THEN
            PERFORM guard_role(_login.role);
            IF _login.is_sealed THEN
                EXECUTE format('ALTER ROLE %I SET pg_agents.sealed = on', _login.role);
            END IF;
        ELSE
            -- The guard sets this itself.
            EXECUTE format('ALTER ROLE %I SET default_transaction_isolation = ''read committed''', _login.role);
        END IF;
    END LOOP;
    UPDATE runs r SET role_oid = role_oid(role_name(r.id)), role_database_id = this_database()
    WHERE r.id = ANY (ARRAY(SELECT made.id FROM unnest(_runs) made));
END $$;

-- It skips a role that is there, so the worker asks again in case a failover has lost it. A run without a sandbox
-- has no keys until now.
CREATE FUNCTION agents_worker.make_roles(_requests jsonb) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _request record;
    _run runs;
    _runs runs[] := '{}';
    _passwords text[] := '{}';
BEGIN
    FOR _request IN
        SELECT DISTINCT ON (q.run_id) q.* FROM jsonb_to_recordset(_requests) q(run_id uuid, password text, key_hash text, recorder_hash text)
        -- Locking the run would cost each of a program's logins a commit.
        WHERE (SELECT r.role_oid = role_oid(role_name(r.id)) FROM runs r WHERE r.id = q.run_id) IS NOT TRUE
        ORDER BY q.run_id
    LOOP
        _run := lock_live_run(_request.run_id);
        CONTINUE WHEN _run.role_oid IS NOT NULL;
        IF _request.key_hash IS NOT NULL THEN
            INSERT INTO run_keys (run_id, key_hash, recorder_hash)
            VALUES (_run.id, decode(_request.key_hash, 'hex'), decode(_request.recorder_hash, 'hex')) ON CONFLICT (run_id) DO NOTHING;
        END IF;
        _runs := _runs || _run;
        _passwords := _passwords || _request.password;
    END LOOP;
    IF cardinality(_runs) > 0 THEN
        PERFORM make_roles(_runs, _passwords);
    END IF;
    RETURN true;
END $$;

-- Without a superuser, nobody can end a session whose role is gone. A worker stops logging in when a run ends, but an
-- external process may not. So its role is fenced first, and sweep_roles drops it once logins under way have landed.
CREATE FUNCTION drop_roles(_run_ids uuid[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _run runs;
    _role text;
    _dropped text[] := '{}';
BEGIN
    FOR _run IN SELECT * FROM runs r WHERE r.id = ANY (_run_ids) AND made_role_of(r) LOOP
        _role := role_name(_run.id);
        IF role_oid(_role) IS NULL THEN
            CONTINUE;
        ELSIF is_extension() OR _run.worker_id IS NOT NULL THEN
            _dropped := _dropped || _role;
        ELSIF _run.ended_at < now() - interval '1 second' AND NOT (SELECT r.rolcanlogin FROM pg_roles r WHERE r.oid = role_oid(_role)) THEN
            _dropped := _dropped || _role;
        ELSE
            PERFORM fence_login(_role);
        END IF;
    END LOOP;
    PERFORM drop_logins(_dropped) WHERE _dropped <> '{}';
END $$;

-- For runs that are ending. Each transaction that changes a role makes every session of the server plan its statements
-- again. So while many runs have roles, those of runs without a sandbox only lose their sessions here, and sweep_roles
-- drops them together. Only the worker had their passwords.
CREATE FUNCTION retire_roles(_run_ids uuid[]) RETURNS void
LANGUAGE plpgsql SET client_min_messages = error AS $$
DECLARE
    _many CONSTANT int := 32;
    _deferred uuid[] := '{}';
BEGIN
    IF (SELECT true FROM pg_roles a WHERE a.rolname > 'agent_' AND a.rolname < 'agent_g' OFFSET _many LIMIT 1) THEN
        _deferred := ARRAY(SELECT r.id FROM runs r
                           WHERE r.id = ANY (_run_ids) AND made_role_of(r)
                             AND (SELECT d.kind = 'loop' FROM definitions d WHERE d.ref = r.definition_ref));
        PERFORM end_sessions_of(ARRAY(SELECT role_oid(role_name(id)) FROM unnest(_deferred) id));
    END IF;
    PERFORM drop_roles(ARRAY(SELECT id FROM unnest(_run_ids) id WHERE id <> ALL (_deferred)));
END $$;

CREATE FUNCTION sweep_roles() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM drop_roles(ARRAY(
        SELECT r.id FROM runs r
        WHERE r.id = ANY (ARRAY(SELECT run_of_role(a.rolname::text) FROM pg_roles a
                                WHERE a.rolname > 'agent_' AND a.rolname < 'agent_g'))
          AND r.ended_at IS NOT NULL
        -- Each role takes a lock.
        LIMIT 1000 FOR NO KEY UPDATE SKIP LOCKED));
END $$;

-- Ends agents' sessions and callbacks that have been in one statement, or idle in a transaction, for too long.
-- It spares one that is marked as waiting in our functions and has written nothing. That mark has brief gaps,
-- so a session is ended only if two checks in a row find it overdue.
CREATE FUNCTION agents_worker.end_overdue_sessions(_worker_id uuid, _seconds float8, _overdue_before int[]) RETURNS int[]
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET client_min_messages = error SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _session record;
    _found int[] := '{}';
BEGIN
    FOR _session IN
        SELECT s.pid, s.usesysid, s.backend_xid, s.datid, s.query, s.wait_event, run_of_role(a.rolname::text) AS run_id,
               a.rolname, a.oid IS NULL AS is_orphan
        FROM pg_stat_get_activity(NULL) s
        LEFT JOIN LATERAL (SELECT a.oid, a.rolname FROM pg_roles a WHERE a.oid = s.usesysid OFFSET 0) a ON true
        WHERE s.backend_type = 'client backend'
          AND (a.oid IS NULL OR s.state <> 'idle' AND s.state_change < now() - make_interval(secs => _seconds))
    LOOP
        CONTINUE WHEN (CASE
            -- It may have logged in just as its role was dropped. Most are already exiting.
            WHEN _session.is_orphan THEN CASE WHEN _session.pid <> ALL (_overdue_before) THEN true
                ELSE EXISTS (SELECT FROM runs r WHERE r.role_oid = _session.usesysid AND made_role_of(r)) END
            WHEN _session.run_id IS NOT NULL THEN
                EXISTS (SELECT FROM runs r WHERE r.id = _session.run_id AND coalesce(r.worker_id = _worker_id, made_role_of(r)))
                AND (_session.backend_xid IS NOT NULL OR NOT EXISTS (
                    SELECT FROM pg_locks l
                    WHERE (l.pid, l.relation, l.mode) = (_session.pid, 'waiting_marker'::regclass, 'RowShareLock')))
            -- An owner's job, or a worker's own call, which holds its locks for as long as nobody reads its answer.
            ELSE (is_runner_login(_session.rolname)
                  OR _session.query LIKE 'SELECT agents\_worker.%' AND _session.wait_event = 'ClientWrite')
                AND _session.datid = (SELECT d.oid FROM pg_database d WHERE d.datname = current_database())
            END) IS NOT TRUE;
        IF _session.pid = ANY (_overdue_before) THEN
            PERFORM pg_terminate_backend(_session.pid);
        ELSE
            _found := _found || _session.pid;
        END IF;
    END LOOP;
    RETURN _found;
END $$;

-- If this is false while the worker waits for the run's statement, the connection is dead.
CREATE FUNCTION agents_worker.is_running_sql(_run_id uuid) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _role_oid oid := role_oid(role_name(_run_id));
BEGIN
    RETURN EXISTS (SELECT FROM pg_stat_get_activity(NULL) s WHERE s.usesysid = _role_oid AND s.state NOT LIKE 'idle%');
END $$;

-- The same for a client of /mcp, whose role may have other sessions: is one of them in a statement this old?
CREATE FUNCTION agents_worker.is_role_busy(_role text, _seconds float8) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _role_oid oid := role_oid(_role);
BEGIN
    RETURN EXISTS (SELECT FROM pg_stat_get_activity(NULL) s
                   WHERE s.usesysid = _role_oid
                     -- The plain install may not see an owner's state, but each transaction holds such a lock.
                     AND coalesce(s.state NOT LIKE 'idle%', s.pid IN (SELECT l.pid FROM pg_locks l WHERE l.locktype = 'virtualxid'))
                     AND (s.xact_start > now() - make_interval(secs => _seconds)) IS NOT TRUE);
END $$;
