-- Starting runs: whose turn it is, and the checks that may have been raced since the spawn.

CREATE FUNCTION is_wait_over(_wait waits) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = agents_private, pg_temp AS $$
BEGIN
    RETURN _wait.until <= clock_timestamp()
        OR EXISTS (SELECT FROM open_tasks t WHERE t.agent_id = _wait.agent_id AND NOT t.is_shown)
        OR _wait.waiting_for = 'agents' AND NOT EXISTS (SELECT FROM unnest(_wait.targets) id WHERE NOT is_at_rest(id));
END $$;

-- A wait is looked at when something that it waits for ends. In case that raced with its start, it
-- is also looked at each time its age has doubled.
CREATE FUNCTION look_again(_wait waits) RETURNS timestamptz
LANGUAGE sql STABLE
RETURN CASE WHEN (_wait).waiting_for = 'timer' THEN (_wait).until
            ELSE least((_wait).until, now() + greatest(now() - (_wait).since, interval '1 second')) END;

CREATE FUNCTION wake_sleepers() RETURNS void
LANGUAGE plpgsql SET search_path = agents_private, pg_temp AS $$
DECLARE
    _wait waits;
    _is_over boolean;
BEGIN
    UPDATE queue q SET not_before = NULL
    WHERE q.id = ANY (ARRAY(SELECT due.id FROM queue due WHERE due.not_before <= now()
                            ORDER BY due.not_before LIMIT 1000 FOR UPDATE SKIP LOCKED));
    FOR _wait IN SELECT * FROM waits w WHERE w.check_at <= now() ORDER BY w.check_at LIMIT 200 FOR UPDATE SKIP LOCKED LOOP
        _is_over := is_wait_over(_wait);
        PERFORM enqueue(a) FROM agents a WHERE a.id = _wait.agent_id AND _is_over;
        UPDATE waits w SET check_at = CASE WHEN NOT _is_over THEN look_again(_wait) END
        WHERE (w.agent_id, w.call_id) = (_wait.agent_id, _wait.call_id);
    END LOOP;
END $$;

-- Names a budget that is too far spent to be worth a sandbox, or returns NULL.
CREATE FUNCTION spent_budget(_agent agents, _model text) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = agents_private, pg_temp AS $$
DECLARE
    _least_usd numeric := (SELECT (m.input_usd_per_mtok + m.output_usd_per_mtok) * 16e-6
                           FROM current_models m WHERE m.model = _model);
BEGIN
    RETURN (SELECT describe_spent_budget(b.id) FROM budgets b
            WHERE b.id = ANY (account_ids(_agent.owner, _agent.user_id, _agent.path)) AND _least_usd > 0
              AND (b.left_usd < _least_usd OR b.left_usd < least(b.refused_usd, b.limit_usd / 4) AND b.refused_usd > 0)
            LIMIT 1);
END $$;

CREATE FUNCTION open_accounts(_agent agents) RETURNS void
LANGUAGE plpgsql SET search_path = agents_private, pg_temp AS $$
BEGIN
    -- ON CONFLICT alone would wait for whoever is updating the row.
    INSERT INTO accounts (id, owner, user_id)
    SELECT a.id, _agent.owner, CASE WHEN a.place > 1 THEN _agent.user_id END
    FROM unnest(account_ids(_agent.owner, _agent.user_id, _agent.path)) WITH ORDINALITY a(id, place)
    WHERE (SELECT true FROM accounts c WHERE c.id = a.id) IS NULL
    ON CONFLICT DO NOTHING;
END $$;

CREATE FUNCTION new_secret() RETURNS text
LANGUAGE sql RETURN 'pga_' || replace(gen_random_uuid()::text || gen_random_uuid()::text, '-', '');

-- Returns a NULL row if the agent has a live run already.
CREATE FUNCTION begin_run(_agent agents, _task_ids bigint[], _worker_id uuid, _waiters uuid[], _key text,
                          _recorder text) RETURNS runs
LANGUAGE plpgsql SET search_path = agents_private, pg_temp AS $$
DECLARE
    _run runs;
