-- Beginning runs. The spawn's checks are repeated here, since things may have changed.

-- Describes a budget with too little left to be worth starting a sandbox, or returns NULL.
CREATE FUNCTION spent_budget(_run runs) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    _least_usd numeric := (SELECT (m.input_usd_per_mtok + m.output_usd_per_mtok) * 16e-6
                           FROM current_models m WHERE m.model = _run.model);
BEGIN
    PERFORM open_accounts(ARRAY[_run]);
    RETURN (SELECT describe_spent_budget(b.id) FROM budgets b
            WHERE b.place = ANY (ARRAY(SELECT place FROM unnest(account_ids(_run.owner, _run.user_id, _run.path)) id, account_ctid(id) place))
              AND _least_usd > 0
              AND (b.left_usd < _least_usd OR b.left_usd < least(b.refused_usd, b.limit_usd / 4) AND b.refused_usd > 0)
            LIMIT 1);
END $$;

CREATE FUNCTION open_accounts(_runs runs[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    -- ON CONFLICT alone would wait for whoever is updating the row.
    INSERT INTO accounts (id, owner, user_id)
    SELECT a.id, a.owner, CASE WHEN a.may_be_shared THEN (SELECT above.user_id FROM agents above WHERE above.id = a.id) ELSE a.user_id END
    FROM (SELECT DISTINCT ON (a.id) a.id, r.owner, CASE WHEN a.place > 1 THEN r.user_id END AS user_id,
                 -- An end user's ancestor may be a tenant, which has no end user.
                 r.user_id IS NOT NULL AND a.place > 2 AND a.id <> r.agent_id AS may_be_shared
          FROM unnest(_runs) r, unnest(account_ids(r.owner, r.user_id, r.path)) WITH ORDINALITY a(id, place) OFFSET 0) a
    WHERE (SELECT true FROM account_ctid(a.id)) IS NULL
    ON CONFLICT DO NOTHING;
END $$;

CREATE FUNCTION new_run(_agent agents, _task_ids bigint[], _worker_id uuid, _waiters uuid[]) RETURNS runs
LANGUAGE plpgsql AS $$
DECLARE
    _run runs;
BEGIN
    _run.id := id_near(_agent.id);
    _run.owner := _agent.owner;
    _run.user_id := _agent.user_id;
    _run.agent_id := _agent.id;
    _run.path := _agent.path;
    _run.waiters := _waiters;
    _run.definition_ref := _agent.definition_ref;
    _run.model := coalesce(_agent.model, default_model());
    _run.task_ids := _task_ids;
    -- Its newest task's, so that a cancel which commits late stops the run with its tasks.
    _run.tick := coalesce(_task_ids[cardinality(_task_ids)], nextval('ticks'));
    _run.worker_id := _worker_id;
    _run.status := 'running';
    _run.started_at := clock_timestamp();
    _run.priority := _agent.priority;
    _run.is_batch := false;
    RETURN _run;
END $$;

-- Returns the runs that began. An agent that has a live run gets no second one.
CREATE FUNCTION begin_runs(_runs runs[]) RETURNS SETOF runs
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM open_accounts(_runs);
    RETURN QUERY INSERT INTO runs SELECT * FROM unnest(_runs) ON CONFLICT (agent_id) WHERE ended_at IS NULL DO NOTHING RETURNING *;
END $$;

-- Says why an agent cannot start, or returns NULL.
CREATE FUNCTION start_problem(_agent agents, _definition definitions, _limits owner_limits) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _problem text := limit_problem(_agent, _limits);
BEGIN
    IF _problem IS NULL AND _definition.spec ? 'db_roles' THEN
        SELECT max(lending_problem(_definition.owner, r)) INTO _problem FROM unnest(texts(_definition.spec -> 'db_roles')) r;
    END IF;
    IF _problem IS NULL AND _definition.spec ? 'require_approval' THEN
        _problem := approval_problem(_definition.owner, _definition.spec);
    END IF;
    IF _problem IS NULL AND is_builtin_loop(_definition.kind) AND NOT _definition.spec ? 'tool'
       AND coalesce(_agent.model, default_model()) IS NULL THEN
        RETURN 'the agent names no model, and there is no default. Start the worker with OPENAI_API_KEY or '
               'ANTHROPIC_API_KEY, or call register_model with the option "default": true.';
    END IF;
    RETURN _problem;
END $$;

-- The open tasks that an agent should run for now: none while it sleeps.
CREATE FUNCTION due_tasks(_agent_id uuid) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    _task record;
    _ids bigint[];
BEGIN
    FOR _task IN SELECT t.id, t.state, t.set_aside_at FROM task_states t WHERE t.agent_id = _agent_id AND t.closed_at IS NULL ORDER BY t.id LOOP
        IF _task.state IS NOT NULL THEN
            PERFORM close_task(_task.id, 'cancelled');
        ELSIF _task.set_aside_at IS NULL OR _task.set_aside_at = call_to_bring_back(_agent_id) THEN
            _ids := _ids || _task.id;
        END IF;
    END LOOP;
    IF _ids IS NOT NULL AND NOT (SELECT bool_or(should_wake(w)) FROM waits w WHERE w.agent_id = _agent_id AND w.set_aside_at IS NULL) THEN
        UPDATE waits w SET check_at = next_wait_check(w) WHERE w.agent_id = _agent_id AND w.check_at IS NULL;
        RETURN NULL;
    END IF;
    RETURN _ids;
END $$;

-- When to look again at an agent whose last run's reply is still being heard out, or NULL if it need not wait. That run
-- was stopped, or lost its sandbox, and one that began now would pay for the step again. The call may hang, so the wait
-- is a minute at most, from the resume or else from that run's end.
CREATE FUNCTION next_late_reply_check(_agent agents, _resumed_at timestamptz) RETURNS timestamptz
LANGUAGE plpgsql AS $$
DECLARE
    _waited interval;
BEGIN
    IF is_builtin_loop(_agent.definition_kind) AND has_calls_in_flight(_agent.id) THEN
        SELECT clock_timestamp() - coalesce(_resumed_at, (SELECT n.ended_at FROM runs n WHERE n.id = r.run_id AND n.status = 'lost')) INTO _waited
        FROM reservations r WHERE r.agent_id = _agent.id AND r.model = coalesce(_agent.model, default_model())
          -- without_stopped_replies will drop this one.
          AND (SELECT true FROM runs u, stops_of(u.path, u.tick)
               WHERE u.id = r.run_id AND streams(_agent.stream, (definition_of_run(u.id)).spec) LIMIT 1) IS NULL
        LIMIT 1;
    END IF;
    RETURN CASE WHEN _waited < least(60, nullif(_agent.timeout_seconds, 0)) * interval '1 second'
                THEN clock_timestamp() + least(interval '100 ms' + _waited / 4, interval '2 seconds') END;
END $$;

-- Takes rows off the queue, and returns the runs that should begin.
CREATE FUNCTION take_entries(_worker_id uuid, _entry_ids bigint[], _limits owner_limits) RETURNS runs[]
LANGUAGE plpgsql AS $$
DECLARE
    _entry record;
    _agent agents;
    _run runs;
    _runs runs[] := '{}';
    _problem text;
    _code error_code;
    _check_at timestamptz;
BEGIN
    FOR _entry IN
        WITH taken AS (DELETE FROM queue q WHERE q.id = ANY (_entry_ids) RETURNING q.*)
        SELECT q.needs_sandbox, q.definition_ref, q.waiters, q.budget_id, found.*, open.*,
               (SELECT true FROM runs r WHERE r.agent_id = q.agent_id AND r.ended_at IS NULL) AS is_running,
               (SELECT true FROM waits w WHERE w.agent_id = q.agent_id LIMIT 1) AS is_asleep
        FROM taken q
        CROSS JOIN LATERAL (
            SELECT a AS agent, (SELECT d FROM definitions d WHERE d.ref = a.definition_ref) AS definition,
                   (SELECT true FROM agents root WHERE root.id = a.root_id FOR KEY SHARE SKIP LOCKED) AS is_rooted
            FROM agents a WHERE a.id = q.agent_id OFFSET 0) found
        CROSS JOIN LATERAL (
            SELECT array_agg(t.id ORDER BY t.id) AS task_ids, max(t.state) AS stopped, bool_and(t.is_batch) AS is_batch,
                   bool_and(t.is_shown) AS is_shown, max(t.created_at) FILTER (WHERE t.reopens IS NOT NULL) AS resumed_at
            FROM task_states t WHERE t.agent_id = q.agent_id AND t.closed_at IS NULL) open
        ORDER BY array_position(_entry_ids, q.id)
    LOOP
        _agent := _entry.agent;
        IF _entry.is_running THEN
            -- That run looks for new tasks when it ends, unless it is ending right now.
            PERFORM FROM runs r WHERE r.agent_id = _agent.id AND r.ended_at IS NULL FOR SHARE SKIP LOCKED;
            IF NOT FOUND THEN
                PERFORM enqueue(_agent, NULL, clock_timestamp() + interval '20 ms');
            END IF;
            CONTINUE;
        ELSIF _entry.is_rooted IS NULL OR _entry.definition_ref <> _agent.definition_ref THEN
            -- The tree is being purged, or set_definition has changed what the agent needs.
            PERFORM enqueue(_agent, NULL, CASE WHEN _entry.is_rooted IS NULL THEN clock_timestamp() + interval '1 second' END);
            CONTINUE;
        ELSIF _entry.is_shown AND _entry.is_asleep IS NULL AND _entry.stopped IS NULL THEN
            _check_at := next_late_reply_check(_agent, _entry.resumed_at);
            IF _check_at IS NOT NULL THEN
                PERFORM enqueue(_agent, (current_task(_agent.id)).sender_agent_id, _check_at);
                CONTINUE;
            END IF;
        END IF;

        _run := new_run(_agent, CASE WHEN _entry.is_asleep OR _entry.stopped IS NOT NULL THEN due_tasks(_agent.id)
                                     ELSE _entry.task_ids END, _worker_id, _entry.waiters);
        CONTINUE WHEN _run.task_ids IS NULL;
        _run.is_batch := _entry.is_batch;
        _run.budget_id := nullif(_entry.budget_id, nil_id());
        _problem := start_problem(_agent, _entry.definition, _limits);
        _code := 'start_failed';
        IF _problem IS NULL AND _entry.needs_sandbox AND NOT (_entry.definition).spec ? 'tool' THEN
            _problem := spent_budget(_run);
            _code := 'budget_exceeded';
        END IF;
        IF _problem IS NULL THEN
            _runs := _runs || _run;
        ELSE
            PERFORM close_task(id, 'failed', NULL, _code, _problem) FROM unnest(_run.task_ids) id;
        END IF;
    END LOOP;
    RETURN _runs;
END $$;

-- Retries an entry later, after its claim has failed. The third lasting error fails its tasks.
CREATE FUNCTION postpone_entry(_entry_id bigint, _sqlstate text, _error text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    -- A lock time-out, a deadlock, or an internal error, which is how Postgres reports a full disk quota.
    _is_transient boolean := _sqlstate IN ('55P03', '40P01', 'XX000');
    _agent_id uuid;
BEGIN
    UPDATE queue q SET not_before = clock_timestamp() + CASE WHEN _is_transient THEN 1 ELSE 5 END * interval '1 second'
    WHERE q.id = _entry_id RETURNING q.agent_id INTO _agent_id;
    PERFORM log_skipped('claim agent', _agent_id::text, _error);
    IF NOT _is_transient THEN
        BEGIN
            UPDATE tasks t SET lost_runs = t.lost_runs + 1 WHERE t.agent_id = _agent_id AND t.closed_at IS NULL;
            PERFORM close_task(t.id, 'failed', NULL, 'start_failed', format('the agent could not be claimed: %s', _error))
            FROM tasks t WHERE t.agent_id = _agent_id AND t.closed_at IS NULL AND t.lost_runs >= 3;
        EXCEPTION WHEN OTHERS THEN
            PERFORM log_skipped('fail the tasks of agent', _agent_id::text, SQLERRM);
        END;
    END IF;
END $$;

-- Claims each entry by itself and rolls that back, and returns those that had no error. A subtransaction for each
-- agent is slow, so a worker asks for this only after a claim has failed.
CREATE FUNCTION claimable_entries(_worker_id uuid, _entry_ids bigint[], _limits owner_limits) RETURNS bigint[]
LANGUAGE plpgsql SET lock_timeout = '50ms' AS $$
DECLARE
    _id bigint;
    _claimable bigint[] := '{}';
BEGIN
    FOREACH _id IN ARRAY _entry_ids LOOP
        BEGIN
            PERFORM issue_tickets(take_entries(_worker_id, ARRAY[_id], _limits));
            RAISE SQLSTATE 'PA000';
        EXCEPTION
            WHEN SQLSTATE 'PA000' THEN
                _claimable := _claimable || _id;
            -- These are the server's faults, and no agent's.
            WHEN insufficient_resources OR system_error OR read_only_sql_transaction THEN
                RAISE;
            WHEN OTHERS THEN
                PERFORM postpone_entry(_id, SQLSTATE, SQLERRM);
        END;
    END LOOP;
    RETURN _claimable;
END $$;
