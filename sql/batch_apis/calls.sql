-- An agent's side of a Batch API: choosing it, sleeping while a call is out, and reading the answer.

-- _choice is the option that a spawn or an automation gave, if any.
CREATE FUNCTION uses_batch_api(_choice boolean, _spec jsonb) RETURNS boolean
LANGUAGE sql IMMUTABLE RETURN coalesce(_choice, _spec @> '{"batch_api": true}');

-- The share of a model's prices that an agent's calls cost.
CREATE FUNCTION batch_price_factor(_agent agents, _spec jsonb) RETURNS numeric
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN 1 - coalesce((SELECT (m.options -> 'batch_discount')::numeric FROM current_models m
                         WHERE m.model = coalesce(_agent.model, default_model()) AND uses_batch_api(_agent.batch_api, _spec)), 0);
END $$;

CREATE FUNCTION check_batch_api(_agent agents, _definition definitions) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _model record;
BEGIN
    IF NOT is_builtin_loop(_definition.kind) THEN
        PERFORM bad_input('batch_api is for the built-in loop, and a custom program makes its own calls', 'Leave it out.');
    END IF;
    FOR _model IN SELECT m.model, m.api, m.options FROM current_models m
                  WHERE m.model = ANY (_agent.model || texts(_definition.spec -> 'fallback_models')) LOOP
        -- A scripted model answers directly, so that a definition can be tested unchanged.
        CONTINUE WHEN _model.options ? 'replies';
        IF _model.api NOT IN ('responses', 'chat', 'messages') THEN
            PERFORM bad_input(format('the model "%s" cannot be called through a Batch API', _model.model), 'Leave batch_api out.');
        ELSIF NOT _model.options ? 'batch_discount' THEN
            PERFORM bad_input(format('batch_api needs a model with a Batch API, and "%s" has no batch_discount', _model.model),
                'If its provider has one, an admin sets that option with alter_model. Otherwise leave batch_api out.');
        END IF;
    END LOOP;
END $$;

-- Whether a tree has so much work that a few direct calls, to learn its output cap, are a small part of it.
CREATE FUNCTION has_many_tasks(_root_id uuid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT true FROM tasks t WHERE t.outcome IS NULL AND t.path[1] = _root_id OFFSET 49 LIMIT 1) IS NOT NULL;
END $$;

-- Turns the reservations of these bids into batch calls, and puts their agents to sleep. _answers are reserve's.
CREATE FUNCTION pool_calls(_bids jsonb, _answers jsonb) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    WITH call AS (
        SELECT r.*, b.revision, b.seq, b.batch, _answers #>> ARRAY[(b.ordinality - 1)::text, 'granted', '1'] AS shortfall
        FROM jsonb_populate_recordset(NULL::bid, _bids) WITH ORDINALITY b
        CROSS JOIN LATERAL (SELECT r.ctid, r.* FROM reservations r WHERE r.id = b.id OFFSET 0) r
        WHERE b.batch IS NOT NULL
    ), priced AS MATERIALIZED (
        SELECT m.model, agents_worker.model(m.model) AS prices FROM (SELECT DISTINCT c.model FROM call c) m
    ), moved AS (
        DELETE FROM reservations r WHERE r.ctid = ANY (ARRAY(SELECT c.ctid FROM call c))
    ), pooled AS (
        INSERT INTO batch_calls
        SELECT c.id, nil_id(), c.owner, c.user_id, c.agent_id, c.run_id, c.account_ids, c.model, c.revision, p.prices, c.request,
               c.cap, c.shortfall, c.input_usd, c.output_usd, c.seq, (c.batch -> 'wait_seconds')::int, c.batch -> 'memo', c.created_at
        FROM call c JOIN priced p ON p.model = c.model
    ), asleep AS (
        INSERT INTO waits (agent_id, call_id, owner, user_id, tool, waiting_for, targets, until)
        SELECT DISTINCT ON (c.agent_id) c.agent_id, batch_wait_id(), c.owner, c.user_id, '', 'provider', ARRAY[c.id], 'infinity' FROM call c
        ON CONFLICT (agent_id, call_id) DO UPDATE SET targets = excluded.targets, until = excluded.until, check_at = NULL
    ), charge AS (
        SELECT account_id, sum(c.input_usd + c.output_usd) AS usd FROM call c, unnest(c.account_ids) account_id GROUP BY account_id)
    UPDATE accounts a SET batched_usd = a.batched_usd + c.usd
    FROM charge c, account_ctid(c.account_id) place WHERE a.ctid = place;
