-- Giving agents to the rows that wish for one, and resuming those that ran out of budget.

-- How many more agents the backlog may have now. The rest of it waits, so a pause or a new prompt still reaches it.
CREATE FUNCTION backlog_room(_trigger_id uuid) RETURNS int
LANGUAGE plpgsql STABLE AS $$
DECLARE
    -- Each round through a Batch API may take a day, so it gets more at once.
    _most int := coalesce((
        SELECT (SELECT 20000 FROM agents a JOIN definitions d ON d.ref = a.definition_ref
                WHERE a.id = t.agent_id AND uses_batch_api(a.batch_api, d.spec))
        FROM tasks t WHERE t.outcome IS NULL AND t.path[1] = _trigger_id LIMIT 1), 2000);
BEGIN
    RETURN _most - (SELECT count(*) FROM (SELECT FROM tasks t WHERE t.outcome IS NULL AND t.path[1] = _trigger_id LIMIT _most) open);
END $$;

-- Rows that changed come first. Under row-level security, a page is one end user's.
CREATE FUNCTION due_rows(_plan trigger_plan, _limit int) RETURNS row_states[]
LANGUAGE plpgsql AS $$
DECLARE
    _id uuid := (_plan.automation).id;
    _now timestamptz := clock_timestamp();
    _rows row_states[] := ARRAY(SELECT r FROM row_states r WHERE r.trigger_id = _id AND r.look_at <= _now ORDER BY r.look_at LIMIT _limit);
BEGIN
    IF cardinality(_rows) < _limit AND NOT _plan.is_paused AND has_backlog(_id) THEN
        _rows := _rows || ARRAY(SELECT r FROM row_states r WHERE r.trigger_id = _id AND r.look_at IS NULL AND r.wish IS NOT NULL AND r.stage <> 'gone'
                                ORDER BY r.wish_tick LIMIT least(_limit - cardinality(_rows), backlog_room(_id)));
    END IF;
    RETURN CASE WHEN _plan.is_secured AND _plan.writes
                THEN ARRAY(SELECT r FROM unnest(_rows) r WHERE r.user_id IS NOT DISTINCT FROM (_rows[1]).user_id) ELSE _rows END;
END $$;

CREATE FUNCTION has_backlog(_trigger_id uuid) RETURNS boolean
LANGUAGE sql STABLE
RETURN (SELECT true FROM row_states r WHERE r.trigger_id = _trigger_id AND r.look_at IS NULL AND r.wish IS NOT NULL
        ORDER BY r.wish_tick LIMIT 1) IS NOT NULL;

-- What the agents of one page share. With a problem, each of its rows fails.
CREATE TYPE row_spawner AS (caller caller, template spawn_template, cancel_tick bigint, problem text, limits owner_limits);

-- A row's new state, and the agent that the caller is to launch for it, if any.
CREATE TYPE served_row AS (state row_states, spawn spawn);

CREATE FUNCTION without_spawn(_row row_states) RETURNS served_row
LANGUAGE sql IMMUTABLE RETURN (_row, NULL)::served_row;

CREATE FUNCTION make_row_spawner(_plan trigger_plan) RETURNS row_spawner
LANGUAGE plpgsql AS $$
DECLARE
    _automation automations := _plan.automation;
    _spawner row_spawner;
BEGIN
    _spawner.cancel_tick := (SELECT CASE s.kind WHEN 'cancel' THEN s.id END FROM stop_requests s
                             WHERE s.agent_id = _automation.id ORDER BY s.id DESC LIMIT 1);
    PERFORM require_not_terminated(a) FROM agents a WHERE a.id = _automation.id;
    _spawner.caller := owner_as_caller(_automation);
    _spawner.template := trigger_template(_plan);
    _spawner.limits := limits_of(_automation.owner);
    RETURN _spawner;
EXCEPTION WHEN data_exception OR insufficient_privilege OR program_limit_exceeded OR SQLSTATE '55000' THEN
    _spawner.problem := SQLERRM;
    RETURN _spawner;
END $$;

