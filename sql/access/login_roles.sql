-- Making and dropping the logins that workers use: runs' roles, and those of owners' code.

-- _password is a SCRAM verifier, or else plain text. agents_owner becomes a member, since only a member may see
-- and end the role's sessions.
CREATE FUNCTION create_login(_role text, _password text, _groups text[]) RETURNS void
LANGUAGE plpgsql SET password_encryption = 'scram-sha-256' AS $$
BEGIN
    EXECUTE format('CREATE ROLE %I LOGIN PASSWORD %L IN ROLE %s %s', _role, _password,
        (SELECT string_agg(DISTINCT quote_ident(g), ', ') FROM unnest(_groups) g),
        CASE WHEN NOT is_extension() THEN 'ROLE agents_owner' END);
EXCEPTION WHEN OTHERS THEN
    -- The error's CONTEXT would put the password in the server's log.
    RAISE USING ERRCODE = SQLSTATE, MESSAGE = SQLERRM;
END $$;

-- Ends a login's sessions. New ones are refused once this transaction commits.
CREATE FUNCTION fence_login(_role text) RETURNS void
LANGUAGE plpgsql SET client_min_messages = error AS $$
DECLARE
    _oid oid := role_oid(_role);
BEGIN
    PERFORM end_sessions_of(ARRAY[_oid]);
    IF (SELECT r.rolcanlogin FROM pg_roles r WHERE r.oid = _oid) THEN
        EXECUTE format('ALTER ROLE %I NOLOGIN', _role);
    END IF;
EXCEPTION WHEN OTHERS THEN
    NULL;
END $$;

CREATE FUNCTION end_sessions_of(_role_ids oid[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_stat_clear_snapshot();
    PERFORM pg_terminate_backend(s.pid) FROM pg_stat_get_activity(NULL) s WHERE s.usesysid = ANY (_role_ids);
END $$;

-- A login that cannot be dropped yet is fenced, for a later call.
CREATE FUNCTION drop_logins(_roles text[]) RETURNS void
LANGUAGE plpgsql SET client_min_messages = error AS $$
DECLARE
    _oids oid[] := ARRAY(SELECT role_oid(r) FROM unnest(_roles) r);
    _names text := (SELECT string_agg(quote_ident(r), ', ') FROM unnest(_roles) r);
BEGIN
    PERFORM end_sessions_of(_oids);
    IF EXISTS (SELECT FROM pg_shdepend d WHERE d.refclassid = 'pg_authid'::regclass AND d.refobjid = ANY (_oids)) THEN
        EXECUTE 'DROP OWNED BY ' || _names;
    END IF;
    EXECUTE 'DROP ROLE IF EXISTS ' || _names;
EXCEPTION WHEN OTHERS THEN
    PERFORM CASE cardinality(_roles) WHEN 1 THEN fence_login(r) ELSE drop_logins(ARRAY[r]) END FROM unnest(_roles) r;
END $$;

-- Loads the session guard into a role's sessions, and limits their temporary files. Only a superuser can.
CREATE FUNCTION guard_role(_role text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    -- Ours loads last, so that its hooks see a query before auto_explain has marked it for analysis.
    EXECUTE format('ALTER ROLE %I SET session_preload_libraries = %s', _role, concat_ws(', ', (
        SELECT string_agg(quote_literal(btrim(l, ' "')), ', ')
        FROM string_to_table(current_setting('session_preload_libraries'), ',') l), quote_literal('pg_agents-@version@')));
    EXECUTE format('ALTER ROLE %I SET temp_file_limit = ''1GB''', _role);
END $$;
