-- Copying a table's rows to eval_examples. The caller reads them with its own rights, and hands them to us.

CREATE FUNCTION max_examples() RETURNS int
LANGUAGE sql IMMUTABLE RETURN 100000;

-- The condition for the rows that hold a person's value.
CREATE FUNCTION corrected_rows_sql(_caller caller, _plan trigger_plan) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _rows record;
BEGIN
    SELECT coalesce(jsonb_agg(shown_key((_plan.automation).binding, r.key)) FILTER (WHERE acts_for(_caller, r.user_id)), '[]') AS keys,
           bool_or(NOT acts_for(_caller, r.user_id)) AS hides_some
    INTO _rows FROM row_states r WHERE r.trigger_id = (_plan.automation).id AND r.stage <> 'gone' AND (r.stage = 'kept' OR r.kept <> '{}');
    IF _rows.hides_some THEN
        RAISE NOTICE 'the rows of end users are left out' USING HINT = 'To use them too, first run: SET agents.all_users = on;';
    END IF;
    RETURN (SELECT format('(%s) IN (SELECT * FROM pg_catalog.jsonb_to_recordset(%L) k(%s))', string_agg(format('t.%I', c.name), ', '), _rows.keys,
                          string_agg(format('%I %s', c.name, format_type(c.type_id, c.type_modifier)), ', '))
            FROM unnest(_plan.key) c);
END $$;

CREATE FUNCTION examples_script(_caller caller, _name text) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    _eval evals := lock_eval((eval_for(_caller, _name)).id);
    _key text[] := key_columns(_eval.relation);
BEGIN
    PERFORM check_eval(_eval);
    RETURN format('SELECT ARRAY(SELECT pg_catalog.to_jsonb(r.*) FROM (SELECT %s FROM %s t WHERE %s %s LIMIT %s) r)',
        CASE WHEN takes_whole_row(with_score_function(_eval)) THEN 't.*' ELSE (
            SELECT string_agg(DISTINCT format('t.%I', c), ', ')
            FROM unnest(_key || texts(_eval.options -> 'columns') || expected_columns(_eval) || split_and_weight(_eval)) c) END,
        _eval.relation,
        CASE WHEN _eval.options ? 'corrections' THEN corrected_rows_sql(_caller, corrected_trigger(_caller, _eval)) ELSE 'true' END,
        (SELECT 'ORDER BY ' || string_agg(format('t.%I', c), ', ') FROM unnest(_key) c),
        max_examples() + 1);
END $$;

CREATE FUNCTION as_caller_examples_script(name text) RETURNS text
LANGUAGE entry;

CREATE FUNCTION as_split(_text text) RETURNS text
LANGUAGE sql IMMUTABLE RETURN nullif(lower(btrim(_text, E' \t\r\n')), '');

-- A hash of the input decides, so an example stays in its split while others come and go.
CREATE FUNCTION split_by_shares(_shares jsonb, _input jsonb) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _at numeric := ('x' || left(short_hash(_input::text)::text, 8))::bit(32)::bigint / 2::numeric ^ 32;
BEGIN
    RETURN (SELECT as_split(s.key) FROM (SELECT e.key, sum(e.value::numeric) OVER (ORDER BY e.key COLLATE "C") / sum(e.value::numeric) OVER () AS up_to
                                         FROM jsonb_each(_shares) e) s
            WHERE _at < s.up_to ORDER BY s.up_to LIMIT 1);
END $$;

-- A row with no split has a NULL one, and a weight that is no number is NULL.
CREATE FUNCTION parse_examples(_eval evals, _rows jsonb[]) RETURNS SETOF eval_examples
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _inputs text[] := texts(_eval.options -> 'columns');
    _key text[] := key_columns(_eval.relation);
    _split jsonb := _eval.options -> 'split';
    _weight text := _eval.options ->> 'weight';
    _is_whole boolean := takes_whole_row(_eval);
