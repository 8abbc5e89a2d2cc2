-- An eval's options: checking them, and filling in their defaults.

CREATE FUNCTION expected_columns(_eval evals) RETURNS text[]
LANGUAGE sql IMMUTABLE RETURN ARRAY(SELECT e.value FROM jsonb_each_text((_eval).options -> 'expected') e);

-- The columns that say how an example is used.
CREATE FUNCTION split_and_weight(_eval evals) RETURNS text[]
LANGUAGE sql IMMUTABLE
RETURN array_remove(ARRAY[CASE WHEN jsonb_typeof((_eval).options -> 'split') = 'string' THEN (_eval).options ->> 'split' END,
                          (_eval).options ->> 'weight'], NULL);

CREATE FUNCTION key_columns(_table regclass) RETURNS text[]
LANGUAGE sql STABLE RETURN texts(jsonb_path_query_array(primary_key_of(_table), '$[*].name'));

-- All that is not expected, less a key that only numbers the rows. Such a key would hide an input that is in two splits.
CREATE FUNCTION default_inputs(_eval evals) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT coalesce(array_agg(c.name ORDER BY c.number) FILTER (WHERE NOT c.is_id), array_agg(c.name ORDER BY c.number), '{}')
            FROM (SELECT a.attname::text, a.attnum, (a.attname = ANY (key_columns(_eval.relation)) OR a.attname = 'id')
                                                    AND a.atttypid = ANY ('{int2,int4,int8,uuid}'::regtype[])
                  FROM columns_of(_eval.relation) a) c(name, number, is_id)
            WHERE c.name <> ALL (expected_columns(_eval) || split_and_weight(_eval)));
END $$;

CREATE FUNCTION corrected_trigger(_caller caller, _eval evals) RETURNS trigger_plan
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _plan trigger_plan := plan_trigger(automation_for(_caller, 'trigger', _eval.options ->> 'corrections'));
BEGIN
    IF (_plan.automation).relation <> _eval.relation OR NOT _plan.writes THEN
        PERFORM bad_input(format('the trigger "%s" does not write to %s', (_plan.automation).name, _eval.relation),
            '"corrections" names the trigger that fills the table of examples.');
    END IF;
    RETURN _plan;
END $$;

-- The options under which an agent is asked what the trigger's are.
CREATE FUNCTION options_of_trigger(_plan trigger_plan) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN only_keys((_plan.automation).options, '{prompt,output_schema}') || jsonb_strip_nulls(jsonb_build_object(
        'columns', (SELECT jsonb_agg(c.name) FROM unnest(_plan.inputs) c WHERE c.number NOT IN (SELECT t.number FROM unnest(_plan.targets) t)),
        'expected', (SELECT jsonb_object_agg(w.key, c.name)
                     FROM jsonb_each_text((_plan.automation).options -> 'write') w JOIN unnest(_plan.targets) c ON c.alias = w.value)));
END $$;

-- Merges options into an eval's. A null removes one.
CREATE FUNCTION with_options(_caller caller, _eval evals, _given jsonb) RETURNS evals
LANGUAGE plpgsql AS $$
DECLARE
    _removed text[] := '{}';
BEGIN
    IF jsonb_typeof(_given) = 'object' THEN
        _removed := ARRAY(SELECT e.key FROM jsonb_each(_given) e WHERE e.value = 'null');
        _given := _given - _removed;
    END IF;
    PERFORM check_settings('options', '{
        "columns": {"type": "array", "minItems": 1, "items": {"type": "string"}},
        "expected": {"type": "object", "minProperties": 1, "additionalProperties": {"type": "string"}},
        "score": {"type": "string"},
        "split": {"type": ["string", "object"], "minProperties": 1, "additionalProperties": {"type": "number", "exclusiveMinimum": 0}},
        "weight": {"type": "string"},
        "prompt": {"type": "string"},
        "output_schema": {"type": ["object", "boolean", "string"]},
        "corrections": {"type": "string"},
        "spawn": {"type": "string"}}', _given);
    IF _given ? 'output_schema' THEN
        _given := _given || jsonb_build_object('output_schema', accept_schema('output_schema', _given -> 'output_schema'));
    END IF;
    SELECT _given || coalesce(jsonb_object_agg(f.key, resolve_callback(_caller, f.key, _given ->> f.key, f.arguments)), '{}') INTO _given
    FROM (VALUES ('score', NULL), ('spawn', 'text, text, jsonb, uuid')) f(key, arguments) WHERE _given ? f.key;
    IF _given ?| '{score,spawn}' THEN
        _eval.schemas := _caller.schemas;
    END IF;
    _eval.options := (_eval.options - _removed) || _given;
    IF _given ? 'corrections' THEN
        _eval.options := options_of_trigger(corrected_trigger(_caller, _eval)) || _eval.options;
    END IF;
    -- They are fixed now, so a column that is added later neither reaches agents nor makes each example new.
    _eval.options := jsonb_build_object('columns', default_inputs(_eval)) || _eval.options;
    RETURN _eval;
