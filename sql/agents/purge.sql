-- Purging the trees that have been at rest for some time.

-- What became of one tree: how many agents were deleted, or why it was kept though it is old enough.
CREATE TYPE purge_outcome AS (deleted bigint, kept_because text);

CREATE FUNCTION reason_to_keep(_top agents, _tree uuid[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF EXISTS (SELECT FROM open_tasks t WHERE t.agent_id = ANY (_tree))
       OR EXISTS (SELECT FROM runs r WHERE r.agent_id = ANY (_tree) AND r.status = 'running')
       OR EXISTS (SELECT FROM accounts c WHERE c.id = _top.id AND c.reserved_usd > 0) THEN
        RETURN 'still at work or asleep';
    -- Terminating the tree is how its owner gives up on a callback that keeps failing.
    ELSIF EXISTS (SELECT FROM callbacks c WHERE c.agent_id = ANY (_tree) AND (c.last_error IS NULL OR NOT EXISTS (
                      SELECT FROM stop_requests s WHERE s.agent_id = ANY (_top.path || c.agent_id) AND s.kind = 'terminate'))) THEN
        RETURN 'with an on_complete call that is still owed';
    ELSIF EXISTS (SELECT FROM deliveries d JOIN webhooks h ON h.id = d.webhook_id
                  WHERE d.agent_id = ANY (_tree) AND d.next_attempt_at IS NOT NULL) THEN
        RETURN 'with a webhook delivery that is still owed';
    -- A fork may point at a sibling of its own.
    ELSIF _top.parent_id IS NOT NULL AND EXISTS (
        SELECT FROM forks f WHERE f.source_id = ANY (_tree) AND f.agent_id <> ALL (_tree)) THEN
        RETURN 'needed by a fork';
    END IF;
    RETURN NULL;
END $$;

CREATE FUNCTION purge_subtree(_top agents, _before timestamptz) RETURNS purge_outcome
LANGUAGE plpgsql AS $$
DECLARE
    _tree uuid[];
    _reason text;
BEGIN
    -- This much is known without walking a large batch.
    IF _top.parent_id IS NULL AND EXISTS (SELECT FROM open_tasks t WHERE t.outcome IS NULL AND t.path[1] = _top.id) THEN
        RETURN (0, 'still at work or asleep')::purge_outcome;
    END IF;
    _tree := subtree(_top.id);
    IF EXISTS (SELECT FROM agents a WHERE a.id = ANY (_tree) AND a.created_at > _before)
       OR EXISTS (SELECT FROM tasks t WHERE t.agent_id = ANY (_tree) AND coalesce(t.closed_at, t.created_at) > _before)
       OR EXISTS (SELECT FROM runs r WHERE r.agent_id = ANY (_tree) AND r.ended_at > _before) THEN
        RETURN (0, NULL)::purge_outcome;
    END IF;
    _reason := reason_to_keep(_top, _tree);
    IF _reason IS NOT NULL THEN
        RETURN (0, _reason)::purge_outcome;
    END IF;
    PERFORM delete_agents(_tree);
    RETURN (cardinality(_tree), NULL)::purge_outcome;
END $$;

-- Purges a subtree whole if it can. An automation keeps its batch, and the agents under it are purged one by one. So are
-- those under a batch that has several end users, as a tenant has.
CREATE FUNCTION purge_from(_top agents, _before timestamptz, _user_id text, _all_users boolean) RETURNS SETOF purge_outcome
LANGUAGE plpgsql AS $$
DECLARE
    _is_automation boolean := EXISTS (SELECT FROM automations m WHERE m.id = _top.id);
    _is_split boolean := _is_automation OR holds_end_users(_top);
    _child agents;
    _outcome purge_outcome;
BEGIN
    IF NOT _is_automation AND (_all_users OR NOT _is_split AND _top.user_id IS NOT DISTINCT FROM _user_id) THEN
        _outcome := purge_subtree(_top, _before);
        IF NOT _is_split OR _outcome.deleted > 0 THEN
            RETURN NEXT _outcome;
            RETURN;
        END IF;
    END IF;
    FOR _child IN SELECT * FROM agents a
                  WHERE _is_split AND a.parent_id = _top.id AND a.created_at <= _before
                    AND (_all_users OR coalesce(a.user_id, _user_id) IS NOT DISTINCT FROM _user_id)
                  ORDER BY a.tick DESC LOOP
        RETURN QUERY SELECT * FROM purge_from(_child, _before, _user_id, _all_users);
    END LOOP;
END $$;

CREATE FUNCTION purge_tree(_root_id uuid, _before timestamptz, _user_id text, _all_users boolean) RETURNS SETOF purge_outcome
LANGUAGE plpgsql AS $$
DECLARE
    _root agents;
    _outcomes purge_outcome[];
BEGIN
    -- A claim locks the root too, so no run starts in a tree that is being deleted.
    SELECT * INTO _root FROM agents a WHERE a.id = _root_id FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        RETURN QUERY SELECT 0::bigint, 'in use by another transaction';
        RETURN;
    END IF;
    _outcomes := ARRAY(SELECT o FROM purge_from(_root, _before, _user_id, _all_users) o);
    RETURN QUERY SELECT * FROM unnest(_outcomes);
    PERFORM purge_failed_rows(_root_id, _before, _user_id, _all_users) FROM automations m WHERE m.id = _root_id;
    IF _root.is_daemon AND (_all_users OR _root.user_id IS NOT DISTINCT FROM _user_id) THEN
        PERFORM trim_daemon(_root_id, _before);
    END IF;
    PERFORM delete_unused_chunks(_root_id) FROM unnest(_outcomes) o WHERE o.deleted > 0 LIMIT 1;
END $$;

CREATE FUNCTION purge_agents(_caller caller, _older_than interval, _root_id uuid, _user_id text) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    _owners text[] := owners_to_clear(_caller);
    _before timestamptz;
    _roots uuid[];
    _deleted bigint;
    _kept text;
BEGIN
    PERFORM require_owner(_caller, 'purge agents');
    IF _older_than IS NULL OR _older_than NOT BETWEEN interval '0' AND interval '1000 years' THEN
        PERFORM bad_input('older_than is NULL, negative or too long', 'Give an interval, such as ''30 days''.');
    END IF;
    -- Naming an end user is as good as the setting.
    _caller.all_users := _caller.all_users OR _user_id IS NOT NULL AND _caller.user_id IS NULL;
    IF _root_id IS NOT NULL AND (readable_agent(_caller, _root_id)).parent_id IS NOT NULL THEN
        PERFORM bad_input(format('agent %s is not the root of its tree', _root_id),
            'Trees are purged whole. Pass its root_id, from agents.agents.');
    ELSIF _user_id <> _caller.user_id THEN
        PERFORM require_no_end_user(_caller, 'purge another end user''s agents');
    END IF;
    _user_id := coalesce(_user_id, _caller.user_id);
    _before := clock_timestamp() - _older_than;
    _roots := CASE
        WHEN _user_id IS NULL AND _root_id IS NOT NULL
        THEN ARRAY(SELECT a.id FROM (SELECT * FROM agents a WHERE a.id = _root_id OFFSET 0) a
                   WHERE a.created_at <= _before AND a.owner = ANY (_owners) AND acts_for(_caller, a.user_id))
        WHEN _user_id IS NULL
        THEN ARRAY(SELECT a.id FROM agents a
                   WHERE a.parent_id IS NULL AND a.created_at <= _before AND a.owner = ANY (_owners) AND acts_for(_caller, a.user_id))
        ELSE ARRAY(SELECT DISTINCT a.root_id FROM agents a
                   WHERE a.owner = ANY (_owners) AND a.user_id = _user_id AND a.created_at <= _before
                   UNION SELECT unnest(triggers_of_end_user(_owners, _user_id))) END;

    SELECT coalesce(sum(o.deleted), 0), string_agg(o.trees || ' ' || o.kept_because, '; ' ORDER BY o.kept_because)
    INTO _deleted, _kept
    FROM (SELECT o.kept_because, count(*) AS trees, sum(o.deleted) AS deleted
          FROM unnest(_roots) root(id), purge_tree(root.id, _before, _user_id, _caller.all_users AND _user_id IS NULL) o
          WHERE root.id = coalesce(_root_id, root.id) GROUP BY 1) o;
    PERFORM purge_unused_media(_owners, _before, _user_id, _caller.all_users AND _user_id IS NULL) WHERE _root_id IS NULL;
    IF _kept IS NOT NULL THEN
        RAISE NOTICE 'trees that were kept: %', _kept USING HINT =
            'cancel_agent stops work, drop_webhook gives up deliveries, and terminate_agent gives up a callback that fails.';
    END IF;
    IF _user_id IS NOT NULL AND _root_id IS NULL THEN
        RAISE NOTICE 'an end user''s volumes, servers, schedules, daemons and unsent messages are not purged'
            USING HINT = 'erase_user deletes all that is theirs.';
    ELSIF _user_id IS NULL AND NOT _caller.all_users AND (CASE WHEN _root_id IS NULL
        THEN EXISTS (SELECT FROM agents a WHERE a.owner = ANY (_owners) AND a.user_id IS NOT NULL AND a.created_at <= _before)
        ELSE EXISTS (SELECT FROM unnest(subtree(_root_id)) tree(id), LATERAL (SELECT * FROM agents a WHERE a.id = tree.id OFFSET 0) a
                     WHERE a.owner = ANY (_owners) AND a.user_id IS NOT NULL AND a.created_at <= _before) END) THEN
        RAISE NOTICE 'the trees of end users were kept' USING HINT = 'Pass user_id, or first run: SET agents.all_users = on;';
    END IF;
    RETURN _deleted;
END $$;

CREATE FUNCTION agents.purge_agents(older_than interval, root_id uuid = NULL, user_id text = NULL) RETURNS bigint
LANGUAGE entry;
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
        PERFORM purge_tree(_root.id, _before, NULL, true);
        _cursor := to_jsonb(_root.created_at) #>> '{}';
    END LOOP;
    RETURN _cursor;
END $$;