BEGIN
    -- The tick is its newest task's, so that a cancel which commits late stops the run with its tasks.
    INSERT INTO runs (id, owner, user_id, agent_id, path, waiters, definition_ref, model, task_ids, tick, worker_id,
                      deadline)
    VALUES (gen_random_uuid(), _agent.owner, _agent.user_id, _agent.id, _agent.path, _waiters, _agent.definition_ref,
            coalesce(_agent.model, default_model()), _task_ids,
            coalesce(_task_ids[cardinality(_task_ids)], nextval('ticks')), _worker_id,
            CASE WHEN _worker_id IS NULL THEN clock_timestamp() + nullif(_agent.timeout_seconds, 0) * interval '1 second' END)
    ON CONFLICT (agent_id) WHERE ended_at IS NULL DO NOTHING
    RETURNING * INTO _run;
    IF FOUND THEN
        INSERT INTO run_keys VALUES (_run.id, sha256(convert_to(_key, 'UTF8')), scram_verifier(_key),
                                     sha256(convert_to(_recorder, 'UTF8')));
    END IF;
    RETURN _run;
END $$;

-- Says why an agent cannot start, or returns NULL.
CREATE FUNCTION start_problem(_agent agents, _definition definitions, _limits owner_limits) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = agents_private, pg_temp AS $$
DECLARE
    _problem text := limit_problem(_agent, _limits);
BEGIN
    IF _problem IS NULL AND _definition.spec ? 'db_roles' THEN
        SELECT max(lending_problem(_definition.owner, r)) INTO _problem FROM unnest(texts(_definition.spec -> 'db_roles')) r;
    END IF;
    IF _problem IS NULL AND _definition.kind LIKE '%loop' AND coalesce(_agent.model, default_model()) IS NULL THEN
        RETURN 'the agent names no model, and there is no default. Start the worker with OPENAI_API_KEY or '
               'ANTHROPIC_API_KEY, or call register_model with the option "default": true.';
    END IF;
    RETURN _problem;
END $$;

-- The open tasks that an agent should run for now: none while it sleeps.
CREATE FUNCTION due_tasks(_agent_id uuid) RETURNS bigint[]
LANGUAGE plpgsql SET search_path = agents_private, pg_temp AS $$
DECLARE
    _task record;
    _ids bigint[];
BEGIN
    FOR _task IN SELECT t.id, t.state FROM task_states t WHERE t.agent_id = _agent_id AND t.closed_at IS NULL ORDER BY t.id LOOP
        IF _task.state IS NULL THEN
            _ids := _ids || _task.id;
        ELSE
            PERFORM close_task(_task.id, 'cancelled');
        END IF;
    END LOOP;
    IF _ids IS NOT NULL AND NOT (SELECT bool_or(is_wait_over(w)) FROM waits w WHERE w.agent_id = _agent_id) THEN
        UPDATE waits w SET check_at = look_again(w) WHERE w.agent_id = _agent_id AND w.check_at IS NULL;
        RETURN NULL;
    END IF;
    RETURN _ids;
END $$;

-- Takes a row off the queue. Returns what the worker needs for the run, or NULL if none began.
CREATE FUNCTION claim_one(_worker_id uuid, _entry queue, _limits owner_limits) RETURNS jsonb
LANGUAGE plpgsql SET search_path = agents_private, pg_temp AS $$
DECLARE
    _agent agents;
    _definition definitions;
    _task_ids bigint[];
    _problem text;
    _run runs;
    _key text := new_secret();
    _recorder text := new_secret();
