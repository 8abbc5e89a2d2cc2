-- Workers' leases, and the chores that any worker does for all: recovery, and carrying out stop requests.

CREATE FUNCTION agents_worker.register(_id uuid, _host text, _version text, _max_running int, _lease_seconds float8,
                                       _allowed_hosts text[], _k8s_scopes jsonb) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    INSERT INTO workers (id, host, version, max_running, lease, allowed_hosts, k8s_scopes)
    VALUES (_id, _host, _version, _max_running, make_interval(secs => _lease_seconds), _allowed_hosts, _k8s_scopes)
    ON CONFLICT DO NOTHING;
    -- Names this database among all that may share a Docker daemon.
    RETURN (SELECT s.system_identifier || ':' || d.oid
            FROM pg_control_system() s, pg_database d WHERE d.datname = current_database());
END $$;

-- Returns the extension's version, or NULL if the lease is gone.
CREATE FUNCTION agents_worker.renew_lease(_id uuid) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    UPDATE workers w SET last_seen_at = clock_timestamp() WHERE w.id = _id;
    RETURN CASE WHEN FOUND THEN (SELECT e.extversion FROM pg_extension e WHERE e.extname = 'pg_agents') END;
END $$;

CREATE FUNCTION recover() RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _run runs;
BEGIN
    -- No worker could renew its lease while the server was down. The WAL writer starts when it is back.
    DELETE FROM workers w WHERE w.id = ANY (ARRAY(
        SELECT dead.id FROM workers dead
        WHERE CASE WHEN dead.last_seen_at + dead.lease < now() THEN dead.lease < now() - (
            SELECT coalesce(max(s.backend_start), pg_postmaster_start_time()) FROM pg_stat_get_activity(NULL) s
            WHERE s.backend_type = 'walwriter') END
        FOR UPDATE SKIP LOCKED));
    PERFORM charge_abandoned_calls();
    FOR _run IN
        SELECT * FROM runs r
        WHERE r.ended_at IS NULL AND CASE WHEN r.worker_id IS NULL
            THEN r.deadline < now() OR EXISTS (SELECT FROM stops_of(r.path, r.tick))
            ELSE NOT EXISTS (SELECT FROM workers w WHERE w.id = r.worker_id) END
        ORDER BY r.owner FOR NO KEY UPDATE SKIP LOCKED
    LOOP
        IF _run.worker_id IS NULL THEN
            PERFORM end_run(_run.id, 'timed_out', NULL, 'the run passed its timeout_seconds');
        ELSE
            -- Waits out a settlement of that worker's that is under way, so that the next run sees its events.
            PERFORM lock_owners(ARRAY[owner_account(_run.owner)]);
            PERFORM end_run(_run.id, 'lost', NULL, 'its worker died or lost its lease');
        END IF;
    END LOOP;
END $$;

CREATE FUNCTION agents_worker.retire(_id uuid) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    DELETE FROM workers w WHERE w.id = _id;
    PERFORM recover();
    RETURN true;
END $$;

-- A root may have a great many finished descendants, and any other agent a great many busy siblings.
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
CREATE FUNCTION carry_out(_stop stop_requests) RETURNS boolean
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
    -- Until the request committed, the runs that it stops could still give work to agents under it.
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

-- Does the chores, and returns this worker's runs, each with whether it may go on.
CREATE FUNCTION agents_worker.tend(_worker_id uuid) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _stop stop_requests;
BEGIN
    PERFORM recover(), sweep_roles(), tidy_resources();
    FOR _stop IN SELECT * FROM stop_requests s WHERE NOT s.is_handled ORDER BY s.id LIMIT 200 FOR UPDATE SKIP LOCKED LOOP
        EXIT WHEN NOT carry_out(_stop);
        UPDATE stop_requests s SET is_handled = true WHERE s.id = _stop.id;
        -- The worker claims nothing meanwhile.
        EXIT WHEN clock_timestamp() > now() + interval '100 ms';
    END LOOP;
    IF _stop.id IS NOT NULL THEN
        PERFORM pg_notify('agents_stop', '');
    END IF;
    RETURN (SELECT coalesce(jsonb_object_agg(r.id, NOT EXISTS (SELECT FROM stops_of(r.path, r.tick))), '{}')
            FROM runs r WHERE r.ended_at IS NULL AND r.worker_id = _worker_id);
END $$;

-- Which of these runs have ended, so that their sandboxes are orphans. A run that is not known here
-- may be one of a copy of this cluster, which has the same identifier.
CREATE FUNCTION agents_worker.dead_runs(_run_ids uuid[]) RETURNS uuid[]
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN ARRAY(SELECT r.id FROM runs r WHERE r.id = ANY (_run_ids) AND r.ended_at IS NOT NULL) || dead_server_runs(_run_ids);
END $$;