CREATE FUNCTION spawn_for_row(_plan trigger_plan, _spawner row_spawner, _row row_states, _facts row_facts, _is_sample boolean)
RETURNS served_row
LANGUAGE plpgsql AS $$
DECLARE
    _options jsonb := (_plan.automation).options;
    _agent agents := (_spawner.template).agent;
    _input jsonb := _facts.input;
    _sharing row_states;
    _attachments uuid[];
    _ text;
BEGIN
    IF _plan.embedding_model IS NOT NULL THEN
        RETURN without_spawn(await_group(_row, _is_sample));
    ELSIF _row.wish_tick < _spawner.cancel_tick THEN
        RETURN without_spawn(fail_row(_row, cancelled_row_error()));
    ELSIF _spawner.problem IS NOT NULL THEN
        RETURN without_spawn(fail_row(_row, _spawner.problem));
    END IF;
    -- Only a row with files writes in this block, so otherwise it takes no transaction id of its own.
    BEGIN
        IF NOT _plan.writes THEN
            _input := coalesce(_row.input::jsonb, (result_of(_row.agent_id)).input);
        ELSIF _input IS NULL THEN
            RETURN without_spawn(fail_row(_row, too_large_error(_facts.bytes)));
        END IF;
        _agent.user_id := _row.user_id;
        _agent.depth := greatest(_agent.depth, _row.depth);
        _ := check_limits(_agent, _spawner.limits);
        IF _plan.files <> '{}' THEN
            SELECT * INTO _input, _attachments FROM attach_files(_plan.files, _agent, _input);
            -- An event that runs again takes its input from its last agent.
            _attachments := coalesce(_attachments, (SELECT m.attachments FROM agents a JOIN messages m ON m.id = a.input_message_id
                                                    WHERE a.id = _row.agent_id AND NOT _plan.writes AND _row.input IS NULL));
            _options := _options || jsonb_build_object('attachments', _attachments);
        END IF;
        _ := check_json('the row', jsonb_build_object('text', _options -> 'prompt', 'input', _input)::text);
        IF _agent.input_schema IS NOT NULL THEN
            _ := check_fits('the row', _agent.input_schema, _input);
        END IF;
    EXCEPTION WHEN data_exception OR insufficient_privilege OR program_limit_exceeded THEN
        RETURN without_spawn(fail_row(_row, SQLERRM));
    END;

    _row.is_sample := _is_sample;
    _row.stage := 'running';
    _row.agent_hash := CASE WHEN _plan.writes THEN _facts.hash WHEN reuses_results(_plan) THEN short_hash(_input::text || file_hashes(_attachments)) END;
    _row.agent_version := _plan.version;
    _row.input_bytes := _facts.bytes;
    _row.input := NULL;
    _row.result := NULL;
    _row.written_result := NULL;
    _row.error := NULL;
    _row.cost_usd := NULL;
    IF reuses_results(_plan) THEN
        _sharing := reuse_agent(_plan, _spawner.template, _row);
        IF _sharing.agent_id IS NOT NULL THEN
            PERFORM delete_unused_media(_attachments) WHERE _attachments IS NOT NULL;
            RETURN without_spawn(_sharing);
        END IF;
    END IF;

    _agent := place_agent(_spawner.caller, _agent);
    IF _is_sample THEN
        _agent.on_complete := NULL;
        -- Somebody is waiting to see it.
        _agent.batch_api := false;
    END IF;
    _row.agent_id := _agent.id;
    _row.is_reused := false;
    _row.runs_alone := false;
    -- The next row may need to find this agent, and a row with files has options of its own.
    IF NOT reuses_results(_plan) AND _plan.files = '{}' THEN
        RETURN (_row, (_agent, _options ->> 'prompt', _input)::spawn)::served_row;
    END IF;
    _ := launch(_spawner.caller, _agent, (_spawner.template).definition, _options ->> 'prompt', _input, _options,
                _row.trigger_id, (_spawner.template).has_webhooks);
    IF reuses_results(_plan) THEN
        _ := offer_agent_for_reuse(_plan, _spawner.template, _row);
    END IF;
    RETURN without_spawn(_row);
END $$;