BEGIN
    DELETE FROM queue q WHERE q.id = _entry.id;
    SELECT * INTO _agent FROM agents a WHERE a.id = _entry.agent_id;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    SELECT * INTO _definition FROM definitions d WHERE d.ref = _agent.definition_ref;
    IF EXISTS (SELECT FROM runs r WHERE r.agent_id = _agent.id AND r.ended_at IS NULL) THEN
        -- That run looks for new tasks when it ends, unless it is ending right now.
        PERFORM FROM runs r WHERE r.agent_id = _agent.id AND r.ended_at IS NULL FOR SHARE SKIP LOCKED;
        IF NOT FOUND THEN
            PERFORM enqueue(_agent, NULL, clock_timestamp() + interval '20 ms');
        END IF;
        RETURN NULL;
    END IF;
    PERFORM FROM agents a WHERE a.id = _agent.root_id FOR KEY SHARE SKIP LOCKED;
    IF NOT FOUND OR _entry.needs_sandbox <> (_definition.kind <> 'loop') THEN
        -- The tree is being purged, or set_definition has changed what kind of slot the agent needs.
        PERFORM enqueue(_agent, NULL, CASE WHEN NOT FOUND THEN clock_timestamp() + interval '1 second' END);
        RETURN NULL;
    END IF;

    _task_ids := due_tasks(_agent.id);
    IF _task_ids IS NULL THEN
        RETURN NULL;
    END IF;
    _problem := start_problem(_agent, _definition, _limits);
    IF _problem IS NOT NULL THEN
        PERFORM close_task(id, 'failed', NULL, 'start_failed', _problem) FROM unnest(_task_ids) id;
        RETURN NULL;
    END IF;
    PERFORM open_accounts(_agent);
    _problem := CASE WHEN _entry.needs_sandbox THEN spent_budget(_agent, coalesce(_agent.model, default_model())) END;
    IF _problem IS NOT NULL THEN
        PERFORM close_task(id, 'failed', NULL, 'budget_exceeded', _problem) FROM unnest(_task_ids) id;
        RETURN NULL;
    END IF;

    _run := begin_run(_agent, _task_ids, _worker_id, _entry.waiters, _key, _recorder);
    IF _run.id IS NULL THEN
        RETURN NULL;
    END IF;
    RETURN jsonb_build_object(
        'agent_id', _agent.id, 'owner', _agent.owner, 'key', _key, 'recorder', _recorder, 'kind', _definition.kind,
        'pass', gateway_pass(_run, _definition), 'timeout_seconds', _agent.timeout_seconds,
        'has_check', _definition.spec ? 'completion_check', 'has_callback', _agent.on_complete IS NOT NULL,
        'waiter_id', CASE WHEN _entry.waiters IS NOT NULL THEN (
            SELECT r.agent_id FROM runs r WHERE r.agent_id = ANY (_entry.waiters) AND r.ended_at IS NULL
            ORDER BY array_position(_entry.waiters, r.agent_id) DESC LIMIT 1) END,
        'sandbox', CASE WHEN _entry.needs_sandbox THEN spec_defaults() || _definition.spec END);
END $$;

-- The owners that have agents due: first the one with the fewest running, then the one served longest ago.
CREATE FUNCTION owners_in_turn() RETURNS text[]
LANGUAGE plpgsql STABLE SET search_path = agents_private, pg_temp AS $$
DECLARE
    _owners text[] := ARRAY(
        WITH RECURSIVE due(owner) AS (
            SELECT min(q.owner) FROM queue q WHERE q.not_before IS NULL
            UNION ALL
            SELECT (SELECT min(q.owner) FROM queue q WHERE q.not_before IS NULL AND q.owner > d.owner)
            FROM due d WHERE d.owner IS NOT NULL)
        SELECT d.owner FROM due d WHERE d.owner IS NOT NULL);
BEGIN
    IF cardinality(_owners) < 2 THEN
        RETURN _owners;
    END IF;
    RETURN ARRAY(
        SELECT o.owner FROM unnest(_owners) o(owner)
        LEFT JOIN (SELECT r.owner, count(*) FROM runs r WHERE r.ended_at IS NULL GROUP BY 1) running USING (owner)
        ORDER BY running.count NULLS FIRST, (SELECT max(r.started_at) FROM runs r WHERE r.owner = o.owner) NULLS FIRST);
END $$;

-- How many more runs an owner may have; NULL for any number. The lock keeps two workers from both filling it.
CREATE FUNCTION room_of(_limits owner_limits) RETURNS int
LANGUAGE plpgsql SET search_path = agents_private, pg_temp AS $$
BEGIN
    IF _limits.max_running IS NULL THEN
        RETURN NULL;
    END IF;
    PERFORM FROM owner_limits l WHERE l.owner = _limits.owner FOR NO KEY UPDATE SKIP LOCKED;
    RETURN CASE WHEN NOT FOUND THEN 0 ELSE greatest(0, _limits.max_running - (
        SELECT count(*) FROM runs r WHERE r.ended_at IS NULL AND r.owner || '' = _limits.owner)) END;
END $$;

