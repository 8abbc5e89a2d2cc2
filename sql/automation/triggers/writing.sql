-- The job that writes results, in the transaction that closes their tasks. It locks and reads the rows, updates those
-- that are still as their agents saw them, and reads them again to record what it left.
--
-- Each request of the worker's ends with one of these, in "outcomes":
--   {"submitted": ...}   as from submit_results, whose "problem" goes back to the model
--   {"failed": "why"}    nothing that the model says would help
--   "locked"             the agent should sleep, and offer its result again
--   "again"              it was left for the next job
--   "done"               a program has no more answers to write

CREATE TYPE row_write AS (
    row_id bigint,
    -- Among the requests. NULL for a result that was already in hand.
    place int,
    agent_id uuid,
    result jsonb,
    -- Set for a program's answer.
    answer_id bigint,
    -- What update_query needs for this row, and the slots that it sets.
    fields jsonb,
    slots text[],
    -- It ends as written, accepted (with nothing to write), refused, failed, discarded, locked or again.
    verdict text,
    error text
);

CREATE FUNCTION with_verdict(_write row_write, _verdict text, _error text = NULL) RETURNS row_write
LANGUAGE sql IMMUTABLE
RETURN ((_write).row_id, (_write).place, (_write).agent_id, (_write).result, (_write).answer_id, (_write).fields, (_write).slots,
        _verdict, _error)::row_write;

-- The result that a request offers for _task_id, its run's open task. A repeated request offers none.
CREATE FUNCTION offered_write(_request jsonb, _place int, _run runs, _agent agents, _task_id bigint) RETURNS row_write
LANGUAGE plpgsql AS $$
DECLARE
    _write row_write;
BEGIN
    _write.place := _place;
    _write.agent_id := _run.agent_id;
    IF _run.id IS NULL THEN
        RETURN with_verdict(_write, 'discarded');
    ELSIF NOT _request ? 'result' THEN
        PERFORM answer_with_stdout(_run, _request ->> 'stdout');
        SELECT w.id, m.content INTO _write.answer_id, _write.result
        FROM open_tasks t JOIN answers w ON w.task_id = t.id JOIN messages m ON m.id = w.reply_id
        WHERE t.agent_id = _run.agent_id AND w.run_id = _run.id AND (w.verdict = '' OR check_of(_run.id) IS NULL) ORDER BY w.id LIMIT 1;
        RETURN CASE WHEN FOUND THEN _write ELSE with_verdict(_write, 'discarded') END;
    ELSIF _task_id IS NULL OR _task_id <> (_request ->> 'task_id')::bigint THEN
        RETURN with_verdict(_write, 'repeated');
    END IF;
    _write.result := as_result(_agent, (_request ->> 'result')::jsonb);
    _write.error := result_problem(_agent, _write.result);
    _write.verdict := CASE WHEN _write.error IS NOT NULL THEN 'refused' END;
    RETURN _write;
EXCEPTION WHEN data_exception OR program_limit_exceeded THEN
    RETURN with_verdict(_write, 'refused', SQLERRM);
END $$;

CREATE FUNCTION offered_writes(_owner text, _trigger_id uuid, _requests jsonb, _limit int) RETURNS row_write[]
LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT offered_write(q.request, q.place::int, r.run,
                   (SELECT with_schema_of_run(a, r.run) FROM agents a WHERE a.id = (r.run).agent_id),
                   (SELECT (SELECT t.id FROM unanswered_tasks(r.run) t LIMIT 1) FROM transcript_length((r.run).agent_id) stored(events)
                    WHERE (q.request -> 'seq')::int = stored.events OR q.request -> 'slot' = 'null' AND (q.request -> 'seq')::int < stored.events))
        FROM jsonb_array_elements(_requests) WITH ORDINALITY q(request, place)
        LEFT JOIN LATERAL (SELECT ROW(r.*)::runs AS run FROM live_runs r
                           WHERE r.id = (q.request ->> 'run_id')::uuid AND unindexed(r.owner) = _owner AND r.path[1] = _trigger_id OFFSET 0) r ON true
        LIMIT _limit);
END $$;

