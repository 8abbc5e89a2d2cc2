-- Running jobs. Our privileged code never calls an owner's, which could climb out of it in many ways. Instead:
--
--   call_runner, as the login  ->  the runner  ->  run_jobs, as the owner  ->  begin_job and continue_job, as us
--
-- So all that lies above an owner's code is a login with no rights.

CREATE FUNCTION runner_of_session() RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
DECLARE
    _role oid := require_owner_role(owner_of_session());
    _runner text := runner_of(_role);
BEGIN
    IF _runner IS NULL THEN
        PERFORM wrong_state(format('role "%s" has no runner, or has altered it; agents.create_runner() makes one', pg_get_userbyid(_role)),
            'As that role, run: SELECT agents.create_runner();');
    END IF;
    RETURN _runner;
END $$;

CREATE FUNCTION call_by_name(_function text, _argument jsonb, _padding text) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    _result jsonb;
BEGIN
    EXECUTE format('SELECT %s($1%s)', _function, _padding) INTO _result USING _argument;
    RETURN _result;
END $$;

CREATE FUNCTION agents.call_runner(jobs jsonb) RETURNS jsonb
LANGUAGE sql RETURN call_by_name(runner_of_session(), jobs, runner_padding(', NULL::oid'));
COMMENT ON FUNCTION agents.call_runner IS 'For workers: passes jobs to the runner of the owner that this login is for.';

-- Another role's definer function, called by an owner's code, has the right login but is not the owner.
CREATE FUNCTION owner_of_jobs(_role text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _owner text := owner_of_session();
BEGIN
    IF key_of(_role) IS DISTINCT FROM _owner THEN
        PERFORM not_allowed('this login runs another owner''s jobs', 'Call your function yourself.');
    ELSIF may_use_agents(role_oid(_role)) IS NOT TRUE THEN
        PERFORM refuse_stranger(_role);
    END IF;
    RETURN _owner;
END $$;

-- Keeps the private part of a step, and returns the rest for run_jobs.
CREATE FUNCTION step_for_runner(_kind text, _step job_step) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    _ticket uuid;
BEGIN
    IF _step.query IS NULL THEN
        RETURN jsonb_build_object('outcome', _step.outcome);
    END IF;
    _ticket := gen_random_uuid();
    INSERT INTO current_jobs VALUES (pg_current_xact_id(), _ticket, _kind, _step.agent_id, _step.state);
    RETURN jsonb_build_object('ticket', _ticket, 'query', _step.query, 'argument', _step.argument,
                              'settings', _step.settings, 'catches', _step.catches, 'if_locked', _step.if_locked);
END $$;

-- Not an entry, since a job needs only the caller's key, and identify would cost more than most callbacks do.
CREATE FUNCTION enter_begin_job(_role invoker, _kind text, _args jsonb) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET standard_conforming_strings = on
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _owner text := owner_of_jobs(_role::text COLLATE "default");
BEGIN
    PERFORM FROM current_jobs j WHERE j.xact = pg_current_xact_id_if_assigned();
    IF FOUND THEN
        PERFORM not_allowed('a job cannot begin inside another', 'Call your function yourself.');
    END IF;
    RETURN step_for_runner(_kind, first_step(_kind, _owner, _args));
END $$;

CREATE FUNCTION agents.begin_job(kind text, args jsonb) RETURNS jsonb
LANGUAGE sql RETURN enter_begin_job(current_user COLLATE "default", kind, args);
COMMENT ON FUNCTION agents.begin_job IS 'For run_jobs: begins a job, and returns its first query or its outcome.';

-- The ticket shows that the caller is the one that began the job.
CREATE FUNCTION agents.continue_job(ticket uuid, answer text, error text) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET standard_conforming_strings = on
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _job current_jobs;
BEGIN
    DELETE FROM current_jobs j WHERE j.xact = pg_current_xact_id_if_assigned() AND j.ticket = continue_job.ticket RETURNING * INTO _job;
    IF NOT FOUND THEN
        PERFORM not_allowed('that is not the ticket of this transaction''s job', 'A job goes on when its query returns.');
    END IF;
    RETURN step_for_runner(_job.kind, next_step(_job.kind, _job.state, answer, error));
END $$;
COMMENT ON FUNCTION agents.continue_job IS 'For run_jobs: takes a query''s answer, and returns the next query or the outcome.';

-- Takes [{kind, args}], and returns [{seconds, outcome}] or [{seconds, error}] for the jobs that it got to.
-- It begins none after 50 ms, or after a cancel, so that a slow job does not keep the others from their commit.
CREATE FUNCTION agents.run_jobs(jobs jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '1s' AS $$
DECLARE
    -- Deferred triggers fire while the job can still be rolled back, and nothing of a query reaches the next.
    _clear CONSTANT text := 'SET CONSTRAINTS ALL IMMEDIATE; CLOSE ALL; DEALLOCATE ALL; DISCARD TEMP; RESET ALL; '
                            'SET LOCAL search_path = pg_catalog, pg_temp; SET LOCAL lock_timeout = ''1s''';
    _until timestamptz := clock_timestamp() + interval '50 ms';
    _reports jsonb[] := '{}';
    _report jsonb;
    _job jsonb;
    _began timestamptz;
    _step jsonb;
    _query text;
    _argument text;
    _answer text;
    _error text;
    _hint text;
BEGIN
    SET CONSTRAINTS ALL IMMEDIATE;
    FOREACH _job IN ARRAY ARRAY(SELECT jsonb_array_elements(jobs)) LOOP
        _began := clock_timestamp();
        _query := NULL;
        BEGIN
            _step := agents.begin_job(_job ->> 'kind', _job -> 'args');
            WHILE _step ? 'query' LOOP
                _query := _step ->> 'query';
                _argument := _step ->> 'argument';
                _error := NULL;
                BEGIN
                    -- From here to _clear the search path is the owner's, so these lines name nothing.
                    PERFORM set_config(s.key, s.value, true) FROM jsonb_each_text(_step -> 'settings') s;
                    EXECUTE _query INTO _answer USING _argument;
                    EXECUTE _clear;
                EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
                    _answer := _step ->> 'if_locked';
                    IF _answer IS NULL THEN
                        RAISE;
                    END IF;
                -- These pass, and say nothing of the query.
                WHEN disk_full OR io_error OR serialization_failure THEN
                    RAISE;
                WHEN OTHERS OR assert_failure THEN
                    IF _step -> 'catches' = 'false' THEN
                        RAISE;
                    END IF;
                    _answer := NULL;
                    _error := SQLERRM;
                END;
                _step := agents.continue_job((_step ->> 'ticket')::uuid, _answer, _error);
            END LOOP;
            _report := _step;
        EXCEPTION WHEN OTHERS OR assert_failure OR query_canceled THEN
            GET STACKED DIAGNOSTICS _hint = PG_EXCEPTION_HINT;
            _report := jsonb_build_object('error', jsonb_build_object(
                'code', SQLSTATE, 'message', left(SQLERRM, 100000), 'hint', nullif(left(_hint, 10000), '')));
        END;
        _reports := _reports || (_report || jsonb_build_object(
            'seconds', CASE WHEN _query IS NOT NULL THEN extract(epoch FROM clock_timestamp() - _began) END));
        EXIT WHEN clock_timestamp() > _until OR _report #>> '{error,code}' = '57014';
    END LOOP;
    RETURN to_jsonb(_reports);
END $$;
COMMENT ON FUNCTION agents.run_jobs IS 'What a runner calls. It runs each job under a savepoint, with its caller''s rights.';
