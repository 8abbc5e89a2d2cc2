-- The job that keeps a trigger going. In one short transaction it fixes the trigger's functions if the table has
-- changed, takes its notes, gives agents to a page of rows, and moves its oldest request on by a page.

-- Whether there is work that no agent's task shows, and that is due by then.
CREATE FUNCTION has_trigger_work(_automation automations, _by timestamptz) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(
        (SELECT true FROM trigger_notes n WHERE n.hook_id IN (_automation.hook_id, _automation.id) LIMIT 1),
        (SELECT true FROM row_states r WHERE r.trigger_id = _automation.id AND r.stage = 'gone' LIMIT 1),
        (SELECT true FROM trigger_requests q WHERE q.trigger_id = _automation.id LIMIT 1),
        (SELECT true FROM row_states r WHERE r.trigger_id = _automation.id AND r.look_at <= _by ORDER BY r.look_at LIMIT 1),
        has_ready_rows(_automation.id, _by) OR NOT _automation.options @> '{"paused": true}' AND has_backlog(_automation.id));
END $$;

CREATE FUNCTION has_ready_rows(_trigger_id uuid, _by timestamptz) RETURNS boolean
LANGUAGE sql STABLE
RETURN (SELECT true FROM row_states r WHERE r.trigger_id = _trigger_id AND r.stage = 'ready' AND r.changed_at <= _by
        ORDER BY r.changed_at LIMIT 1) IS NOT NULL;

-- For waits, where the agent may be a trigger's batch.
CREATE FUNCTION has_rows_to_run(_agent_id uuid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT has_trigger_work(m, 'infinity') FROM automations m WHERE m.id = _agent_id AND m.hook_id IS NOT NULL) IS TRUE;
END $$;

CREATE FUNCTION has_uncommitted_rows(_agent_id uuid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM (SELECT n.xact, n.created_at FROM automations m JOIN trigger_notes n USING (hook_id) WHERE m.id = _agent_id
                                UNION ALL
                                SELECT q.xact, q.created_at FROM trigger_requests q WHERE q.trigger_id = _agent_id
                                UNION ALL
                                SELECT r.xact, r.created_at FROM eval_runs r WHERE r.id = _agent_id) made
                   WHERE made.xact = pg_current_xact_id_if_assigned() AND made.created_at >= now());
END $$;

-- The script that would bring the table's triggers up to date, or NULL.
CREATE FUNCTION needed_hook_script(_plan trigger_plan) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _script text := CASE WHEN _plan.problem IS NULL THEN hook_script(_plan) END;
BEGIN
    RETURN CASE WHEN short_hash(_script) IS DISTINCT FROM (_plan.automation).hook_hash THEN _script END;
END $$;

-- A trigger's functions and its notes outlive it if its owner may not drop them.
CREATE FUNCTION delete_orphaned_notes() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _hook_id uuid := (SELECT n.hook_id FROM trigger_notes n ORDER BY n.hook_id LIMIT 1);
BEGIN
    WHILE _hook_id IS NOT NULL LOOP
        IF NOT EXISTS (SELECT FROM automations m WHERE m.hook_id = _hook_id) AND NOT EXISTS (SELECT FROM automations m WHERE m.id = _hook_id)
           AND NOT is_copy() THEN
            DELETE FROM trigger_notes n WHERE n.hook_id = _hook_id;
        END IF;
        _hook_id := (SELECT n.hook_id FROM trigger_notes n WHERE n.hook_id > _hook_id ORDER BY n.hook_id LIMIT 1);
    END LOOP;
END $$;

-- With _is_thorough, it also finds changed tables and renewed budgets.
CREATE FUNCTION agents_worker.due_triggers(_is_thorough boolean) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _automation automations;
    _due json[] := '{}';
BEGIN
    IF _is_thorough THEN
        PERFORM delete_orphaned_notes();
    END IF;
    FOR _automation IN SELECT * FROM automations m WHERE m.hook_id IS NOT NULL LOOP
        CONTINUE WHEN NOT has_trigger_work(_automation, clock_timestamp()) AND NOT _is_thorough;
        IF is_activated(_automation.owner) AND (has_trigger_work(_automation, clock_timestamp()) OR EXISTS (SELECT FROM rows_with_budget_again(_automation, 1))
                                                OR has_outdated_hook(_automation)) THEN
            _due := _due || json_build_object('id', _automation.id, 'owner', _automation.owner);
        END IF;
    END LOOP;
    RETURN to_json(_due);
END $$;

-- A cheap stand-in for needed_hook_script. Reading a default or a comment could wait for a lock on the table.
CREATE FUNCTION has_outdated_hook(_automation automations) RETURNS boolean
LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM pg_class c WHERE c.oid = (_automation).relation)
   AND ((_automation).hook_hash IS NULL OR (_automation).binding <> followed_binding(_automation));