-- Gives a write its row, and settles the writes that need no look at the table.
CREATE FUNCTION match_row(_plan trigger_plan, _write row_write, _row row_states) RETURNS row_write
LANGUAGE plpgsql AS $$
BEGIN
    IF (_plan.automation).id IS NULL THEN
        PERFORM record_warning(_write.agent_id, 'its result is not written: the trigger has been dropped');
        RETURN with_verdict(_write, 'accepted');
    ELSIF _row.id IS NULL THEN
        PERFORM discard_result(_write.agent_id, 'the row has been deleted, or has a newer agent');
        RETURN with_verdict(_write, 'discarded');
    ELSIF _row.is_sample AND _write.place IS NOT NULL THEN
        UPDATE row_states r SET stage = 'sampled', result = _write.result WHERE r.id = _row.id;
        RETURN with_verdict(_write, 'accepted');
    END IF;
    _write.row_id := _row.id;
    _write.fields := key_fields(_row.key) || jsonb_build_object('id', _row.id, 'user_id', _row.user_id);
    RETURN CASE WHEN _plan.problem IS NULL THEN _write ELSE with_verdict(_write, 'failed', _plan.problem) END;
END $$;

-- Of rows that share an agent, it takes one that can be written, so that the model hears what the table objects to.
CREATE FUNCTION match_rows(_plan trigger_plan, _writes row_write[]) RETURNS row_write[]
LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(SELECT CASE WHEN w.verdict IS NOT NULL THEN w ELSE match_row(_plan, w, (
                            SELECT r FROM row_states r WHERE r.agent_id = w.agent_id AND r.stage <> 'gone'
                            ORDER BY r.stage NOT IN ('running', 'starved', 'ready'), r.is_sample, r.is_reused, r.id LIMIT 1)) END
                 FROM unnest(_writes) w);
END $$;

-- Decides, with the row in hand, what to write to it. JSON has one kind of number, so 3.0 goes into an integer.
CREATE FUNCTION prepare_write(_plan trigger_plan, _write row_write, _stored row_states, _facts row_facts) RETURNS row_write
LANGUAGE plpgsql AS $$
DECLARE
    _row row_states;
    _kept text[];
    _column trigger_column;
    _value jsonb;
    _values jsonb;
BEGIN
    IF _facts.hash IS NULL AND _plan.is_secured THEN
        RETURN with_verdict(_write, 'failed', hidden_row_error(_plan));
    ELSIF _facts.is_locked AND NOT _plan.is_secured THEN
        RETURN with_verdict(_write, 'locked');
    END IF;
    _row := CASE WHEN _facts.hash IS NULL THEN mark_row_gone(_plan, _stored) ELSE settle_row(_plan, _stored, _facts) END;
    IF _row IS DISTINCT FROM _stored THEN
        PERFORM save_row(_row);
    END IF;
    IF _row.stage = 'gone' OR NOT _row.has_room OR _row.agent_hash IS DISTINCT FROM _facts.hash THEN
        PERFORM discard_result(_write.agent_id, 'the row has changed since')
        WHERE _stored.stage NOT IN ('running', 'starved', 'ready') AND NOT is_awaited_by_others(_write.agent_id, _write.row_id);
        RETURN with_verdict(_write, 'discarded');
    END IF;

    _kept := CASE WHEN _plan.overwrites THEN '{}' ELSE kept_slots(_plan, _row, _facts) END;
    FOR _at IN 1..cardinality(_plan.targets) LOOP
        _column := _plan.targets[_at];
        _value := _write.result -> _plan.result_keys[_at];
        CONTINUE WHEN _value IS NULL OR _column.slot = ANY (_kept);
        IF jsonb_typeof(_value) = 'number' AND _column.type_id <> ALL ('{numeric,jsonb,json}'::regtype[]) THEN
            _value := to_jsonb(trim_scale(_value::numeric));
        END IF;
        _write.slots := _write.slots || _column.slot;
        _values := jsonb_set(coalesce(_values, '{}'), ARRAY[_column.name], _value);
    END LOOP;
    IF _values IS NULL AND _row.agent_version <> _plan.version THEN
        PERFORM save_row(abandon_run(_row, 'the trigger has changed since'));
        RETURN with_verdict(_write, 'discarded');
    ELSIF _values IS NULL THEN
        RETURN with_verdict(_write, 'refused', 'the result has nothing to write: give it the keys ' || array_to_string(_plan.result_keys, ', '));
    END IF;
    _write.fields := _write.fields || jsonb_build_object('seen', _facts.xmin, 'new_values', _values);
    RETURN _write;
