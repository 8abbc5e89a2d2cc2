-- Setting a call aside, so that a chat can answer while an approval waits.
--
-- Every provider wants a call's result before the next message. So the call gets an interim result, and its tasks and
-- its wait are marked with that result's index. Once the approval is decided, a copy of the call is added to the
-- transcript under the id that the wait now has. The loop runs it like any other, and so at most once.

CREATE FUNCTION set_aside_id(_seq int, _call_id text) RETURNS text
LANGUAGE sql STABLE RETURN format('aside_%s_%s', _seq, left(encode(sha256(convert_to(_call_id, 'UTF8')), 'hex'), 12));

-- Returns the interim result, which is to take the next index.
CREATE FUNCTION set_aside(_wait waits) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    _seq int := event_count(_wait.agent_id);
BEGIN
    UPDATE tasks t SET set_aside_at = _seq
    WHERE t.agent_id = _wait.agent_id AND t.closed_at IS NULL AND t.is_shown AND t.set_aside_at IS NULL;
    UPDATE waits w SET set_aside_at = _seq, call_id = set_aside_id(_seq, w.call_id), check_at = w.until
    WHERE w.agent_id = _wait.agent_id AND w.set_aside_at IS NULL;
    RETURN CASE _wait.waiting_for
        WHEN 'approval' THEN jsonb_build_object('pending', 'this call has not run: it waits for a person''s approval',
                                                'approval_id', _wait.targets[1])
        ELSE '{"pending": "this question still waits for its answer"}' END
        || '{"hint": "Do not make it again. You will get its result later. Answer the next message meanwhile."}';
END $$;

-- The calls that a reply had left when one was set aside. An answer is left out, since it was written without that call's result.
CREATE FUNCTION calls_set_aside(_agent_id uuid, _seq int) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _reply events := last_event(_agent_id, 'assistant', _seq);
    _done text[] := ARRAY(SELECT e.detail ->> 'call_id' FROM events e WHERE e.agent_id = _agent_id AND e.seq > _reply.seq AND e.seq < _seq);
BEGIN
    RETURN (SELECT jsonb_agg(jsonb_build_object('id', set_aside_id(_seq, c.call ->> 'id'), 'type', 'function', 'function',
                       jsonb_build_object('name', c.call -> 'name', 'arguments', (c.call -> 'arguments')::text)) ORDER BY c.place)
            FROM read_event(_reply) r, jsonb_array_elements(r.tool_calls) WITH ORDINALITY c(call, place)
            WHERE array_position(_done, c.call ->> 'id') IS NULL AND c.call ->> 'name' NOT IN ('submit', 'report_failure')
              AND NOT (_reply.detail ? 'is_cut_short' AND c.place = jsonb_array_length(r.tool_calls)));
END $$;

-- Adds two events: which message the agent goes back to, and its calls. They name no model, so each API is sent
-- them in its own form, as it is a fallback model's.
CREATE FUNCTION bring_back(_run_id uuid, _seq int, _item_id bigint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _run runs := (SELECT r FROM runs r WHERE r.id = _run_id FOR NO KEY UPDATE);
    _at int := call_to_bring_back(_run.agent_id);
    _texts text;
BEGIN
    IF _at IS NULL OR event_count(_run.agent_id) <> _seq THEN
        RETURN;
    END IF;
    WITH back AS (
        UPDATE tasks t SET set_aside_at = NULL WHERE t.agent_id = _run.agent_id AND t.closed_at IS NULL AND t.set_aside_at = _at RETURNING t.*)
    SELECT string_agg(task_text(_run, t.message_id, 8000), E'\n\n' ORDER BY t.id) INTO _texts FROM back t;
    UPDATE waits w SET set_aside_at = NULL, check_at = NULL WHERE w.agent_id = _run.agent_id AND w.set_aside_at = _at;
    PERFORM append_event(_run, _seq, _item_id, 'notice',
        user_item(E'Your pending call no longer waits. Its result follows. Then answer the earlier message that it was for:\n' || _texts), '{}');
    PERFORM append_event(_run, _seq + 1, _item_id + 1, 'assistant',
        jsonb_build_object('role', 'assistant', 'tool_calls', calls_set_aside(_run.agent_id, _at))::text,
        jsonb_build_object('api', 'chat', 'model', '', 'repeats', _at));
END $$;

-- A model that repeats a call which it has set aside would have it approved, and run, twice.
CREATE FUNCTION refuse_repeated_request(_agent_id uuid, _tool text, _arguments jsonb) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM wrong_state('the same call already waits for approval', 'You will get its result later. Answer without it.')
    FROM waits w WHERE w.agent_id = _agent_id AND w.set_aside_at IS NOT NULL AND w.tool = _tool
                   AND (SELECT k.args = _arguments FROM asks k WHERE k.id = w.targets[1]);
END $$;
