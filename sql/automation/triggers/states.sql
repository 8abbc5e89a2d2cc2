-- The state of a row: what follows from the facts about it, and how that is shown.

-- How an agent's latest task ended, or NULL while it is open. It returns a set so that Postgres inlines it.
CREATE FUNCTION last_outcome(_agent_id uuid) RETURNS TABLE (outcome task_outcome, error text, reply_id uuid)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT t.state, t.error, t.reply_id FROM task_states t WHERE t.agent_id = _agent_id ORDER BY t.closed_at DESC, t.id DESC LIMIT 1;
END;

-- The state in trigger_rows. Nothing is stored when an agent fails or is resumed, so _outcome says that.
CREATE FUNCTION shown_state(_row row_states, _outcome task_outcome, _version uuid, _is_paused boolean) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN (_row).wants_sample OR (_row).wish IS NOT NULL AND NOT _is_paused OR (_row).stage = 'ready' THEN 'pending'
            WHEN (_row).stage IN ('running', 'starved')
            THEN CASE WHEN _outcome IS NULL THEN 'pending' WHEN _outcome = 'completed' THEN 'written' ELSE 'failed' END
            WHEN (_row).stage = 'sampled' THEN CASE WHEN (_row).agent_version = _version THEN 'sampled' ELSE 'stale' END
            WHEN (_row).stage IN ('written', 'kept') AND (_row).has_room AND (_row).written_version <> _version THEN 'stale'
            WHEN (_row).stage = 'written' THEN 'written' WHEN (_row).stage = 'kept' THEN 'kept'
            WHEN (_row).stage = 'stale' THEN 'stale' WHEN (_row).stage = 'failed' THEN 'failed' ELSE 'missing' END;

CREATE FUNCTION outcome_of_row(_row row_states) RETURNS task_outcome
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF _row.stage NOT IN ('running', 'starved') THEN
        RETURN NULL;
    END IF;
    RETURN (SELECT t.outcome FROM last_outcome(_row.agent_id) t);
END $$;

-- Whether a result is on its way: from an agent at work, from one that waits for its budget, or already in hand.
CREATE FUNCTION is_in_flight(_row row_states) RETURNS boolean
LANGUAGE sql STABLE RETURN (_row).stage IN ('ready', 'starved') OR (_row).stage = 'running' AND outcome_of_row(_row) IS NULL;

CREATE FUNCTION blank_row(_automation automations, _key jsonb) RETURNS row_states
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _row row_states;
BEGIN
    _row.trigger_id := _automation.id;
    _row.owner := _automation.owner;
    _row.key := _key;
    _row.key_hash := hash_key(_automation.id, _key);
    _row.stage := 'missing';
    _row.depth := 0;
    _row.wish_tick := 0;
    _row.wants_sample := false;
    _row.is_sample := false;
    _row.is_new := false;
    _row.is_reused := false;
    _row.runs_alone := false;
    _row.has_room := true;
    _row.ours := '{}';
    _row.kept := '{}';
    RETURN _row;
END $$;

-- Under a deferrable key, one row may arrive before another has left. A delete is then of the older one, and never of
-- one that arrived in the same command. All else is about the newer one.
CREATE FUNCTION find_row(_automation automations, _key jsonb, _delete trigger_notes = NULL) RETURNS row_states
LANGUAGE plpgsql AS $$
DECLARE
    _hash uuid := hash_key(_automation.id, _key);
    _row row_states;
BEGIN
    SELECT * INTO _row FROM row_states r WHERE r.key_hash = _hash AND (r.arrival = _delete.xact || ' ' || _delete.command) IS NOT TRUE
    ORDER BY r.stage = 'gone', CASE WHEN _delete.id IS NULL THEN -r.id ELSE r.id END LIMIT 1;
    RETURN CASE WHEN FOUND THEN _row ELSE blank_row(_automation, _key) END;
END $$;

