-- Hard budgets: reserving the most that a call can cost, and settling it. Workers post both in
-- batches. An owner's account is locked first, and guards all the accounts of that owner.

CREATE FUNCTION lock_owners(_account_ids uuid[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    -- Scan the index backward, to reach the live row before its dead versions.
    PERFORM FROM (SELECT DISTINCT unnest(_account_ids) ORDER BY 1) wanted(id),
            LATERAL (SELECT FROM accounts c WHERE c.id BETWEEN wanted.id AND wanted.id ORDER BY c.id DESC LIMIT 1 FOR NO KEY UPDATE) c;
END $$;

CREATE TYPE settlement AS (
    id uuid,
    response text,
    status_code int,
    input_tokens bigint,
    cached_input_tokens bigint,
    cache_write_tokens bigint,
    output_tokens bigint,
    -- NULL where the usage is unknown, and the reservation is charged instead.
    input_usd numeric,
    output_usd numeric,
    latency_ms int,
    -- [{event_type, item_ranges, detail}]
    events jsonb,
    -- It came after its run had ended. See without_superseded_replies.
    is_late boolean
);

-- The call's events are written with its ledger row, so a recorded call is never paid for twice.
CREATE FUNCTION settle(_settlements jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _today date := utc_today();
    _month date := date_trunc('month', _today::timestamp);
BEGIN
    WITH call AS (
        SELECT s.*, r.ctid, r.owner, r.user_id, r.agent_id, r.run_id, r.account_ids, r.model, r.request, r.created_at,
               r.input_usd + r.output_usd AS reserved_usd,
               coalesce(s.input_usd, r.input_usd) AS input_cost, coalesce(s.output_usd, r.output_usd) AS output_cost
        FROM jsonb_populate_recordset(NULL::settlement, _settlements) s
        CROSS JOIN LATERAL (SELECT r.ctid, r.* FROM reservations r WHERE r.id = s.id OFFSET 0) r
    ), released AS (
        DELETE FROM reservations r WHERE r.ctid = ANY (ARRAY(SELECT c.ctid FROM call c))
    ), logged AS (
        INSERT INTO ledger
        SELECT c.id, c.owner, c.user_id, c.agent_id, c.run_id, c.model, c.request, c.response, c.status_code,
               c.input_tokens, c.cached_input_tokens, c.cache_write_tokens, c.output_tokens,
               trim_scale(c.input_cost), trim_scale(c.output_cost), c.input_usd IS NULL, c.latency_ms, c.created_at
        FROM call c
    ), recorded AS (
        INSERT INTO events (agent_id, seq, owner, user_id, event_type, item_ranges, detail)
        SELECT c.agent_id, c.last_seq + row_number() OVER (PARTITION BY c.agent_id ORDER BY c.created_at, c.id, e.place),
               c.owner, c.user_id, (e.event ->> 'event_type')::event_type, e.event ->> 'item_ranges', e.event -> 'detail'
        FROM (SELECT c.*, coalesce((SELECT max(e.seq) FROM events e WHERE e.agent_id = c.agent_id), -1) AS last_seq
              FROM call c
              WHERE c.events <> '[]'
                AND (SELECT r.ended_at IS NULL OR r.worker_id IS NULL OR c.is_late FROM runs r WHERE r.id = c.run_id)
              OFFSET 0) c,
             jsonb_array_elements(c.events) WITH ORDINALITY e(event, place)
    ), charge AS (
        SELECT account_id, sum(c.reserved_usd) AS reserved_usd, sum(c.input_cost + c.output_cost) AS usd,
               sum(c.input_cost + c.output_cost) FILTER (WHERE c.agent_id = account_id) AS own_usd
        FROM call c, unnest(c.account_ids) account_id GROUP BY account_id)
    UPDATE accounts a
    SET day = greatest(a.day, _today), reserved_usd = a.reserved_usd - c.reserved_usd,
        own_usd = a.own_usd + coalesce(c.own_usd, 0), total_usd = a.total_usd + c.usd,
        day_usd = CASE WHEN a.day >= _today THEN a.day_usd ELSE 0 END + c.usd,
        month_usd = CASE WHEN a.day >= _month THEN a.month_usd ELSE 0 END + c.usd
    FROM charge c, account_ctid(c.account_id) place WHERE a.ctid = place;
END $$;

-- A request to reserve the cost of one model call.
CREATE TYPE bid AS (
    id uuid,
    run_id uuid,
    account_ids uuid[],
    model text,
    revision bigint,
    -- An outline, with chr(2) where the output cap goes.
    request text,
    input_usd numeric,
    usd_per_output_token numeric,
    wanted_cap int,
    least_cap int,
    -- Accept a lower cap rather than wait for other calls to settle.
    is_impatient boolean,
    -- The server_epoch in which the caller stored the items that the outline names.
    epoch bigint,
    -- For the built-in loop, the index that the reply is to take.
    seq int,
    -- {memo, wait_seconds}, for a call that is to go in a provider's batch.
    batch jsonb
);

-- The largest cap, up to the wanted one, that _usd pays for; -1 if it does not pay for the input.
CREATE FUNCTION cap_for(_usd numeric, _input_usd numeric, _price numeric, _wanted int) RETURNS int
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN _usd IS NULL OR _input_usd + _price * _wanted <= greatest(_usd, 0) THEN _wanted
            WHEN _usd < _input_usd OR _price = 0 THEN -1
            ELSE div(_usd - _input_usd, _price)::int END;

-- What one more call may reserve of a budget. Calls that die with their worker are charged their reservations, so
-- together they hold at most half of what batches have left. A call that is alone may take it all, and so may
-- batch calls, which outlive their worker.
CREATE FUNCTION reservable_usd(_left_usd numeric, _reserved_usd numeric, _batched_usd numeric, _is_batched boolean) RETURNS numeric
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN _reserved_usd > _batched_usd AND NOT _is_batched THEN (_left_usd + _batched_usd) * 0.5 - _reserved_usd
            ELSE _left_usd - _reserved_usd END;

-- Answers each bid with {"granted": [cap, why it is lower]}, {"blocked": account}, {"refused": why},
-- {"restarted": [epoch, a new block of item ids]}, "stale" or "ended".
CREATE FUNCTION reserve(_worker_id uuid, _list jsonb) RETURNS jsonb[]
LANGUAGE plpgsql AS $$
DECLARE
    _bids bid[] := ARRAY(SELECT b FROM jsonb_populate_recordset(NULL::bid, _list) b);
    _ids uuid[];
    _left numeric[];
    _reserved numeric[];
    _batched numeric[];
    _free numeric;
    _room numeric;
    _revisions bigint[];
    _epoch bigint := server_epoch();
    _bid record;
    _id uuid;
    _at int;
    _least_left int;
    _least_free int;
    _cap int;
    _affordable int;
    _caps int[] := '{}';
    _answers jsonb[] := '{}';
BEGIN
    SELECT array_agg(b.id), array_agg(b.left_usd), array_agg(b.reserved_usd), array_agg(b.batched_usd),
           ARRAY(SELECT m.revision FROM current_models m WHERE m.model = ANY (ARRAY(SELECT b.model FROM unnest(_bids) b)))
    INTO _ids, _left, _reserved, _batched, _revisions
    FROM budgets b WHERE b.place = ANY (ARRAY(
        SELECT place FROM (SELECT DISTINCT unnest(b.account_ids) FROM unnest(_bids) b) wanted(id), account_ctid(wanted.id) place));

    FOR _bid IN
        SELECT b.account_ids, b.revision, b.input_usd, b.usd_per_output_token AS price, b.wanted_cap, b.least_cap,
               b.is_impatient, b.epoch, b.seq, b.run_id, b.batch IS NOT NULL AS is_batched,
               (SELECT true FROM live_runs r WHERE r.id = b.run_id AND (SELECT * FROM transcript_reaches(r.agent_id, b.seq))) AS is_live,
               -- A duplicate of the bid has arrived after its settlement.
               (SELECT true FROM ledger l WHERE l.id = b.id) AS is_settled,
               -- The bid is a retry, after a lost answer.
               CASE WHEN b.batch IS NULL THEN (SELECT r.cap FROM reservations r WHERE r.id = b.id)
                    ELSE (SELECT c.cap FROM batch_calls c WHERE c.id = b.id) END AS held_cap
        FROM unnest(_bids) b
    LOOP
        _least_left := NULL;
        _least_free := NULL;
        _free := NULL;
        FOREACH _id IN ARRAY _bid.account_ids LOOP
            _at := array_position(_ids, _id);
            IF _at IS NOT NULL THEN
                _least_left := CASE WHEN _left[_least_left] < _left[_at] THEN _least_left ELSE _at END;
                _room := reservable_usd(_left[_at], _reserved[_at], _batched[_at], _bid.is_batched);
                _least_free := CASE WHEN _free < _room THEN _least_free ELSE _at END;
                _free := least(_free, _room);
            END IF;
        END LOOP;
        _cap := cap_for(_free, _bid.input_usd, _bid.price, _bid.wanted_cap);
        _affordable := _cap;
        IF _cap < _bid.wanted_cap THEN
            _affordable := cap_for(_left[_least_left], _bid.input_usd, _bid.price, _bid.wanted_cap);
        END IF;

        IF _bid.held_cap IS NOT NULL THEN
            _answers := _answers || jsonb_build_object('granted', jsonb_build_array(_bid.held_cap,
                CASE WHEN _bid.held_cap < _bid.wanted_cap THEN describe_spent_budget(_ids[_least_left]) END));
        ELSIF _bid.is_live IS NULL OR _bid.is_settled THEN
            _answers := _answers || '"ended"'::jsonb;
        ELSIF _bid.epoch <> _epoch THEN
            -- After a failover a volume's version numbers may be reused, so a loop that mounts one restarts.
            _answers := _answers || CASE
                WHEN _bid.seq IS NOT NULL AND mount_paths((SELECT r.agent_id FROM runs r WHERE r.id = _bid.run_id)) <> '{}'
                THEN '"ended"'
                ELSE jsonb_build_object('restarted', jsonb_build_array(_epoch, nextval('item_blocks'))) END;
        ELSIF _bid.revision <> ALL (_revisions) THEN
            _answers := _answers || '"stale"'::jsonb;
        ELSIF _cap >= _bid.least_cap AND (_bid.is_impatient OR _cap = _affordable) THEN
            FOREACH _id IN ARRAY _bid.account_ids LOOP
                _at := array_position(_ids, _id);
                IF _at IS NOT NULL THEN
                    _reserved[_at] := _reserved[_at] + _bid.input_usd + _bid.price * _cap;
                    IF _bid.is_batched THEN
                        _batched[_at] := _batched[_at] + _bid.input_usd + _bid.price * _cap;
                    END IF;
                END IF;
            END LOOP;
            _answers := _answers || jsonb_build_object('granted', jsonb_build_array(_cap,
                CASE WHEN _cap < _bid.wanted_cap THEN describe_spent_budget(_ids[_least_free]) END));
            _caps := _caps || _cap;
            CONTINUE;
        ELSIF _affordable >= _bid.least_cap THEN
            _answers := _answers || jsonb_build_object('blocked', _ids[_least_free]);
        ELSE
            UPDATE accounts c SET refused_usd = _bid.input_usd + _bid.price * _bid.least_cap WHERE c.id = _ids[_least_left];
            _answers := _answers || jsonb_build_object('refused',
                describe_spent_budget(_ids[_least_left], _bid.input_usd + _bid.price * _bid.least_cap));
        END IF;
        _caps := _caps || NULL::int;
    END LOOP;

    WITH granted AS (
        SELECT b.*, r.owner, r.user_id, r.agent_id, _caps[b.ordinality] AS cap
        FROM unnest(_bids) WITH ORDINALITY b
        CROSS JOIN LATERAL (SELECT r.owner, r.user_id, r.agent_id FROM runs r WHERE r.id = b.run_id OFFSET 0) r
        WHERE _caps[b.ordinality] IS NOT NULL
    ), held AS (
        INSERT INTO reservations
        SELECT g.id, _worker_id, g.owner, g.user_id, g.agent_id, g.run_id, g.account_ids, g.model,
               replace(g.request, chr(2), g.cap::text), g.cap, g.input_usd, g.usd_per_output_token * g.cap
        FROM granted g
    ), charge AS (
        SELECT account_id, sum(g.input_usd + g.usd_per_output_token * g.cap) AS usd
        FROM granted g, unnest(g.account_ids) account_id GROUP BY account_id)
    UPDATE accounts a SET reserved_usd = a.reserved_usd + c.usd
    FROM charge c, account_ctid(c.account_id) place WHERE a.ctid = place;
    RETURN _answers;
END $$;

-- Stores the items of the calls that hold a reservation, so a refused bid stores nothing.
CREATE FUNCTION store_items(_call_ids uuid[], _ids bigint[], _bodies text[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF _ids = '{}' THEN
        RETURN;
    END IF;
    INSERT INTO items
    SELECT i.id, r.owner, r.user_id, r.agent_id, i.body
    FROM (SELECT unnest(_call_ids), unnest(_ids), unnest(_bodies)) i(call_id, id, body)
    CROSS JOIN LATERAL (SELECT r.owner, r.user_id, r.agent_id FROM reservations r WHERE r.id = i.call_id OFFSET 0) r
    WHERE NOT is_shared_item(i.id)
    ON CONFLICT DO NOTHING;
END $$;

-- A reply that outlives its run joins the transcript, so that a resumed agent does not pay for it again. But if a later
-- run has begun, that run has the reply's index and its items' ids, so both are dropped.
CREATE FUNCTION without_superseded_replies(INOUT _settlements jsonb, INOUT _item_calls uuid[])
LANGUAGE plpgsql AS $$
DECLARE
    _late record;
BEGIN
    FOR _late IN
        SELECT s.id, s.ordinality - 1 AS place FROM jsonb_populate_recordset(NULL::settlement, _settlements) WITH ORDINALITY s
        CROSS JOIN LATERAL (SELECT r.id, r.agent_id, r.started_at FROM runs r
                            WHERE r.id = (SELECT v.run_id FROM reservations v WHERE v.id = s.id) OFFSET 0) own
        WHERE s.is_late AND (SELECT true FROM runs r
                             WHERE r.agent_id = own.agent_id AND r.id <> own.id
                               AND (r.ended_at IS NULL OR r.started_at >= own.started_at) LIMIT 1)
    LOOP
        _settlements := jsonb_set(_settlements, ARRAY[_late.place::text, 'events'], '[]');
        _item_calls := array_replace(_item_calls, _late.id, NULL);
    END LOOP;
END $$;

-- Whether any call of an agent or its descendants holds money. This spares a search of the reservations.
CREATE FUNCTION has_calls_in_flight(_agent_id uuid) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT c.reserved_usd > 0 FROM accounts c WHERE c.id BETWEEN _agent_id AND _agent_id ORDER BY c.id DESC LIMIT 1) IS TRUE;
END $$;

-- For a run that is about to read its transcript. A late reply whose settlement could not see this run commits first.
CREATE FUNCTION wait_for_late_replies(_agent_id uuid) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF has_calls_in_flight(_agent_id) THEN
        PERFORM lock_owners(ARRAY(SELECT r.account_ids[1] FROM reservations r WHERE r.agent_id = _agent_id));
    END IF;
END $$;

-- Returns the answers to the bids, or NULL if this worker's lease is gone, and nothing was posted.
-- Items are most of the bytes, so they come as arrays, which need no escaping or parsing.
CREATE FUNCTION agents_worker.post_ledger(
    _worker_id uuid, _owner_accounts uuid[], _settlements jsonb, _bids jsonb,
    _item_calls uuid[], _item_ids bigint[], _item_bodies text[]) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '1s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _answers json := '[]';
BEGIN
    PERFORM lock_owners(_owner_accounts) FROM workers w WHERE w.id = _worker_id;
    IF NOT FOUND THEN
        RETURN NULL;
    ELSIF _settlements <> '[]' THEN
        IF _settlements @? '$[*].is_late' THEN
            SELECT * INTO _settlements, _item_calls FROM without_superseded_replies(_settlements, _item_calls);
        END IF;
        IF _settlements @? '$[*].is_drafted' THEN
            _settlements := without_stopped_replies(_settlements);
        END IF;
        PERFORM store_items(_item_calls, _item_ids, _item_bodies);
        PERFORM settle(_settlements);
    END IF;
    IF _bids <> '[]' THEN
        _answers := to_json(reserve(_worker_id, _bids));
        PERFORM store_items(_item_calls, _item_ids, _item_bodies), store_shared_items(_item_calls, _item_ids, _item_bodies);
        IF _bids @? '$[*].batch' THEN
            PERFORM pool_calls(_bids, _answers::jsonb);
        END IF;
    END IF;
    RETURN _answers;
END $$;

-- Nobody knows what a dead worker's calls used, so each is charged its reservation.
CREATE FUNCTION charge_abandoned_calls(_owner_account uuid) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM lock_owners(ARRAY[_owner_account]);
    PERFORM settle(jsonb_agg(jsonb_build_object('id', r.id))) FROM reservations r
    WHERE r.account_ids[1] = _owner_account AND NOT EXISTS (SELECT FROM workers w WHERE w.id = r.worker_id)
    HAVING count(*) > 0;
END $$;

-- A worker's older reservations, each with its owner's account. The worker settles those that no call is using.
CREATE FUNCTION agents_worker.open_reservations(_worker_id uuid) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN (SELECT coalesce(json_object_agg(r.id, r.account_ids[1]), '{}') FROM reservations r
            WHERE r.worker_id = _worker_id AND r.created_at NOT BETWEEN now() - interval '1 second' AND clock_timestamp());
END $$;

-- All that decides when a run's turn comes in a worker (crates/base/src/fair).
CREATE TYPE run_rank AS (owner uuid, end_user uuid, priority int, is_batch boolean);

-- What the gateway needs to serve a run's key.
CREATE TYPE gateway_pass AS (
    run_id uuid,
    rank run_rank,
    budget_id uuid,
    account_ids uuid[],
    model text,
    extra_models jsonb,
    fallback_models jsonb,
    item_block bigint,
    keeps_transcript boolean,
    has_transcript boolean,
    epoch bigint,
    -- NULL for an external run.
    provider_wait_seconds int
);

CREATE FUNCTION gateway_pass(_run runs, _kind text, _spec jsonb, _has_transcript boolean) RETURNS gateway_pass
LANGUAGE sql
RETURN ((_run).id, (owner_account((_run).owner), end_user_key((_run).owner, (_run).user_id), (_run).priority, (_run).is_batch)::run_rank,
        (_run).budget_id, account_ids((_run).owner, (_run).user_id, (_run).path), (_run).model, coalesce(_spec -> 'extra_models', '[]'),
        coalesce(_spec -> 'fallback_models', '[]'), nextval('item_blocks'), NOT is_builtin_loop(_kind), _has_transcript, server_epoch(),
        CASE WHEN _kind <> 'external' THEN provider_wait_seconds(_spec) END)::gateway_pass;

CREATE FUNCTION agents_worker.find_run(_key_hash bytea) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _run runs;
BEGIN
    SELECT r.* INTO _run FROM run_keys k JOIN live_runs r ON r.id = k.run_id WHERE k.key_hash = _key_hash;
    RETURN (SELECT to_json(gateway_pass(_run, d.kind, d.spec, event_count(_run.agent_id) > 0))
            FROM definitions d WHERE d.ref = _run.definition_ref);
END $$;

CREATE FUNCTION agents_worker.item_block() RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN nextval('item_blocks');
END $$;
