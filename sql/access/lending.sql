-- What an owner lends to its agents: database roles, and functions that run as the owner.

-- Why _lender may not lend _role, or NULL. Checked by define_agent, and again at each run.
CREATE FUNCTION lending_problem(_lender text, _role text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _oid oid := role_oid(_role);
    _lender_oid oid := owner_role(_lender);
BEGIN
    IF _oid IS NULL THEN
        RETURN format('role "%s" does not exist', _role);
    END IF;
    -- Before Postgres 16, CREATEROLE is enough to GRANT any role.
    IF _lender_oid IS NULL OR NOT (
        pg_has_role(_lender_oid, _oid, 'MEMBER WITH ADMIN OPTION')
        OR current_setting('server_version_num')::int < 160000
           AND (SELECT r.rolcreaterole FROM pg_roles r WHERE r.oid = _lender_oid))
    THEN
        RETURN format('role "%s" has no ADMIN OPTION on role "%s"', owner_name(_lender), _role);
    END IF;
    -- Fences (sql/README.md), since both catalogues have a row for each run that uses SQL.
    RETURN (
        WITH RECURSIVE reached(oid) AS (
            SELECT _oid
            UNION
            SELECT m.roleid FROM reached r, LATERAL (SELECT m.roleid FROM pg_auth_members m WHERE m.member = r.oid OFFSET 0) m)
        SELECT format('role "%s" cannot be lent: "%s" %s', _role, r.rolname, p.problem)
        FROM reached
        CROSS JOIN LATERAL (SELECT * FROM pg_roles r WHERE r.oid = reached.oid OFFSET 0) r
        CROSS JOIN LATERAL (SELECT CASE
            WHEN r.rolsuper OR r.rolcreaterole OR r.rolcreatedb OR r.rolreplication OR r.rolbypassrls
                THEN 'has a special attribute'
            WHEN r.rolcanlogin THEN 'can log in'
            WHEN r.rolname ~ '^pg_' THEN 'is one of Postgres''s own roles'
            WHEN r.rolname ~ '^agents_(user|admin|worker|agent)$' THEN 'is one of pg_agents''s own roles'
            WHEN EXISTS (SELECT FROM pg_database d WHERE d.datdba = r.oid) THEN 'owns a database'
            END) p(problem)
        WHERE p.problem IS NOT NULL LIMIT 1);
END $$;

CREATE FUNCTION check_db_roles(_lender text, _roles text[]) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _role text;
    _problem text;
BEGIN
    FOREACH _role IN ARRAY _roles LOOP
        IF role_oid(_role) IS NULL THEN
            PERFORM unknown_name('role', _role, ARRAY(SELECT r.rolname::text FROM pg_roles r),
                'db_roles lists existing roles, by their exact names.');
        END IF;
        _problem := lending_problem(_lender, _role);
        IF _problem IS NOT NULL THEN
            PERFORM not_allowed(_problem, format(
                'Lend a plain NOLOGIN role that has just the grants the agent needs, after GRANT role TO %I WITH ADMIN OPTION.',
                owner_name(_lender)));
        ELSIF current_setting('server_version_num')::int >= 160000 AND NOT pg_has_role(role_oid(_role), 'MEMBER WITH ADMIN OPTION') THEN
            PERFORM not_allowed(format('role "%s" cannot be lent: agents_owner may not grant it to runs', _role),
                format('First run: SELECT agents.allow_lending(%L);', _role));
        END IF;
    END LOOP;
END $$;

CREATE FUNCTION agents.allow_lending(role name) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF '@install@' = 'plain' AND current_setting('server_version_num')::int >= 160000 THEN
        EXECUTE format('GRANT %I TO agents_owner WITH ADMIN TRUE, INHERIT FALSE, SET FALSE', role);
    END IF;
END $$;
COMMENT ON FUNCTION agents.allow_lending IS 'Lets the plain install grant a role to runs, which from Postgres 16 on it must be told. Elsewhere it does nothing.';

-- Finds a callback on the caller's search path, and returns its qualified name. NULL allows any arguments.
CREATE FUNCTION resolve_callback(_caller caller, _what text, _name text, _arguments text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    -- A signature may follow the name; the arguments are fixed anyway.
    _bare text := regexp_replace(_name, '\s*\([^"]*\)\s*$', '');
    _parts text[];
    _schemas text[];
    _found record;
BEGIN
    IF _bare !~ '^([[:alpha:]_][[:alnum:]_$]*|"([^"]|"")+")(\.([[:alpha:]_][[:alnum:]_$]*|"([^"]|"")+"))?$' THEN
        PERFORM bad_input(format('%s is not the name of a function: %s', _what, left(_name, 100)),
            'Write it as name or schema.name.');
    END IF;
    _parts := parse_ident(_bare);
    _schemas := CASE cardinality(_parts) WHEN 2 THEN _parts[1:1] ELSE _caller.schemas END;
    SELECT p.oid, format('%I.%I', s.name, p.proname) AS name INTO _found
    FROM unnest(_schemas) WITH ORDINALITY s(name, place)
    JOIN pg_namespace n ON n.nspname = s.name
    JOIN pg_proc p ON p.proname = _parts[cardinality(_parts)]::name AND p.pronamespace = n.oid
    WHERE s.name !~ '^(pg_|agents(_private|_worker|_runners)?$)'
      AND (_arguments IS NULL OR p.proargtypes::text = array_to_string(string_to_array(_arguments, ', ')::regtype[]::oid[], ' '))
    ORDER BY s.place LIMIT 1;
    IF NOT FOUND THEN
        PERFORM unknown_name(_what || ' function', _name,
            ARRAY(SELECT p.proname::text FROM pg_proc p JOIN pg_namespace n ON n.oid = p.pronamespace
                  WHERE n.nspname = ANY (_schemas)),
            format('It must be a function%s.', ' that takes (' || _arguments || ')'));
    END IF;
    IF NOT has_function_privilege(role_oid(_caller.role), _found.oid, 'EXECUTE') THEN
        PERFORM not_allowed(format('role "%s" may not execute %s', _caller.role, _found.name),
            format('%s runs as the role that registers it. Grant that role EXECUTE on the function.', _what));
    END IF;
    RETURN _found.name;
END $$;