-- The caller holds the trigger's lock.
CREATE FUNCTION update_states(_rows row_states[]) RETURNS void
LANGUAGE plpgsql SET enable_hashjoin = off SET enable_mergejoin = off AS $$
BEGIN
    UPDATE row_states r
    SET user_id = n.user_id, key = n.key, key_hash = n.key_hash, stage = n.stage, changed_at = n.changed_at,
        depth = n.depth, look_at = n.look_at, wish = n.wish, wants_sample = n.wants_sample, wish_tick = n.wish_tick,
        agent_id = n.agent_id, agent_hash = n.agent_hash, agent_version = n.agent_version, input_bytes = n.input_bytes,
        is_sample = n.is_sample, input = n.input, result = n.result, error = n.error, cost_usd = n.cost_usd,
        ours = n.ours, written_hash = n.written_hash, written_version = n.written_version, is_new = n.is_new,
        has_room = n.has_room, kept = n.kept, types = n.types, needs_usd = n.needs_usd,
        is_reused = n.is_reused, runs_alone = n.runs_alone, written_result = n.written_result
    -- The fence makes the array the outer side of the join (sql/README.md).
    FROM unnest(_rows) n, LATERAL (SELECT n.id OFFSET 0) wanted WHERE r.id = wanted.id;
END $$;

CREATE FUNCTION save_row(_row row_states) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _ text;
BEGIN
    IF _row.id IS NULL THEN
        _row.id := nextval('ticks');
        INSERT INTO row_states VALUES (_row.*);
    ELSE
        _ := update_states(ARRAY[_row]);
    END IF;
END $$;

-- In the order of _ids, with NULL for one that is gone.
CREATE FUNCTION states_of(_ids bigint[]) RETURNS row_states[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT (SELECT r FROM row_states r WHERE r.id = wanted.id) FROM unnest(_ids) wanted(id));
END $$;