-- The jobs of one trigger take turns, so what they read of its table is never older than its rows' states.
-- A purge or an erasure holds the batch. Returns a NULL row if the trigger is gone.
CREATE FUNCTION lock_trigger(_owner text, _id uuid) RETURNS automations
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM agents a WHERE a.id = _id AND unindexed(a.owner) = _owner FOR KEY SHARE;
    PERFORM FROM automation_states s WHERE s.id = _id AND unindexed(s.owner) = _owner FOR UPDATE;
    RETURN (SELECT m FROM automations m WHERE m.id = _id AND unindexed(m.owner) = _owner AND m.hook_id IS NOT NULL);
END $$;

-- A job's state carries its plan from one step to the next.
CREATE FUNCTION job_state(_plan trigger_plan, _step text, _more jsonb = '{}') RETURNS jsonb
LANGUAGE sql STABLE RETURN _more || jsonb_build_object('plan', _plan::text, 'step', _step);

CREATE FUNCTION facts_in(_answer text) RETURNS row_facts[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT f FROM jsonb_populate_recordset(NULL::row_facts, _answer::jsonb) f);
END $$;

CREATE FUNCTION end_sync(_plan trigger_plan, _has_more boolean) RETURNS job_step
LANGUAGE plpgsql AS $$
DECLARE
    _id uuid := (_plan.automation).id;
BEGIN
    _has_more := resume_starved_rows(_plan.automation) > 0 OR _has_more;
    PERFORM recheck_waiters(ARRAY[_id]) WHERE NOT has_trigger_work(_plan.automation, 'infinity');
    RETURN job_done(jsonb_build_object('has_more', _has_more, 'has_ready', has_ready_rows(_id, clock_timestamp())));
END $$;

CREATE FUNCTION oldest_request(_trigger_id uuid) RETURNS trigger_requests
LANGUAGE sql STABLE RETURN (SELECT q FROM trigger_requests q WHERE q.trigger_id = _trigger_id ORDER BY q.id LIMIT 1);

-- With _error, it reads the one row whose "when" has raised that, without the condition.
CREATE FUNCTION sync_request(_plan trigger_plan, _has_more boolean, _error text = NULL) RETURNS job_step
LANGUAGE plpgsql AS $$
DECLARE
    _automation automations := _plan.automation;
    _request trigger_requests := oldest_request(_automation.id);
BEGIN
    IF _request.id IS NULL THEN
        RETURN end_sync(_plan, _has_more);
    ELSIF _request.kind <> 'adopt' AND EXISTS (SELECT FROM stops_of(ARRAY[_automation.id], _request.id)) THEN
        PERFORM save_request(_request, true);
    ELSIF _request.after_id IS NOT NULL THEN
        PERFORM take_page_of_states(_plan, _request);
    ELSIF _plan.problem IS NOT NULL OR cardinality(_plan.key) = 0 THEN
        PERFORM note_error(_automation, format('the table could not be read for a %s: %s', _request.kind, coalesce(_plan.problem, 'it has no primary key')));
        PERFORM save_request(_request, true);
    ELSE
        _request.page_rows := least(_request.page_rows, CASE WHEN _plan.files <> '{}' THEN 16 END);
        RETURN reading_step(_plan, page_query(_plan, _request.after_key IS NULL, _request.page_rows, _error IS NULL AND _request.kind <> 'adopt'),
                            jsonb_build_array(key_fields(_request.after_key)), NULL,
                            job_state(_plan, 'page', jsonb_build_object('request', _request::text, 'error', _error)));
    END IF;
    RETURN end_sync(_plan, true);
END $$;

-- A page that raises an error shrinks until it is the row that does.
CREATE FUNCTION end_page_step(_plan trigger_plan, _state jsonb, _answer text, _error text) RETURNS job_step
LANGUAGE plpgsql AS $$
DECLARE
    _request trigger_requests := (_state ->> 'request')::trigger_requests;
BEGIN
    IF _error IS NULL THEN
        PERFORM take_page(_plan, _request, facts_in(_answer), _state ->> 'error');
    ELSIF _request.page_rows > 1 THEN
        _request.page_rows := greatest(_request.page_rows / 8, 1);
        PERFORM save_request(_request, false);
    ELSIF _state ->> 'error' IS NULL THEN
        RETURN sync_request(_plan, true, _error);
    ELSE
        PERFORM note_error(_plan.automation, format('the table could not be read for a %s: %s', _request.kind, _error)), save_request(_request, true);
    END IF;
    RETURN end_sync(_plan, true);
END $$;

CREATE FUNCTION sync_rows(_plan trigger_plan, _has_more boolean, _limit int) RETURNS job_step
LANGUAGE plpgsql AS $$
DECLARE
    _rows row_states[] := due_rows(_plan, _limit);
    _ids bigint[] := ARRAY(SELECT r.id FROM unnest(_rows) r);
