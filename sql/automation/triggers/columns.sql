-- Which columns a trigger means. It knows them by number, so it follows a rename, and takes no new column of an old
-- name for the one that was dropped. automations.binding has an entry {number, name, slot} for each:
--
--   {"key": [entry, ...], "columns": {"the name in the options": entry, ...}, "shape": ..., "types": ...}
--
-- The name is the last one seen, for a restore, which gives columns new numbers. The slot names it in row_states.ours.

CREATE FUNCTION columns_of(_table regclass) RETURNS SETOF pg_attribute
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT a.* FROM pg_attribute a WHERE a.attrelid = _table AND a.attnum > 0 AND NOT a.attisdropped;
END;

CREATE FUNCTION only_keys(_object jsonb, _keys text[]) RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (SELECT coalesce(jsonb_object_agg(e.key, e.value), '{}') FROM jsonb_each(_object) e WHERE e.key = ANY (_keys));
END $$;

CREATE FUNCTION short_hash(_text text) RETURNS uuid
LANGUAGE sql STABLE RETURN encode(substr(sha256(convert_to(_text, 'UTF8')), 1, 16), 'hex')::uuid;

CREATE FUNCTION hash_key(_trigger_id uuid, _key jsonb) RETURNS uuid
LANGUAGE sql STABLE RETURN short_hash(_trigger_id::text || _key::text);

CREATE FUNCTION written_columns(_options jsonb) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ARRAY(SELECT w.value FROM jsonb_each_text(_options -> 'write') w);
END $$;

-- The category of a type decides how its values look in JSON, so a key can go from int to bigint but not to text.
CREATE FUNCTION primary_key_of(_table regclass) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT coalesce(jsonb_agg(jsonb_build_object('number', a.attnum, 'name', a.attname, 'category',
                                (SELECT y.typcategory FROM pg_type y WHERE y.oid = a.atttypid)) ORDER BY k.place), '[]')
            FROM pg_constraint c, unnest(c.conkey) WITH ORDINALITY k(number, place), columns_of(_table) a
            WHERE c.conrelid = _table AND c.contype = 'p' AND a.attnum = k.number);
END $$;

-- The entry as the table has it now, or NULL if its column is gone.
CREATE FUNCTION follow_column(_table regclass, _entry jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT _entry || jsonb_build_object('number', a.attnum, 'name', a.attname) FROM columns_of(_table) a
            WHERE coalesce(a.attnum = (_entry ->> 'number')::int2, a.attname = _entry ->> 'name'));
END $$;

-- What else of a table the trigger's functions spell out, so that they are made anew when it changes.
CREATE FUNCTION shape_of(_table regclass) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT jsonb_build_array(_table::text, CASE WHEN bool_or(a.attgenerated = 'v') THEN array_agg(a.attname ORDER BY a.attnum) END)
            FROM columns_of(_table) a);
END $$;