END $$;

-- For a row that the update did not reach.
CREATE FUNCTION missed_write(_plan trigger_plan, _write row_write, _facts row_facts) RETURNS row_write
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN _facts.xmin IS DISTINCT FROM _write.fields ->> 'seen' THEN with_verdict(_write, 'again') ELSE with_verdict(_write, 'failed',
        format('the write matched no row: a row-level security policy or a trigger of %s stopped it', (_plan.automation).relation)) END;
END $$;

-- A row's state after its write. The row is read again since the table's own triggers, and its types, may have changed
-- what was written.
CREATE FUNCTION written_row(_plan trigger_plan, _write row_write, _row row_states, _facts row_facts) RETURNS row_states
LANGUAGE plpgsql AS $$
BEGIN
    IF _row.is_sample THEN
        PERFORM promote_sample(_plan, _row.agent_id);
    END IF;
    _row.stage := 'written';
    _row.is_sample := false;
    _row.result := NULL;
    _row.written_result := CASE WHEN _write.place IS NULL AND _plan.embedding_model IS NULL
                                THEN nullif(_write.result, completed_result(_row.agent_id)) END;
    _row.error := NULL;
    _row.agent_hash := coalesce(_facts.hash, _row.agent_hash);
    _row.written_hash := _row.agent_hash;
    _row.written_version := _row.agent_version;
    _row.ours := CASE WHEN _write.slots @> _plan.slots THEN _facts.targets ELSE (_row.ours - _write.slots) || only_keys(_facts.targets, _write.slots) END;
    RETURN CASE WHEN _facts.hash IS NULL THEN _row ELSE settle_row(_plan, _row, _facts) END;
END $$;

-- What becomes of a result that was in hand and is not written. A vector that the table refuses would come out the same again.
CREATE FUNCTION end_held_write(_plan trigger_plan, _write row_write) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _row row_states := (SELECT r FROM row_states r WHERE r.id = _write.row_id AND r.stage = 'ready');
BEGIN
    IF _row.id IS NOT NULL THEN
        IF _write.verdict = 'refused' AND _plan.embedding_model IS NOT NULL AND _row.agent_version = _plan.version THEN
            _write.verdict := 'failed';
        END IF;
        _row.changed_at := clock_timestamp() + CASE _write.verdict WHEN 'locked' THEN interval '1 second' ELSE '0' END;
        PERFORM save_row(CASE _write.verdict WHEN 'failed' THEN fail_row(_row, _write.error) WHEN 'refused' THEN refuse_held_result(_row) ELSE _row END);
    END IF;
END $$;

-- A program has exited, so it gets no second try.
CREATE FUNCTION end_answer_write(_write row_write) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    _answer answers;
BEGIN
    IF _write.verdict IN ('locked', 'again', 'discarded') THEN
        RETURN to_jsonb(CASE _write.verdict WHEN 'discarded' THEN 'done' ELSE _write.verdict END);
    END IF;
    DELETE FROM answers w WHERE w.id = _write.answer_id RETURNING * INTO _answer;
    PERFORM CASE WHEN _write.error IS NULL THEN close_task(_answer.task_id, 'completed', _answer.reply_id)
                 ELSE close_task(_answer.task_id, 'failed', NULL, 'check_failed', _write.error) END;
    RETURN CASE WHEN _answer.id IS NULL THEN '"done"' ELSE '"again"' END;
END $$;

