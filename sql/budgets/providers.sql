-- Providers that take no calls, and rate limits. An agent waits for its provider by staying in the queue.

CREATE FUNCTION agents_worker.lease_rate(_name text, _seconds float8) RETURNS float8
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _length interval := make_interval(secs => _seconds);
    -- A lease may begin a little in the past, so that one which is asked for late leaves no gap.
    _earliest timestamptz := clock_timestamp() - interval '250 ms';
    _until timestamptz;
BEGIN
    INSERT INTO rate_leases AS l VALUES (_name, _earliest + _length)
    ON CONFLICT (name) DO UPDATE SET leased_until = greatest(l.leased_until, _earliest) + _length
    RETURNING l.leased_until INTO _until;
    RETURN extract(epoch FROM _until - _length - clock_timestamp());
END $$;

-- A worker whose lease has run out keeps its row until another deletes it.
CREATE VIEW live_workers WITH (security_invoker) AS
SELECT w.* FROM workers w WHERE w.last_seen_at + w.lease > clock_timestamp();

-- A row of provider_pauses as workers send and get it, with times in seconds from now.
CREATE TYPE shared_pause AS (
    provider text,
    model text,
    fault provider_fault,
    reason text,
    is_certain boolean,
    since float8,
    failed_at float8,
    probe_at float8
);

-- Replaces a worker's pauses, and returns the faults that the others have seen. With no change it writes nothing.
CREATE FUNCTION agents_worker.share_pauses(_worker_id uuid, _providers text[], _pauses jsonb) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _own shared_pause[] := ARRAY(SELECT p FROM jsonb_populate_recordset(NULL::shared_pause, _pauses) p);
    _second CONSTANT interval := '1 second';
BEGIN
    IF NOT EXISTS (SELECT FROM worker_providers p WHERE p.worker_id = _worker_id) THEN
        DELETE FROM provider_pauses p WHERE (SELECT true FROM workers w WHERE w.id = p.worker_id) IS NULL;
        DELETE FROM worker_providers p WHERE (SELECT true FROM workers w WHERE w.id = p.worker_id) IS NULL;
        INSERT INTO worker_providers VALUES (_worker_id, _providers) ON CONFLICT DO NOTHING;
    END IF;
    DELETE FROM provider_pauses p
    WHERE p.worker_id = _worker_id AND (p.provider, p.model) NOT IN (SELECT own.provider, own.model FROM unnest(_own) own);
    INSERT INTO provider_pauses
    SELECT _worker_id, own.provider, own.model, own.fault, own.reason, own.is_certain,
           now() + own.since * _second, now() + own.failed_at * _second, now() + own.probe_at * _second
    FROM unnest(_own) own
    WHERE (SELECT true FROM provider_pauses p
           WHERE (p.worker_id, p.provider, p.model) = (_worker_id, own.provider, own.model)
             AND (p.reason, p.is_certain, p.failed_at IS NULL) = (own.reason, own.is_certain, own.failed_at IS NULL)
             AND abs(extract(epoch FROM p.probe_at - now()) - own.probe_at) < 0.1) IS NULL
    ON CONFLICT (worker_id, provider, model) DO UPDATE
    SET (fault, reason, is_certain, since, failed_at, probe_at)
      = (excluded.fault, excluded.reason, excluded.is_certain, excluded.since, excluded.failed_at, excluded.probe_at);
    RETURN (
        SELECT coalesce(json_agg((p.provider, p.model, p.fault, p.reason, p.is_certain, extract(epoch FROM p.since - now()),
                                  extract(epoch FROM p.failed_at - now()), extract(epoch FROM p.probe_at - now()))::shared_pause), '[]')
        FROM provider_pauses p
        WHERE p.worker_id <> _worker_id AND p.failed_at IS NOT NULL AND p.fault <> 'bad_key'
          AND (SELECT true FROM live_workers w WHERE w.id = p.worker_id));
END $$;

-- The models that some live worker can't call. One is paused if none can. With no worker alive, none is.
CREATE VIEW model_faults WITH (security_invoker) AS
WITH live AS MATERIALIZED (
    -- A worker that has yet to list its providers may have any.
    SELECT w.id, w.started_at, (SELECT p.providers FROM worker_providers p WHERE p.worker_id = w.id)
    FROM live_workers w
), served AS MATERIALIZED (
    SELECT m.model, m.provider, (SELECT count(*) FROM live l WHERE coalesce(m.provider = ANY (l.providers), true)) AS workers
    FROM (SELECT m.model, m.options ->> 'provider' AS provider FROM current_models m) m)
