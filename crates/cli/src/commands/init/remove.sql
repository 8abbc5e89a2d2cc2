-- Drops either install, with the review kit and the logins that workers made.
DO $$
DECLARE
    _schemas name[] := ARRAY(
        SELECT n.nspname FROM pg_namespace n
        WHERE n.nspname IN ('agents', 'agents_private', 'agents_worker', 'agents_runners')
           OR n.nspname IN ('review', 'review_private') AND to_regnamespace('review_private') IS NOT NULL);
    _ours text := format('^(%s)(\.|$)', array_to_string(_schemas, '|'));
    _dependents text;
    _schema name;
BEGIN
    IF NOT (SELECT pg_has_role(n.nspowner, 'USAGE') FROM pg_namespace n WHERE n.nspname = 'agents_private') THEN
        RAISE USING ERRCODE = '42501', MESSAGE = format('role "%s" does not own this install', current_user),
            HINT = 'Use the role that installed it.';
    END IF;
    IF to_regclass('agents_private.workers') IS NOT NULL THEN
        IF EXISTS (SELECT FROM agents_private.workers w WHERE w.last_seen_at + w.lease > now()) THEN
            RAISE USING ERRCODE = '55000', MESSAGE = 'a worker is alive', HINT = 'Nothing was removed. Stop the workers first.';
        END IF;
    END IF;

    -- The first part of an object's address is its schema, or that of its table.
    SELECT string_agg(DISTINCT pg_describe_object(d.classid, d.objid, d.objsubid), ', ') INTO _dependents
    FROM pg_depend d
    WHERE CASE WHEN d.deptype = 'n' AND d.refobjid >= 16384 AND d.classid <> 'pg_extension'::regclass THEN
              (pg_identify_object_as_address(d.refclassid, d.refobjid, 0)).object_names[1] ~ _ours
              AND (pg_identify_object_as_address(d.classid, d.objid, 0)).object_names[1] !~ _ours END;
    IF _dependents IS NOT NULL AND NOT current_setting('pg_agents_init.cascade')::boolean THEN
        RAISE USING ERRCODE = '2BP01', MESSAGE = 'objects of yours depend on pg_agents', DETAIL = _dependents,
            HINT = 'Nothing was removed. Drop them first, or add --cascade.';
    END IF;

    SET LOCAL search_path = agents_private, pg_temp;
    IF to_regproc('agents_private.drop_logins') IS NOT NULL THEN
        PERFORM drop_logins(ARRAY[role_name(r.id)]) FROM runs r WHERE r.role_oid = role_oid(role_name(r.id)) AND made_role_of(r);
        PERFORM drop_logins(ARRAY[l.role_name]) FROM runner_logins l WHERE l.database_id = this_database();
    END IF;
    SET LOCAL search_path = pg_catalog, pg_temp;
    DROP EXTENSION IF EXISTS pg_agents_review, pg_agents CASCADE;
    FOREACH _schema IN ARRAY _schemas LOOP
        EXECUTE format('DROP SCHEMA IF EXISTS %I CASCADE', _schema);
    END LOOP;
END $$;