-- The agent sleeps for a quarter of the time that its row has been locked so far, between 0.1 and 30 seconds.
CREATE FUNCTION sleep_until_unlocked(_run_id uuid, _agent_id uuid) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _since timestamptz := (SELECT w.since FROM waits w WHERE (w.agent_id, w.call_id) = (_agent_id, 'the write'));
BEGIN
    PERFORM add_wait(caller_of_run(r.id), 'the write', 'submit', 'work', '{}',
                     clock_timestamp() + least(greatest((now() - _since) / 4, interval '100 ms'), interval '30 seconds'))
    FROM live_runs r WHERE r.id = _run_id;
END $$;

CREATE FUNCTION finish_writes(_plan trigger_plan, _requests jsonb, _writes row_write[]) RETURNS job_step
LANGUAGE plpgsql AS $$
DECLARE
    _outcomes jsonb[] := array_fill('"again"'::jsonb, ARRAY[jsonb_array_length(_requests)]);
    _write row_write;
    _request jsonb;
    _submitted jsonb[] := '{}';
    _places int[] := '{}';
    _answers json;
BEGIN
    -- The agent of a result in hand may be asleep for another of its rows, and only its wait would wake it.
    DELETE FROM waits w
    WHERE w.agent_id = ANY (ARRAY(SELECT e.agent_id FROM unnest(_writes) e WHERE e.place IS NOT NULL AND e.verdict NOT IN ('locked', 'again')))
      AND w.call_id = 'the write';
    PERFORM share_results(_writes);
    FOREACH _write IN ARRAY _writes LOOP
        _request := _requests -> (_write.place - 1);
        IF _write.verdict = 'discarded' AND _write.place IS NOT NULL AND is_awaited_by_others(_write.agent_id, _write.row_id) THEN
            _write.verdict := 'again';
        END IF;
        IF _write.verdict = 'failed' THEN
            UPDATE row_states r SET result = _write.result WHERE r.id = _write.row_id;
            PERFORM note_error(_plan.automation, 'a result was not written: ' || _write.error, _write.fields ->> 'user_id');
        END IF;
        IF _write.place IS NULL THEN
            PERFORM end_held_write(_plan, _write);
        ELSIF NOT _request ? 'result' THEN
            _outcomes[_write.place] := end_answer_write(_write);
        ELSIF _write.verdict IN ('written', 'accepted', 'repeated') THEN
            _submitted := _submitted || (_request || jsonb_build_object('is_written', _write.verdict <> 'repeated'));
            _places := _places || _write.place;
        ELSIF _write.verdict = 'locked' THEN
            PERFORM sleep_until_unlocked((_request ->> 'run_id')::uuid, _write.agent_id);
            _outcomes[_write.place] := '"locked"';
        ELSIF _write.verdict <> 'again' THEN
            _outcomes[_write.place] := CASE _write.verdict WHEN 'failed' THEN jsonb_build_object('failed', _write.error)
                WHEN 'refused' THEN jsonb_build_object('submitted', jsonb_build_object('problem', _write.error)) ELSE '{"submitted": null}' END;
        END IF;
    END LOOP;
    IF _places <> '{}' THEN
        _answers := submit_results(to_jsonb(_submitted));
        SELECT array_agg(coalesce((SELECT jsonb_build_object('submitted', a.list -> (array_position(_places, o.place::int) - 1))
                                   WHERE o.place = ANY (_places)), o.outcome) ORDER BY o.place)
        INTO _outcomes FROM unnest(_outcomes) WITH ORDINALITY o(outcome, place), (SELECT _answers::jsonb OFFSET 0) a(list);
    END IF;
    RETURN job_done(to_jsonb(_outcomes));
END $$;

CREATE FUNCTION write_state(_plan trigger_plan, _step text, _state jsonb, _writes row_write[]) RETURNS jsonb
LANGUAGE sql STABLE RETURN job_state(_plan, _step, _state || jsonb_build_object('writes', _writes::text));

-- Reads the rows of the writes that have no verdict, with a lock, or else of those that have been tried.
CREATE FUNCTION read_written_rows(_plan trigger_plan, _state jsonb, _writes row_write[], _locks boolean) RETURNS job_step
LANGUAGE plpgsql AS $$
DECLARE
    _rows jsonb := (SELECT jsonb_agg(w.fields - 'new_values') FROM unnest(_writes) w
                    WHERE CASE WHEN _locks THEN w.verdict IS NULL ELSE w.verdict IN ('written', 'missed') END);
