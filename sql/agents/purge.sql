-- Deleting trees that are at rest, with all that belongs to them.

CREATE FUNCTION purge_subtree(_top_id uuid, _before timestamptz) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    _tree uuid[] := subtree(_top_id);
    _message_ids uuid[];
BEGIN
    IF EXISTS (SELECT FROM agents a WHERE a.id = ANY (_tree) AND a.created_at > _before)
       OR EXISTS (SELECT FROM open_tasks t WHERE t.agent_id = ANY (_tree))
       OR EXISTS (SELECT FROM tasks t WHERE t.agent_id = ANY (_tree) AND coalesce(t.closed_at, t.created_at) > _before)
       OR EXISTS (SELECT FROM runs r WHERE r.agent_id = ANY (_tree) AND coalesce(r.ended_at, 'infinity') > _before)
       OR EXISTS (SELECT FROM callbacks c WHERE c.agent_id = ANY (_tree) AND c.last_error IS NULL)
       OR EXISTS (SELECT FROM accounts c WHERE c.id = _top_id AND c.reserved_usd > 0) THEN
        RETURN 0;
    END IF;

    _message_ids := ARRAY(SELECT t.message_id FROM tasks t WHERE t.agent_id = ANY (_tree)
                          UNION
                          SELECT t.reply_id FROM tasks t WHERE t.sender_agent_id = ANY (_tree)
                          UNION
                          SELECT m.id FROM messages m WHERE m.created_by_agent_id = ANY (_tree)
                          UNION
                          SELECT answer_id(k.id) FROM asks k WHERE k.agent_id = ANY (_tree));
    DELETE FROM audit_log l WHERE l.target_agent_id = ANY (ARRAY(SELECT r.id FROM resources r WHERE r.path @> ARRAY[_top_id]));
    PERFORM delete_resource(r) FROM resources r WHERE r.path @> ARRAY[_top_id];
    DELETE FROM attachments t WHERE t.agent_id = ANY (_tree);
    DELETE FROM answers w USING tasks t WHERE t.id = w.task_id AND t.agent_id = ANY (_tree);
    DELETE FROM tasks t WHERE t.agent_id = ANY (_tree);
    DELETE FROM agents a WHERE a.id = ANY (_tree);
    -- A message stays while another tree has written it or was given it.
    DELETE FROM messages m
    WHERE m.id = ANY (_message_ids)
      AND NOT EXISTS (SELECT FROM tasks t WHERE t.message_id = m.id)
      AND NOT EXISTS (SELECT FROM agents a WHERE a.id = m.created_by_agent_id);
    DELETE FROM definitions d
    WHERE d.author_agent_id = ANY (_tree)
      AND NOT EXISTS (SELECT FROM agents a WHERE a.owner = d.owner AND a.definition_ref = d.ref);
    DELETE FROM grants g WHERE g.target_agent_id = ANY (_tree) OR g.grantee_agent_id = ANY (_tree);
    DELETE FROM tokens t WHERE t.target_agent_id = ANY (_tree) OR t.creator_agent_id = ANY (_tree);
    DELETE FROM audit_log l WHERE l.target_agent_id = ANY (_tree);
    DELETE FROM stop_requests s WHERE s.agent_id = ANY (_tree);
    DELETE FROM callbacks c WHERE c.agent_id = ANY (_tree);
    DELETE FROM waits w WHERE w.agent_id = ANY (_tree);
    DELETE FROM warnings w WHERE w.agent_id = ANY (_tree);
    DELETE FROM asks k WHERE k.agent_id = ANY (_tree);
    DELETE FROM deliveries d WHERE d.agent_id = ANY (_tree);
    -- With it go the older ones for its row, whose results it had made stale.
    DELETE FROM fired_rows old USING fired_rows f
    WHERE f.agent_id = _top_id AND old.automation_id = f.automation_id AND old.tick <= f.tick AND old.row_key = f.row_key
      AND jsonb_hash_extended(old.row_key, 0) = jsonb_hash_extended(f.row_key, 0);
    DELETE FROM fired_rows f WHERE f.agent_id = ANY (_tree);
    DELETE FROM automation_states s WHERE s.id = _top_id;
    DELETE FROM forks f WHERE f.agent_id = ANY (_tree);
    DELETE FROM runs r WHERE r.agent_id = ANY (_tree);
    DELETE FROM events e WHERE e.agent_id = ANY (_tree);
    DELETE FROM items i WHERE i.agent_id = ANY (_tree);
    DELETE FROM ledger l WHERE l.agent_id = ANY (_tree);
    DELETE FROM accounts c WHERE c.id = ANY (_tree);
    DELETE FROM file_changes c WHERE c.agent_id = ANY (_tree);
    DELETE FROM chunks c WHERE c.root_id = _top_id;
    RETURN cardinality(_tree);