END $$;

-- The call_id of an agent's wait for its batch call, which is that wait's target.
CREATE FUNCTION batch_wait_id() RETURNS text
LANGUAGE sql IMMUTABLE RETURN 'the batch';

CREATE FUNCTION is_awaited(_call batch_calls) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT w.targets[1] = _call.id FROM waits w WHERE (w.agent_id, w.call_id) = (_call.agent_id, batch_wait_id())) IS TRUE;
END $$;

-- False once its task has been cancelled, unless that was resumed.
CREATE FUNCTION is_wanted(_call batch_calls) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN is_awaited(_call) AND (SELECT true FROM active_tasks t WHERE t.agent_id = _call.agent_id AND t.is_shown LIMIT 1) IS NOT NULL;
END $$;

-- An answer that has been paid for joins the transcript before any news that came meanwhile.
CREATE FUNCTION has_unread_answer(_agent_id uuid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT true FROM batch_calls c
            WHERE c.agent_id = _agent_id AND c.outcome = 'answered' AND c.seq = event_count(_agent_id) LIMIT 1) IS NOT NULL;
END $$;

-- Forgets how these agents' calls ended, so that a task which is resumed asks afresh.
CREATE FUNCTION forget_batch_answers(_agent_ids uuid[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM batch_calls c WHERE c.agent_id = ANY (_agent_ids) AND c.outcome IS NOT NULL;
END $$;

-- Ends the agent's sleep, and returns how the calls for its next event have ended, oldest first.
CREATE FUNCTION agents_worker.batch_answers(_run_id uuid) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _agent_id uuid := (lock_live_run(_run_id)).agent_id;
BEGIN
    DELETE FROM waits w WHERE (w.agent_id, w.call_id) = (_agent_id, batch_wait_id());
    DELETE FROM batch_calls c
    WHERE c.agent_id = _agent_id AND c.outcome IS NOT NULL
      AND (c.seq <> event_count(_agent_id) OR (SELECT true FROM active_tasks t WHERE t.agent_id = _agent_id AND t.is_shown LIMIT 1) IS NULL);
    RETURN to_json(ARRAY(
        SELECT json_build_object('seq', c.seq, 'model', c.model, 'cap', c.cap, 'shortfall', c.shortfall, 'memo', c.memo,
                                 'outcome', c.outcome, 'status', l.status_code, 'text', coalesce(c.problem, l.response, ''))
        FROM batch_calls c LEFT JOIN LATERAL (SELECT l.status_code, l.response FROM ledger l WHERE l.id = c.id OFFSET 0) l ON true
        WHERE c.agent_id = _agent_id AND c.outcome IS NOT NULL ORDER BY c.created_at));
END $$;

-- Adds a batch's reply to the transcript. Its cost was settled when the batch was collected.
CREATE FUNCTION agents_worker.record_batch_reply(_run_id uuid, _seq int, _event jsonb, _item_ids bigint[], _item_bodies text[])
RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _run runs := lock_live_run(_run_id);
BEGIN
    IF NOT has_events(_run.agent_id, _seq) THEN
        PERFORM refuse_lost_state('steps');
    ELSIF event_count(_run.agent_id) = _seq THEN
        INSERT INTO items SELECT unnest(_item_ids), _run.owner, _run.user_id, _run.agent_id, unnest(_item_bodies);
        INSERT INTO events (agent_id, seq, owner, user_id, event_type, item_ranges, detail)
        VALUES (_run.agent_id, _seq, _run.owner, _run.user_id, (_event ->> 'event_type')::event_type, _event ->> 'item_ranges', _event -> 'detail');
        PERFORM forget_batch_answers(ARRAY[_run.agent_id]);
    END IF;
    RETURN true;
END $$;
