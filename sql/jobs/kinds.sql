-- The kinds of job. Each has two privileged halves, with the owner's query between them.
--
-- _owner is the owner whose runner is calling. _args and _answer have been through its hands, so begin_*_job
-- checks that the job is that owner's, and is due. end_*_job may return a further query, and is then called again.

CREATE FUNCTION first_step(_kind text, _owner text, _args jsonb) RETURNS job_step
LANGUAGE plpgsql AS $$
BEGIN
    CASE _kind
        WHEN 'on_complete' THEN RETURN begin_on_complete_job(_owner, _args);
        WHEN 'check_result' THEN RETURN begin_check_result_job(_owner, _args);
        WHEN 'check_answers' THEN RETURN begin_check_answers_job(_owner, _args);
        WHEN 'tool' THEN RETURN begin_tool_job(_owner, _args);
        WHEN 'daemon' THEN RETURN begin_daemon_job(_owner, _args);
        WHEN 'sync' THEN RETURN begin_sync_job(_owner, _args);
        WHEN 'write' THEN RETURN begin_write_job(_owner, _args);
        WHEN 'vectors' THEN RETURN begin_vectors_job(_owner, _args);
    END CASE;
END $$;

CREATE FUNCTION next_step(_kind text, _state jsonb, _answer text, _error text) RETURNS job_step
LANGUAGE plpgsql AS $$
BEGIN
    CASE _kind
        WHEN 'on_complete' THEN RETURN CASE WHEN _state IS NULL THEN job_done('true') ELSE continue_eval_job(_state, _answer, _error) END;
        WHEN 'check_result' THEN RETURN job_done(to_jsonb(verdict_of(_answer, _error)));
        WHEN 'check_answers' THEN RETURN end_check_answers_job(_state, _answer, _error);
        WHEN 'tool' THEN RETURN end_tool_job(_state, _answer);
        WHEN 'daemon' THEN RETURN end_daemon_job(_state, _answer);
        WHEN 'sync' THEN RETURN end_sync_job(_state, _answer, _error);
        WHEN 'write' THEN RETURN end_write_job(_state, _answer, _error);
        WHEN 'vectors' THEN RETURN end_vectors_job(_state, _answer, _error);
    END CASE;
END $$;
