-- What a wait for an eval's batch covers, and what it warns of.

-- As with on_complete, a wait gives up on a job that keeps failing. agents.callbacks shows why.
CREATE FUNCTION has_trials_to_score(_run_id uuid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _borrowed bigint[];
BEGIN
    SELECT r.borrowed INTO _borrowed FROM eval_runs r WHERE r.id = _run_id;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    RETURN ((SELECT true FROM eval_trials t WHERE t.run_id = _run_id AND t.status <= 'answered' LIMIT 1)
            OR (SELECT true FROM unnest(_borrowed) b(id)
                WHERE (SELECT t.status <= 'answered' FROM eval_trials t WHERE t.id = b.id) LIMIT 1)) IS TRUE
       AND (SELECT true FROM callbacks c WHERE c.agent_id = _run_id AND c.last_error IS NOT NULL AND c.attempts >= 3 LIMIT 1) IS NULL;
END $$;

-- A run's warnings are written by a job that follows its last trial's, so a wait covers that job too.
CREATE FUNCTION is_eval_run_busy(_run_id uuid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _is_unfinished boolean;
BEGIN
    SELECT r.finished_at IS NULL INTO _is_unfinished FROM eval_runs r WHERE r.id = _run_id;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    RETURN has_trials_to_score(_run_id)
        OR _is_unfinished AND (SELECT true FROM callbacks c WHERE c.agent_id = _run_id AND c.last_error IS NULL LIMIT 1) IS NOT NULL;
END $$;

-- Why some of a run's trials have no score.
CREATE FUNCTION problems_of_eval_run(_run_id uuid) RETURNS SETOF text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT CASE t.status WHEN 'unscored' THEN format('no score for %s of the results: %s. Fix that, and run_eval scores them at no cost.', count(*), min(t.error))
                         ELSE format('%s of the runs stopped early, and a score leaves those out: %s', count(*), min(t.error)) END
    FROM eval_runs r, LATERAL (
        SELECT t.id, t.status, t.error FROM eval_trials t WHERE t.run_id = r.id AND t.status IN ('stopped', 'unscored')
        UNION
        SELECT t.id, t.status, t.error FROM eval_trials t WHERE t.id = ANY (r.borrowed)) t
    WHERE r.id = _run_id AND t.status IN ('stopped', 'unscored') GROUP BY t.status;
END $$;

CREATE FUNCTION warn_of_eval_runs(_agent_ids uuid[]) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _problem text;
BEGIN
    FOR _problem IN SELECT problems_of_eval_run(r.id) FROM eval_runs r WHERE r.id = ANY (_agent_ids) LOOP
        RAISE WARNING '%', _problem USING HINT = 'agents.eval_results has each run.';
    END LOOP;
END $$;