BEGIN
    IF _rows IS NULL THEN
        RETURN finish_writes(_plan, _state -> 'requests', _writes);
    END IF;
    RETURN reading_step(_plan, lookup_query(_plan, false, _locks), _rows, CASE WHEN _plan.is_secured THEN _rows #>> '{0,user_id}' END,
                        write_state(_plan, CASE WHEN _locks THEN 'lock' ELSE 'read' END, _state, _writes), CASE WHEN _locks THEN 'locked' END);
END $$;

-- One statement updates all the rows, unless the table runs code, which may ask for the current agent, or unless that
-- statement has failed. Row by row, it stops after 40 ms, since the rows stay locked until the commit.
CREATE FUNCTION update_rows(_plan trigger_plan, _state jsonb, _writes row_write[]) RETURNS job_step
LANGUAGE plpgsql AS $$
DECLARE
    _is_single boolean := _state @> '{"is_single": true}';
    _next row_write[] := ARRAY(SELECT w FROM unnest(_writes) w WHERE w.verdict IS NULL LIMIT CASE WHEN _is_single THEN 1 END);
BEGIN
    IF cardinality(_next) = 0 OR _is_single AND clock_timestamp() > (_state ->> 'until')::timestamptz THEN
        RETURN read_written_rows(_plan, _state, ARRAY(SELECT with_verdict(w, coalesce(w.verdict, 'again'), w.error) FROM unnest(_writes) w), false);
    END IF;
    RETURN owner_query(update_query(_plan), (_plan.automation).schemas, CASE WHEN cardinality(_next) = 1 THEN (_next[1]).agent_id END,
        (SELECT jsonb_agg(w.fields)::text FROM unnest(_next) w),
        write_state(_plan, 'update', _state || jsonb_build_object('ids', ARRAY(SELECT w.row_id FROM unnest(_next) w)), _writes),
        _catches => true, _lock_timeout => '20 ms', _if_locked => 'locked',
        _settings => jsonb_build_object('agents.writing_for', (_plan.automation).id));
END $$;

CREATE FUNCTION runs_code(_plan trigger_plan) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (_plan).is_secured OR EXISTS (
        SELECT FROM pg_trigger t
        WHERE t.tgrelid = ANY ((_plan).automation.relation::oid || ARRAY(SELECT p.relid::oid FROM pg_partition_tree((_plan).automation.relation) p))
          AND NOT t.tgisinternal AND t.tgtype & 16 > 0 AND NOT starts_with(t.tgname::text, trigger_name((_plan).automation)));
END $$;

-- A key may since have passed to another row with an equal input, which only the notes tell.
CREATE FUNCTION take_notes_before_writing(_plan trigger_plan) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM trigger_notes n WHERE n.hook_id = (_plan.automation).id) THEN
        PERFORM take_notes(_plan, '20 ms');
    END IF;
END $$;

-- _args has the trigger's id, and "requests": those of submit_results, or {run_id, stdout} for a program that has exited.
-- With no request, it writes results that are in hand.
CREATE FUNCTION begin_write_job(_owner text, _args jsonb) RETURNS job_step
LANGUAGE plpgsql AS $$
DECLARE
    _id uuid := _args ->> 'id';
    _automation automations := lock_trigger(_owner, _id);
    _plan trigger_plan := CASE WHEN _automation.id IS NOT NULL THEN plan_trigger(_automation) END;
    _is_single boolean := _plan.problem IS NULL AND runs_code(_plan);
    -- The rows stay locked until the commit, and a writer should wait for that well under 100 ms.
    _limit CONSTANT int := 96;
    _writes row_write[];
    _user_id text;
