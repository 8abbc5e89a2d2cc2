-- The four kinds of error, each with a hint, and the checks of arguments that raise them.

CREATE FUNCTION bad_input(_message text, _hint text) RETURNS void
LANGUAGE sql RETURN refuse('22023', _message, _hint);

CREATE FUNCTION not_allowed(_message text, _hint text) RETURNS void
LANGUAGE sql RETURN refuse('42501', _message, _hint);

CREATE FUNCTION past_limit(_message text, _hint text) RETURNS void
LANGUAGE sql RETURN refuse('54000', _message, _hint);

CREATE FUNCTION wrong_state(_message text, _hint text) RETURNS void
LANGUAGE sql RETURN refuse('55000', _message, _hint);

-- One error for a missing agent, a hidden one and an expired token, so that it reveals nothing.
CREATE FUNCTION no_such_agent() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM not_allowed('no such agent, resource or token, or no right to use it this way',
        'Check the id. An agent needs a grant or a live token. An owner sees only its own trees, '
        'and an end user''s only with agents.user_id or agents.all_users set.');
END $$;

CREATE FUNCTION unknown_name(_what text, _name text, _known text[], _advice text = NULL) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM bad_input(format('unknown %s "%s"', _what, left(_name, 100)),
        concat_ws(' ', 'Did you mean "' || nearest(coalesce(_name, ''), _known) || '"?',
            coalesce(_advice, 'The valid ones are: ' || array_to_string(_known, ', ') || '.')));
END $$;

CREATE FUNCTION require_argument(_name text, _is_given boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT _is_given THEN
        PERFORM bad_input(format('%s is NULL', _name), format('Pass a value for %s.', _name));
    END IF;
END $$;

CREATE FUNCTION check_name(_what text, _name text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF _name IS NULL OR length(_name) NOT BETWEEN 1 AND 200 OR _name ~ '[[:cntrl:]]' THEN
        PERFORM bad_input(format('%s is missing or malformed', _what),
            'Use 1 to 200 characters, with no control characters.');
    END IF;
END $$;

CREATE FUNCTION check_usd(_what text, _amount numeric) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    -- NaN sorts above every number.
    IF _amount IS NULL OR _amount NOT BETWEEN 0 AND 1e9 OR _amount <> round(_amount, 18) THEN
        PERFORM bad_input(format('%s is %s', _what, coalesce(left(_amount::text, 40), 'NULL')),
            'Give an amount of US dollars from 0 to 1,000,000,000, with at most 18 decimal places.');
    END IF;
END $$;

CREATE FUNCTION check_fits(_what text, _schema jsonb, _value jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _violation text := schema_violation(_what, coalesce(_schema, 'true')::text, _value::text);
BEGIN
    IF _violation IS NOT NULL THEN
        PERFORM bad_input(format('%s does not fit its schema %s', _what, _violation),
            'Change the value at that path to what the schema asks for.');
    END IF;
END $$;

-- Checks an object of settings. _properties maps each valid key to its JSON Schema.
CREATE FUNCTION check_settings(_what text, _properties jsonb, _value jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _key text;
BEGIN
    IF jsonb_typeof(_value) IS DISTINCT FROM 'object' THEN
        PERFORM bad_input(format('%s is not a JSON object', _what), 'Pass an object, such as ''{}''.');
    END IF;
    FOR _key IN SELECT k FROM jsonb_object_keys(_value) k WHERE NOT _properties ? k LOOP
        PERFORM unknown_name(_what || ' key', _key, ARRAY(SELECT jsonb_object_keys(_properties)));
    END LOOP;
    PERFORM check_fits(_what, jsonb_build_object('properties', _properties), _value);
END $$;

-- JSON Schema takes 5.0 for an integer, which neither a column nor the worker does. It changes an object's own values only.
CREATE FUNCTION with_trimmed_numbers(_object jsonb) RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (SELECT coalesce(jsonb_object_agg(e.key, CASE jsonb_typeof(e.value)
                       WHEN 'number' THEN to_jsonb(trim_scale(e.value::numeric)) ELSE e.value END), '{}')
            FROM jsonb_each(_object) e);
END $$;

CREATE FUNCTION texts(_array jsonb) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF _array IS NULL THEN
        RETURN '{}';
    END IF;
    RETURN ARRAY(SELECT jsonb_array_elements_text(_array));
END $$;