-- Adds "types": a hash of which columns are bound, and one of how the written ones spell their values.
CREATE FUNCTION make_binding(_automation automations, _key jsonb, _columns jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN jsonb_build_object('shape', shape_of(_automation.relation), 'key', _key, 'columns', _columns, 'types', (
        SELECT concat(hashtext(string_agg(a.attnum::text, ' ' ORDER BY a.attnum)), ' ', hashtext(string_agg(concat(
                   format_type(a.atttypid, a.atttypmod), ARRAY(SELECT l.enumlabel FROM pg_type y, pg_enum l
                       WHERE y.oid = a.atttypid AND l.enumtypid = ANY (ARRAY[y.oid, y.typelem, y.typbasetype]) ORDER BY l.enumsortorder)),
                   ' ' ORDER BY a.attnum) FILTER (WHERE e.key = ANY (written_columns(_automation.options)))))
        FROM jsonb_each(_columns) e JOIN columns_of(_automation.relation) a ON a.attnum = (e.value ->> 'number')::int2));
END $$;

CREATE FUNCTION followed_binding(_automation automations) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN make_binding(_automation,
        CASE WHEN NOT _automation.options ? 'write' THEN primary_key_of(_automation.relation) ELSE to_jsonb(ARRAY(
            SELECT coalesce(follow_column(_automation.relation, e), e) FROM jsonb_array_elements(_automation.binding -> 'key') e)) END,
        (SELECT coalesce(jsonb_object_agg(e.key, coalesce(follow_column(_automation.relation, e.value), e.value)), '{}')
         FROM jsonb_each(_automation.binding -> 'columns') e));
END $$;

-- For new or altered options. A name in _given means the column that has it now. Any other keeps its column while that
-- lasts. A column keeps its slot, and one that takes another's place takes its slot, so values copied to it stay ours.
CREATE FUNCTION new_binding(_automation automations, _given jsonb = NULL) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _bound jsonb := followed_binding(_automation) -> 'columns';
    _named text[] := texts(nullif(_given -> 'columns', 'null')) || written_columns(jsonb_strip_nulls(_given));
BEGIN
    RETURN make_binding(_automation, primary_key_of(_automation.relation), (
        WITH chosen AS (
            SELECT alias, coalesce(CASE WHEN alias = ANY (_named) THEN by_name END, follow_column(_automation.relation, _bound -> alias),
                                   by_name, jsonb_build_object('name', alias)) AS entry
            FROM unnest(texts(_automation.options -> 'columns') || written_columns(_automation.options)) alias,
                 follow_column(_automation.relation, jsonb_build_object('name', alias)) by_name)
        SELECT coalesce(jsonb_object_agg(c.alias, c.entry || jsonb_build_object('slot', coalesce(
                   (SELECT b.value ->> 'slot' FROM jsonb_each(_bound) b WHERE b.value -> 'number' = c.entry -> 'number' LIMIT 1),
                   CASE WHEN NOT EXISTS (SELECT FROM chosen other WHERE other.entry -> 'number' = _bound -> c.alias -> 'number')
                        THEN _bound -> c.alias ->> 'slot' END,
                   concat(c.alias, ' ', c.entry ->> 'number')))), '{}')
        FROM chosen c));
END $$;

CREATE TYPE trigger_column AS (alias text, slot text, name text, number int2, type_id oid, type_modifier int);

CREATE FUNCTION bound_columns(_automation automations, _aliases text[]) RETURNS trigger_column[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT (alias, e.entry ->> 'slot', a.attname, a.attnum, a.atttypid, a.atttypmod)::trigger_column
                 FROM unnest(_aliases) WITH ORDINALITY given(alias, place)
                 CROSS JOIN LATERAL (SELECT _automation.binding -> 'columns' -> alias) e(entry)
                 LEFT JOIN columns_of(_automation.relation) a ON a.attnum = (e.entry ->> 'number')::int2
                 ORDER BY given.place);
END $$;

-- A column's default, or its domain's. One that is not constant can't be told from a person's value by comparing.
CREATE FUNCTION column_default(_table regclass, _column trigger_column, OUT expression text, OUT is_constant boolean)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _tree pg_node_tree := coalesce((SELECT d.adbin FROM pg_attrdef d WHERE (d.adrelid, d.adnum) = (_table, _column.number)),
                                   (SELECT y.typdefaultbin FROM pg_type y WHERE y.oid = _column.type_id));
BEGIN
    IF _tree IS NOT NULL THEN
        expression := pg_get_expr(_tree, _table);
        is_constant := _tree::text !~ 'SQLVALUEFUNCTION' AND NOT EXISTS (
            SELECT FROM regexp_matches(_tree::text, 'funcid (\d+)', 'g') f(id) JOIN pg_proc p ON p.oid = f.id[1]::oid
            WHERE p.provolatile <> 'i');
    END IF;
END $$;

-- A trigger is shown every row, so its owner must be allowed to read them all. That is checked at each write.
CREATE FUNCTION rights_problem(_role oid, _table regclass) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT has_table_privilege(_role, _table, 'SELECT') THEN
        RETURN format('role "%s" lacks SELECT on %s', pg_get_userbyid(_role), _table);
    ELSIF NOT has_table_privilege(_role, _table, 'TRIGGER') THEN
        RETURN format('role "%s" lacks TRIGGER on %s', pg_get_userbyid(_role), _table);
    END IF;
    RETURN (SELECT format('%s has row-level security, and another owner', _table) FROM pg_class c
            WHERE c.oid = _table AND c.relrowsecurity AND NOT pg_has_role(_role, c.relowner, 'USAGE'));
END $$;

-- A result is stale once this has changed.
CREATE FUNCTION trigger_version(_automation automations) RETURNS uuid
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _ref bigint := lookup_definition(owners_of(_automation.owner), _automation.definition);
BEGIN
    RETURN short_hash(concat((SELECT d.id FROM definitions d WHERE d.ref = _ref),
                             only_keys(_automation.options, '{prompt,model,output_schema,type_config,columns,write}')));
END $$;

-- A trigger, as its table is now.
CREATE TYPE trigger_plan AS (
    automation automations,
    version uuid,
    writes boolean,
    overwrites boolean,
    is_paused boolean,
    -- Set if it writes that model's vectors (sql/embeddings).
    embedding_model text,
    -- The table, as a query names it.
    source text,
    key trigger_column[],
    -- Empty for all the columns.
    inputs trigger_column[],
    targets trigger_column[],
    -- The key of the result that each target gets.
    result_keys text[],
    -- The inputs that are attachments.
    files text[],
    -- The slots of the targets: all, those that are inputs too, and those whose default is not constant.
    slots text[],
    input_slots text[],
    changing_slots text[],
    -- Row-level security applies to the trigger's owner, so a query may miss rows, and must be for one end user.
    is_secured boolean,
    -- Why no row can be read or written now.
    problem text
);

CREATE FUNCTION plan_trigger(_automation automations) RETURNS trigger_plan
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _table regclass := _automation.relation;
    _role oid := owner_role(_automation.owner);
    _advice CONSTANT text := 'Once the table is as it should be, call alter_agent_trigger, and then refresh_trigger.';
    _plan trigger_plan;
BEGIN
    _plan.version := trigger_version(_automation);
    _plan.writes := _automation.options ? 'write';
    _plan.overwrites := _automation.options @> '{"overwrite": true}';
    _plan.is_paused := _automation.options @> '{"paused": true}';
    _plan.embedding_model := embedding_model_of(_automation);
    SELECT concat(CASE c.relkind WHEN 'r' THEN 'ONLY ' END, _table),
           c.relrowsecurity AND c.relforcerowsecurity AND (SELECT NOT (r.rolsuper OR r.rolbypassrls) FROM pg_roles r WHERE r.oid = _role)
    INTO _plan.source, _plan.is_secured FROM pg_class c WHERE c.oid = _table;
    IF NOT FOUND THEN
        _plan.automation := _automation;
        _plan.problem := 'its table has been dropped';
        RETURN _plan;
    END IF;

    _automation.binding := followed_binding(_automation);
    _plan.automation := _automation;
    _plan.key := ARRAY(SELECT (NULL, NULL, a.attname, a.attnum, a.atttypid, a.atttypmod)::trigger_column
                       FROM jsonb_array_elements(_automation.binding -> 'key') WITH ORDINALITY k(entry, place), columns_of(_table) a
                       WHERE a.attnum = (k.entry ->> 'number')::int2 ORDER BY k.place);
    _plan.inputs := bound_columns(_automation, texts(_automation.options -> 'columns'));
    _plan.files := file_columns(_table, _plan.inputs, _plan.key);
    _plan.targets := bound_columns(_automation, written_columns(_automation.options));
    _plan.result_keys := ARRAY(SELECT jsonb_object_keys(_automation.options -> 'write'));
    SELECT coalesce(array_agg(c.slot), '{}'),
           coalesce(array_agg(c.slot) FILTER (WHERE c.number IN (SELECT i.number FROM unnest(_plan.inputs) i)), '{}'),
           coalesce(array_agg(c.slot) FILTER (WHERE NOT (column_default(_table, c)).is_constant), '{}')
    INTO _plan.slots, _plan.input_slots, _plan.changing_slots FROM unnest(_plan.targets) c;
    _plan.problem := coalesce(
        rights_problem(_role, _table),
        CASE WHEN _plan.writes AND (_automation.binding -> 'key' <> primary_key_of(_table) OR cardinality(_plan.key) = 0)
             THEN format('the primary key of %s has changed. %s', _table, _advice) END,
        (SELECT format('the column "%s" of %s has been dropped. %s', c.alias, _table, _advice)
         FROM unnest(_plan.inputs || _plan.targets) c WHERE c.name IS NULL LIMIT 1),
        (SELECT format('role "%s" lacks UPDATE on the column "%s" of %s', pg_get_userbyid(_role), c.name, _table)
         FROM unnest(_plan.targets) c WHERE NOT has_column_privilege(_role, _table, c.number, 'UPDATE') LIMIT 1));
    RETURN _plan;
END $$;