-- A running agent may be blocked on a descendant, so it may always have one running, past every limit.
CREATE FUNCTION claim_for_blocked(_worker_id uuid) RETURNS jsonb[]
LANGUAGE plpgsql SET search_path = agents_private, pg_temp AS $$
DECLARE
    _alone uuid[];
    _entry queue;
    _limits owner_limits;
    _ticket jsonb;
    _tickets jsonb[] := '{}';
BEGIN
    IF NOT EXISTS (SELECT FROM queue q WHERE q.waiters IS NOT NULL) THEN
        RETURN _tickets;
    END IF;
    _alone := ARRAY(
        SELECT r.agent_id FROM runs r WHERE r.ended_at IS NULL AND coalesce(r.worker_id = _worker_id, true)
        EXCEPT
        SELECT unnest(r.waiters) FROM runs r WHERE r.ended_at IS NULL);
    FOR _turn IN 1..100 LOOP
        SELECT * INTO _entry FROM queue q WHERE q.waiters && _alone AND num_nulls(q.not_before) = 1
        ORDER BY q.priority DESC, q.id + 0 LIMIT 1 FOR UPDATE SKIP LOCKED;
        EXIT WHEN NOT FOUND;
        _limits := limits_of(_entry.owner);
        _ticket := CASE WHEN _limits.max_running IS DISTINCT FROM 0 THEN claim_one(_worker_id, _entry, _limits) END;
        IF _ticket IS NOT NULL OR _limits.max_running = 0 THEN
            _alone := ARRAY(SELECT unnest(_alone) EXCEPT SELECT unnest(_entry.waiters));
            _tickets := array_remove(_tickets || _ticket, NULL);
        END IF;
    END LOOP;
    RETURN _tickets;
END $$;

-- Begins up to _slots runs, of which up to _sandboxes need one. Owners get equal shares.
CREATE FUNCTION agents_worker.claim(_worker_id uuid, _slots int, _sandboxes int) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
DECLARE
    _owners text[];
    _limits owner_limits;
    _share int;
    _entry queue;
    _ticket jsonb;
    _tickets jsonb[] := '{}';
    _took_any boolean := false;
BEGIN
    IF NOT EXISTS (SELECT FROM workers w WHERE w.id = _worker_id) THEN
        RETURN '{"tickets": [], "again_in": 1}';
    END IF;
    PERFORM wake_sleepers();
    _owners := owners_in_turn();
    FOR _turn IN 1..cardinality(_owners) LOOP
        EXIT WHEN _slots <= 0;
        _limits := limits_of(_owners[_turn]);
        _share := least(ceil(_slots::float8 / (cardinality(_owners) - _turn + 1)), room_of(_limits));
        FOR _entry IN
            WITH light AS (
                SELECT * FROM queue q WHERE q.owner = _owners[_turn] AND q.not_before IS NULL AND NOT q.needs_sandbox
                ORDER BY q.priority DESC, q.id LIMIT _share FOR UPDATE SKIP LOCKED
            ), heavy AS (
                SELECT * FROM queue q WHERE q.owner = _owners[_turn] AND q.not_before IS NULL AND q.needs_sandbox
                ORDER BY q.priority DESC, q.id
                LIMIT least(_share, ceil(_sandboxes::float8 / (cardinality(_owners) - _turn + 1))::int)
                FOR UPDATE SKIP LOCKED)
            SELECT * FROM (TABLE light UNION ALL TABLE heavy) q ORDER BY q.priority DESC, q.id LIMIT _share
        LOOP
            _took_any := true;
            _ticket := claim_one(_worker_id, _entry, _limits);
            IF _ticket IS NOT NULL THEN
                _tickets := _tickets || _ticket;
                _slots := _slots - 1;
                _sandboxes := _sandboxes - _entry.needs_sandbox::int;
            END IF;
        END LOOP;
    END LOOP;
    IF NOT _took_any AND _owners <> '{}' THEN
        _tickets := claim_for_blocked(_worker_id);
    END IF;
    RETURN jsonb_build_object('tickets', _tickets, 'again_in', CASE WHEN _took_any THEN 0 ELSE
        extract(epoch FROM least((SELECT min(q.not_before) FROM queue q), (SELECT min(w.check_at) FROM waits w),
                                 now() + interval '1 second') - now()) END);
END $$;