-- A sample's on_complete is held back until its result is to be written, to the first of its rows.
CREATE FUNCTION promote_sample(_plan trigger_plan, _agent_id uuid) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _on_complete jsonb := (((make_row_spawner(_plan)).template).agent).on_complete;
BEGIN
    UPDATE agents a SET on_complete = _on_complete WHERE a.id = _agent_id AND a.on_complete IS NULL AND _on_complete IS NOT NULL;
    IF FOUND THEN
        INSERT INTO callbacks (task_id, owner, user_id, agent_id, function)
        SELECT t.id, t.owner, t.user_id, t.agent_id, _on_complete ->> 'function' FROM tasks t WHERE t.agent_id = _agent_id AND t.outcome = 'completed'
        ON CONFLICT DO NOTHING;
    END IF;
END $$;

-- Grants a row's wish, drops it if there is no need, or leaves it for when the trigger is no longer paused.
CREATE FUNCTION serve_row(_plan trigger_plan, _spawner row_spawner, _row row_states, _facts row_facts) RETURNS served_row
LANGUAGE plpgsql AS $$
DECLARE
    _is_due boolean;
    _served served_row;
BEGIN
    IF _plan.writes THEN
        IF _facts.hash IS NULL THEN
            RETURN without_spawn(CASE WHEN _plan.is_secured THEN fail_row(_row, hidden_row_error(_plan)) ELSE mark_row_gone(_plan, _row) END);
        END IF;
        _row := settle_row(_plan, _row, _facts);
        IF _row.is_sample AND _row.stage IN ('running', 'starved') AND _row.agent_version <> _plan.version
           AND (_row.wants_sample OR _row.wish IS NOT NULL AND NOT _plan.is_paused) THEN
            _row := settle_row(_plan, abandon_run(_row, 'the trigger has changed since'), _facts);
        END IF;
        IF NOT _row.has_room OR _row.stage IN ('written', 'kept') AND _row.written_version = _plan.version AND _row.wish IS DISTINCT FROM 'force' THEN
            _row.wish := NULL;
            _row.wants_sample := false;
        ELSIF _row.wish <> 'run' AND NOT passes_condition(_row, _facts) THEN
            _row.wish := NULL;
        END IF;
    END IF;
    _is_due := _row.wish IS NOT NULL AND NOT _plan.is_paused;

    IF NOT _is_due AND NOT _row.wants_sample THEN
        NULL;
    ELSIF is_in_flight(_row) AND _row.stage <> 'starved' THEN
        IF _row.is_sample AND _is_due AND _row.stage = 'running' THEN
            PERFORM promote_sample(_plan, _row.agent_id);
            _row.is_sample := false;
        END IF;
    ELSIF _row.result IS NOT NULL AND _row.agent_version = _plan.version AND _row.wish IS DISTINCT FROM 'force' THEN
        _row.stage := CASE WHEN _is_due THEN 'ready' ELSE 'sampled' END;
        _row.changed_at := clock_timestamp();
    ELSE
        _served := spawn_for_row(_plan, _spawner, _row, _facts, _plan.writes AND NOT _is_due);
        _row := _served.state;
        _is_due := _is_due OR NOT _plan.writes;
    END IF;
    _row.wish := CASE WHEN NOT _is_due THEN _row.wish END;
    _row.wants_sample := false;
    _row.look_at := NULL;
    _served.state := _row;
    RETURN _served;
END $$;

-- _facts are in the order of _ids, and may end before they do. A trigger with no "write" has none.
CREATE FUNCTION serve_rows(_plan trigger_plan, _ids bigint[], _facts row_facts[], _error text = NULL) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _spawner row_spawner := make_row_spawner(_plan);
    _at int := 0;
    _row row_states;
    _may_share boolean;
    _served served_row;
    _failed row_states;
    _spawns spawn[] := '{}';
    _unsaved row_states[] := '{}';
    _ text;