CREATE FUNCTION discard_result(_agent_id uuid, _reason text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM record_warning(a.id, 'its result is not written: ' || _reason), request_stop(a, 'cancel') FROM agents a
    WHERE a.id = _agent_id AND NOT is_group_agent(a);
END $$;

-- Gives up the row's agent and its result. What was in flight is wished for again, so that the row converges.
-- The agent goes on if other rows share it.
CREATE FUNCTION abandon_run(_row row_states, _reason text) RETURNS row_states
LANGUAGE plpgsql AS $$
BEGIN
    IF _row.stage NOT IN ('running', 'starved', 'ready', 'sampled', 'failed') THEN
        RETURN _row;
    ELSIF is_in_flight(_row) THEN
        PERFORM discard_result(_row.agent_id, _reason) WHERE _row.stage <> 'ready' AND NOT is_awaited_by_others(_row.agent_id, _row.id);
        IF _row.is_sample AND _row.stage <> 'ready' THEN
            _row.wants_sample := true;
        ELSE
            _row.wish := greatest(_row.wish, 'check');
        END IF;
        _row.look_at := coalesce(_row.look_at, clock_timestamp());
    END IF;
    _row.stage := 'missing';
    _row.agent_id := NULL;
    _row.agent_hash := NULL;
    _row.is_reused := false;
    _row.result := NULL;
    _row.error := NULL;
    RETURN _row;
END $$;

-- A deleted row's state lasts until the notes of its transaction are read, since the row may have moved.
CREATE FUNCTION mark_row_gone(_plan trigger_plan, _row row_states) RETURNS row_states
LANGUAGE plpgsql AS $$
BEGIN
    _row := abandon_run(_row, format('%s has no row with the key %s', (_plan.automation).relation, shown_key((_plan.automation).binding, _row.key)));
    _row.stage := 'gone';
    _row.look_at := NULL;
    RETURN _row;
END $$;

-- For a row that can get no agent, or whose result can't be written. A result in hand is kept for a refresh.
CREATE FUNCTION fail_row(_row row_states, _error text) RETURNS row_states
LANGUAGE plpgsql AS $$
BEGIN
    IF _row.stage NOT IN ('running', 'starved') OR NOT is_in_flight(_row) THEN
        IF _row.result IS NULL AND _row.input IS NULL THEN
            _row.agent_hash := NULL;
        END IF;
        _row.stage := 'failed';
        _row.error := left(_error, 2000);
    END IF;
    _row.look_at := NULL;
    _row.wish := NULL;
    _row.wants_sample := false;
    RETURN _row;
END $$;

CREATE FUNCTION hidden_row_error(_plan trigger_plan) RETURNS text
LANGUAGE sql STABLE
RETURN format('a row-level security policy of %s hides the row from role "%s"', (_plan).automation.relation, owner_name((_plan).automation.owner));

CREATE FUNCTION cancelled_row_error() RETURNS text
LANGUAGE sql IMMUTABLE RETURN 'the batch was cancelled before this row had an agent. refresh_trigger runs it.';

CREATE FUNCTION too_large_error(_bytes int) RETURNS text
LANGUAGE sql STABLE
RETURN CASE WHEN _bytes <= 1048576 THEN 'the row''s files are too large: the limit is 20 MiB for each, and 40 MiB for all. Make them smaller.'
            ELSE format('the row is too large: it is %s bytes, and the limit is 1048576. Give the agent fewer "columns".', _bytes) END;

-- The slots of the columns that hold a person's value.
CREATE FUNCTION kept_slots(_plan trigger_plan, _row row_states, _facts row_facts) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF _row.ours @> _facts.targets THEN
        RETURN '{}';
    END IF;
    RETURN ARRAY(SELECT e.key FROM jsonb_each(_facts.targets) e
                 WHERE e.value IS DISTINCT FROM _row.ours -> e.key AND e.key <> ALL (_plan.input_slots));
END $$;

-- Brings a row's state up to date with what the table holds.
CREATE FUNCTION settle_row(_plan trigger_plan, _row row_states, _facts row_facts) RETURNS row_states
LANGUAGE plpgsql AS $$
DECLARE
    _kept text[];
    _is_all_kept boolean;
    _types text := (_plan.automation).binding ->> 'types';
    _is_cleared boolean := false;
BEGIN
    IF _row.ours IS NULL THEN
        _row.ours := _facts.targets;
        IF _row.stage = 'written' AND _row.wish IS NULL THEN
            _row.written_hash := _facts.hash;
            _row.agent_hash := _facts.hash;
        END IF;
    ELSIF _row.is_new AND _plan.changing_slots <> '{}' THEN
        _row.ours := _row.ours || only_keys(_facts.targets, _plan.changing_slots);
    ELSIF _row.types <> _types AND split_part(_row.types, ' ', 1) = split_part(_types, ' ', 1) THEN
        -- A migration has respelled the values, and no person has set one since the last look.
        _row.ours := _row.ours || only_keys(_facts.targets - _row.kept, ARRAY(SELECT jsonb_object_keys(_row.ours)));
    END IF;
    _row.types := _types;
    _row.is_new := false;
    _kept := kept_slots(_plan, _row, _facts);
    _row.kept := _kept;
    _is_all_kept := _kept @> _plan.slots;
    _row.has_room := _plan.overwrites OR NOT _is_all_kept;

    IF NOT _row.has_room THEN
        _row := abandon_run(_row, 'a person has set the row''s columns');
    ELSIF _row.agent_hash IS DISTINCT FROM _facts.hash AND (_row.stage <> 'failed' OR _row.agent_hash IS NOT NULL) THEN
        _row := abandon_run(_row, 'the row has changed since');
    END IF;
    IF _row.stage IN ('running', 'starved', 'ready', 'sampled', 'failed') THEN
        RETURN _row;
    ELSIF NOT _facts.targets @> _row.ours THEN
        _is_cleared := EXISTS (SELECT FROM unnest(_plan.slots) slot WHERE _row.ours ? slot AND NOT _facts.targets ? slot);
    END IF;
    _row.stage := CASE WHEN NOT _row.has_room THEN 'kept' WHEN _row.written_hash IS NULL OR _is_cleared THEN 'missing'
                       WHEN _row.written_hash <> _facts.hash THEN 'stale' WHEN _kept <> '{}' THEN 'kept' ELSE 'written' END;
    RETURN _row;
END $$;

-- "when" must hold for a row that has never run. One that has may not be ruled out by it.
CREATE FUNCTION passes_condition(_row row_states, _facts row_facts) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN (_row).agent_version IS NULL AND (_row).written_version IS NULL THEN (_facts).meets ELSE (_facts).may_run END IS TRUE;

CREATE FUNCTION shown_key(_binding jsonb, _key jsonb) RETURNS jsonb
LANGUAGE sql IMMUTABLE
RETURN (SELECT jsonb_object_agg(k.entry ->> 'name', _key -> (k.place::int - 1))
        FROM jsonb_array_elements(_binding -> 'key') WITH ORDINALITY k(entry, place));
