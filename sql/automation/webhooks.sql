-- Webhooks: each event is written to the outbox in the transaction that causes it, and workers send it on.

CREATE FUNCTION webhook_events() RETURNS text[]
LANGUAGE sql IMMUTABLE
RETURN ARRAY['message.created', 'task.created', 'task.completed', 'task.failed', 'task.waiting', 'tool.called', 'budget.exceeded'];

-- Records an event about a task. Hot paths first check that the owner has a webhook, to avoid building _data.
CREATE FUNCTION emit(_event text, _task tasks, _data jsonb) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO deliveries (webhook_id, owner, user_id, agent_id, event, data)
    SELECT h.id, h.owner, _task.user_id, _task.agent_id, _event, jsonb_build_object(
        'agent_id', _task.agent_id, 'chat_id', coalesce(_task.chat_id, _task.agent_id), 'user_id', _task.user_id,
        'message_id', _task.message_id, 'trigger_message_id', _task.origin_id) || _data
    FROM webhooks h WHERE h.owner = _task.owner AND _event = ANY (h.events);
    IF FOUND THEN
        PERFORM pg_notify('agents_automation', '');
    END IF;
END $$;

CREATE FUNCTION emit_created(_task tasks, _message messages) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _data jsonb := jsonb_build_object('schema_type', _message.schema_type, 'content', _message.content,
                                      'sender_agent_id', _task.sender_agent_id);
BEGIN
    IF _task.chat_id IS NULL THEN
        PERFORM emit('message.created', _task, _data);
    END IF;
    PERFORM emit('task.created', _task, _data);
END $$;

CREATE FUNCTION emit_closed(_task tasks) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _data jsonb := jsonb_build_object('status', _task.outcome, 'reply_id', _task.reply_id, 'error_code', _task.error_code,
        'error', _task.error, 'result', (SELECT m.content FROM messages m WHERE m.id = _task.reply_id));
BEGIN
    PERFORM emit(CASE _task.outcome WHEN 'completed' THEN 'task.completed' ELSE 'task.failed' END, _task, _data);
    IF _task.error_code = 'budget_exceeded' THEN
        PERFORM emit('budget.exceeded', _task, _data);
    END IF;
END $$;

