-- A trigger on an embedding model gives one agent to a group of rows, which are all of one end user. The group is one
-- request, one reservation and one UPDATE. The rows keep their own states, and a row that changes just leaves its group.

-- A row that is to join a group, or to fail with the error.
CREATE TYPE group_member AS (row_id bigint, user_id text, depth int, hash uuid, bytes int, text text, error text);

CREATE FUNCTION is_group_agent(_agent agents) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN _agent.writes_row IS TRUE AND is_embedding_model(_agent.model);
END $$;

-- The length of the last vectors that this version of the trigger got, and the tick at which they came.
CREATE FUNCTION seen_length(_plan trigger_plan, OUT length int, OUT tick bigint)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    SELECT s.seen_vectors -> 'length', s.seen_vectors -> 'tick' INTO length, tick FROM automation_states s
    WHERE s.id = (_plan.automation).id AND s.seen_vectors ->> 'version' = _plan.version::text;
END $$;

-- Until a vector of the right length has come, a trigger runs one group at a time, which first asks for one vector.
CREATE FUNCTION is_probing(_plan trigger_plan) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (needed_length(_plan) <> coalesce((seen_length(_plan)).length, 0)) IS TRUE;
END $$;

-- How many rows the next page may have. The rest wait, so a pause or a new model still reaches them.
CREATE FUNCTION group_room(_plan trigger_plan) RETURNS int
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _most_open int := CASE WHEN is_probing(_plan) THEN 1 ELSE 32 END;
BEGIN
    RETURN CASE WHEN _most_open > (
        SELECT count(*) FROM (SELECT FROM tasks t WHERE t.outcome IS NULL AND t.path[1] = (_plan.automation).id
                                AND (SELECT a.model FROM agents a WHERE a.id = t.agent_id) = _plan.embedding_model LIMIT _most_open) open)
        THEN 512 ELSE 0 END;
END $$;

-- A row that has never had a result, whose column is empty, and that should run now. serve_row would change nothing of
-- it but what launch_group does, so the rows of a backfill need not go through that one by one.
CREATE FUNCTION is_first_run(_row row_states, _facts row_facts, _is_paused boolean) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (NOT _is_paused AND (_row).stage = 'missing' AND (_row).written_hash IS NULL AND (_row).result IS NULL AND (_row).ours = '{}'
        AND (_row).kept = '{}' AND (_row).has_room AND (_facts).targets = '{}' AND (_row).wish IS NOT NULL
        AND ((_row).wish = 'run' OR passes_condition(_row, _facts))) IS TRUE;

-- What spawn_for_row makes of such a trigger's row. It has an agent, or has failed, before its job ends.
CREATE FUNCTION await_group(_row row_states, _is_sample boolean) RETURNS row_states
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    _row.stage := 'running';
    _row.agent_id := NULL;
    _row.is_sample := _is_sample;
    RETURN _row;
END $$;

CREATE FUNCTION fail_members(_plan trigger_plan, _members group_member[], _error text = NULL) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _member group_member;
    _row row_states;
    _ text;
BEGIN
    FOREACH _member IN ARRAY _members LOOP
        SELECT * INTO _row FROM row_states r WHERE r.id = _member.row_id;
        _row.stage := 'missing';
        _row.result := NULL;
        _ := save_row(fail_row(_row, coalesce(_error, _member.error)));
    END LOOP;
    PERFORM note_error(_plan.automation, 'a row got no agent: ' || coalesce(_error, _member.error), _member.user_id) WHERE _member.row_id IS NOT NULL;
END $$;

-- Returns whether the group got an agent.
CREATE FUNCTION launch_group(_plan trigger_plan, _spawner row_spawner, _members group_member[], _terms jsonb) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    _agent agents := (_spawner.template).agent;
    _ids bigint[];
    _hashes uuid[];
    _sizes int[];
    _input jsonb;
BEGIN
    _agent.user_id := (_members[1]).user_id;
    _agent.depth := greatest(_agent.depth, (_members[1]).depth);
    BEGIN
        PERFORM check_limits(_agent);
    EXCEPTION WHEN data_exception OR insufficient_privilege OR program_limit_exceeded THEN
        PERFORM fail_members(_plan, _members, SQLERRM);
        RETURN false;
    END;
    SELECT array_agg(m.row_id), array_agg(m.hash), array_agg(m.bytes), jsonb_build_object('rows', array_agg(m.row_id), 'texts', array_agg(m.text))
    INTO _ids, _hashes, _sizes, _input FROM unnest(_members) m;

    _agent := place_agent(_spawner.caller, _agent);
    PERFORM launch(_spawner.caller, _agent, (_spawner.template).definition, NULL, _input || _terms, '{}',
                   (_plan.automation).id, (_spawner.template).has_webhooks);
    UPDATE row_states r
    SET stage = 'running', agent_id = _agent.id, agent_hash = _hashes[array_position(_ids, r.id)], agent_version = _plan.version,
        input_bytes = _sizes[array_position(_ids, r.id)], result = NULL, error = NULL, cost_usd = 0, needs_usd = NULL,
        is_sample = r.stage = 'running' AND r.is_sample, wish = CASE WHEN r.stage = 'running' THEN r.wish END, wants_sample = false,
        written_result = NULL, is_reused = false, look_at = NULL, is_new = false, types = (_plan.automation).binding ->> 'types'
    WHERE r.id = ANY (_ids);
    RETURN true;
