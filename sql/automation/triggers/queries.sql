-- The SQL that reads and writes a trigger's table. It runs with the owner's rights and search path, and calls the
-- table's row t.

-- What a query found out about one row.
CREATE TYPE row_facts AS (
    -- Of its row_states, where the query was given one.
    id bigint,
    key jsonb,
    -- Of its input. NULL if the row was not found.
    hash uuid,
    bytes int,
    input jsonb,
    -- By slot, the hash of each written column that holds neither NULL nor its default.
    targets jsonb,
    -- "when" is true, as for an insert.
    meets boolean,
    -- "when" is not false with the written columns empty, so a row that has fired before may run again.
    may_run boolean,
    xmin text,
    is_locked boolean
);

-- A row must be the same JSON whoever reads it.
CREATE FUNCTION reading_settings() RETURNS jsonb
LANGUAGE sql IMMUTABLE
RETURN '{"timezone": "UTC", "datestyle": "ISO", "intervalstyle": "postgres", "extra_float_digits": "1", "bytea_output": "hex"}'::jsonb;

CREATE FUNCTION reading_step(_plan trigger_plan, _query text, _argument jsonb, _user_id text, _state jsonb,
                             _if_locked text = NULL) RETURNS job_step
LANGUAGE sql STABLE
RETURN owner_query(_query, (_plan).automation.schemas, NULL, _argument::text, _state, _catches => true, _lock_timeout => '20 ms',
                   _settings => reading_settings() || jsonb_build_object('agents.user_id', coalesce(_user_id, ''), 'jit', 'off'),
                   _if_locked => _if_locked);

CREATE FUNCTION hash_sql(_text text) RETURNS text
LANGUAGE sql STABLE
RETURN format('pg_catalog.encode(pg_catalog.substr(pg_catalog.sha256(pg_catalog.convert_to(%s, ''UTF8'')), 1, 16), ''hex'')', _text);

CREATE FUNCTION column_list(_columns trigger_column[], _format text = 't.%I') RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT string_agg(format(_format, c.name, c.alias), ', ') FROM unnest(_columns) c);
END $$;

-- "when", on rows named new and old. A bare column is the new row's.
CREATE FUNCTION condition_sql(_automation automations, _new text, _old text = NULL) RETURNS text
LANGUAGE sql STABLE
RETURN CASE WHEN NOT (_automation).options ? 'when' THEN 'true' ELSE
    format(E'(SELECT (SELECT (%s\n) FROM %s new) FROM %s old)', (_automation).options ->> 'when', _new,
           coalesce(_old, format('(SELECT (NULL::%s).*)', (_automation).relation))) END;

-- Virtual generated columns are NULL in the rows that a trigger is given. This computes them.
CREATE FUNCTION with_virtual_columns(_table regclass, _rows text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((
        SELECT format('(SELECT %s FROM %s stored)', string_agg(concat(
                   '(' || pg_get_expr(d.adbin, _table) || ')::' || format_type(a.atttypid, a.atttypmod) || ' AS ', quote_ident(a.attname)),
                   ', ' ORDER BY a.attnum), _rows)
        FROM columns_of(_table) a LEFT JOIN pg_attrdef d ON (d.adrelid, d.adnum, a.attgenerated) = (_table, a.attnum, 'v')
        HAVING count(d.adnum) > 0), _rows);
END $$;

-- The agent's input. Unless "columns" lists them, written columns are null in it, so a result is not its own input.
CREATE FUNCTION input_sql(_plan trigger_plan, _to_json text = 'to_jsonb') RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN cardinality((_plan).inputs) > 0
                THEN format('(SELECT pg_catalog.%s(given.*) FROM (SELECT %s) given)', _to_json, column_list((_plan).inputs, 't.%I AS %I'))
                WHEN (_plan).writes
                THEN format('(pg_catalog.to_jsonb(t.*) || %L::pg_catalog.jsonb)', (SELECT jsonb_object_agg(c.name, NULL::text) FROM unnest((_plan).targets) c))
                ELSE format('pg_catalog.%s(t.*)', _to_json) END;
END $$;

CREATE FUNCTION targets_sql(_plan trigger_plan) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT format('pg_catalog.jsonb_strip_nulls(%s)', coalesce(string_agg(format(
                'pg_catalog.jsonb_build_object(%L, CASE WHEN NOT t.%I IS NULL %s THEN %s END)', c.slot, c.name,
                CASE WHEN d.is_constant THEN format('AND %s <> pg_catalog.concat((%s)::%s)', v.text, d.expression,
                                                    format_type(c.type_id, c.type_modifier)) END,
                coalesce(vector_hash_sql(c), hash_sql(v.text))), ' || '), '''{}'''))
            FROM unnest(_plan.targets) c, column_default((_plan.automation).relation, c) d, format('pg_catalog.concat(t.%I)', c.name) v(text));
