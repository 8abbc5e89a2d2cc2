-- The sql tool. The worker calls both functions in one statement, on the agent's own login, so the
-- model's statement commits with its result or not at all.

-- It runs under the agent's search path, so it has no SET clause and qualifies every name.
CREATE FUNCTION agents.sql_tool_run(query text, returns_rows boolean) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    _row record;
    _line pg_catalog.text;
    _lines pg_catalog.text[] := '{}';
    _count pg_catalog.int8 := 0;
    _room pg_catalog.int8 := 100000;
BEGIN
    IF NOT returns_rows THEN
        EXECUTE query;
        GET DIAGNOSTICS _count = ROW_COUNT;
        RETURN pg_catalog.format('{"rows_affected":%s}', _count);
    END IF;
    -- Every row is fetched, shown or not, since fetching it may be what has an effect.
    FOR _row IN EXECUTE query LOOP
        _count := _count OPERATOR(pg_catalog.+) 1;
        CONTINUE WHEN _room OPERATOR(pg_catalog.<) 0;
        _line := pg_catalog.row_to_json(_row);
        _room := _room OPERATOR(pg_catalog.-) pg_catalog.octet_length(_line) OPERATOR(pg_catalog.-) 1;
        IF _room OPERATOR(pg_catalog.>=) 0 THEN
            _lines := pg_catalog.array_append(_lines, _line);
        END IF;
    END LOOP;
    IF _room OPERATOR(pg_catalog.<) 0 THEN
        RETURN pg_catalog.format(E'[%s]\nThe result was cut off after %s of %s rows. Select less, or use LIMIT and OFFSET.',
            CASE WHEN _lines[1] IS NULL THEN pg_catalog.left(_line, 25000) ELSE pg_catalog.array_to_string(_lines, ',') END,
            pg_catalog.cardinality(_lines), _count);
    END IF;
    RETURN pg_catalog.format('[%s]', pg_catalog.array_to_string(_lines, ','));
END $$;
COMMENT ON FUNCTION agents.sql_tool_run IS 'For the worker: runs the statement of an agent''s sql tool, with the caller''s rights.';

-- It is often the first call of a new session, which has to load and plan all that it names. So it names little.
CREATE FUNCTION agents.sql_tool_record(recorder text, slot jsonb, result text) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _run_id uuid := run_of_role(session_user::text);
    _seq int := slot -> 'seq';
    _run runs;
BEGIN
    PERFORM FROM run_keys k WHERE k.run_id = _run_id AND k.recorder_hash = sha256(convert_to(recorder, 'UTF8'));
    IF NOT FOUND THEN
        PERFORM not_allowed('only a live run''s worker records its steps', 'Use the sql tool.');
    END IF;
    _run := lock_live_run(_run_id);
    PERFORM FROM events e WHERE e.agent_id = _run.agent_id AND e.seq = _seq - 1;
    IF NOT FOUND THEN
        PERFORM refuse_lost_state('steps') WHERE NOT has_events(_run.agent_id, _seq);
    END IF;
    RETURN record_returned(_run, slot, result);
END $$;
COMMENT ON FUNCTION agents.sql_tool_record IS 'For the worker: records the result of an agent''s sql tool or function tool.';
