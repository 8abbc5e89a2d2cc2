-- What the privileged halves of a job return: a query to run with the owner's rights, or the job's outcome.

CREATE TYPE job_step AS (
    query text,
    argument text,
    settings jsonb,
    catches boolean,
    agent_id uuid,
    state jsonb,
    outcome jsonb,
    if_locked text
);

-- The outcome passes through the owner's runner on its way to the worker.
CREATE FUNCTION job_done(_outcome jsonb = NULL) RETURNS job_step
LANGUAGE sql IMMUTABLE RETURN (NULL, NULL, NULL, NULL, NULL, NULL, _outcome, NULL)::job_step;

-- _argument is the query's $1. The kind's end_*_job gets _state and the first value that the query returns.
-- An error rolls back the whole job. With _catches it rolls back the query alone, and end_*_job gets its message.
-- A wait for a lock that times out is not caught, unless _if_locked gives the answer for that case.
CREATE FUNCTION owner_query(_query text, _schemas text[], _agent_id uuid, _argument text = NULL, _state jsonb = NULL,
                            _catches boolean = false, _lock_timeout interval = '1 s', _settings jsonb = NULL,
                            _if_locked text = NULL) RETURNS job_step
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _schema text;
    _path text := '';
BEGIN
    FOREACH _schema IN ARRAY coalesce(_schemas, '{}') LOOP
        CONTINUE WHEN starts_with(_schema, 'pg_temp');
        _path := _path || quote_ident(_schema) || ', ';
    END LOOP;
    RETURN (_query, _argument, coalesce(_settings, '{}') || jsonb_build_object(
                'lock_timeout', ceil(extract(epoch FROM _lock_timeout) * 1000), 'search_path', _path || 'pg_temp'),
            _catches, _agent_id, _state, NULL::jsonb, _if_locked)::job_step;
END $$;

CREATE FUNCTION is_runner_login(_role name) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN starts_with(_role::text, 'agents_runner_');

CREATE FUNCTION agent_of_job() RETURNS uuid
LANGUAGE plpgsql STABLE PARALLEL RESTRICTED AS $$
BEGIN
    RETURN (SELECT j.agent_id FROM current_jobs j WHERE j.xact = pg_current_xact_id_if_assigned());
END $$;

-- The agent for which an owner's code is running, or NULL. Other sessions read no table for it.
CREATE FUNCTION callback_agent() RETURNS uuid
LANGUAGE sql STABLE PARALLEL RESTRICTED
RETURN CASE WHEN is_runner_login(session_user) THEN agent_of_job() END;