END $$;

CREATE FUNCTION check_eval(_eval evals) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _inputs text[] := texts(_eval.options -> 'columns');
    _known text[] := ARRAY(SELECT a.attname::text FROM columns_of(_eval.relation) a ORDER BY a.attnum);
BEGIN
    IF NOT EXISTS (SELECT FROM pg_class c WHERE c.oid = _eval.relation) THEN
        PERFORM wrong_state(format('the table of the eval "%s" has been dropped', _eval.name),
            'Its scores can still be read. To run it, drop the eval and make it again.');
    END IF;
    PERFORM unknown_name('column', c, _known, format('The columns of %s are: %s.', _eval.relation, array_to_string(_known, ', ')))
    FROM unnest(_inputs || expected_columns(_eval) || split_and_weight(_eval)) c WHERE c <> ALL (_known);
    PERFORM bad_input(format('the column "%s" is both an input and expected, so agents would see the answer', c), 'Leave it out of "columns".')
    FROM unnest(expected_columns(_eval)) c WHERE c = ANY (_inputs);
    IF NOT _eval.options ?| '{expected,score}' THEN
        PERFORM bad_input('an eval needs "expected" or "score"',
            'Map each key of the result to its column, as in {"expected": {"topic": "label"}}, or name a score function.');
    ELSIF _inputs = '{}' THEN
        PERFORM bad_input(format('%s has no column left to be the input', _eval.relation), 'Name the inputs in "columns".');
    END IF;
END $$;

-- What a definition with no output schema must answer with. It is the schema that a trigger would make.
CREATE FUNCTION schema_of_eval(_eval evals) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(_eval.options -> 'output_schema', schema_of_columns(_eval.relation, _eval.options -> 'expected', ARRAY(
        SELECT (a.attname, NULL, a.attname, a.attnum, a.atttypid, a.atttypmod)::trigger_column FROM columns_of(_eval.relation) a)));
END $$;

CREATE FUNCTION store_eval(_caller caller, _name text, _options jsonb, _is_new boolean, _examples regclass) RETURNS uuid
LANGUAGE plpgsql AS $$
DECLARE
    _eval evals;
BEGIN
    IF _is_new THEN
        PERFORM refuse_eval_for_agent(_caller), check_name('the eval''s name', _name),
                check_relation(_caller, 'examples', _examples, '{r,p,v,m,f}', '{SELECT}');
        INSERT INTO evals (id, owner, user_id, name, relation, options, schemas)
        VALUES (gen_random_uuid(), _caller.owners[1], _caller.user_id, _name, _examples,
                coalesce((SELECT '{"split": "split"}'::jsonb FROM columns_of(_examples) a WHERE a.attname = 'split'), '{}'), _caller.schemas)
        ON CONFLICT DO NOTHING RETURNING * INTO _eval;
        IF NOT FOUND THEN
            PERFORM wrong_state(format('there is an eval "%s" already', _name), 'Change it with alter_eval, drop it, or pick another name.');
        END IF;
    ELSE
        _eval := lock_eval((eval_for(_caller, _name)).id);
    END IF;
    _eval := with_options(_caller, _eval, coalesce(_options, '{}'));
    UPDATE evals e SET options = _eval.options, schemas = _eval.schemas WHERE e.id = _eval.id;
    RETURN _eval.id;
END $$;

CREATE FUNCTION as_caller_store_eval(name text, options jsonb, is_new boolean, examples regclass = NULL) RETURNS uuid
LANGUAGE entry;
