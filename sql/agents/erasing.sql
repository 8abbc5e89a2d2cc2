-- Erasing an end user: stopping and deleting all that is theirs, at rest or not.

-- Locks the end user's agents against spawns, claims, charges and writes, and returns them. Workers take these
-- locks in other orders, so this releases them all and retries after 100 ms, before a deadlock is detected.
CREATE FUNCTION lock_end_user(_owners text[], _user_id text) RETURNS uuid[]
LANGUAGE plpgsql SET lock_timeout = '100ms' AS $$
DECLARE
    _deadline timestamptz := clock_timestamp() + interval '30 seconds';
    _ids uuid[];
BEGIN
    LOOP
        BEGIN
            PERFORM FROM agents root
            WHERE root.id = ANY (ARRAY(SELECT a.root_id FROM agents a WHERE a.owner = ANY (_owners) AND a.user_id = _user_id)
                                 || triggers_of_end_user(_owners, _user_id))
            FOR UPDATE;
            _ids := ARRAY(SELECT a.id FROM agents a WHERE a.owner = ANY (_owners) AND a.user_id = _user_id);
            PERFORM FROM agents root WHERE root.id = ANY (ARRAY(SELECT a.root_id FROM agents a WHERE a.id = ANY (_ids))) FOR UPDATE;
            PERFORM FROM runs r WHERE r.agent_id = ANY (_ids) AND r.status = 'running' FOR UPDATE;
            PERFORM FROM tasks t WHERE t.agent_id = ANY (_ids) AND t.closed_at IS NULL FOR UPDATE;
            PERFORM FROM callbacks c WHERE c.agent_id = ANY (_ids) FOR UPDATE;
            PERFORM FROM automation_states s WHERE s.id = ANY (_ids) FOR UPDATE;
            PERFORM FROM volumes v
            WHERE v.id = ANY (ARRAY(SELECT r.id FROM resources r WHERE r.owner = ANY (_owners) AND r.user_id = _user_id)) FOR UPDATE;
            PERFORM lock_owners(ARRAY(
                SELECT owner_account(r.owner) FROM runs r WHERE r.agent_id = ANY (_ids) AND r.status = 'running'
                UNION
                SELECT r.account_ids[1] FROM reservations r WHERE r.agent_id = ANY (_ids)
                UNION
                SELECT c.account_ids[1] FROM batch_calls c WHERE c.agent_id = ANY (_ids)));
            RETURN _ids;
        EXCEPTION WHEN lock_not_available THEN
            IF clock_timestamp() > _deadline THEN
                PERFORM wrong_state('another transaction has held something of this end user''s for 30 seconds',
                    'Nothing was erased. End that transaction, and call erase_user again.');
            END IF;
            PERFORM pg_sleep(0.05);
        END;
    END LOOP;
END $$;