BEGIN
    IF _plan.embedding_model IS NOT NULL AND _error IS NULL THEN
        PERFORM serve_rows_in_groups(_plan, _spawner, _facts);
        RETURN;
    END IF;
    FOREACH _row IN ARRAY states_of(_ids[1:least(cardinality(_ids), cardinality(_facts))]) LOOP
        _at := _at + 1;
        CONTINUE WHEN _row.id IS NULL;
        _may_share := _row.agent_id IS NOT NULL OR reuses_results(_plan);
        IF _error IS NULL THEN
            _served := serve_row(_plan, _spawner, _row, _facts[_at]);
            _row := _served.state;
            IF _served.spawn IS DISTINCT FROM NULL THEN
                _spawns := _spawns || _served.spawn;
            END IF;
        ELSIF _row.wish IS NOT NULL OR _row.wants_sample THEN
            _row := fail_row(_row, _error);
        ELSE
            _row.look_at := NULL;
        END IF;
        IF _row.stage = 'failed' THEN
            _failed := _row;
        END IF;
        -- Rows that share an agent look at each other's states.
        IF _may_share THEN
            _ := save_row(_row);
        ELSE
            _unsaved := _unsaved || _row;
        END IF;
    END LOOP;
    PERFORM update_states(_unsaved);
    PERFORM launch_all(_spawner.caller, _spawns, (_spawner.template).definition, (_plan.automation).options,
                       (_plan.automation).id, (_spawner.template).has_webhooks) WHERE cardinality(_spawns) > 0;
    PERFORM note_error(_plan.automation, 'a row got no agent: ' || _failed.error, _failed.user_id) WHERE _failed.error IS NOT NULL;
END $$;

-- Whether each of these accounts could pay for the last call that it refused, if it ever could, and for _needs_usd.
CREATE FUNCTION has_budget(_account_ids uuid[], _needs_usd numeric = NULL) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN NOT EXISTS (SELECT FROM budgets b WHERE b.place = ANY (ARRAY(SELECT place FROM unnest(_account_ids) id, account_ctid(id) place))
                         AND (b.left_usd <= 0 OR b.left_usd < greatest(CASE WHEN b.refused_usd <= b.limit_usd THEN b.refused_usd END, _needs_usd)));
END $$;

-- An agent that has spent its own budget stays failed. A refused call that no renewal could pay for is taken to be
-- the largest row's, and the others to cost in proportion to their size.
CREATE FUNCTION starve_rows(_automation automations, _note trigger_notes) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _budget record;
    _byte_usd numeric;
    _error text;
BEGIN
    SELECT b.refused_usd, b.limit_usd INTO _budget FROM budgets b
    WHERE b.place = ANY (ARRAY(SELECT place FROM unnest(account_ids(_automation.owner, _note.user_id, ARRAY[_automation.id])) id, account_ctid(id) place))
      AND b.refused_usd > b.limit_usd AND b.limit_usd > 0 LIMIT 1;
    IF FOUND THEN
        _byte_usd := _budget.refused_usd / (SELECT greatest(max(r.input_bytes), 1) FROM row_states r
                                            WHERE r.trigger_id = _automation.id AND r.stage IN ('running', 'starved'));
    END IF;
    UPDATE row_states r SET stage = 'starved', error = _note.error, needs_usd = NULL
    WHERE r.agent_id = ANY (_note.keys::uuid[]) AND r.owner = _automation.owner AND r.stage = 'running'
      AND (SELECT a.budget_usd IS NULL OR is_starved(a.id, 'budget_exceeded', _note.error) FROM agents a WHERE a.id = r.agent_id);
    UPDATE row_states r
    SET needs_usd = _byte_usd * coalesce(r.input_bytes, 1),
        error = format('one call for this row may cost %s USD, which is more than a whole budget of %s USD. It runs once that is raised.',
                       trim_scale(round(_byte_usd * coalesce(r.input_bytes, 1), 6)), trim_scale(_budget.limit_usd))
    WHERE r.agent_id = ANY (_note.keys::uuid[]) AND r.stage = 'starved' AND _byte_usd * coalesce(r.input_bytes, 1) > _budget.limit_usd;
    _error := (SELECT max(r.error) FROM row_states r WHERE r.agent_id = ANY (_note.keys::uuid[]) AND r.needs_usd IS NOT NULL);
    PERFORM note_error(_automation, _error, _note.user_id) WHERE _error IS NOT NULL;
END $$;