BEGIN
    _has_more := _has_more OR cardinality(_ids) = _limit OR _plan.is_secured AND _ids <> '{}';
    IF _ids <> '{}' AND _plan.writes AND _plan.problem IS NULL THEN
        RETURN reading_step(_plan, lookup_query(_plan, true, false),
            (SELECT jsonb_agg(key_fields(r.key) || jsonb_build_object('id', r.id, 'checks', r.wish IS DISTINCT FROM 'run')) FROM unnest(_rows) r),
            CASE WHEN _plan.is_secured THEN (_rows[1]).user_id END,
            job_state(_plan, 'rows', jsonb_build_object('ids', _ids, 'has_more', _has_more)));
    ELSIF _ids <> '{}' THEN
        PERFORM serve_rows(_plan, _ids, NULL,
                           CASE WHEN _plan.writes OR EXISTS (SELECT FROM unnest(_plan.inputs) c WHERE c.name IS NULL) THEN _plan.problem END);
    END IF;
    RETURN sync_request(_plan, _has_more);
END $$;

CREATE FUNCTION end_rows_step(_plan trigger_plan, _state jsonb, _answer text, _error text) RETURNS job_step
LANGUAGE plpgsql AS $$
DECLARE
    _ids bigint[] := texts(_state -> 'ids');
    _facts row_facts[] := CASE WHEN _error IS NULL THEN facts_in(_answer) END;
BEGIN
    IF _error IS NOT NULL AND cardinality(_ids) > 1 THEN
        RETURN sync_rows(_plan, true, cardinality(_ids) / 2);
    END IF;
    PERFORM serve_rows(_plan, _ids, _facts, _error);
    RETURN sync_request(_plan, (_state -> 'has_more')::boolean OR coalesce(cardinality(_facts) < cardinality(_ids), false));
END $$;

CREATE FUNCTION sync_notes(_plan trigger_plan) RETURNS job_step
LANGUAGE plpgsql AS $$
DECLARE
    _has_more boolean := NOT take_notes(_plan, '20 ms');
    _room int;
BEGIN
    IF _plan.embedding_model IS NULL OR _plan.problem IS NOT NULL THEN
        RETURN sync_rows(_plan, _has_more, CASE WHEN _plan.files <> '{}' THEN 8 ELSE 250 END);
    END IF;
    _room := group_room(_plan);
    RETURN CASE WHEN _room > 0 THEN sync_rows(_plan, _has_more, _room) ELSE sync_request(_plan, _has_more) END;
END $$;

-- Replacing a trigger locks the table, and writers queue behind that. So it gives up after 20 ms, and tries again later.
CREATE FUNCTION begin_sync_job(_owner text, _args jsonb) RETURNS job_step
LANGUAGE plpgsql AS $$
DECLARE
    _automation automations := lock_trigger(_owner, (_args ->> 'id')::uuid);
    _plan trigger_plan;
    _script text;
BEGIN
    IF _automation.id IS NULL THEN
        RETURN job_done('{"has_more": false, "has_ready": false}');
    END IF;
    _plan := plan_trigger(_automation);
    IF has_outdated_hook(_automation) THEN
        _script := needed_hook_script(_plan);
        -- The owner may be altering it.
        PERFORM FROM automations m WHERE m.id = _automation.id AND m.options = _automation.options AND (_script IS NOT NULL OR m.binding <> (_plan.automation).binding)
        FOR UPDATE SKIP LOCKED;
        IF FOUND AND _script IS NOT NULL THEN
            RETURN owner_query(_script || 'SELECT ''done''', '{}', NULL, NULL, job_state(_plan, 'hook', jsonb_build_object('hash', short_hash(_script))),
                               _catches => true, _lock_timeout => '20 ms', _if_locked => 'locked');
        ELSIF FOUND THEN
            PERFORM store_binding(_plan.automation, CASE WHEN _plan.problem IS NULL THEN _automation.hook_hash END);
        END IF;
    END IF;
    RETURN sync_old_notes(_plan, 50);
END $$;

-- A migration that commits between a job's plan and its read respells values, which would then look like a person's.
CREATE FUNCTION has_migrated(_plan trigger_plan) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RETURN followed_binding(_plan.automation) ->> 'types' <> (_plan.automation).binding ->> 'types';
END $$;

CREATE FUNCTION end_sync_job(_state jsonb, _answer text, _error text) RETURNS job_step
LANGUAGE plpgsql AS $$
DECLARE
    _plan trigger_plan := (_state ->> 'plan')::trigger_plan;
BEGIN
    IF _state ->> 'step' IN ('rows', 'page') AND has_migrated(_plan) THEN
        RETURN job_done('{"has_more": true, "has_ready": false}');
    END IF;
    CASE _state ->> 'step'
        WHEN 'rows' THEN RETURN end_rows_step(_plan, _state, _answer, _error);
        WHEN 'page' THEN RETURN end_page_step(_plan, _state, _answer, _error);
        WHEN 'old note' THEN RETURN end_old_note_step(_plan, _state, _answer, _error);
        ELSE NULL;
    END CASE;
    IF _answer = 'done' THEN
        PERFORM store_binding(_plan.automation, (_state ->> 'hash')::uuid);
        -- The table stays locked until the commit.
        RETURN job_done('{"has_more": true, "has_ready": false}');
    END IF;
    PERFORM note_error(_plan.automation, 'its functions could not be made anew: ' || _error) WHERE _error IS NOT NULL;
    RETURN sync_old_notes(_plan, 50);
END $$;