CREATE FUNCTION emit_tool_call(_run runs, _call_id text, _result text, _is_error boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _reply events := last_event(_run.agent_id, 'assistant');
BEGIN
    PERFORM emit('tool.called', current_task(_run.agent_id), jsonb_build_object(
        'call_id', _call_id, 'tool_name', c -> 'name', 'args', c -> 'arguments',
        'status', CASE WHEN _is_error THEN 'failed' ELSE 'success' END, 'result', as_json(left(_result, 16000))))
    FROM read_event(_reply) r, jsonb_array_elements(r.tool_calls) c
    WHERE c ->> 'id' = _call_id AND c ->> 'name' NOT IN ('submit', 'report_failure') LIMIT 1;
END $$;

CREATE FUNCTION require_webhook_owner(_caller caller) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF coalesce(_caller.agent_id::text, _caller.via_agent_id::text, _caller.user_id) IS NOT NULL THEN
        PERFORM not_allowed('a webhook hears of all its owner''s agents, so no agent or end user may make or change one',
            'Do it as the owner, with agents.user_id unset.');
    END IF;
END $$;

CREATE FUNCTION check_webhook_url(_url text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _to record;
BEGIN
    SELECT * INTO _to FROM check_url(_url, '{}');
    -- With no worker alive there is no list to go by. Each delivery is checked again.
    IF NOT (SELECT bool_or(lists_host(w.allowed_hosts, _url)) FROM live_workers w) THEN
        PERFORM bad_input(format('no worker may reach the host %s', _to.host),
            format('The operator allows it with --allow-host %s:%s.', _to.host, _to.port));
    END IF;
END $$;

CREATE FUNCTION check_webhook_events(_events text[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF coalesce(cardinality(_events), 0) = 0 THEN
        PERFORM bad_input('events is empty', 'Name at least one of: ' || array_to_string(webhook_events(), ', ') || '.');
    END IF;
    PERFORM unknown_name('event', e, webhook_events()) FROM unnest(_events) e WHERE (e = ANY (webhook_events())) IS NOT TRUE;
END $$;

CREATE FUNCTION create_webhook(_caller caller, _name text, _url text, _events text[]) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    _secret text := 'whsec_' || encode(sha256(convert_to(new_secret(), 'UTF8')), 'base64');
BEGIN
    PERFORM require_webhook_owner(_caller), check_name('the webhook''s name', _name);
    PERFORM check_webhook_events(_events), check_webhook_url(_url);
    INSERT INTO webhooks (owner, name, url, events, secret) VALUES (_caller.owners[1], _name, _url, _events, _secret) ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        PERFORM wrong_state(format('there is a webhook "%s" already', _name), 'Change it with alter_webhook, or pick another name.');
    END IF;
    RETURN _secret;
END $$;

CREATE FUNCTION agents.create_webhook(name text, url text, events text[]) RETURNS text
LANGUAGE entry;
COMMENT ON FUNCTION agents.create_webhook IS
    'Has these events posted to a URL, signed to the Standard Webhooks spec. Returns the signing secret, this once.';

CREATE FUNCTION webhook_for(_caller caller, _name text) RETURNS webhooks
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _mine webhooks[] := ARRAY(SELECT h FROM webhooks h
                              WHERE may_drop(_caller, h.owner, NULL) AND (h.owner = ANY (_caller.owners) OR owner_role(h.owner) IS NULL)
                              ORDER BY array_position(_caller.owners, h.owner));
    _webhook webhooks;
BEGIN
    PERFORM require_owner(_caller, 'change a webhook');
    SELECT * INTO _webhook FROM unnest(_mine) m WHERE m.name = _name LIMIT 1;
    IF NOT FOUND THEN
        PERFORM unknown_name('webhook', _name, ARRAY(SELECT m.name FROM unnest(_mine) m), 'agents.webhooks lists them.');
    END IF;
    RETURN _webhook;
END $$;

CREATE FUNCTION drop_webhook(_caller caller, _name text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _id uuid := (webhook_for(_caller, _name)).id;
BEGIN
    DELETE FROM webhooks h WHERE h.id = _id;
END $$;

CREATE FUNCTION agents.drop_webhook(name text) RETURNS void
LANGUAGE entry;
COMMENT ON FUNCTION agents.drop_webhook IS 'Removes a webhook. What it has not delivered is never sent.';

-- Forgets what the receiver has asked for, and makes the failed deliveries due.
CREATE FUNCTION reopen_webhook(_id uuid) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE webhooks h SET paused_until = NULL, disabled_at = NULL WHERE h.id = _id;
    -- Those that are being sent just now have neither an error nor a status.
    UPDATE deliveries d SET next_attempt_at = now()
    WHERE d.id = ANY (ARRAY(SELECT failed.id FROM deliveries failed
                            WHERE failed.webhook_id = _id AND failed.next_attempt_at > now() AND failed.last_error IS NOT NULL
                            FOR UPDATE SKIP LOCKED));
    PERFORM pg_notify('agents_automation', '');
END $$;

CREATE FUNCTION enable_webhook(_caller caller, _name text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _id uuid := (webhook_for(_caller, _name)).id;
BEGIN
    PERFORM require_webhook_owner(_caller);
    PERFORM reopen_webhook(_id);
END $$;

CREATE FUNCTION agents.enable_webhook(name text) RETURNS void
LANGUAGE entry;
COMMENT ON FUNCTION agents.enable_webhook IS 'Sends what a webhook has kept since its receiver answered 410 or asked for a pause.';

-- Takes a few of each webhook's due deliveries. If their worker dies, they are due again half a minute later.
CREATE FUNCTION claim_deliveries(_busy uuid[]) RETURNS json[]
LANGUAGE plpgsql AS $$
DECLARE
    _webhook webhooks;
    _claimed json[] := '{}';
BEGIN
    FOR _webhook IN SELECT * FROM webhooks h WHERE h.id <> ALL (_busy) AND h.disabled_at IS NULL AND coalesce(h.paused_until <= now(), true) AND (
        SELECT true FROM deliveries d WHERE d.webhook_id = h.id AND d.next_attempt_at <= now() LIMIT 1)
    LOOP
        CONTINUE WHEN NOT is_activated(_webhook.owner) OR owner_role(_webhook.owner) IS NULL;
        WITH taken AS (
            UPDATE deliveries d SET next_attempt_at = now() + interval '30 seconds', attempts = d.attempts + 1,
                                    last_attempt_at = now(), last_status_code = NULL, last_error = NULL
            WHERE d.id = ANY (ARRAY(SELECT due.id FROM deliveries due WHERE due.webhook_id = _webhook.id AND due.next_attempt_at <= now()
                                    ORDER BY due.next_attempt_at LIMIT 16 FOR UPDATE SKIP LOCKED))
            RETURNING d.*)
        SELECT _claimed || json_build_object('id', _webhook.id, 'url', _webhook.url, 'secret', _webhook.secret, 'deliveries', ARRAY(
            SELECT json_build_object('id', t.id, 'body', json_build_object('type', t.event, 'timestamp', t.created_at, 'data', t.data)::text)
            FROM taken t ORDER BY t.created_at))
        INTO _claimed;
    END LOOP;
    RETURN _claimed;
END $$;

-- After a success, the deliveries that failed because the receiver was down are due at once.
CREATE FUNCTION agents_worker.record_deliveries(_webhook_id uuid, _url text, _outcomes jsonb) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _outcome record;
    _has_succeeded boolean := false;
BEGIN
    FOR _outcome IN SELECT * FROM jsonb_to_recordset(_outcomes) o(id uuid, status_code int, error text) LOOP
        UPDATE deliveries d
        SET last_status_code = _outcome.status_code, last_error = left(_outcome.error, 2000),
            next_attempt_at = CASE WHEN _outcome.error IS NOT NULL THEN now() + backoff(d.attempts - 1) END
        WHERE d.id = _outcome.id AND d.next_attempt_at IS NOT NULL;
        _has_succeeded := _has_succeeded OR _outcome.error IS NULL;
    END LOOP;
    -- Both hold back all of the webhook's deliveries, unless it has been given another URL meanwhile.
    UPDATE webhooks h SET paused_until = greatest(h.paused_until, asked.until),
                          disabled_at = coalesce(h.disabled_at, CASE WHEN asked.is_gone THEN now() END)
    FROM (SELECT max(now() + least(o.retry_after_seconds, 3600) * interval '1 second') FILTER (WHERE o.retry_after_seconds > 0),
                 bool_or(o.status_code = 410)
          FROM jsonb_to_recordset(_outcomes) o(status_code int, error text, retry_after_seconds float8)
          WHERE o.error IS NOT NULL) asked(until, is_gone)
    WHERE h.id = _webhook_id AND h.url = _url AND (asked.until IS NOT NULL OR asked.is_gone);
    -- A delivery that the receiver rejected keeps its backoff.
    UPDATE deliveries d SET next_attempt_at = now()
    WHERE _has_succeeded AND d.id = ANY (ARRAY(
        SELECT failed.id FROM deliveries failed
        WHERE failed.webhook_id = _webhook_id AND failed.next_attempt_at > now() + interval '30 seconds'
          AND coalesce(failed.last_status_code IN (502, 503, 504), failed.last_error IS NOT NULL)
          AND failed.last_attempt_at < now() - interval '10 seconds'
        FOR UPDATE SKIP LOCKED));
    RETURN true;
END $$;

CREATE VIEW agents.webhooks WITH (security_invoker) AS
SELECT h.name, shown_owner(h.owner, (SELECT changed_names())) AS owner, h.url, h.events, h.created_at,
       CASE WHEN h.paused_until > now() THEN h.paused_until END AS paused_until, h.disabled_at
FROM webhooks h;
COMMENT ON VIEW agents.webhooks IS 'Webhooks, without their secrets.';

CREATE VIEW agents.webhook_deliveries WITH (security_invoker) AS
SELECT d.id, h.name AS webhook, d.agent_id, d.event, d.data,
       CASE WHEN d.next_attempt_at IS NULL THEN 'delivered' ELSE 'pending' END AS status,
       d.attempts, d.last_attempt_at, d.last_status_code, d.last_error, d.next_attempt_at, d.created_at
FROM deliveries d JOIN webhooks h ON h.id = d.webhook_id;
COMMENT ON VIEW agents.webhook_deliveries IS 'The outbox and its log. id is the webhook-id header.';
