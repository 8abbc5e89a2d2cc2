-- Waiting for capacity at the tier flex. A run that it refuses ends as waiting, with an error, and its agent stays in
-- the queue for longer each time. The model is not paused, since its other calls are still served.

-- How many of an agent's runs have been refused since its latest step or failure.
CREATE FUNCTION count_flex_refusals(_agent_id uuid) RETURNS int
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _since timestamptz := greatest(
        (SELECT e.created_at FROM events e WHERE e.agent_id = _agent_id ORDER BY e.seq DESC LIMIT 1),
        (SELECT max(r.ended_at) FROM runs r WHERE r.agent_id = _agent_id AND r.status = 'failed'), '-infinity');
BEGIN
    RETURN (SELECT count(*) FROM runs r
            WHERE r.agent_id = _agent_id AND r.status = 'waiting' AND r.error IS NOT NULL AND r.ended_at > _since);
END $$;

CREATE FUNCTION flex_pause_seconds(_refusals int) RETURNS float8
LANGUAGE sql IMMUTABLE RETURN least(2 ^ least(_refusals, 9), 300);

-- It adds up the pauses, so time in which the agent was cancelled or had no worker does not count.
CREATE FUNCTION is_flex_overdue(_run runs) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT coalesce(sum(flex_pause_seconds(n)), 0) FROM generate_series(0, count_flex_refusals(_run.agent_id) - 1) n)
           >= provider_wait_seconds((definition_of_run(_run.id)).spec);
END $$;

-- Warns of the wait, and returns when to try again. The pause has jitter, so that a batch's rows don't all retry at once.
CREATE FUNCTION begin_flex_wait(_run runs, _reason text) RETURNS timestamptz
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM record_warning(_run.agent_id, format('Waiting, because %s.', _reason));
    RETURN clock_timestamp() + make_interval(secs => flex_pause_seconds(count_flex_refusals(_run.agent_id)) * (1 + random() / 4));
END $$;