BEGIN
    PERFORM take_notes_before_writing(_plan) WHERE _automation.id IS NOT NULL;
    IF _args -> 'requests' = '[]' THEN
        _writes := ARRAY(SELECT (r.id, NULL, r.agent_id, r.result, NULL, key_fields(r.key) || jsonb_build_object('id', r.id, 'user_id', r.user_id), NULL,
                                 CASE WHEN _plan.problem IS NOT NULL THEN 'failed' END, _plan.problem)::row_write
                         FROM row_states r WHERE r.trigger_id = _automation.id AND r.stage = 'ready' AND r.changed_at <= now()
                         ORDER BY r.changed_at LIMIT _limit);
    ELSE
        _writes := match_rows(_plan, offered_writes(_owner, _id, _args -> 'requests', _limit));
    END IF;
    IF _plan.is_secured THEN
        _user_id := (SELECT w.fields ->> 'user_id' FROM unnest(_writes) w WHERE w.verdict IS NULL LIMIT 1);
        _writes := ARRAY(SELECT CASE WHEN w.verdict IS NULL AND w.fields ->> 'user_id' IS DISTINCT FROM _user_id THEN with_verdict(w, 'again') ELSE w END
                         FROM unnest(_writes) w);
    END IF;
    RETURN read_written_rows(_plan, jsonb_build_object('requests', _args -> 'requests', 'is_single', _is_single), _writes, true);
END $$;

CREATE FUNCTION end_write_job(_state jsonb, _answer text, _error text) RETURNS job_step
LANGUAGE plpgsql AS $$
DECLARE
    _plan trigger_plan := (_state ->> 'plan')::trigger_plan;
    _writes row_write[] := (_state ->> 'writes')::row_write[];
    _step text := _state ->> 'step';
    _is_answered boolean := _error IS NULL AND _answer <> 'locked';
    _ids bigint[] := texts(_state -> 'ids');
    _facts row_facts[] := CASE WHEN _is_answered AND _step <> 'update' THEN facts_in(_answer) END;
    _rows row_states[];
    _written row_states[] := '{}';
    _next int := 0;
    _write row_write;
BEGIN
    IF _step = 'update' THEN
        IF _is_answered OR cardinality(_ids) = 1 THEN
            _writes := ARRAY(SELECT CASE WHEN w.verdict IS NOT NULL OR w.row_id <> ALL (_ids) THEN w
                WHEN _error IS NOT NULL THEN with_verdict(w, 'refused', format('the table refused the result (%s): %s', (
                    SELECT string_agg(k, ', ') FROM jsonb_object_keys(w.fields -> 'new_values') k), left(_error, 2000)))
                WHEN _answer = 'locked' THEN with_verdict(w, 'locked')
                ELSE with_verdict(w, CASE WHEN a.ids @> to_jsonb(w.row_id) THEN 'written' ELSE 'missed' END) END
                FROM unnest(_writes) w, (SELECT CASE WHEN _is_answered THEN _answer END::jsonb OFFSET 0) a(ids));
        END IF;
        RETURN update_rows(_plan, _state || jsonb_build_object('is_single', true, 'until',
                                                               coalesce((_state ->> 'until')::timestamptz, clock_timestamp() + interval '40 ms')), _writes);
    END IF;

    _rows := states_of(ARRAY(SELECT w.row_id FROM unnest(_writes) w));
    FOR _at IN 1..cardinality(_writes) LOOP
        _write := _writes[_at];
        CONTINUE WHEN CASE WHEN _step = 'lock' THEN _write.verdict IS NOT NULL ELSE _write.verdict NOT IN ('written', 'missed') END;
        _next := _next + 1;
        IF _write.verdict = 'written' THEN
            _written := _written || written_row(_plan, _write, _rows[_at], _facts[_next]);
        ELSE
            _writes[_at] := CASE WHEN _write.verdict = 'missed' THEN missed_write(_plan, _write, _facts[_next])
                                 WHEN _error IS NOT NULL THEN with_verdict(_write, 'failed', 'the row could not be read: ' || _error)
                                 WHEN _answer = 'locked' THEN with_verdict(_write, 'locked')
                                 ELSE prepare_write(_plan, _write, _rows[_at], _facts[_next]) END;
        END IF;
    END LOOP;
    IF _step = 'lock' THEN
        RETURN update_rows(_plan, _state, _writes);
    END IF;
    PERFORM update_states(_written);
    RETURN finish_writes(_plan, _state -> 'requests', _writes);
END $$;
