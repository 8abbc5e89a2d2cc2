-- Workers' leases, and the maintenance that any worker does for all. A row that fails is retried the next time.

CREATE FUNCTION agents_worker.register(_id uuid, _host text, _version text, _max_running int, _lease_seconds float8,
                                       _allowed_hosts text[], _k8s_scopes jsonb, _secrets jsonb = '{}') RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    PERFORM require_sound_install(), require_active();
    INSERT INTO workers (id, host, version, max_running, lease, allowed_hosts, k8s_scopes, secrets)
    VALUES (_id, _host, _version, _max_running, make_interval(secs => _lease_seconds), _allowed_hosts, _k8s_scopes, _secrets)
    ON CONFLICT DO NOTHING;
    -- Names this database among all that may share a Docker daemon.
    RETURN (pg_control_system()).system_identifier || ':' || this_database();
END $$;

-- Returns the extension's version, or NULL if the lease is gone.
CREATE FUNCTION agents_worker.renew_lease(_id uuid) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    -- The full check reads every owner. A copy shows in any of them, so try two first.
    PERFORM require_active() WHERE NOT (is_activated('') AND is_activated((SELECT coalesce(min(a.owner), '') FROM agents a)));
    UPDATE workers w SET last_seen_at = clock_timestamp() WHERE w.id = _id;
    RETURN CASE WHEN FOUND THEN agents.version() END;
END $$;

