-- Refusals, and the checks of arguments that raise them.

CREATE FUNCTION bad_input(_message text, _hint text) RETURNS void
LANGUAGE plpgsql SET search_path = review_private, review, pg_temp AS $$
BEGIN
    RAISE USING ERRCODE = '22023', MESSAGE = _message, HINT = _hint;
END $$;

CREATE FUNCTION not_allowed(_message text, _hint text) RETURNS void
LANGUAGE plpgsql SET search_path = review_private, review, pg_temp AS $$
BEGIN
    RAISE USING ERRCODE = '42501', MESSAGE = _message, HINT = _hint;
END $$;

CREATE FUNCTION past_limit(_message text, _hint text) RETURNS void
LANGUAGE plpgsql SET search_path = review_private, review, pg_temp AS $$
BEGIN
    RAISE USING ERRCODE = '54000', MESSAGE = _message, HINT = _hint;
END $$;

CREATE FUNCTION wrong_state(_message text, _hint text) RETURNS void
LANGUAGE plpgsql SET search_path = review_private, review, pg_temp AS $$
BEGIN
    RAISE USING ERRCODE = '55000', MESSAGE = _message, HINT = _hint;
END $$;

CREATE FUNCTION check_text(_field text, _text text, _longest int) RETURNS void
LANGUAGE plpgsql SET search_path = review_private, review, pg_temp AS $$
BEGIN
    IF _text IS NULL OR _text !~ '\S' OR length(_text) > _longest THEN
        PERFORM bad_input(format('%s is missing, empty or too long', _field), format('Give 1 to %s characters.', _longest));
    END IF;
END $$;

-- _types maps each valid key to the JSON types that it may have. A null counts as left out.
CREATE FUNCTION check_fields(_what text, _value jsonb, _types jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = review_private, review, pg_temp AS $$
DECLARE
    _keys text := (SELECT string_agg(k, ', ' ORDER BY k) FROM jsonb_object_keys(_types) k);
    _field record;
BEGIN
    IF jsonb_typeof(_value) IS DISTINCT FROM 'object' THEN
        PERFORM bad_input(format('%s is not a mapping', _what), format('Its keys may be: %s.', _keys));
    END IF;
    FOR _field IN SELECT e.key, jsonb_typeof(e.value) AS type FROM jsonb_each(_value) e LOOP
        IF NOT _types ? _field.key THEN
            PERFORM bad_input(format('%s has the unknown key "%s"', _what, left(_field.key, 100)),
                format('The valid ones are: %s.', _keys));
        ELSIF _field.type <> 'null' AND strpos(_types ->> _field.key, _field.type) = 0 THEN
            PERFORM bad_input(format('%s has a %s of the type %s', _what, _field.key, _field.type),
                format('Its type must be %s.', _types ->> _field.key));
        END IF;
    END LOOP;
END $$;
