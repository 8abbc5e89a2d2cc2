-- What a trigger puts on its table. The functions are its owner's, so "when" and the casts of a row to JSON run with
-- the owner's rights, whoever writes. The table's triggers depend on no column, so they block no ALTER TABLE.

CREATE FUNCTION trigger_name(_automation automations, _suffix text = '') RETURNS text
LANGUAGE sql IMMUTABLE RETURN 'pg_agents_' || replace((_automation).id::text, '-', '') || _suffix;

-- "fire" is the trigger function. "changed" compares two rows, and "query" runs a query for the owner's own session.
CREATE FUNCTION hook_function(_hook_id uuid, _job text) RETURNS text
LANGUAGE sql IMMUTABLE RETURN 'agents_runners.' || _job || '_' || replace(_hook_id::text, '-', '');

CREATE FUNCTION hook_signature(_hook_id uuid, _job text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN hook_function(_hook_id, _job)
    || CASE _job WHEN 'fire' THEN '()' WHEN 'query' THEN '(pg_catalog.text)' ELSE '(pg_catalog.anyelement, pg_catalog.anyelement)' END;

-- It is declared immutable so that a trigger's WHEN evaluates it once for each statement, before the rest is planned.
-- It reads the catalogue's cache, which is up to date under any snapshot. A SET clause would cost each of the table's
-- updates more than the check does, so it qualifies every name.
CREATE FUNCTION agents.has_columns(on_table regclass, numbers int2[], names text[]) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    FOR _at IN 1..pg_catalog.cardinality(numbers) LOOP
        IF ((pg_catalog.pg_identify_object_as_address('pg_catalog.pg_class'::pg_catalog.regclass, on_table, numbers[_at])).object_names[3]
            OPERATOR(pg_catalog.=) names[_at]) IS NOT TRUE THEN
            RETURN false;
        END IF;
    END LOOP;
    RETURN true;
END $$;
COMMENT ON FUNCTION agents.has_columns IS 'For triggers: whether the columns with these numbers still have these names.';

CREATE FUNCTION has_columns_sql(_table text, _columns trigger_column[]) RETURNS text
LANGUAGE sql STABLE
RETURN (SELECT format('agents.has_columns(%s, %L, %L)', _table, coalesce(array_agg(c.number), '{}'), coalesce(array_agg(c.name), '{}'))
        FROM unnest(_columns) c);

-- The stored columns whose change matters.
CREATE FUNCTION watched_columns(_plan trigger_plan) RETURNS trigger_column[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _table regclass := (_plan.automation).relation;
    _numbers int2[] := ARRAY(SELECT c.number FROM unnest(_plan.inputs || _plan.targets || CASE WHEN _plan.writes THEN _plan.key END) c);
BEGIN
    RETURN ARRAY(
        SELECT (NULL, NULL, a.attname, a.attnum, a.atttypid, a.atttypmod)::trigger_column FROM columns_of(_table) a
        WHERE a.attgenerated <> 'v' AND (a.attnum = ANY (_numbers) OR a.attnum IN (
            SELECT p.refobjsubid FROM pg_attrdef d JOIN pg_depend p ON (p.classid, p.objid, p.refobjid) = (d.tableoid, d.oid, d.adrelid)
            WHERE d.adrelid = _table AND d.adnum = ANY (_numbers)))
        ORDER BY a.attnum);
END $$;

-- From a WITH query, "pair", of two rows named n and o, it makes [new row, old row, whether "when" holds].
CREATE FUNCTION pair_sql(_automation automations, _with_condition boolean) RETURNS text
LANGUAGE sql STABLE
RETURN (SELECT format('SELECT pg_catalog.jsonb_build_array((SELECT pg_catalog.to_jsonb(r.*) FROM %s r), '
                      '(SELECT pg_catalog.to_jsonb(r.*) FROM %s r), %s IS TRUE) FROM pair', new_row, old_row,
                      CASE WHEN _with_condition THEN condition_sql(_automation, new_row, old_row) ELSE 'true' END)
        FROM with_virtual_columns((_automation).relation, 'pg_catalog.unnest(ARRAY[pair.n])') new_row,
             with_virtual_columns((_automation).relation, 'pg_catalog.unnest(ARRAY[pair.o])') old_row);

-- What row_notes needs to know of a trigger.
CREATE FUNCTION noting_spec(_automation automations) RETURNS jsonb
LANGUAGE sql STABLE
RETURN jsonb_build_object('table', (_automation).relation::oid, 'events', '["insert"]'::jsonb) || ((_automation).binding - 'types')
    || (SELECT coalesce(jsonb_object_agg(CASE e.key WHEN 'columns' THEN 'inputs' ELSE e.key END, e.value), '{}')
        FROM jsonb_each((_automation).options) e WHERE e.key IN ('events', 'columns', 'write'));

-- The key and the input of each row that meets "when", as trigger_notes has them.
CREATE FUNCTION noted_rows_sql(_plan trigger_plan, _rows text, _filter text) RETURNS text
LANGUAGE sql STABLE
RETURN format('SELECT pg_catalog.json_build_array(%s)::pg_catalog.text, %s::pg_catalog.text FROM %s t WHERE %s', column_list((_plan).key),
              CASE WHEN (_plan).writes THEN 'NULL' ELSE input_sql(_plan, 'to_json') END, _rows,
              format(_filter, condition_sql((_plan).automation, '(SELECT t.*)')));

-- A statement's inserts or deletes are noted by one query. If that fails, or a column has been renamed, they are
-- noted one by one, as updates are. Only a statement of over 1,000 rows writes inside an EXCEPTION block, since that
-- takes a transaction id.
CREATE FUNCTION fire_function_body(_plan trigger_plan) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _automation automations := _plan.automation;
    _spec jsonb := noting_spec(_automation);
    _one_row text := format($body$
        BEGIN
            _error := NULL;
            _pair := NULL;
            _pair := pg_catalog.jsonb_build_array(pg_catalog.to_jsonb(NEW), pg_catalog.to_jsonb(OLD), true);
            IF %L AND TG_OP <> 'DELETE' AND %L::pg_catalog.jsonb ? pg_catalog.lower(TG_OP) OR %L AND TG_OP <> 'DELETE' THEN
                EXECUTE pg_catalog.format('WITH pair AS (SELECT $1::%%1$s n, $2::%%1$s o) ', TG_RELID::pg_catalog.regclass) || %L
                INTO _pair USING pg_catalog.concat(NEW), nullif(pg_catalog.concat(OLD), '');
            END IF;
        EXCEPTION WHEN OTHERS OR assert_failure THEN
            _error := SQLERRM;
        END;
        IF TG_LEVEL = 'ROW' AND TG_OP = 'DELETE' THEN
            _pair := _pair || pg_catalog.to_jsonb(OLD.cmax);
        ELSIF TG_LEVEL = 'ROW' THEN
            _pair := _pair || pg_catalog.to_jsonb(NEW.cmin);
        END IF;
        PERFORM agents.note_trigger_row(%L, TG_RELID, %L, TG_OP, _pair, _error);$body$,
        _automation.options ? 'when', _spec -> 'events', with_virtual_columns(_automation.relation, '') <> '',
        pair_sql(_automation, true), _automation.hook_id, _spec);
BEGIN
    RETURN format($body$
#variable_conflict use_column
DECLARE
    _key pg_catalog.text;
    _input pg_catalog.text;
    _keys pg_catalog.text[] := '{}';
    _inputs pg_catalog.text[] := '{}';
    _pair pg_catalog.jsonb;
    _error pg_catalog.text;
BEGIN
    IF pg_catalog.current_setting('agents.writing_for', true) = %6$L AND pg_catalog.starts_with(session_user, 'agents_runner_') THEN
        RETURN NULL;
    ELSIF TG_LEVEL = 'ROW' THEN %2$s
        RETURN NULL;
    ELSIF TG_OP <> 'TRUNCATE' THEN
        BEGIN
            IF NOT %3$s THEN
                RAISE 'a column has changed';
            END IF;
            FOR _key, _input IN %4$s LOOP
                _keys := pg_catalog.array_append(_keys, _key); %5$s
                CONTINUE WHEN pg_catalog.cardinality(_keys) <= 1000;
                PERFORM agents.note_trigger_rows(%1$L, TG_RELID, TG_OP, _keys, _inputs);
                _keys := '{}';
                _inputs := '{}';
            END LOOP;
        EXCEPTION WHEN OTHERS OR assert_failure THEN
            FOR NEW IN EXECUTE 'SELECT * FROM changed_rows' LOOP %2$s
            END LOOP;
            RETURN NULL;
        END;
    END IF;
    PERFORM agents.note_trigger_rows(%1$L, TG_RELID, TG_OP, _keys, _inputs);
    RETURN NULL;
END $body$,
        _automation.hook_id, _one_row, has_columns_sql('TG_RELID', _plan.key || CASE WHEN NOT _plan.writes THEN _plan.inputs END),
        noted_rows_sql(_plan, with_virtual_columns(_automation.relation, 'changed_rows'),
                       CASE WHEN _spec -> 'events' ? 'insert' THEN 'CASE WHEN TG_OP = ''DELETE'' THEN true ELSE %s END' ELSE 'TG_OP = ''DELETE''' END),
        CASE WHEN NOT _plan.writes THEN '_inputs := pg_catalog.array_append(_inputs, _input);' END, _automation.id);
END $$;

-- Whether any of these columns differs between two rows. It must parse whatever their types become, so it uses no
-- type's own operator: it compares text where that is cheap, and otherwise the bytes of two rows made for it.
CREATE FUNCTION difference_sql(_columns trigger_column[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _cheap CONSTANT oid[] := '{text,varchar,int2,int4,int8}'::regtype[];
    _others trigger_column[] := ARRAY(SELECT c FROM unnest(_columns) c WHERE c.type_id <> ALL (_cheap));
BEGIN
    RETURN concat_ws(' OR ',
        (SELECT string_agg(format('($1).%1$I::pg_catalog.text COLLATE pg_catalog."C" IS DISTINCT FROM ($2).%1$I::pg_catalog.text', c.name), ' OR ')
         FROM unnest(_columns) c WHERE c.type_id = ANY (_cheap)),
        'pg_catalog.record_image_ne(ROW(' || column_list(_others, '($1).%I') || '), ROW(' || column_list(_others, '($2).%I') || '))',
        'false');
END $$;

CREATE FUNCTION hook_functions_script(_plan trigger_plan) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _automation automations := _plan.automation;
    _fire text := hook_signature(_automation.hook_id, 'fire');
    _query text := hook_signature(_automation.hook_id, 'query');
    _changed text := hook_signature(_automation.hook_id, 'changed');
    _settings text := format('LANGUAGE plpgsql SECURITY DEFINER SET jit = off SET search_path = %s %s',
        array_to_string(ARRAY(SELECT quote_ident(s) FROM unnest(_automation.schemas) s WHERE s !~ '^pg_temp') || 'pg_temp'::text, ', '),
        (SELECT string_agg(format('SET %s = %L', s.key, s.value), ' ') FROM jsonb_each_text(reading_settings()) s));
BEGIN
    RETURN concat(
        format('CREATE OR REPLACE FUNCTION %s RETURNS pg_catalog.trigger %s AS %L;', _fire, _settings, fire_function_body(_plan)),
        -- pg_restore --no-acl opens every function to PUBLIC, and this one would give away its owner's rights.
        format('CREATE OR REPLACE FUNCTION %s RETURNS pg_catalog.jsonb %s AS %L;', _query, _settings, format($body$
            DECLARE
                _answer pg_catalog.jsonb;
            BEGIN
                IF pg_catalog.has_function_privilege('public', %L, 'EXECUTE') THEN
                    RAISE insufficient_privilege USING MESSAGE = 'this trigger''s functions are open to everybody, as after a restore',
                        HINT = 'A worker closes them, once the database is active.';
                END IF;
                EXECUTE $1 INTO _answer;
                RETURN _answer;
            END $body$, _query)),
        -- It is inlined into WHEN.
        format('CREATE OR REPLACE FUNCTION %s RETURNS pg_catalog.bool LANGUAGE sql IMMUTABLE AS %L;', _changed,
               'SELECT ' || difference_sql(watched_columns(_plan))),
        (SELECT string_agg(format('ALTER FUNCTION %s OWNER TO %s;', f, owner_role(_automation.owner)::regrole), '')
         FROM unnest(ARRAY[_fire, _query, _changed]) f),
        format('REVOKE ALL ON FUNCTION %s, %s FROM PUBLIC; GRANT EXECUTE ON FUNCTION %s TO PUBLIC;', _fire, _query, _changed),
        -- Whoever adds a partition copies the triggers to it.
        (SELECT format('GRANT EXECUTE ON FUNCTION %s TO %s;', _fire, c.relowner::regrole) FROM pg_class c
         WHERE c.oid = _automation.relation AND c.relkind = 'p'));
END $$;

-- Statement triggers miss what is written straight to a partition, or routed to one. So a table in a partition tree,
-- now or later, is noted by the row trigger instead.
CREATE FUNCTION hook_script(_plan trigger_plan) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _automation automations := _plan.automation;
    _events jsonb := noting_spec(_automation) -> 'events';
    _table text := format('%L::pg_catalog.regclass', _automation.relation);
    _is_in_tree text := format('pg_catalog.pg_partition_root(%s) IS NOT NULL', _table);
    _is_plain boolean := starts_with(_plan.source, 'ONLY ');
    _has_changed text := CASE WHEN NOT (_plan.writes OR _events ? 'update') THEN 'false' WHEN cardinality(_plan.inputs) = 0 THEN 'true' ELSE
        format('CASE WHEN %s THEN %s(OLD.*, NEW.*) ELSE true END', has_columns_sql(_table, watched_columns(_plan)), hook_function(_automation.hook_id, 'changed')) END;
BEGIN
    RETURN hook_functions_script(_plan) || (
        SELECT string_agg(format('CREATE OR REPLACE TRIGGER %I AFTER %s ON %s %s WHEN (%s) EXECUTE FUNCTION %s();', trigger_name(_automation, g.suffix),
                                 g.events, _automation.relation, g.level, g.condition, hook_function(_automation.hook_id, 'fire')), '')
        FROM (VALUES
            ('', CASE WHEN _plan.writes THEN 'INSERT OR DELETE' ELSE 'INSERT' END, 'FOR EACH ROW', _is_in_tree, true),
            ('_insert', 'INSERT', 'REFERENCING NEW TABLE AS changed_rows', 'NOT ' || _is_in_tree, _is_plain AND _events ? 'insert'),
            ('_delete', 'DELETE', 'REFERENCING OLD TABLE AS changed_rows', 'NOT ' || _is_in_tree, _is_plain AND _plan.writes),
            ('_truncate', 'TRUNCATE', '', 'true', _plan.writes),
            ('_update', 'UPDATE', 'FOR EACH ROW', _has_changed, _has_changed <> 'false' OR EXISTS (
                SELECT FROM pg_trigger t WHERE (t.tgrelid, t.tgname) = (_automation.relation, trigger_name(_automation, '_update')::name)))
        ) g(suffix, events, level, condition, is_needed) WHERE g.is_needed)
        -- Any owner can make a function of any name. This fails if WHEN could have taken another's.
        || format('SELECT %L::pg_catalog.regproc;', hook_function(_automation.hook_id, 'changed'));
END $$;

-- Dropping its functions drops the triggers, which otherwise only the table's owner could.
CREATE FUNCTION unhook_script(_caller caller, _automation automations) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN concat(
        (SELECT format('DROP TRIGGER %I ON %s;', t.tgname, _automation.relation) FROM pg_trigger t JOIN pg_class c ON c.oid = t.tgrelid
         WHERE (t.tgrelid, t.tgname) = (_automation.relation, trigger_name(_automation)::name) AND pg_has_role(role_oid(_caller.role), c.relowner, 'USAGE')),
        (SELECT string_agg(format('DROP FUNCTION %s CASCADE;', p.oid::regprocedure), '')
         FROM unnest('{fire,changed,query}'::text[]) job JOIN pg_proc p ON p.oid = to_regprocedure(hook_signature(_automation.hook_id, job))
         WHERE pg_has_role(role_oid(_caller.role), p.proowner, 'USAGE')));
END $$;