END $$;

-- "when", with the written columns empty.
CREATE FUNCTION rerun_condition_sql(_plan trigger_plan) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN condition_sql(_plan.automation, (
        SELECT format('(SELECT %s)', string_agg(CASE WHEN c.name IS NULL THEN format('t.%I', a.attname)
                                                     ELSE format('CASE WHEN false THEN t.%1$I END AS %1$I', a.attname) END, ', ' ORDER BY a.attnum))
        FROM columns_of((_plan.automation).relation) a LEFT JOIN unnest(_plan.targets) c ON c.number = a.attnum AND c.slot <> ALL (_plan.input_slots)));
END $$;

-- What an input's hash is of. Nulls don't count in a whole row, so that adding a column makes no result stale.
CREATE FUNCTION hashed_text_sql(_plan trigger_plan, _input text) RETURNS text
LANGUAGE sql STABLE
RETURN format('%s(%s)::pg_catalog.text', CASE WHEN cardinality((_plan).inputs) = 0 THEN 'pg_catalog.jsonb_strip_nulls' END, _input);

-- A row_facts in JSON. Its input, and its condition, are there only where those expressions are true.
CREATE FUNCTION facts_sql(_plan trigger_plan, _with_input text, _with_condition text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _automation automations := _plan.automation;
    _conditions text := '''meets'', true, ''may_run'', true';
BEGIN
    IF _automation.options ? 'when' AND _with_condition <> 'false' THEN
        _conditions := format('''meets'', CASE WHEN %1$s THEN %2$s IS TRUE END, ''may_run'', CASE WHEN %1$s THEN %3$s IS NOT FALSE END',
            _with_condition, condition_sql(_automation, '(SELECT t.*)'), rerun_condition_sql(_plan));
    END IF;
    RETURN format(
        $sql$(SELECT pg_catalog.jsonb_build_object(
                  'key', pg_catalog.jsonb_build_array(%s), 'hash', %s, 'bytes', %s, 'targets', %s,
                  'input', CASE WHEN %s AND pg_catalog.octet_length(i.text) <= %s THEN i.value END, 'xmin', t.xmin, %s)
              FROM (SELECT i.value, %s FROM (SELECT %s OFFSET 0) i(value) OFFSET 0) i(value, text))$sql$,
        column_list(_plan.key), hash_sql('i.text'), input_bytes_sql(_plan.files, 'i.value', 'i.text'), targets_sql(_plan),
        _with_input, max_row_bytes(_plan.files), _conditions,
        hashed_text_sql(_plan, 'i.value'), input_sql(_plan));
END $$;

-- The same hash as facts_sql gives.
CREATE FUNCTION input_hash(_plan trigger_plan, _input jsonb) RETURNS uuid
LANGUAGE sql STABLE
RETURN short_hash(CASE WHEN cardinality((_plan).inputs) > 0 THEN _input
                       ELSE jsonb_strip_nulls(_input - ARRAY(SELECT c.name FROM unnest((_plan).targets) c)) END::text);

CREATE FUNCTION composite_key_fields(_key jsonb) RETURNS jsonb
LANGUAGE sql IMMUTABLE RETURN (SELECT jsonb_object_agg('k' || e.place, e.value) FROM jsonb_array_elements(_key) WITH ORDINALITY e(value, place));