BEGIN
    RETURN QUERY
    SELECT short_hash(concat(_eval.id, r.input, row_number() OVER (PARTITION BY r.input ORDER BY r.split IS NULL, r.place))),
           _eval.id, _eval.owner, _eval.user_id, r.split, r.place::int, nullif(only_keys(r.fields, _key), '{}'), r.input,
           (SELECT coalesce(jsonb_object_agg(e.key, r.fields -> e.value), '{}') FROM jsonb_each_text(_eval.options -> 'expected') e),
           CASE WHEN _weight IS NULL THEN 1 WHEN jsonb_typeof(r.fields -> _weight) = 'number' THEN (r.fields -> _weight)::numeric END,
           CASE WHEN _is_whole THEN r.fields END
    FROM (SELECT given.*, i.input, CASE jsonb_typeof(_split) WHEN 'string' THEN as_split(given.fields ->> (_split #>> '{}'))
                                                             WHEN 'object' THEN split_by_shares(_split, i.input) ELSE 'valid' END AS split
          FROM unnest(_rows) WITH ORDINALITY given(fields, place), only_keys(given.fields, _inputs) i(input)) r;
END $$;

-- How a message names an example.
CREATE FUNCTION example_label(_example eval_examples) RETURNS text
LANGUAGE sql STABLE RETURN left(coalesce((_example).key, (_example).input)::text, 200);

CREATE FUNCTION check_examples(_eval evals, _examples eval_examples[]) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _count record;
BEGIN
    SELECT count(x.split) AS used, count(*) - count(x.split) AS left_out,
           count(x.split) FILTER (WHERE x.expected <> '{}' AND jsonb_strip_nulls(x.expected) = '{}') AS unlabelled
    INTO _count FROM unnest(_examples) x;
    IF _count.used < 2 THEN
        PERFORM bad_input(format('too few examples: %s has %s%s, and an eval needs at least 2', _eval.relation, _count.used,
                                 CASE WHEN _eval.options ? 'corrections' THEN ' that people have corrected' WHEN _count.left_out > 0 THEN ' with a split' END),
            'Add rows. With 100 in a split, a score is known to within about 0.1.');
    END IF;
    PERFORM bad_input(format('an example is in two splits, %s: %s', string_agg(DISTINCT '"' || x.split || '"', ' and '), left(x.input::text, 200)),
                      concat('Keep each input in one split, or a score on held-out examples means nothing. The rows are ',
                             coalesce(left(string_agg(x.key::text, ', '), 500), 'those with that input'), '.'))
    FROM unnest(_examples) x WHERE x.split IS NOT NULL GROUP BY x.input HAVING min(x.split) <> max(x.split);
    PERFORM bad_input(format('the weight of the example %s is not a number of 0 or more', example_label(x)), 'Give each row a weight.')
    FROM unnest(_examples) x WHERE x.split IS NOT NULL AND (x.weight BETWEEN 0 AND 1e15) IS NOT TRUE;
    PERFORM past_limit(format('the example %s is too large', example_label(x)), 'An input may be 1 MB of JSON. Leave a column out of "columns".')
    FROM unnest(_examples) x WHERE octet_length(x.input::text) > max_row_bytes(_eval.files);
    IF _count.left_out > 0 THEN
        RAISE NOTICE '% rows have no split, and are left out', _count.left_out;
    END IF;
    IF _count.unlabelled > 0 THEN
        RAISE NOTICE '% examples expect only null', _count.unlabelled USING HINT = 'If they have no label yet, leave them out with a view.';
    END IF;
END $$;

-- Results that answered another question can't be compared with new ones.
CREATE FUNCTION forget_outdated_trials(_before evals, _eval evals) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _count bigint;
BEGIN
    IF (_before.prompt, _before.output_schema) IS DISTINCT FROM (_eval.prompt, _eval.output_schema) THEN
        DELETE FROM eval_trials t
        WHERE t.eval_id = _eval.id AND (_before.prompt IS DISTINCT FROM _eval.prompt OR t.definition_id <> ALL (ARRAY(
            SELECT d.id FROM definitions d WHERE d.owner = ANY (owners_of(_eval.owner) || ''::text) AND d.spec ? 'output_schema')));
        GET DIAGNOSTICS _count = ROW_COUNT;
        IF _count > 0 THEN
            RAISE NOTICE 'the eval''s prompt or output schema has changed, so % results are outdated', _count
                USING HINT = 'run_eval buys them again. The schema follows the types, checks and comments of the expected columns.';
        END IF;
    END IF;
END $$;

CREATE FUNCTION store_examples(_caller caller, _name text, _rows jsonb[]) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = on SET plan_cache_mode = force_custom_plan AS $$
DECLARE
    _before evals := lock_eval((eval_for(_caller, _name)).id);
    _eval evals := with_score_function(_before);
    _examples eval_examples[];
    _changed uuid[];
BEGIN
    IF cardinality(_rows) > max_examples() THEN
        PERFORM past_limit(format('%s has over %s examples', _eval.relation, max_examples()), 'Make the eval on a view that samples them.');
    END IF;
    _eval.prompt := _eval.options ->> 'prompt';
    _eval.output_schema := schema_of_eval(_eval);
    _eval.files := ARRAY(SELECT f FROM unnest(file_columns(_eval.relation, '{}', '{}')) f WHERE _eval.options -> 'columns' ? f);
    _examples := ARRAY(SELECT x FROM parse_examples(_eval, _rows) x);
    PERFORM check_examples(_eval, _examples), forget_outdated_trials(_before, _eval);
    UPDATE evals e
    SET prompt = _eval.prompt, output_schema = _eval.output_schema, files = _eval.files, score_query = _eval.score_query, score_hash = _eval.score_hash
    WHERE e.id = _eval.id;

    _changed := ARRAY(SELECT c.id FROM (
        SELECT x.id, x.expected, x.whole_row FROM unnest(_examples) x WHERE x.split IS NOT NULL
        EXCEPT
        SELECT x.id, x.expected, x.whole_row FROM eval_examples x
        WHERE x.eval_id = _eval.id AND _eval.score_hash IS NOT DISTINCT FROM _before.score_hash) c);
    DELETE FROM eval_examples x WHERE x.id = ANY (ARRAY(
        SELECT gone.id FROM (SELECT * FROM eval_examples old WHERE old.eval_id = _eval.id EXCEPT SELECT * FROM unnest(_examples)) gone));
    INSERT INTO eval_examples SELECT * FROM unnest(_examples) x WHERE x.split IS NOT NULL ON CONFLICT DO NOTHING;
    DELETE FROM eval_trials t
    WHERE t.eval_id = _eval.id AND (SELECT true FROM eval_examples x WHERE x.id = t.example_id) IS NULL
      AND (SELECT true FROM agents a WHERE a.id = t.agent_id) IS NULL;
    PERFORM score_again(ARRAY(SELECT t.id FROM eval_trials t WHERE t.example_id = ANY (_changed)
                              UNION
                              SELECT t.id FROM eval_trials t WHERE t.eval_id = _eval.id AND t.status IN ('unscored', 'stopped')));
END $$;

CREATE FUNCTION as_caller_store_examples(name text, examples jsonb[]) RETURNS void
LANGUAGE entry;

-- Runs with the caller's rights and search path. The settings fix how values look in JSON, so that an input has one
-- hash in every session.
CREATE FUNCTION read_examples(_script text) RETURNS jsonb[]
LANGUAGE plpgsql SET TimeZone = 'UTC' SET DateStyle = 'ISO, MDY' SET IntervalStyle = 'postgres' SET bytea_output = 'hex'
SET extra_float_digits = 1 AS $$
DECLARE
    _examples pg_catalog.jsonb[];
BEGIN
    EXECUTE _script INTO _examples;
    RETURN _examples;
END $$;

-- Reads an eval's table again, and returns the name that it was given.
CREATE FUNCTION load_eval(_name text) RETURNS text
LANGUAGE sql
BEGIN ATOMIC
    SELECT as_caller_store_examples(_name, read_examples(as_caller_examples_script(_name)));
    SELECT agents.create_runner();
    SELECT _name;
END;

CREATE FUNCTION examples_of_split(_eval evals, _split text) RETURNS uuid[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _ids uuid[] := ARRAY(SELECT x.id FROM eval_examples x WHERE x.eval_id = _eval.id AND x.split = as_split(_split) ORDER BY x.place);
BEGIN
    PERFORM require_argument('split', _split IS NOT NULL);
    IF cardinality(_ids) < 2 THEN
        PERFORM bad_input(
            CASE WHEN _ids = '{}' THEN format('the split "%s" of the eval "%s" is empty: it has no examples', left(_split, 100), _eval.name)
                 ELSE format('too few examples: the split "%s" of the eval "%s" has 1, and a score needs at least 2', _split, _eval.name) END,
            format('Its examples are in: %s. %s', (
                SELECT left(string_agg(format('%s (%s)', s.split, s.count), ', ' ORDER BY s.split), 500)
                FROM (SELECT x.split, count(*) FROM eval_examples x WHERE x.eval_id = _eval.id GROUP BY 1) s),
                CASE WHEN _eval.options ? 'split' THEN 'Add rows to it, or pick another.' ELSE 'The option "split" divides them.' END));
    END IF;
    RETURN _ids;
END $$;
