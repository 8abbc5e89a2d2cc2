-- Turning notes into rows' states, in the order in which they were made.

-- A row that changes again this soon waits until it has been quiet for as long, so a busy row costs about one call.
CREATE FUNCTION quiet_period() RETURNS interval
LANGUAGE sql IMMUTABLE RETURN interval '500 ms';

-- Gives the state of the row that the same statement has just deleted, if there is one, to this key.
CREATE FUNCTION move_row(_automation automations, _note trigger_notes, _key jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _hash uuid := hash_key(_automation.id, _key);
    _id bigint := (SELECT r.id FROM row_states r WHERE r.trigger_id = _automation.id AND r.stage = 'gone' AND r.changed_at = _note.created_at
                   ORDER BY r.wish_tick DESC LIMIT 1);
    _may_share boolean := (SELECT c.condeferrable FROM pg_constraint c WHERE c.conrelid = _automation.relation AND c.contype = 'p') IS TRUE;
BEGIN
    IF _id IS NULL AND _may_share AND EXISTS (SELECT FROM row_states r WHERE r.key_hash = _hash AND r.stage <> 'gone') THEN
        PERFORM save_row(blank_row(_automation, _key));
        _id := (find_row(_automation, _key)).id;
    END IF;
    IF _id IS NOT NULL THEN
        DELETE FROM row_states r WHERE r.key_hash = _hash AND r.id <> _id AND (r.stage = 'gone' OR NOT _may_share);
        UPDATE row_states r
        SET id = nextval('ticks'), key = _key, key_hash = _hash, arrival = _note.xact || ' ' || _note.command, stage = 'missing',
            wish = CASE WHEN r.wish IS NOT NULL THEN 'check'::row_wish END, look_at = clock_timestamp(), changed_at = NULL
        WHERE r.id = _id;
    END IF;
END $$;

-- A row's state after one note about it. _depth is that of the agent that it would get.
CREATE FUNCTION noted_row(_plan trigger_plan, _row row_states, _note trigger_notes, _depth int) RETURNS row_states
LANGUAGE plpgsql AS $$
BEGIN
    IF _note.kind = 'delete' THEN
        _row := mark_row_gone(_plan, _row);
        _row.changed_at := _note.created_at;
        _row.wish_tick := _note.id;
        RETURN _row;
    ELSIF _row.stage = 'gone' THEN
        -- The key is used again. What the trigger wrote is still known, since a write may have come before these notes.
        _row.stage := 'missing';
        _row.wish := NULL;
        _row.wants_sample := false;
        _row.agent_id := NULL;
        _row.agent_version := NULL;
        _row.written_result := NULL;
        _row.types := NULL;
    END IF;

    _row.look_at := coalesce(_row.look_at, clock_timestamp());
    IF _note.kind = 'sample' THEN
        _row.wants_sample := _row.user_id IS NULL;
        _row.wish_tick := _note.id;
        RETURN _row;
    ELSIF _note.kind = 'correction' THEN
        _row.is_new := false;
        _row.types := NULL;
        _row.ours := coalesce(_row.ours, '{}');
        RETURN _row;
    ELSIF _note.kind = 'arrival' AND _row.id IS NOT NULL AND NOT _note.fires THEN
        RETURN _row;
    END IF;

    IF _row.user_id IS DISTINCT FROM _note.user_id THEN
        _row := abandon_run(_row, 'the row has changed since');
        _row.user_id := _note.user_id;
    END IF;
    IF _note.kind = 'update' AND _row.agent_version IS NOT NULL AND _row.stage <> 'ready' AND _row.changed_at > _note.created_at - quiet_period() THEN
        _row.look_at := greatest(_note.created_at + quiet_period(), clock_timestamp());
    END IF;
    _row.changed_at := _note.created_at;
    _row.depth := _depth;
    _row.is_new := _row.is_new OR _note.kind <> 'update' AND _row.written_hash IS NULL;
    IF _note.error IS NOT NULL THEN
        RETURN fail_row(abandon_run(_row, 'the row has changed since'), _note.error);
    ELSIF _note.fires THEN
        _row.wish := greatest(_row.wish, 'run');
        _row.wish_tick := _note.id;
    ELSIF _row.wish = 'run' THEN
        _row.wish := 'check';
    END IF;
    RETURN _row;
END $$;

CREATE FUNCTION apply_row_note(_plan trigger_plan, _note trigger_notes, _depth int, _is_adopting boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _automation automations := _plan.automation;
    _keys jsonb[] := _note.keys::jsonb[];
    _key jsonb;
    _row row_states;
    _ text;
BEGIN
    IF _note.kind = 'arrival' THEN
        PERFORM move_row(_automation, _note, _keys[1]);
    ELSIF _note.kind = 'insert' AND _note.fires AND _note.error IS NULL THEN
        -- The keys that are new, which is nearly all, as noted_row would make them.
        WITH noted AS (
            SELECT k.key, hash_key(_automation.id, k.key) AS hash FROM unnest(_keys) k(key) OFFSET 0
        ), checked AS (
            SELECT n.*, (SELECT true FROM row_states r WHERE r.key_hash = n.hash LIMIT 1) AS is_known FROM noted n
        ), added AS (
            INSERT INTO row_states (trigger_id, owner, user_id, key, key_hash, changed_at, depth, look_at, wish, wish_tick, is_new)
            SELECT _automation.id, _automation.owner, _note.user_id, c.key, c.hash, _note.created_at, _depth, clock_timestamp(), 'run', _note.id, true
            FROM checked c WHERE c.is_known IS NULL)
        SELECT ARRAY(SELECT c.key FROM checked c WHERE c.is_known) INTO _keys;
    END IF;
    FOREACH _key IN ARRAY _keys LOOP
        _row := find_row(_automation, _key, CASE WHEN _note.kind = 'delete' THEN _note END);
        CONTINUE WHEN _row.id IS NULL AND NOT (_note.fires OR _note.kind = 'sample' OR _note.kind = 'correction' AND _is_adopting);
        IF _row.id IS NULL AND _is_adopting AND _note.kind = 'update' THEN
            _row.ours := NULL;
        END IF;
        _ := save_row(noted_row(_plan, _row, _note, _depth));
    END LOOP;
END $$;

CREATE FUNCTION apply_note(_plan trigger_plan, _note trigger_notes, _is_adopting boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _automation automations := _plan.automation;
    _cause agents;
    _running row_states[];
BEGIN
    IF _note.cause_id IS NOT NULL THEN
        SELECT * INTO _cause FROM agents a WHERE a.id = _note.cause_id;
        _note.user_id := CASE WHEN coalesce(_cause.owner = _automation.owner, true) THEN _note.user_id END;
    END IF;
    IF _note.error IS NOT NULL AND _note.kind <> 'starved' THEN
        PERFORM note_error(_automation, 'a row got no agent: ' || _note.error, CASE WHEN _note.kind <> 'problem' THEN _note.user_id END);
    END IF;

    IF _note.kind = 'problem' THEN
        RETURN;
    ELSIF _note.kind = 'starved' THEN
        PERFORM starve_rows(_automation, _note);
    ELSIF _note.kind = 'truncate' THEN
        _running := ARRAY(SELECT DISTINCT ON (r.agent_id) r FROM row_states r WHERE r.trigger_id = _automation.id AND r.stage = 'running');
        DELETE FROM row_states r WHERE r.trigger_id = _automation.id;
        PERFORM mark_row_gone(_plan, r) FROM unnest(_running) r;
    ELSIF _plan.writes THEN
        PERFORM apply_row_note(_plan, _note, coalesce(_cause.depth + 1, 0), _is_adopting);
    ELSE
        INSERT INTO row_states (trigger_id, owner, user_id, key, key_hash, changed_at, depth, input, error, wish_tick, stage, look_at, wish)
        SELECT _automation.id, _automation.owner, _note.user_id, e.key::jsonb, hash_key(_automation.id, e.key::jsonb), _note.created_at,
               coalesce(_cause.depth + 1, 0), e.input, _note.error, _note.id,
               CASE WHEN _note.error IS NULL THEN 'missing' ELSE 'failed' END::row_stage,
               CASE WHEN _note.error IS NULL THEN clock_timestamp() END, CASE WHEN _note.error IS NULL THEN 'run' END::row_wish
        FROM unnest(_note.keys, _note.inputs) e(key, input);
    END IF;
END $$;

CREATE FUNCTION is_adopting(_trigger_id uuid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM trigger_requests q WHERE q.trigger_id = _trigger_id AND q.kind = 'adopt');
END $$;

-- Applies notes until the time is up, and returns whether that was all of them.
CREATE FUNCTION take_notes(_plan trigger_plan, _time interval) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    _automation automations := _plan.automation;
    _until timestamptz := clock_timestamp() + _time;
    _is_adopting boolean := is_adopting(_automation.id);
    _note trigger_notes;
BEGIN
    FOR _note IN SELECT * FROM trigger_notes n WHERE n.hook_id = _automation.hook_id ORDER BY n.id LOOP
        IF clock_timestamp() > _until THEN
            RETURN false;
        END IF;
        DELETE FROM trigger_notes n WHERE (n.hook_id, n.id) = (_note.hook_id, _note.id);
        PERFORM apply_note(_plan, _note, _is_adopting) WHERE FOUND;
    END LOOP;
    DELETE FROM row_states r WHERE r.trigger_id = _automation.id AND r.stage = 'gone';
    RETURN true;
END $$;
