-- A search's agent. It is a tool task: the built-in loop runs it, and its steps come from here. Each step goes as far as
-- the stored scores allow, and then awaits a batch or a proposer. So crashes, cancels and resumes need no code here.

CREATE FUNCTION search_spec() RETURNS jsonb
LANGUAGE sql IMMUTABLE
RETURN '{"type": "optimizer", "tool": "optimize_definition", "tools": ["await_completion"], "max_steps": 1000000, "max_attempts": 1000}'::jsonb;

CREATE FUNCTION is_search(_definition definitions) RETURNS boolean
LANGUAGE sql IMMUTABLE RETURN (_definition).spec @> '{"type": "optimizer", "tool": "optimize_definition"}';

-- Two pairs of candidates in three come from the best one. The third comes from one that beats it on some examples, drawn
-- in proportion to their number.
CREATE FUNCTION choose_parent(_search searches, _number int) RETURNS int
LANGUAGE sql STABLE
RETURN coalesce((
    SELECT c.number FROM candidates c, generate_series(1, c.wins) ticket
    WHERE c.search_id = (_search).id AND c.number <> (_search).best AND (_number - 1) / 2 % 3 = 2
    ORDER BY shuffle_key((_search).options ->> 'seed', to_jsonb(ARRAY[(_number - 1) / 2, c.number, ticket])) LIMIT 1), (_search).best);

-- The two kinds of change take turns. Worked examples go first, since they need no proposer.
CREATE FUNCTION begin_candidate(_search searches, _number int) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF _search.max_calls - _search.calls < 2 * _search.wave THEN
        PERFORM stop_search(_search, 'max_calls');
    ELSIF NOT EXISTS (SELECT FROM candidates c WHERE c.search_id = _search.id AND c.number >= _number - 20 AND c.definition_ref IS NOT NULL) THEN
        PERFORM stop_search(_search, 'no_proposals');
    ELSE
        INSERT INTO candidates (search_id, number, owner, user_id, parent, change, state)
        VALUES (_search.id, _number, _search.owner, _search.user_id, choose_parent(_search, _number),
                CASE WHEN _number % 2 = 1 AND _search.options -> 'max_examples' > '0' THEN 'examples' ELSE 'instructions' END, 'gathering');
    END IF;
END $$;

-- The split that has lost all of the search's examples since the table was read again, or NULL. Every race would then tie.
CREATE FUNCTION emptied_split(_search searches) RETURNS text
LANGUAGE sql STABLE
RETURN CASE WHEN NOT EXISTS (SELECT FROM search_examples(_search, 'train', (_search).train_order)) THEN 'train'
            WHEN NOT EXISTS (SELECT FROM search_examples(_search, 'valid', (_search).valid_order)) THEN 'valid' END;

-- Goes on until the search awaits something, or has stopped. Returns NULL, or else why it can't go on.
CREATE FUNCTION advance_search(_id uuid) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    _search searches;
    _last candidates;
    _problem text;
BEGIN
    LOOP
        SELECT * INTO _search FROM searches s WHERE s.id = _id;
        IF NOT FOUND THEN
            PERFORM wrong_state('this agent has no search, or its eval has been dropped', 'optimize_definition starts one.');
        END IF;
        SELECT * INTO _last FROM candidates c WHERE c.search_id = _id ORDER BY c.number DESC LIMIT 1;
        IF _search.awaited_id IS NOT NULL THEN
            EXIT WHEN NOT is_at_rest(_search.awaited_id);
            PERFORM count_awaited(_search);
            _problem := scoring_problem(_search.awaited_id);
            EXIT WHEN _problem IS NOT NULL;
        ELSIF _search.stopped_by IS NOT NULL THEN
            EXIT WHEN _last.calls IS NOT NULL;
            PERFORM abandon_candidate(_search, _last);
        ELSIF emptied_split(_search) IS NOT NULL THEN
            RETURN format('the split "%s" has none of the examples that this search began with. '
                          'Put them back and call alter_eval and resume_agent, or start another search.', emptied_split(_search));
        ELSE
            CASE _last.state
                WHEN 'gathering' THEN PERFORM gather_failures(_search, _last);
                WHEN 'proposing' THEN PERFORM take_proposal(_search, _last);
                WHEN 'screening' THEN PERFORM screen_candidate(_search, _last);
                WHEN 'racing' THEN PERFORM race_candidate(_search, _last);
                ELSE PERFORM begin_candidate(_search, _last.number + 1);
            END CASE;
        END IF;
    END LOOP;
    RETURN 'a run could not be scored: ' || _problem || '. Fix that, and resume_agent goes on from here.';
END $$;

-- The agent's next tool call.
CREATE FUNCTION search_step(_id uuid, OUT name text, OUT arguments jsonb)
LANGUAGE plpgsql AS $$
DECLARE
    _search searches;
    _problem text;
    _hint text;
BEGIN
    _problem := advance_search(_id);
    SELECT * INTO _search FROM searches s WHERE s.id = _id;
    IF _problem IS NOT NULL THEN
        name := 'report_failure';
        arguments := jsonb_build_object('message', _problem);
    ELSIF _search.awaited_id IS NOT NULL THEN
        name := 'await_completion';
        arguments := jsonb_build_object('agent', _search.awaited_id);
    ELSE
        name := 'submit';
        arguments := jsonb_build_object('result', jsonb_build_object(
            'definition', (definition_at((candidate_at(_search, _search.best)).definition_ref)).id));
    END IF;
EXCEPTION
    -- The worker retries this one.
    WHEN lock_not_available THEN
        RAISE;
    WHEN invalid_parameter_value OR insufficient_privilege OR program_limit_exceeded OR object_not_in_prerequisite_state THEN
        GET STACKED DIAGNOSTICS _hint = PG_EXCEPTION_HINT;
        name := 'report_failure';
        arguments := jsonb_build_object('message', concat_ws('. ', rtrim(SQLERRM, '.'), nullif(_hint, '')));
END $$;