SELECT p.provider, p.model, count(*) = s.workers AS is_paused, false AS is_missing, max(p.since) AS since,
       (array_agg(p.reason ORDER BY p.failed_at DESC NULLS LAST))[1] AS reason
FROM provider_pauses p JOIN live l ON l.id = p.worker_id JOIN served s ON (s.provider, s.model) = (p.provider, p.model)
GROUP BY p.provider, p.model, s.workers
UNION ALL
SELECT s.provider, s.model, true, true, (SELECT max(l.started_at) FROM live l),
       format('no worker has the provider %s. Set %s where a worker runs, and restart it.', to_json(s.provider),
              CASE WHEN s.provider IN ('openai', 'anthropic') THEN upper(s.provider) || '_API_KEY'
                   ELSE format('[providers.%s] in the config file', s.provider) END)
FROM served s WHERE s.workers = 0 AND EXISTS (SELECT FROM live);

-- The models that no worker can call now, and '' if the default is one.
CREATE FUNCTION paused_models() RETURNS text[]
LANGUAGE plpgsql STABLE PARALLEL SAFE SECURITY DEFINER SET search_path = agents_private, pg_temp SET jit = off AS $$
DECLARE
    _models text[] := ARRAY(SELECT f.model FROM model_faults f WHERE f.is_paused);
BEGIN
    RETURN _models || CASE WHEN default_model() = ANY (_models) THEN '{""}'::text[] END;
END $$;

-- Whether a queued agent whose model is paused must wait for it. A program might never call it, and a fallback may be up.
CREATE FUNCTION needs_model_now(_definition_ref bigint, _run_at timestamptz, _paused text[]) RETURNS boolean
LANGUAGE plpgsql STABLE PARALLEL SAFE SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
BEGIN
    RETURN coalesce(_run_at <= now(), true)
       AND (SELECT is_builtin_loop(d.kind) AND NOT d.spec ? 'tool' AND texts(d.spec -> 'fallback_models') <@ _paused
            FROM definitions d WHERE d.ref = _definition_ref);
END $$;

-- For an agent that has an open task and no run. Postgres inlines it, and so reads _paused once for each query.
CREATE FUNCTION waits_for_provider(_model text, _definition_ref bigint, _run_at timestamptz, _paused text[]) RETURNS boolean
LANGUAGE sql STABLE PARALLEL SAFE
RETURN coalesce(_model, '') = ANY (_paused) AND needs_model_now(_definition_ref, _run_at, _paused);

-- How many more agents of a model a worker has room for, given its Room; NULL for any number.
CREATE FUNCTION room_for(_room jsonb, _model text, OUT agents int, OUT is_paused boolean, OUT lets_people_pass boolean)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _provider text := (SELECT m.options ->> 'provider' FROM current_models m WHERE m.model = _model);
BEGIN
    SELECT r.agents, r.is_paused, r.lets_people_pass INTO agents, is_paused, lets_people_pass
    FROM jsonb_to_recordset(_room -> 'models') r(provider text, model text, agents int, is_paused boolean, lets_people_pass boolean)
    WHERE (r.provider, r.model) = (_provider, _model);
    IF NOT FOUND THEN
        is_paused := coalesce(NOT (_room -> 'providers') ? _provider, false);
        agents := CASE WHEN is_paused THEN 0 END;
    END IF;
END $$;

-- An agent that has met an outage lets the others go first, so that a bad request can't be every probe.
CREATE FUNCTION next_try_after(_run runs) RETURNS timestamptz
LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT clock_timestamp() + interval '3 seconds' FROM provider_pauses p
            WHERE p.worker_id = _run.worker_id AND p.model = _run.model AND p.fault = 'outage'
              AND (SELECT true FROM waits w WHERE w.agent_id = _run.agent_id AND w.set_aside_at IS NULL LIMIT 1) IS NULL LIMIT 1);
END $$;

CREATE FUNCTION provider_wait_seconds(_spec jsonb) RETURNS int
LANGUAGE sql IMMUTABLE RETURN coalesce((_spec -> 'provider_wait_seconds')::int, 3600);
