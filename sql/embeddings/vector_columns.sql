-- The columns that can hold an embedding, and what a trigger on an embedding model must be like.

-- A type below its domains. Its name is NULL unless it is real[], double precision[], or one of pgvector's.
CREATE FUNCTION vector_type(_type_id oid, _modifier int, OUT name text, OUT length int)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _type pg_type := (SELECT y FROM pg_type y WHERE y.oid = _type_id);
BEGIN
    IF _type.typtype = 'd' THEN
        SELECT * INTO name, length FROM vector_type(_type.typbasetype, _type.typtypmod);
        length := coalesce(length, checked_length(ARRAY(
            SELECT pg_get_expr(c.conbin, 0) FROM pg_constraint c WHERE c.contypid = _type_id AND c.contype = 'c'), 'VALUE'));
    ELSIF _type_id = ANY ('{float4[],float8[]}'::regtype[]) THEN
        name := 'array';
    ELSIF _type.typname IN ('vector', 'halfvec') AND _type.typnamespace = (SELECT x.extnamespace FROM pg_extension x WHERE x.extname = 'vector') THEN
        name := _type.typname;
        length := nullif(_modifier, -1);
    END IF;
END $$;

-- The length that one of these CHECKs demands of a value, such as cardinality(v) = 384.
CREATE FUNCTION checked_length(_expressions text[], _value text) RETURNS int
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (SELECT min(m[3]::int) FROM unnest(_expressions) e,
                 regexp_match(replace(e, format('(%s IS NULL) OR ', _value), ''),
                              '^\(+(?:[a-z_]+\.)?(cardinality|array_length|vector_dims)\(([^,()]+)(?:, 1)?\) = (\d{1,9})\)+$') m
            WHERE m[2] = _value);
END $$;

CREATE FUNCTION column_length(_table regclass, _column trigger_column) RETURNS int
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((vector_type(_column.type_id, _column.type_modifier)).length, checked_length(ARRAY(
        SELECT pg_get_expr(c.conbin, _table) FROM pg_constraint c
        WHERE c.conrelid = _table AND c.contype = 'c' AND c.conkey = ARRAY[_column.number]), quote_ident(_column.name)));
END $$;

-- Hashes a vector ten times as fast as its text could be. NULL for a column of another type.
CREATE FUNCTION vector_hash_sql(_column trigger_column) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT format('pg_catalog.hash_array_extended(t.%I%s, 0)::pg_catalog.text', _column.name,
                          CASE WHEN y.name <> 'array' THEN '::pg_catalog.float4[]' END)
            FROM vector_type(_column.type_id, _column.type_modifier) y WHERE y.name IS NOT NULL);
END $$;

-- The embedding model whose vectors a trigger writes, or NULL.
CREATE FUNCTION embedding_model_of(_automation automations) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _ref bigint := lookup_definition(owners_of(_automation.owner), _automation.definition);
BEGIN
    RETURN (SELECT m.model FROM definitions d, coalesce(_automation.options ->> 'model', d.spec ->> 'model') m(model)
            WHERE d.ref = _ref AND _automation.options ? 'write' AND is_builtin_loop(d.kind) AND is_embedding_model(m.model));
END $$;

-- The columns that are embedded, in order.
CREATE FUNCTION embedded_columns(_plan trigger_plan) RETURNS trigger_column[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN cardinality(_plan.inputs) > 0 THEN _plan.inputs ELSE ARRAY(
        SELECT (a.attname, NULL, a.attname, a.attnum, a.atttypid, a.atttypmod)::trigger_column FROM columns_of((_plan.automation).relation) a
        WHERE a.attnum <> ALL (ARRAY(SELECT c.number FROM unnest(_plan.key || _plan.targets) c))
          AND (vector_type(a.atttypid, a.atttypmod)).name IS NULL ORDER BY a.attnum) END;
END $$;

-- A row's error has the message without its hint, so each message must be enough to act on.
CREATE FUNCTION check_embedding_trigger(_plan trigger_plan, _definition definitions) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _options jsonb := (_plan.automation).options;
    _column trigger_column := _plan.targets[1];
    _length int := promised_length(_plan.embedding_model, _definition.spec);
    _needed int := column_length((_plan.automation).relation, _column);
BEGIN
    IF (_options -> 'write') - 'embedding' <> '{}' THEN
        PERFORM bad_input(format('"%s" is an embedding model, whose only result key is "embedding"', _plan.embedding_model),
            'Give "write": {"embedding": "the column"}.');
    ELSIF _column.name IS NOT NULL AND (vector_type(_column.type_id, _column.type_modifier)).name IS NULL THEN
        PERFORM bad_input(format('the column "%s" is of type %s, and an embedding needs real[], vector or halfvec', _column.name,
                                 format_type(_column.type_id, _column.type_modifier)), 'Write to a column of one of those types.');
    ELSIF _length <> _needed THEN
        PERFORM bad_input(wrong_length_error(_plan, _length), 'Some models shorten their vectors if asked, with "dimensions" in a definition''s model_params.');
    END IF;
    PERFORM bad_input(format('a trigger that writes embeddings runs many rows in one agent, so it takes no %s', k),
                      'Leave it out. The table''s own CHECKs and triggers see each vector.')
    FROM unnest('{on_complete,completion_check,input_schema,output_schema}'::text[]) k WHERE (_options || _definition.spec) ? k;
    PERFORM bad_input(format('the column "%s" holds no text, so it can''t be embedded', c.name), 'List only columns with text in "columns".')
    FROM unnest(embedded_columns(_plan)) c WHERE c.alias = ANY (_plan.files) OR c.number = _column.number;
END $$;

-- The length that the trigger's vectors must have, or NULL for any.
CREATE FUNCTION needed_length(_plan trigger_plan) RETURNS int
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _ref bigint := lookup_definition(owners_of((_plan.automation).owner), (_plan.automation).definition);
BEGIN
    RETURN coalesce(column_length((_plan.automation).relation, _plan.targets[1]),
                    promised_length(_plan.embedding_model, (SELECT d.spec FROM definitions d WHERE d.ref = _ref)));
END $$;

CREATE FUNCTION wrong_length_error(_plan trigger_plan, _length int) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _column trigger_column := _plan.targets[1];
BEGIN
    RETURN format('the vectors of "%s" have a length of %s, and ', _plan.embedding_model, _length)
        || CASE WHEN column_length((_plan.automation).relation, _column) IS NULL
                THEN format('its "dimensions" are given as %s. Correct that', needed_length(_plan))
                ELSE format('the column "%s" takes %s dimensions. Change the column or the model', _column.name, needed_length(_plan)) END
        || ', and refresh the trigger.';
END $$;