-- For an exception handler that goes on to the next row. The warning reaches the server's log.
CREATE FUNCTION log_skipped(_what text, _id text, _error text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    RAISE WARNING 'pg_agents could not % %, and will retry: %', _what, _id, _error;
END $$;

-- No worker can renew its lease while the server is down, full or locked. So a lease counts only the time since
-- the WAL writer started, and since the caller's own renewals were last interrupted (NULL if they never were).
-- The plain install may not see the WAL writer, and counts from the last restart or crash.
CREATE FUNCTION expire_leases(_steady_for interval) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM workers w WHERE w.id = ANY (ARRAY(
        SELECT dead.id FROM workers dead
        WHERE CASE WHEN dead.last_seen_at + dead.lease < now() THEN dead.lease < least(_steady_for, now() - (
            SELECT coalesce(max(s.backend_start), to_timestamp(server_epoch() / 1e6))
            FROM pg_stat_get_activity(NULL) s
            WHERE s.backend_type = 'walwriter')) END
        FOR UPDATE SKIP LOCKED));
END $$;

-- Ends these abandoned runs, and charges the reservations of dead workers.
CREATE FUNCTION recover(_run_ids uuid[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _owner record;
    _run_id uuid;
    _deadline timestamptz := clock_timestamp() + interval '2 seconds';
BEGIN
    -- By account, which is the order in which the ledger locks them.
    FOR _owner IN
        SELECT owner_account(w.owner) AS account_id, array_remove(array_agg(w.run_id), NULL) AS run_ids
        FROM (SELECT r.owner, r.id AS run_id FROM runs r WHERE r.id = ANY (_run_ids)
              UNION
              SELECT r.owner, NULL FROM reservations r WHERE NOT EXISTS (SELECT FROM workers w WHERE w.id = r.worker_id)) w
        GROUP BY 1 ORDER BY 1
    LOOP
        BEGIN
            -- This also waits for a settlement in progress, so that the next run sees its events.
            PERFORM charge_abandoned_calls(_owner.account_id);
        EXCEPTION WHEN OTHERS THEN
            PERFORM log_skipped('charge abandoned calls to account', _owner.account_id::text, SQLERRM);
            CONTINUE;
        END;
        FOREACH _run_id IN ARRAY _owner.run_ids LOOP
            EXIT WHEN clock_timestamp() > _deadline;
            BEGIN
                PERFORM CASE WHEN r.worker_id IS NULL THEN end_run(r.id, 'timed_out', NULL, 'the run passed its timeout_seconds')
                             ELSE end_run(r.id, 'lost', NULL, 'its worker died or lost its lease') END
                FROM (SELECT r.* FROM runs r WHERE r.id = _run_id AND r.status = 'running' FOR NO KEY UPDATE SKIP LOCKED) r;
            EXCEPTION WHEN OTHERS THEN
                PERFORM log_skipped('end run', _run_id::text, SQLERRM);
            END;
        END LOOP;
    END LOOP;
END $$;

CREATE FUNCTION agents_worker.retire(_id uuid) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    DELETE FROM workers w WHERE w.id = _id;
    PERFORM recover(ARRAY(SELECT r.id FROM runs r WHERE r.ended_at IS NULL AND r.worker_id = _id)), sweep_roles(), sweep_runner_logins();
    RETURN true;
END $$;

-- Two plans: a root may have many finished descendants, and any other agent many busy siblings.
CREATE FUNCTION unclosed_tasks_under(_agent_id uuid) RETURNS SETOF tasks
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _tree uuid[];
BEGIN
    IF (SELECT a.parent_id IS NULL FROM agents a WHERE a.id = _agent_id) THEN
        RETURN QUERY SELECT * FROM tasks t WHERE t.outcome IS NULL AND t.path[1] = _agent_id;
    ELSE
        _tree := subtree(_agent_id);
        RETURN QUERY SELECT * FROM tasks t WHERE t.agent_id = ANY (_tree) AND t.closed_at IS NULL;
    END IF;
END $$;

-- Closes up to 2,000 of the tasks that a request covers, and returns whether that was all.
CREATE FUNCTION apply_stop(_stop stop_requests) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    _ids bigint[] := ARRAY(SELECT t.id FROM unclosed_tasks_under(_stop.agent_id) t
                           WHERE _stop.kind = 'terminate' OR t.id < _stop.id LIMIT 2000);
BEGIN
    PERFORM close_tasks(_ids, array_fill(('cancelled', NULL, NULL, NULL)::closing, ARRAY[cardinality(_ids)]));
    IF cardinality(_ids) = 2000 THEN
        RETURN false;
    ELSIF _stop.kind = 'terminate' THEN
        INSERT INTO untidy_resources (resource_id)
        SELECT r.id FROM (SELECT r AS resource, r.id FROM resources r WHERE r.path @> ARRAY[_stop.agent_id] OFFSET 0) r
        WHERE NOT try_to_delete(r.resource);
    END IF;
    PERFORM look_at_batches(_stop.owner);
    -- Also cancel the tasks that the stopped runs sent before this request committed.
    PERFORM request_stop((SELECT a FROM agents a WHERE a.id = t.agent_id), 'cancel')
    FROM unclosed_tasks_under(_stop.agent_id) t
    WHERE t.reopens IS NULL
      AND (SELECT true FROM runs r
           WHERE r.agent_id = t.sender_agent_id AND r.tick < _stop.id AND _stop.agent_id = ANY (r.path)
             AND t.created_at BETWEEN r.started_at AND coalesce(r.ended_at, 'infinity') LIMIT 1)
      AND NOT EXISTS (SELECT FROM stops_of(t.path, t.id))
      AND NOT EXISTS (SELECT FROM stop_requests s WHERE s.agent_id = ANY (t.path) AND s.kind = 'resume' AND s.id > _stop.id);
    RETURN true;
END $$;

-- The worker claims nothing meanwhile, so this stops after 100 ms of progress, or 2 seconds in all.
CREATE FUNCTION apply_stops() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _stop stop_requests;
    _began timestamptz := clock_timestamp();
    _since timestamptz := _began;
BEGIN
    FOR _stop IN SELECT * FROM stop_requests s WHERE NOT s.is_handled ORDER BY s.id LIMIT 200 FOR UPDATE SKIP LOCKED LOOP
        BEGIN
            PERFORM pg_notify('agents_stop', '');
            EXIT WHEN NOT apply_stop(_stop);
            UPDATE stop_requests s SET is_handled = true WHERE s.id = _stop.id;
        EXCEPTION WHEN OTHERS THEN
            PERFORM log_skipped('stop agent', _stop.agent_id::text, SQLERRM);
            _since := clock_timestamp();
        END;
        EXIT WHEN clock_timestamp() > least(_since + interval '100 ms', _began + interval '2 seconds');
    END LOOP;
END $$;

-- Returns this worker's runs, each with whether it may go on.
CREATE FUNCTION agents_worker.run_maintenance(_worker_id uuid, _steady_seconds float8) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '250ms'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _abandoned uuid[];
    _own jsonb;
BEGIN
    PERFORM expire_leases(make_interval(secs => _steady_seconds));
    -- One pass for both, since an old snapshot makes it read dead rows.
    SELECT array_agg(r.id) FILTER (WHERE CASE WHEN r.worker_id IS NOT NULL THEN w.id IS NULL
                                              ELSE r.deadline < now() OR EXISTS (SELECT FROM stops_of(r.path, r.tick)) END),
           jsonb_object_agg(r.id, NOT has_lost_role(r) AND NOT EXISTS (SELECT FROM stops_of(r.path, r.tick)))
               FILTER (WHERE w.id = _worker_id)
    INTO _abandoned, _own FROM runs r LEFT JOIN workers w ON w.id = r.worker_id WHERE r.ended_at IS NULL;
    PERFORM recover(_abandoned), sweep_roles(), sweep_runner_logins(), note_role_names(), tidy_resources(), tidy_media(), apply_stops();
    RETURN coalesce(_own, '{}');
END $$;

-- Which of these runs have ended, so that their sandboxes are orphans. An unknown run is left out:
-- it may belong to a copy of this cluster, which has the same identifier.
CREATE FUNCTION agents_worker.dead_runs(_run_ids uuid[]) RETURNS uuid[]
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN ARRAY(SELECT r.id FROM runs r WHERE r.id = ANY (_run_ids) AND r.ended_at IS NOT NULL) || dead_server_runs(_run_ids);
END $$;
