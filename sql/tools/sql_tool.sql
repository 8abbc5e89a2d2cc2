-- The sql tool. The worker calls these functions in one statement, on the agent's own login, so what the
-- model's statement did commits with its result or not at all.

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

-- A new session takes 3 ms to load and plan sql_tool_record. So if its first statement had no effect, that only returns its
-- result, for the worker's own connections to record. A notification and a write to a foreign table take no transaction id.
-- A function that is declared stable may be called again, whatever it does. NULL and long results need record_returned.
CREATE FUNCTION agents.sql_tool_only_read(result text, is_stable boolean) RETURNS boolean
LANGUAGE sql
RETURN (octet_length(result) <= 100000) IS TRUE AND pg_current_xact_id_if_assigned() IS NULL
       AND (is_stable OR NOT may_have_notified() AND NOT EXISTS (SELECT FROM pg_foreign_table));
COMMENT ON FUNCTION agents.sql_tool_only_read IS 'For the worker: whether a tool''s result need not commit with its statement.';

CREATE FUNCTION agents.sql_tool_record(recorder text, slot jsonb, result text) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _run_id uuid := run_of_role(session_user::text);
    _run runs;
BEGIN
    PERFORM FROM run_keys k WHERE k.run_id = _run_id AND k.recorder_hash = sha256(convert_to(recorder, 'UTF8'));
    IF NOT FOUND THEN
        PERFORM not_allowed('only a live run''s worker records its steps', 'Use the sql tool.');
    END IF;
    _run := lock_live_run(_run_id);
    IF NOT has_events(_run.agent_id, (slot -> 'seq')::int) THEN
        PERFORM refuse_lost_state('steps');
    END IF;
    RETURN record_returned(_run, slot, result);
END $$;
COMMENT ON FUNCTION agents.sql_tool_record IS 'For the worker: records the result of an agent''s sql tool or function tool.';
