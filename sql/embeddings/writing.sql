-- The job that writes a group's vectors. It locks and reads the rows, updates all that are as the agent saw them in one
-- statement, and reads them again. Any other row gets its vector as a result in hand, and the job in
-- automation/triggers/writing.sql then decides about it: a row that is locked, changed, hidden, a person's, or refused.

-- _vectors are those of _row_ids, end to end. With _error there are none.
CREATE FUNCTION agents_worker.hold_vectors(_run_id uuid, _row_ids bigint[], _vectors real[], _error text) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _run runs := lock_live_run(_run_id);
BEGIN
    INSERT INTO held_vectors VALUES (_run.agent_id, _row_ids[1], _row_ids, cardinality(_vectors) / cardinality(_row_ids), _vectors, left(_error, 2000))
    ON CONFLICT DO NOTHING;
    RETURN FOUND;
END $$;

-- The first slice reads a request's vectors out of TOAST once, and not for each row.
CREATE FUNCTION vectors_of(_agent_id uuid) RETURNS TABLE (row_id bigint, vector real[])
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT r.id, h.vectors[(r.place - 1) * h.length + 1 : r.place * h.length]
    FROM (SELECT h.row_ids, h.length, h.vectors[:] AS vectors FROM held_vectors h WHERE h.agent_id = _agent_id AND h.error IS NULL OFFSET 0) h,
         unnest(h.row_ids) WITH ORDINALITY r(id, place);
END;

CREATE FUNCTION job_vectors(_caller caller) RETURNS TABLE (row_id bigint, vector real[])
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT v.* FROM (SELECT callback_agent() WHERE owner_of_jobs((_caller).role) IS NOT NULL OFFSET 0) job(agent_id), vectors_of(job.agent_id) v;
END;

CREATE FUNCTION agents.job_vectors() RETURNS TABLE (row_id bigint, vector real[])
LANGUAGE entry;
COMMENT ON FUNCTION agents.job_vectors IS 'For run_jobs: the vectors that this job is to write.';

-- Writes the vector of each row in $1 that is still as it was seen, and returns their ids.
CREATE FUNCTION vector_update_query(_plan trigger_plan) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _keys record := given_keys(_plan, '=');
BEGIN
    RETURN format(
        $sql$WITH written AS (
                 UPDATE %s t SET %s = v.vector FROM %s JOIN agents.job_vectors() v ON v.row_id = k.id
                 WHERE %s AND t.xmin::pg_catalog.text = k.seen RETURNING k.id)
             SELECT coalesce(pg_catalog.jsonb_agg(written.id), '[]') FROM written$sql$,
        _plan.source, column_list(_plan.targets, '%I'), _keys.source, _keys.comparison);
END $$;

-- What the job's steps pass on. byte_usd is what each byte of the held rows' input has cost.
CREATE TYPE vectors_job AS (run runs, is_done boolean, byte_usd numeric, held_ids bigint[]);

CREATE FUNCTION vectors_state(_plan trigger_plan, _step text, _job vectors_job, _ids bigint[] = NULL) RETURNS jsonb
LANGUAGE sql STABLE RETURN job_state(_plan, _step, jsonb_build_object('job', _job::text, 'ids', _ids));

CREATE FUNCTION read_group(_plan trigger_plan, _job vectors_job, _ids bigint[], _locks boolean) RETURNS job_step
LANGUAGE plpgsql AS $$
BEGIN
    IF _ids = '{}' THEN
        RETURN finish_group(_job);
    END IF;
    RETURN reading_step(_plan, lookup_query(_plan, false, _locks),
                        (SELECT jsonb_agg(key_fields(r.key) || jsonb_build_object('id', r.id)) FROM row_states r WHERE r.id = ANY (_ids)),
                        CASE WHEN _plan.is_secured THEN (_job.run).user_id END,
                        vectors_state(_plan, CASE WHEN _locks THEN 'lock' ELSE 'read' END, _job, _ids), CASE WHEN _locks THEN 'locked' END);
END $$;

CREATE FUNCTION update_group(_plan trigger_plan, _job vectors_job, _facts row_facts[]) RETURNS job_step
LANGUAGE plpgsql AS $$
DECLARE
    _overwrites boolean := _plan.overwrites;
    _rows jsonb := (SELECT jsonb_agg(key_fields(r.key) || jsonb_build_object('id', r.id, 'seen', f.xmin))
                    FROM unnest(_facts) f, LATERAL (SELECT * FROM row_states r WHERE r.id = f.id OFFSET 0) r
                    WHERE f.hash = r.agent_hash AND f.is_locked IS NOT TRUE AND (_overwrites OR r.ours @> f.targets));