CREATE FUNCTION erase_resources(_owners text[], _user_id text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _resource resources;
BEGIN
    FOR _resource IN SELECT * FROM resources r WHERE r.owner = ANY (_owners) AND r.user_id = _user_id LOOP
        PERFORM delete_resource(_resource);
        IF _resource.kind = 'mcp_server' THEN
            DELETE FROM server_calls c USING server_runs s WHERE s.id = c.run_id AND s.server_id = _resource.id;
            UPDATE server_runs s SET status = 'lost' WHERE s.server_id = _resource.id AND s.status = 'running';
            PERFORM tidy_server(_resource.id);
        END IF;
    END LOOP;
END $$;

-- A message that somebody else's agent was given leaves a stub, since that agent's task points at it.
CREATE FUNCTION erase_messages(_owners text[], _user_id text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM messages m
    WHERE m.owner = ANY (_owners) AND m.user_id = _user_id AND NOT EXISTS (SELECT FROM tasks t WHERE t.message_id = m.id);
    DELETE FROM deliveries d WHERE d.id = ANY (ARRAY(
        SELECT sent.id FROM messages m JOIN tasks t ON t.message_id = m.id
        CROSS JOIN LATERAL (SELECT * FROM deliveries sent WHERE sent.agent_id = t.agent_id OFFSET 0) sent
        WHERE m.owner = ANY (_owners) AND m.user_id = _user_id AND sent.data ->> 'message_id' = m.id::text AND sent.data ? 'content'));
    UPDATE messages m SET user_id = NULL, schema_type = 'plaintext', content = '{"text": "(erased)"}', created_by_agent_id = NULL
    WHERE m.owner = ANY (_owners) AND m.user_id = _user_id;
END $$;

CREATE FUNCTION erase_user(_caller caller, _user_id text) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    _owners text[] := owners_to_clear(_caller);
    _ids uuid[];
    _shared_roots uuid[];
    _ancestors uuid[];
BEGIN
    IF coalesce(_caller.agent_id, _caller.via_agent_id) IS NOT NULL THEN
        PERFORM not_allowed('an end user cannot be erased by or for an agent', 'The owner does it, in a session of its own.');
    ELSIF coalesce(_user_id, '') = '' THEN
        PERFORM bad_input('user_id is NULL or empty', 'Pass the value that agents.user_id had for that end user.');
    ELSIF _user_id <> _caller.user_id THEN
        PERFORM require_no_end_user(_caller, 'erase another end user');
    ELSIF current_setting('transaction_isolation') IN ('repeatable read', 'serializable') THEN
        PERFORM wrong_state('this transaction''s snapshot is frozen, so it would miss what the end user''s agents write meanwhile',
            'Call erase_user after BEGIN ISOLATION LEVEL READ COMMITTED.');
    END IF;
    _ids := lock_end_user(_owners, _user_id);
    SELECT array_agg(DISTINCT above) INTO _ancestors FROM agents a, unnest(a.path) above WHERE a.id = ANY (_ids);
    _shared_roots := ARRAY(SELECT a.root_id FROM agents a WHERE a.id = ANY (_ids) EXCEPT SELECT unnest(_ids));

    -- A call in flight is billed all the same, so the owner is charged its reservation.
    PERFORM settle(jsonb_agg(jsonb_build_object('id', r.id))) FROM reservations r WHERE r.agent_id = ANY (_ids) HAVING count(*) > 0;
    PERFORM drop_roles(ARRAY(SELECT r.id FROM runs r WHERE r.agent_id = ANY (_ids) AND r.status = 'running'));
    PERFORM erase_resources(_owners, _user_id), erase_trigger_rows(_owners, _user_id);
    PERFORM delete_evals(ARRAY(SELECT e.id FROM evals e WHERE e.owner = ANY (_owners) AND e.user_id = _user_id));
    PERFORM delete_agents(_ids);
    PERFORM delete_unused_chunks(root) FROM unnest(_shared_roots) root;
    PERFORM erase_media(_owners, _user_id);
    PERFORM erase_messages(_owners, _user_id);
    DELETE FROM automations m WHERE m.id = ANY (_ids);
    DELETE FROM automation_errors e WHERE e.owner = ANY (_owners) AND _user_id IN (e.user_id, e.quoted_user_id);
    DELETE FROM audit_log l WHERE l.owner = ANY (_owners) AND l.user_id = _user_id;
    -- Another owner keeps the record of who read its transcripts and used its credentials.
    DELETE FROM audit_log l WHERE l.actor_agent_id = ANY (_ids) AND l.owner = ANY (_owners);
    DELETE FROM accounts c WHERE c.id = ANY (ARRAY(SELECT end_user_account(o, _user_id) FROM unnest(_owners) o));
    DELETE FROM queue q WHERE q.id = ANY (ARRAY(SELECT due.id FROM queue due WHERE due.agent_id = ANY (_ids) FOR UPDATE SKIP LOCKED));
    PERFORM recheck_waiters(coalesce(_ancestors, '{}')), pg_notify('agents_stop', '');
    RETURN cardinality(_ids);
END $$;

CREATE FUNCTION agents.erase_user(user_id text) RETURNS bigint
LANGUAGE entry;
COMMENT ON FUNCTION agents.erase_user IS 'Stops and deletes all that is one end user''s, and returns how many agents that was.';