END $$;

-- An automation keeps its batch, and loses the agents under it one by one.
CREATE FUNCTION purge_tree(_root_id uuid, _before timestamptz, _user_id text = NULL) RETURNS bigint
LANGUAGE plpgsql AS $$
BEGIN
    -- A claim locks the root too, so no run starts in a tree that is being deleted.
    PERFORM FROM agents a WHERE a.id = _root_id FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        RETURN 0;
    ELSIF EXISTS (SELECT FROM automations m WHERE m.id = _root_id) THEN
        -- A fork may point at a sibling of its own, and a daemon's at the daemon.
        RETURN (SELECT coalesce(sum(purge_subtree(old.id, _before)), 0) FROM (
            SELECT a.id FROM agents a WHERE a.parent_id = _root_id AND a.created_at <= _before AND (_user_id IS NULL OR a.user_id = _user_id)
              AND NOT EXISTS (SELECT FROM forks f WHERE f.source_id = a.id
                              AND (SELECT a.id <> ALL (fork.path) FROM agents fork WHERE fork.id = f.agent_id))
            ORDER BY a.tick) old);
    END IF;
    RETURN CASE WHEN EXISTS (SELECT FROM open_tasks t WHERE t.outcome IS NULL AND t.path[1] = _root_id) THEN 0
                ELSE purge_subtree(_root_id, _before) END;
END $$;

CREATE FUNCTION purge_agents(_caller caller, _older_than interval, _root_id uuid, _user_id text) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    _before timestamptz;
    _roots uuid[];
BEGIN
    PERFORM require_owner(_caller, 'purge agents');
    IF _older_than IS NULL OR _older_than NOT BETWEEN interval '0' AND interval '1000 years' THEN
        PERFORM bad_input('older_than is NULL, negative or too long', 'Give an interval, such as ''30 days''.');
    END IF;
    IF _root_id IS NOT NULL AND (readable_agent(_caller, _root_id)).parent_id IS NOT NULL THEN
        PERFORM bad_input(format('agent %s is not the root of its tree', _root_id),
            'Trees are purged whole. Pass its root_id, from agents.agents.');
    END IF;
    _before := clock_timestamp() - _older_than;
    _roots := ARRAY(
        SELECT a.id FROM agents a
        WHERE a.parent_id IS NULL AND a.created_at <= _before
          AND a.id = coalesce(_root_id, a.id)
          AND (_user_id IS NULL OR a.user_id = _user_id OR EXISTS (SELECT FROM automations m WHERE m.id = a.id))
          AND (owns(_caller, a.owner, a.user_id) OR _caller.is_admin AND _caller.user_id IS NULL));
    RETURN (SELECT coalesce(sum(purge_tree(id, _before, _user_id)), 0) FROM unnest(_roots) id);
END $$;

CREATE FUNCTION agents.purge_agents(older_than interval, root_id uuid = NULL, user_id text = NULL) RETURNS bigint
LANGUAGE c AS 'MODULE_PATHNAME', 'entry';
COMMENT ON FUNCTION agents.purge_agents IS
    'Deletes the trees that have been at rest for that long, and returns how many agents they held.';

-- Looks at up to 100 old trees after the cursor, and returns the next cursor, or NULL at the end.
CREATE FUNCTION agents_worker.purge_old(_retention_seconds float8, _after text) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _before timestamptz := now() - make_interval(secs => _retention_seconds);
    _root record;
    _cursor text;
BEGIN
    FOR _root IN SELECT a.id, a.created_at FROM agents a
                 WHERE a.parent_id IS NULL AND a.created_at <= _before
                   AND a.created_at > coalesce(_after::timestamptz, '-infinity')
                 ORDER BY a.created_at LIMIT 100 LOOP
        PERFORM purge_tree(_root.id, _before);
        _cursor := to_jsonb(_root.created_at) #>> '{}';
    END LOOP;
    RETURN _cursor;
END $$;