BEGIN
    IF _rows IS NULL THEN
        RETURN finish_group(_job);
    END IF;
    RETURN owner_query(vector_update_query(_plan), (_plan.automation).schemas, (_job.run).agent_id, _rows::text, vectors_state(_plan, 'update', _job),
                       _catches => true, _lock_timeout => '20 ms', _if_locked => 'locked',
                       _settings => jsonb_build_object('agents.writing_for', (_plan.automation).id, 'jit', 'off'));
END $$;

-- What written_row leaves of a row whose one column it has written.
CREATE FUNCTION record_group(_plan trigger_plan, _job vectors_job, _ids bigint[], _facts row_facts[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _read bigint[];
    _hashes uuid[];
    _targets jsonb[];
    _byte_usd numeric := _job.byte_usd;
    _types text := (_plan.automation).binding ->> 'types';
BEGIN
    SELECT array_agg(f.id), array_agg(f.hash), array_agg(f.targets) INTO _read, _hashes, _targets FROM unnest(_facts) f;
    UPDATE row_states r
    SET (agent_hash, written_hash, ours) = (SELECT coalesce(_hashes[at], r.agent_hash), coalesce(_hashes[at], r.agent_hash), _targets[at]
                                            FROM (SELECT array_position(_read, r.id) OFFSET 0) found(at)),
        stage = 'written', written_version = r.agent_version, error = NULL, kept = '{}', has_room = true, types = _types,
        cost_usd = round(_byte_usd * r.input_bytes, 15)
    WHERE r.id = ANY (_ids);
END $$;

CREATE FUNCTION close_group(_run runs) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _agent agents := (SELECT a FROM agents a WHERE a.id = _run.agent_id);
    _result jsonb := jsonb_build_object('rows', (SELECT count(*) FROM row_states r WHERE r.agent_id = _run.agent_id AND r.error IS NULL));
    _task tasks;
    _reply messages;
BEGIN
    FOR _task IN SELECT * FROM open_tasks t WHERE t.agent_id = _run.agent_id LOOP
        _reply := new_reply(_task, _agent, _result);
        INSERT INTO messages VALUES (_reply.*);
        PERFORM close_task(_task.id, 'completed', _reply.id);
    END LOOP;
END $$;

-- Hands the vectors that were not written to their rows. A row that has none when its agent is done runs again.
CREATE FUNCTION finish_group(_job vectors_job) RETURNS job_step
LANGUAGE plpgsql AS $$
DECLARE
    _agent_id uuid := (_job.run).agent_id;
    _left bigint[] := ARRAY(SELECT id FROM unnest(waiting_members(_agent_id)) id WHERE id = ANY (_job.held_ids));
    _held record;
BEGIN
    FOR _held IN SELECT * FROM vectors_of(_agent_id) v WHERE _left <> '{}' AND v.row_id = ANY (_left) LOOP
        UPDATE row_states r
        SET stage = CASE WHEN r.is_sample THEN 'sampled' ELSE 'ready' END::row_stage, result = jsonb_build_object('embedding', _held.vector),
            error = NULL, changed_at = CASE WHEN r.is_sample THEN r.changed_at ELSE now() END, cost_usd = round(_job.byte_usd * r.input_bytes, 15)
        WHERE r.id = _held.row_id;
    END LOOP;
    DELETE FROM held_vectors h WHERE h.agent_id = _agent_id;
    IF _job.is_done THEN
        PERFORM save_row(abandon_run(r, NULL)) FROM row_states r WHERE r.agent_id = _agent_id AND r.stage::text IN ('running', 'starved');
        PERFORM close_group(_job.run);
    END IF;
    RETURN job_done('true');
END $$;

-- Fails the rows whose texts the provider would not take.
CREATE FUNCTION fail_refused_members(_automation automations, _run runs) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _held record;
BEGIN
    FOR _held IN SELECT h.row_ids, h.error FROM held_vectors h WHERE h.agent_id = _run.agent_id AND h.error IS NOT NULL LOOP
        UPDATE row_states r SET stage = 'failed', error = _held.error
        WHERE r.agent_id = _run.agent_id AND unindexed(r.id) = ANY (_held.row_ids) AND r.stage::text IN ('running', 'starved');
        PERFORM note_error(_automation, 'a row got no vector: ' || _held.error, _run.user_id) WHERE FOUND;
    END LOOP;
END $$;

-- Remembers how long the vectors of a group were. Its rows say which version of the trigger it was for.
CREATE FUNCTION note_length(_plan trigger_plan, _agent_id uuid, _length int) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _is_wrong boolean := (_length <> needed_length(_plan)) IS TRUE;
BEGIN
    IF (SELECT r.agent_version FROM row_states r WHERE r.agent_id = _agent_id LIMIT 1) = _plan.version
       AND (_is_wrong OR _length IS DISTINCT FROM (seen_length(_plan)).length) THEN
        UPDATE automation_states s SET seen_vectors = jsonb_build_object('version', _plan.version, 'length', _length, 'tick', nextval('ticks'))
        WHERE s.id = (_plan.automation).id;
        PERFORM note_error(_plan.automation, wrong_length_error(_plan, _length)) WHERE _is_wrong;
    END IF;
END $$;

-- _args has the trigger's id, run_id, the length of the vectors that came, and is_done if the run has no more to ask for.
-- The outcome is whether the run is live.
CREATE FUNCTION begin_vectors_job(_owner text, _args jsonb) RETURNS job_step
LANGUAGE plpgsql AS $$
DECLARE
    _id uuid := _args ->> 'id';
    _automation automations := lock_trigger(_owner, _id);
    _plan trigger_plan := CASE WHEN _automation.id IS NOT NULL THEN plan_trigger(_automation) END;
    _run runs;
    _job vectors_job;
    _ids bigint[];
BEGIN
    SELECT * INTO _run FROM live_runs r WHERE r.id = (_args ->> 'run_id')::uuid AND r.owner = _owner AND r.path[1] = _id
                                          AND (SELECT is_group_agent(a) FROM agents a WHERE a.id = r.agent_id) FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RETURN job_done('false');
    END IF;
    _job := (_run, _args @> '{"is_done": true}', 0, '{}');
    IF _automation.id IS NULL THEN
        PERFORM record_warning(_run.agent_id, 'its result is not written: the trigger has been dropped');
        RETURN finish_group(_job);
    END IF;

    PERFORM take_notes_before_writing(_plan), fail_refused_members(_automation, _run);
    PERFORM note_length(_plan, _run.agent_id, (_args ->> 'length')::int) WHERE _args ->> 'length' IS NOT NULL AND _plan.embedding_model IS NOT NULL;
    _job.held_ids := ARRAY(SELECT unnest(h.row_ids) FROM held_vectors h WHERE h.agent_id = _run.agent_id AND h.error IS NULL);
    SELECT ((SELECT c.total_usd FROM accounts c WHERE c.id = _run.agent_id) - sum(r.cost_usd)) / sum(r.input_bytes) FILTER (WHERE m.is_held),
           coalesce(array_agg(r.id) FILTER (WHERE m.is_held AND NOT r.is_sample), '{}')
    INTO _job.byte_usd, _ids
    FROM row_states r, LATERAL (SELECT r.stage IN ('running', 'starved') AND r.id = ANY (_job.held_ids) OFFSET 0) m(is_held)
    WHERE r.agent_id = _run.agent_id;
    RETURN read_group(_plan, _job, CASE WHEN _plan.problem IS NULL AND _plan.embedding_model IS NOT NULL THEN _ids ELSE '{}' END, true);
END $$;

CREATE FUNCTION end_vectors_job(_state jsonb, _answer text, _error text) RETURNS job_step
LANGUAGE plpgsql AS $$
DECLARE
    _plan trigger_plan := (_state ->> 'plan')::trigger_plan;
    _job vectors_job := (_state ->> 'job')::vectors_job;
BEGIN
    IF _state ->> 'step' = 'read' THEN
        PERFORM record_group(_plan, _job, texts(_state -> 'ids')::bigint[], facts_in(_answer));
    ELSIF _error IS NULL AND _answer <> 'locked' THEN
        RETURN CASE _state ->> 'step' WHEN 'lock' THEN update_group(_plan, _job, facts_in(_answer))
                                      ELSE read_group(_plan, _job, texts(_answer::jsonb)::bigint[], false) END;
    END IF;
    RETURN finish_group(_job);
END $$;