-- What is still wrong is noted again, and each row keeps its own error.
CREATE FUNCTION clear_errors(_automation automations) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM automation_errors e
    WHERE e.id = ANY (ARRAY(SELECT old.id FROM automation_errors old WHERE old.automation_id = _automation.id FOR UPDATE SKIP LOCKED));
END $$;

-- Called with tasks that have just failed. It only appends, since their transaction is shared with other owners'.
CREATE FUNCTION note_starved_rows(_failed tasks[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _batch record;
BEGIN
    FOR _batch IN
        SELECT m AS automation, g.* FROM (
            SELECT t.path[1] AS batch_id, t.user_id, array_agg(t.agent_id::text) AS agent_ids,
                   replace(t.error, ', then call resume_agent.', ', or wait for it to renew. The rows then go on.') AS error FROM unnest(_failed) t
            WHERE t.error_code = 'budget_exceeded' AND cardinality(t.path) = 2 GROUP BY 1, 2, 4) g,
            LATERAL (SELECT m FROM automations m WHERE m.id = g.batch_id OFFSET 0) found(m)
        WHERE (m).hook_id IS NOT NULL
    LOOP
        INSERT INTO trigger_notes (hook_id, kind, fires, keys, error, user_id)
        VALUES ((_batch.automation).hook_id, 'starved', false, _batch.agent_ids, _batch.error, _batch.user_id);
        PERFORM note_error(_batch.automation, _batch.error, CASE WHEN strpos(_batch.error, 'end user') > 0 THEN _batch.user_id END);
    END LOOP;
END $$;

-- The rows that ran out of a budget which has room again. One that has changed is looked at first, or its old input is paid for.
CREATE FUNCTION rows_with_budget_again(_automation automations, _limit int) RETURNS SETOF row_states
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF _automation.options @> '{"paused": true}'
       OR NOT EXISTS (SELECT FROM row_states r WHERE r.trigger_id = _automation.id AND r.stage = 'starved')
       OR NOT has_budget(ARRAY[owner_account(_automation.owner), _automation.id]) THEN
        RETURN;
    END IF;
    RETURN QUERY SELECT * FROM row_states r
                 WHERE r.trigger_id = _automation.id AND r.stage = 'starved' AND unindexed_is_null(r.look_at)
                   AND (r.user_id IS NULL AND r.needs_usd IS NULL OR has_budget(account_ids(r.owner, r.user_id, ARRAY[r.trigger_id]), r.needs_usd))
                 LIMIT least(_limit, backlog_room(_automation.id));
END $$;

-- Their agents go on from where they stopped, unless the batch has been cancelled since. Returns how many there were.
CREATE FUNCTION resume_starved_rows(_automation automations) RETURNS int
LANGUAGE plpgsql AS $$
DECLARE
    _rows row_states[] := ARRAY(SELECT r FROM rows_with_budget_again(_automation, 200) r);
BEGIN
    IF cardinality(_rows) > 0 THEN
        UPDATE row_states r SET stage = 'running', error = NULL
        WHERE r.agent_id = ANY (ARRAY(SELECT fed.agent_id FROM unnest(_rows) fed)) AND r.stage = 'starved';
        PERFORM clear_errors(_automation)
        WHERE NOT EXISTS (SELECT FROM row_states r WHERE r.trigger_id = _automation.id AND r.stage = 'starved' AND unindexed_is_null(r.look_at));
        PERFORM reopen_tasks(ARRAY(SELECT a.id FROM unnest(_rows) r JOIN agents a ON a.id = r.agent_id
                                   WHERE NOT EXISTS (SELECT FROM stops_of(a.path, (current_task(a.id)).id))));
    END IF;
    RETURN cardinality(_rows);
END $$;

-- Whether a trigger's agent has lost its row to a newer one, so that resuming it would buy a result for nothing.
CREATE FUNCTION is_superseded(_agent_id uuid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM automations m WHERE m.id = (SELECT a.parent_id FROM agents a WHERE a.id = _agent_id AND a.writes_row IS NOT NULL))
       AND NOT EXISTS (SELECT FROM row_states r WHERE r.agent_id = _agent_id AND (r.stage IN ('running', 'starved') OR r.result IS NULL));
END $$;
