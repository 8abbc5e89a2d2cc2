-- Runs that a process of the owner's drives, anywhere. Both procedures commit.

CREATE FUNCTION external_agent(_caller caller, _agent_id uuid) RETURNS agents
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _agent agents;
BEGIN
    PERFORM require_owner(_caller, 'start or end an external run');
    _agent := agent_for(_caller, _agent_id, 'administer_grants');
    IF _agent.definition_kind <> 'external' THEN
        PERFORM wrong_state(format('agent %s is run by the workers', _agent_id),
            'Spawn it from a definition with "sandbox": "external".');
    END IF;
    RETURN _agent;
END $$;

CREATE FUNCTION open_external_run(_caller caller, _agent_id uuid) RETURNS TABLE (run_id uuid, role_name text, password text)
LANGUAGE plpgsql AS $$
DECLARE
    _agent agents := external_agent(_caller, _agent_id);
    _problem text := limit_problem(_agent, limits_of(_agent.owner));
    _run runs;
BEGIN
    PERFORM hold_for_work(_agent);
    IF _problem IS NOT NULL THEN
        PERFORM past_limit(_problem, 'An admin can raise it with set_owner_limits.');
    ELSIF (limits_of(_agent.owner)).max_running = 0 THEN
        PERFORM past_limit(format('owner "%s" is paused', owner_name(_agent.owner)), 'An admin raises max_running with set_owner_limits.');
    END IF;
    -- The last run may have been stopped or timed out while no worker was there to end it.
    PERFORM end_run(r.id, 'timed_out', NULL, 'the run passed its timeout_seconds') FROM runs r
    WHERE r.agent_id = _agent_id AND r.ended_at IS NULL AND NOT EXISTS (SELECT FROM live_runs l WHERE l.id = r.id);

    _run := new_run(_agent, coalesce(due_tasks(_agent_id), '{}'), NULL, _agent.waiters);
    _run.deadline := _run.started_at + nullif(_agent.timeout_seconds, 0) * interval '1 second';
    PERFORM FROM begin_runs(ARRAY[_run]);
    IF NOT FOUND THEN
        PERFORM wrong_state(format('agent %s has a live run', _agent_id), 'End it first with end_external_run.');
    END IF;
    PERFORM require_agent_sql(definition_of_run(_run.id));
    password := issue_keys(_run.id) ->> 'key';
    PERFORM make_roles(ARRAY[_run], ARRAY[password]);
    run_id := _run.id;
    role_name := role_name(_run.id);
    RETURN NEXT;
END $$;

CREATE FUNCTION agents.open_external_run(agent_id uuid) RETURNS TABLE (run_id uuid, role_name text, password text)
LANGUAGE entry;
COMMENT ON FUNCTION agents.open_external_run IS 'For start_external_run, which also commits.';

CREATE PROCEDURE agents.start_external_run(agent_id uuid, INOUT run_id uuid = NULL, INOUT role_name text = NULL,
                                           INOUT password text = NULL)
LANGUAGE plpgsql AS $$
BEGIN
    CALL agents.commit_now();
    SELECT r.run_id, r.role_name, r.password INTO run_id, role_name, password FROM agents.open_external_run(agent_id) r;
    COMMIT;
END $$;
COMMENT ON PROCEDURE agents.start_external_run IS
    'Begins a run of an external agent. The password is good for Postgres and the gateway until the run ends.';

-- Only a worker can call a completion check, or write a row. Returns the run if a live worker has yet to do that, and end it.
CREATE FUNCTION close_external_run(_caller caller, _agent_id uuid, _exit_code int) RETURNS uuid
LANGUAGE plpgsql AS $$
DECLARE
    _run runs;
BEGIN
    PERFORM external_agent(_caller, _agent_id), require_argument('exit_code', _exit_code IS NOT NULL);
    SELECT * INTO _run FROM runs r WHERE r.agent_id = _agent_id AND r.ended_at IS NULL;
    IF NOT FOUND OR EXISTS (SELECT FROM exited_runs e WHERE e.run_id = _run.id) THEN
        PERFORM wrong_state(format('agent %s has no live run', _agent_id),
            'It has ended, timed out or been cancelled. get_status says which.');
    ELSIF _run.deadline < clock_timestamp() THEN
        PERFORM end_run(_run.id, 'timed_out', NULL, 'the run passed its timeout_seconds');
    ELSIF _exit_code <> 0 THEN
        PERFORM end_run(_run.id, 'failed', 'exit_code', format('the program exited with %s', _exit_code), _exit_code);
    ELSIF check_of(_run.id) IS NULL AND (agent_of_run(_run.id)).writes_row IS NOT TRUE THEN
        PERFORM end_run(_run.id, 'completed', _exit_code => 0);
    ELSE
        UPDATE runs r SET deadline = NULL WHERE r.id = _run.id;
        DELETE FROM run_keys k WHERE k.run_id = _run.id;
        INSERT INTO exited_runs VALUES (_run.id) ON CONFLICT DO NOTHING;
        PERFORM fence_login(role_name(_run.id)), warn_if_no_worker();
    END IF;
    -- Callbacks and sleepers may be waiting for this.
    PERFORM pg_notify('agents_stop', '');
    RETURN (SELECT e.run_id FROM exited_runs e
            WHERE e.run_id = _run.id AND EXISTS (SELECT FROM live_workers));
END $$;

CREATE FUNCTION agents.close_external_run(agent_id uuid, exit_code int) RETURNS uuid
LANGUAGE entry;
COMMENT ON FUNCTION agents.close_external_run IS 'For end_external_run, which also commits.';

CREATE PROCEDURE agents.end_external_run(agent_id uuid, exit_code int = 0)
LANGUAGE plpgsql AS $$
DECLARE
    _unchecked pg_catalog.uuid;
BEGIN
    CALL agents.commit_now();
    _unchecked := agents.close_external_run(agent_id, exit_code);
    COMMIT;
    WHILE EXISTS (SELECT FROM agents.agent_runs r WHERE r.id OPERATOR(pg_catalog.=) _unchecked AND r.ended_at IS NULL) LOOP
        PERFORM pg_catalog.pg_sleep(0.01);
        COMMIT;
    END LOOP;
    COMMIT;
END $$;
COMMENT ON PROCEDURE agents.end_external_run IS 'Ends an external run, which is judged as a program''s exit is.';