END $$;

-- For the rows of a page that must wait for its first group's vector.
CREATE FUNCTION defer_members(_members group_member[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE row_states r
    SET stage = 'missing', look_at = clock_timestamp(), wants_sample = r.is_sample, wish = CASE WHEN r.is_sample THEN r.wish ELSE 'force' END
    WHERE r.id = ANY (ARRAY(SELECT m.row_id FROM unnest(_members) m)) AND r.stage = 'running';
END $$;

-- The rows of a page that need a vector, once the others have been served.
CREATE FUNCTION group_members(_plan trigger_plan, _spawner row_spawner, _facts row_facts[]) RETURNS group_member[]
LANGUAGE plpgsql AS $$
DECLARE
    -- A group's task is one message, which may be 1 MB.
    _most_bytes CONSTANT int := 400000;
    _prompt text := (_plan.automation).options ->> 'prompt';
    _prompt_bytes int := coalesce(octet_length(to_jsonb(_prompt)::text), 0);
    _names text[] := ARRAY(SELECT c.alias FROM unnest(embedded_columns(_plan)) c);
    _seen record := seen_length(_plan);
    _length_error text := CASE WHEN _seen.length <> needed_length(_plan) THEN wrong_length_error(_plan, _seen.length) END;
    _is_paused boolean := _plan.is_paused;
BEGIN
    PERFORM save_row((serve_row(_plan, _spawner, s.state, f)).state)
    FROM unnest(_facts) f, LATERAL (SELECT r FROM row_states r WHERE r.id = f.id OFFSET 0) s(state) WHERE NOT is_first_run(s.state, f, _is_paused);
    RETURN ARRAY(
        SELECT (f.id, (s.state).user_id, (s.state).depth, f.hash, f.bytes, e.text, CASE
                   WHEN (s.state).wish_tick < _spawner.cancel_tick THEN cancelled_row_error()
                   WHEN _spawner.problem IS NOT NULL THEN _spawner.problem
                   -- A row that was asked for after the wrong vector came gets another try.
                   WHEN _length_error IS NOT NULL AND (s.state).wish_tick < _seen.tick THEN _length_error
                   WHEN f.bytes + _prompt_bytes > _most_bytes
                   THEN format('the row is too long to embed: it is %s bytes, and the limit is %s. Split its text into several rows.',
                               f.bytes + _prompt_bytes, _most_bytes)
                   WHEN e.text IS NULL THEN 'the row has no text to embed: its columns are empty. "when" can leave such rows out.' END)::group_member
        FROM unnest(_facts) f, LATERAL (SELECT r FROM row_states r WHERE r.id = f.id OFFSET 0) s(state),
             LATERAL (SELECT embedding_text(_prompt, f.input, _names) OFFSET 0) e(text)
        WHERE (s.state).stage = 'running' AND (s.state).agent_id IS NULL OR is_first_run(s.state, f, _is_paused));
END $$;

-- A group ends at the model's max_inputs, or soon after 250 KB, since OpenAI takes 300,000 tokens in a request.
CREATE FUNCTION serve_rows_in_groups(_plan trigger_plan, _spawner row_spawner, _facts row_facts[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _members group_member[] := group_members(_plan, _spawner, _facts);
    _most_rows int := coalesce((SELECT (m.options -> 'max_inputs')::int FROM current_models m WHERE m.model = _plan.embedding_model), 256);
    _probes boolean := is_probing(_plan);
    _terms jsonb := jsonb_build_object('length', needed_length(_plan), 'probes', _probes, 'reuse', reuses_results(_plan));
    _has_launched boolean := false;
    _group group_member[];
BEGIN
    PERFORM fail_members(_plan, ARRAY(SELECT m FROM unnest(_members) m WHERE m.error IS NOT NULL));
    FOR _group IN
        SELECT array_agg(placed.member) FROM (
            SELECT m AS member, m.user_id, m.depth, (row_number() OVER earlier - 1) / _most_rows AS by_rows,
                   (sum(octet_length(to_json(m.text)::text)) OVER earlier - octet_length(to_json(m.text)::text)) / 250000 AS by_bytes
            FROM unnest(_members) m WHERE m.error IS NULL
            WINDOW earlier AS (PARTITION BY m.user_id, m.depth ORDER BY m.row_id ROWS UNBOUNDED PRECEDING)) placed
        GROUP BY placed.user_id, placed.depth, placed.by_rows, placed.by_bytes
    LOOP
        IF _probes AND _has_launched THEN
            PERFORM defer_members(_group);
        ELSE
            _has_launched := launch_group(_plan, _spawner, _group, _terms);
        END IF;
    END LOOP;
END $$;

-- The ids of the rows that still wait for this agent. One that a whole budget can't pay for would hold up the others.
CREATE FUNCTION waiting_members(_agent_id uuid) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT r.id FROM row_states r WHERE r.agent_id = _agent_id
                   AND (r.stage::text = 'running' OR r.stage::text = 'starved' AND r.needs_usd IS NULL AND unindexed_is_null(r.look_at)));
END $$;

-- The texts of a group's rows that have no vector yet, the shortest first. With "reuse", equal ones are sent once.
CREATE FUNCTION texts_of_group(_agent_id uuid, _task jsonb) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _waiting bigint[] := waiting_members(_agent_id);
    _held bigint[] := ARRAY(SELECT unnest(h.row_ids) FROM held_vectors h WHERE h.agent_id = _agent_id);
    _reuses boolean := _task @> '{"reuse": true}';
BEGIN
    RETURN to_json(ARRAY(
        SELECT json_build_object('text', m.text, 'row_ids', array_agg(m.row_id))
        FROM unnest(texts(_task -> 'rows')::bigint[], texts(_task -> 'texts')) m(row_id, text)
        WHERE m.row_id = ANY (_waiting) AND m.row_id <> ALL (_held)
        GROUP BY CASE WHEN NOT _reuses THEN m.row_id END, m.text ORDER BY octet_length(m.text), min(m.row_id)));
END $$;

-- What a byte of a row's input costs: as the rows so far have, or else at four bytes a token.
CREATE FUNCTION cost_of_an_embedded_byte(_plan trigger_plan) RETURNS numeric
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(
        (SELECT sum(r.cost_usd) / sum(r.input_bytes) FROM (
            SELECT r.cost_usd, r.input_bytes FROM row_states r
            WHERE r.trigger_id = (_plan.automation).id AND r.agent_version = _plan.version AND r.stage IN ('sampled', 'written') LIMIT 5000) r),
        (SELECT m.input_usd_per_mtok / 4e6 FROM current_models m WHERE m.model = _plan.embedding_model));
END $$;

-- batch_totals, for a trigger whose children are groups. It counts rows.
CREATE FUNCTION embedded_row_totals(_batch_id uuid)
RETURNS TABLE (total bigint, unfinished bigint, completed bigint, failed bigint, cost_usd numeric, projected_cost_usd numeric,
               finishes_at timestamptz, per_second numeric)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _row_usd numeric;
    _groups record;
BEGIN
    SELECT count(*) FILTER (WHERE r.state = 'pending'), count(*) FILTER (WHERE r.state IN ('written', 'sampled')),
           count(*) FILTER (WHERE r.state = 'failed'), avg(r.cost_usd) FILTER (WHERE r.state IN ('written', 'sampled'))
    INTO unfinished, completed, failed, _row_usd FROM agents.trigger_rows r WHERE r.batch_id = _batch_id;
    SELECT max(t.closed_at) AS last_closed_at, min(t.created_at) FILTER (WHERE g.is_recent) AS busy_since,
           sum((SELECT (m.content ->> 'rows')::int FROM messages m WHERE m.id = t.reply_id)) FILTER (WHERE g.is_recent) AS recent_rows
    INTO _groups FROM agents c, latest_task(c.id) t,
         LATERAL (SELECT t.closed_at > statement_timestamp() - interval '1 minute' AND is_group_agent(c)) g(is_recent)
    WHERE c.parent_id = _batch_id;

    total := unfinished + completed + failed;
    cost_usd := trim_scale(coalesce((SELECT c.total_usd FROM accounts c WHERE c.id = _batch_id), 0));
    projected_cost_usd := CASE WHEN unfinished = 0 THEN cost_usd ELSE trim_scale(round(cost_usd + _row_usd * unfinished, 9)) END;
    per_second := CASE WHEN unfinished > 0
                       THEN nullif(_groups.recent_rows, 0) / greatest(extract(epoch FROM statement_timestamp() - _groups.busy_since), 0.001) END;
    finishes_at := CASE WHEN unfinished = 0 THEN _groups.last_closed_at
                        ELSE statement_timestamp() + make_interval(secs => CASE WHEN per_second > 0 THEN least(unfinished / per_second, 1e10) END) END;
    RETURN QUERY SELECT total, unfinished, completed, failed, cost_usd, projected_cost_usd, finishes_at, per_second WHERE total > 0;
END $$;
