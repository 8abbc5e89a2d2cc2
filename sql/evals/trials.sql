-- Starting an eval's run: buying the trials that are missing, and recording how their agents end.

CREATE FUNCTION model_for_eval(_definition definitions, _model text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM check_model(_model);
    RETURN coalesce(_model, _definition.spec ->> 'model', default_model(), '');
END $$;

-- The tasks that asked an agent its example: the first, and those that resume_agent made of it.
CREATE FUNCTION tasks_of_trial(_agent_id uuid) RETURNS SETOF task_states
LANGUAGE plpgsql STABLE ROWS 1 AS $$
BEGIN
    RETURN QUERY SELECT * FROM task_states t
                 WHERE t.agent_id = _agent_id
                   AND t.message_id = (SELECT f.message_id FROM tasks f WHERE f.agent_id = _agent_id ORDER BY unindexed(f.id) LIMIT 1);
END $$;

-- Whether an agent is at work, or has an outcome that is yet to be recorded.
CREATE FUNCTION is_outcome_coming(_agent_id uuid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM tasks_of_trial(_agent_id) t
                   WHERE t.state IS NULL OR t.state <> 'cancelled' AND (SELECT true FROM callbacks c WHERE c.task_id = t.id));
END $$;

-- A failure of the provider or of a worker says nothing lasting about the definition.
CREATE FUNCTION lacks_verdict(_trial eval_trials) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (_trial).result IS NULL AND ((_trial).status IN ('running', 'stopped')
    OR (_trial).status = 'failed' AND ((_trial).error_code IN ('model_error', 'lost', 'start_failed', 'files_not_saved')) IS TRUE);

CREATE FUNCTION trials_to_buy(_eval evals, _definition_id text, _model text, _example_ids uuid[], _repeats int)
RETURNS TABLE (example_id uuid, repeat int)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT x.id, n FROM generate_series(1, _repeats) n CROSS JOIN unnest(_example_ids) WITH ORDINALITY x(id, place)
    WHERE (SELECT CASE WHEN lacks_verdict(t) THEN NOT is_outcome_coming(t.agent_id) ELSE false END FROM eval_trials t
           WHERE (t.example_id, unindexed(t.definition_id), t.model, t.repeat) = (x.id, _definition_id, _model, n)) IS NOT false
    ORDER BY n, x.place;
END $$;

-- An agent that can query the table could look its answer up.
CREATE FUNCTION check_expected_is_hidden(_eval evals, _definition definitions) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM not_allowed(format('agents of this definition may read the expected column "%s" of %s', a.attname, _eval.relation),
        'Revoke SELECT on that column from PUBLIC and from the definition''s db_roles, or hide the rows with a policy.')
    FROM pg_class c, columns_of(_eval.relation) a, unnest(roles_of_definition(_definition)) r
    WHERE (runs_commands(_definition) OR _definition.spec -> 'tools' ? 'sql')
      AND c.oid = _eval.relation AND NOT c.relrowsecurity AND a.attname = ANY (expected_columns(_eval))
      AND has_schema_privilege(r, c.relnamespace, 'USAGE') AND has_column_privilege(r, c.oid, a.attnum, 'SELECT');
END $$;

-- The definition's own on_complete is left out: it would take a test for real work.
CREATE FUNCTION trial_template(_caller caller, _eval evals, _definition definitions, _model text, _batch agents) RETURNS spawn_template
LANGUAGE plpgsql AS $$
DECLARE
    _agent agents := apply_definition(_caller, child_template(_caller, _batch), _definition, nullif(_model, ''),
                                      CASE WHEN NOT _definition.spec ? 'output_schema' THEN _eval.output_schema END, NULL);
BEGIN
    _agent.budget_usd := _definition.spec -> 'budget_usd';
    _agent.on_complete := jsonb_build_object('role', _eval.owner, 'eval', 'trial');
    PERFORM check_limits(_agent), check_expected_is_hidden(_eval, _definition);
    PERFORM check_batch_api(_agent, _definition) WHERE uses_batch_api(NULL, _definition.spec);
    IF _eval.score_query IS NULL THEN
        PERFORM check_result_keys(_agent.output_schema, _eval.options -> 'expected');
    END IF;
    RETURN (_agent, _definition, EXISTS (SELECT FROM webhooks h WHERE h.owner = _agent.owner), clock_timestamp())::spawn_template;
END $$;

CREATE FUNCTION spawn_for_example(_caller caller, _eval evals, _template spawn_template, _example_id uuid) RETURNS uuid
LANGUAGE plpgsql AS $$
DECLARE
    _agent agents := place_agent(_caller, _template.agent);
    _example eval_examples;
    _input jsonb;
    _attachments uuid[];
    _ text;
BEGIN
    SELECT * INTO _example FROM eval_examples x WHERE x.id = _example_id;
    _input := _example.input;
    IF _eval.files <> '{}' THEN
        SELECT * INTO _input, _attachments FROM attach_files(_eval.files, _agent, _input);
    END IF;
    IF _agent.input_schema IS NOT NULL THEN
        _ := check_fits('the example ' || example_label(_example), _agent.input_schema, _input);
    END IF;
    _ := launch(_caller, _agent, _template.definition, _eval.prompt, _input,
                CASE WHEN _attachments IS NULL THEN '{}' ELSE jsonb_build_object('attachments', _attachments) END, NULL, _template.has_webhooks);
    RETURN _agent.id;
END $$;

-- With the option "spawn", a job makes the agents later. Returns how many trials it bought.
CREATE FUNCTION buy_trials(_caller caller, _eval evals, _definition definitions, _model text, _example_ids uuid[], _repeats int, _batch agents)
RETURNS int
LANGUAGE plpgsql AS $$
DECLARE
    _is_ours boolean := NOT _eval.options ? 'spawn';
    _template spawn_template := CASE WHEN _is_ours THEN trial_template(_caller, _eval, _definition, _model, _batch) END;
    _count int;
BEGIN
    INSERT INTO eval_trials (eval_id, owner, user_id, example_id, definition_id, model, repeat, run_id, agent_id, status, look_at)
    SELECT _eval.id, _eval.owner, _eval.user_id, b.example_id, _definition.id, _model, b.repeat, _batch.id,
           CASE WHEN _is_ours THEN spawn_for_example(_caller, _eval, _template, b.example_id) END,
           CASE WHEN _is_ours THEN 'running' ELSE 'queued' END::trial_status, CASE WHEN NOT _is_ours THEN now() END
    FROM trials_to_buy(_eval, _definition.id, _model, _example_ids, _repeats) b
    ON CONFLICT (example_id, definition_id, model, repeat) DO UPDATE
    SET run_id = excluded.run_id, agent_id = excluded.agent_id, status = excluded.status, look_at = excluded.look_at,
        error_code = NULL, error = NULL, score = NULL, feedback = NULL, cost_usd = 0;
    GET DIAGNOSTICS _count = ROW_COUNT;
    RETURN _count;
END $$;

-- The trials of other runs that have no score yet, and that this one needs or is to score again.
CREATE FUNCTION borrow_trials(_run eval_runs, _definition_id text, _example_ids uuid[], _repeats int) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    _needed bigint[] := ARRAY(
        SELECT t.id FROM unnest(_example_ids) x(id), LATERAL (SELECT * FROM eval_trials t WHERE t.example_id = x.id OFFSET 0) t
        WHERE (t.definition_id, t.model) = (_definition_id, _run.model) AND t.repeat <= _repeats AND t.run_id <> _run.id
          AND (t.status IN ('queued', 'answered') OR lacks_verdict(t)));
BEGIN
    -- One that lacks a verdict and was not bought again has been resumed.
    UPDATE eval_trials t SET status = 'running', score = NULL WHERE t.id = ANY (_needed) AND t.status IN ('stopped', 'failed');
    RETURN ARRAY(SELECT unnest(_needed)
                 UNION
                 SELECT t.id FROM eval_trials t WHERE t.eval_id = _run.eval_id AND t.look_at IS NOT NULL AND t.result IS NOT NULL);
END $$;

-- The caller holds the eval's lock. Under a _parent, a batch with no budget spends the parent's.
-- With no definition, the run only scores what is due.
CREATE FUNCTION start_eval_run(_caller caller, _eval evals, _definition definitions, _model text, _example_ids uuid[], _repeats int,
                               _budget_usd numeric, _parent agents) RETURNS uuid
LANGUAGE plpgsql AS $$
DECLARE
    _batch agents := new_batch(_caller, _parent);
    _run eval_runs;
BEGIN
    PERFORM check_usd('budget_usd', _budget_usd) WHERE _budget_usd IS NOT NULL;
    _batch.name := _eval.name;
    _batch.budget_usd := coalesce(_budget_usd, CASE WHEN _parent.id IS NULL THEN 1.00 END);
    _batch.on_complete := jsonb_build_object('role', _eval.owner, 'eval', 'run');
    PERFORM check_limits(_batch), insert_agent(_batch);
    INSERT INTO eval_runs (id, eval_id, owner, user_id, definition_ref, model)
    VALUES (_batch.id, _eval.id, _eval.owner, _eval.user_id, _definition.ref,
            CASE WHEN _definition.ref IS NOT NULL THEN model_for_eval(_definition, nullif(_model, '')) END)
    RETURNING * INTO _run;
    IF _definition.ref IS NOT NULL THEN
        _run.bought := buy_trials(_caller, _eval, _definition, _run.model, _example_ids, _repeats, _batch);
    END IF;
    _run.borrowed := borrow_trials(_run, _definition.id, _example_ids, _repeats);
    _run.finished_at := CASE WHEN _run.bought = 0 AND _run.borrowed = '{}' THEN clock_timestamp() END;
    UPDATE eval_runs r SET bought = _run.bought, borrowed = _run.borrowed, finished_at = _run.finished_at WHERE r.id = _run.id;
    PERFORM queue_eval_job(_run.id) WHERE _run.finished_at IS NULL;
    RETURN _run.id;
END $$;

-- A run that failed scores 0. One that was stopped from outside, by a cancel or by a budget not its own, has no score.
CREATE FUNCTION record_trial(_trial eval_trials, _task task_states) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _status trial_status := CASE
        WHEN _task.outcome = 'completed' THEN 'answered'
        WHEN _task.outcome = 'cancelled' OR is_starved(_task.agent_id, _task.error_code, _task.error) THEN 'stopped'
        ELSE 'failed' END;
BEGIN
    UPDATE eval_trials t
    SET status = _status, look_at = CASE _status WHEN 'answered' THEN now() END, score = CASE _status WHEN 'failed' THEN 0 END,
        result = (SELECT m.content FROM messages m WHERE m.id = _task.reply_id), error_code = _task.error_code,
        error = CASE WHEN _status <> 'answered' THEN coalesce(left(_task.error, 2000), 'its agent was ' || _task.outcome) END,
        cost_usd = coalesce((SELECT c.total_usd FROM accounts c WHERE c.id = _task.agent_id), 0)
    WHERE t.id = _trial.id;
END $$;

-- Whether a later run has bought this agent's trial again, so that resuming it would pay twice.
CREATE FUNCTION has_lost_trial(_agent_id uuid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT a.on_complete ->> 'eval' = 'trial' FROM agents a WHERE a.id = _agent_id) IS TRUE
       AND (SELECT true FROM eval_trials t WHERE t.agent_id = _agent_id LIMIT 1) IS NULL;
END $$;
