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
    FOR _row IN EXECUTE query LOOP
        _line := pg_catalog.row_to_json(_row);
        _room := _room OPERATOR(pg_catalog.-) pg_catalog.octet_length(_line) OPERATOR(pg_catalog.-) 1;
        IF _room OPERATOR(pg_catalog.<) 0 THEN
            RETURN pg_catalog.format(E'[%s]\nThe result was cut off after %s whole rows. Select less, or use LIMIT and OFFSET.',
                coalesce(nullif(pg_catalog.array_to_string(_lines, ','), ''), pg_catalog.left(_line, 25000)), _count);
        END IF;
        _lines := pg_catalog.array_append(_lines, _line);
        _count := _count OPERATOR(pg_catalog.+) 1;
    END LOOP;
    RETURN pg_catalog.format('[%s]', pg_catalog.array_to_string(_lines, ','));
END $$;
COMMENT ON FUNCTION agents.sql_tool_run IS 'For the worker: runs the statement of an agent''s sql tool, with the caller''s rights.';

CREATE FUNCTION agents.sql_tool_record(recorder text, slot jsonb, result text) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
DECLARE
    _run runs;
BEGIN
    SELECT r.* INTO _run FROM run_keys k JOIN runs r ON r.id = k.run_id
    WHERE k.run_id = run_of_role(session_user::text) AND k.recorder_hash = sha256(convert_to(recorder, 'UTF8'));
    IF NOT FOUND THEN
        PERFORM not_allowed('only a live run''s worker records its steps', 'Use the sql tool.');
    END IF;
    PERFORM record_result(lock_live_run(_run.id), slot, result, false);
    RETURN events_from(_run.agent_id, (slot -> 'seq')::int);
END $$;
COMMENT ON FUNCTION agents.sql_tool_record IS 'For the worker: records the result of an agent''s sql tool.';