-- A key as the queries below take it. It has no subquery, so that it is inlined.
CREATE FUNCTION key_fields(_key jsonb) RETURNS jsonb
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN jsonb_array_length(_key) = 1 THEN jsonb_set('{}', '{k1}', _key -> 0) ELSE composite_key_fields(_key) END;

-- The rows of $1, as k, and the comparison of their keys with the table's.
CREATE FUNCTION given_keys(_plan trigger_plan, _operator text, OUT source text, OUT comparison text)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    SELECT format('pg_catalog.jsonb_to_recordset($1::pg_catalog.jsonb) k(id pg_catalog.int8, checks pg_catalog.bool, '
                  'seen pg_catalog.text, new_values pg_catalog.jsonb, %s)', string_agg(format('k%s %s', c.ordinality, format_type(c.type_id, -1)), ', ')),
           format('(%s) %s (%s)', column_list(_plan.key), _operator, string_agg('k.k' || c.ordinality, ', '))
    INTO source, comparison FROM unnest(_plan.key) WITH ORDINALITY c;
END $$;

-- Gathers the facts f of a query into one array, which ends early once it holds 8 MB of inputs.
CREATE FUNCTION gathering_sql(_facts text) RETURNS text
LANGUAGE sql STABLE
RETURN format($sql$SELECT coalesce(pg_catalog.jsonb_agg(page.f), '[]') FROM (
                       SELECT found.f, pg_catalog.sum(pg_catalog.pg_column_size(found.f))
                                           OVER (ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS bytes_before
                       FROM (%s OFFSET 0) found(f)) page
                   WHERE coalesce(page.bytes_before, 0) < 8000000$sql$, _facts);

-- The facts of each row in $1. A row that another transaction has locked is read without its lock.
CREATE FUNCTION lookup_query(_plan trigger_plan, _with_input boolean, _locks boolean) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _keys record := given_keys(_plan, '=');
    _row text := format('SELECT %s FROM %s t WHERE %s', facts_sql(_plan, _with_input::text, CASE WHEN _with_input THEN 'k.checks' ELSE 'false' END),
                        _plan.source, _keys.comparison);
BEGIN
    RETURN gathering_sql(format($sql$SELECT pg_catalog.jsonb_build_object('id', k.id) || coalesce(%s, '{}') FROM %s$sql$,
        format(CASE WHEN _locks THEN $sql$(%1$s FOR NO KEY UPDATE SKIP LOCKED), (%1$s) || '{"is_locked": true}'$sql$ ELSE '(%s)' END, _row),
        _keys.source));
END $$;

-- The facts of the rows that follow the key in $1, if it has one.
CREATE FUNCTION page_query(_plan trigger_plan, _is_first boolean, _rows int, _with_condition boolean) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _keys record := given_keys(_plan, '>');
    _page text := format('SELECT %s FROM %s t WHERE %s ORDER BY %s LIMIT %s', facts_sql(_plan, (NOT _plan.writes)::text, _with_condition::text),
                         _plan.source, CASE WHEN _is_first THEN 'true' ELSE _keys.comparison END, column_list(_plan.key), _rows);
BEGIN
    RETURN gathering_sql(CASE WHEN _is_first THEN format('SELECT p.* FROM (%s) p', _page)
                              ELSE format('SELECT p.* FROM (SELECT * FROM %s LIMIT 1) k, LATERAL (%s) p', _keys.source, _page) END);
END $$;

-- Writes the new_values of each row in $1 that is still as it was seen, and returns their ids.
CREATE FUNCTION update_query(_plan trigger_plan) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _keys record := given_keys(_plan, '=');
BEGIN
    RETURN format(
        $sql$WITH written AS (
                 UPDATE %s t SET (%s) = (SELECT %s FROM pg_catalog.jsonb_populate_record(t.*, k.new_values) given)
                 FROM %s WHERE %s AND t.xmin::pg_catalog.text = k.seen RETURNING k.id)
             SELECT coalesce(pg_catalog.jsonb_agg(written.id), '[]') FROM written$sql$,
        _plan.source, column_list(_plan.targets, '%I'), column_list(_plan.targets, 'given.%I'), _keys.source, _keys.comparison);
END $$;
