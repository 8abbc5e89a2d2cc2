-- Row-level security: each table has one policy for each group role, in a form that uses an index (sql/README.md).

CREATE FUNCTION readable_agents() RETURNS uuid[]
LANGUAGE plpgsql STABLE PARALLEL RESTRICTED SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
DECLARE
    _agent_id uuid := agents.current_agent_id();
BEGIN
    RETURN array_remove(_agent_id || targets_of(_agent_id, 'read_transcript'), NULL);
END $$;

-- An agent's status depends on the stop requests for its ancestors.
CREATE FUNCTION readable_lineage() RETURNS uuid[]
LANGUAGE plpgsql STABLE PARALLEL RESTRICTED SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
DECLARE
    _readable uuid[] := readable_agents();
BEGIN
    RETURN ARRAY(SELECT DISTINCT unnest(a.path) FROM agents a WHERE a.id = ANY (_readable));
END $$;

-- As a subquery of the policy, this would add over 1,000 to the estimated cost of each status, and start the JIT compiler.
CREATE FUNCTION is_above_end_user(_owner text, _agent_id uuid) RETURNS boolean
LANGUAGE plpgsql STABLE PARALLEL RESTRICTED SECURITY DEFINER SET search_path = agents_private, pg_temp
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _user_id text := agents.current_end_user();
BEGIN
    RETURN EXISTS (SELECT FROM agents a WHERE a.owner = _owner AND a.user_id = _user_id AND _agent_id = ANY (a.path));
END $$;

CREATE FUNCTION received_messages() RETURNS uuid[]
LANGUAGE plpgsql STABLE PARALLEL RESTRICTED SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
DECLARE
    _readable uuid[] := readable_agents();
BEGIN
    RETURN ARRAY(SELECT t.message_id FROM tasks t WHERE t.agent_id = ANY (_readable)
                 UNION
                 SELECT t.reply_id FROM tasks t WHERE t.sender_agent_id = ANY (_readable) AND t.reply_id IS NOT NULL);
END $$;

-- Others' messages that these owners may read: tasks sent to their agents, and replies to their agents' tasks.
CREATE FUNCTION foreign_messages(_owners text[]) RETURNS uuid[]
LANGUAGE plpgsql STABLE PARALLEL RESTRICTED SECURITY DEFINER SET search_path = agents_private, pg_temp
SET enable_seqscan = off SET jit = off AS $$
DECLARE
    _user_id text := agents.current_end_user();
    _all_users boolean := _user_id IS NULL AND asks_for_all_users();
BEGIN
    RETURN ARRAY(
        SELECT t.message_id FROM tasks t
        WHERE t.is_foreign AND t.owner = ANY (_owners) AND (_all_users OR t.user_id IS NOT DISTINCT FROM _user_id)
        UNION ALL
        SELECT t.reply_id FROM tasks t
        CROSS JOIN LATERAL (SELECT a.owner, a.user_id FROM agents a WHERE a.id = t.sender_agent_id OFFSET 0) sender
        WHERE t.is_foreign AND sender.owner = ANY (_owners) AND (_all_users OR sender.user_id IS NOT DISTINCT FROM _user_id));
END $$;

CREATE FUNCTION my_definitions() RETURNS bigint[]
LANGUAGE plpgsql STABLE PARALLEL RESTRICTED SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
BEGIN
    RETURN spawnable_definitions(agents.current_agent_run_id());
END $$;

CREATE FUNCTION usable_resources() RETURNS uuid[]
LANGUAGE plpgsql STABLE PARALLEL RESTRICTED SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
DECLARE
    _ids uuid[] := targets_of(agents.current_agent_id(), 'use');
BEGIN
    RETURN ARRAY(SELECT r.id FROM live_resources r WHERE r.id = ANY (_ids));
END $$;

-- The triggers whose rows a role may read. An end user's session sees her rows, though not the trigger itself.
CREATE FUNCTION triggers_of_role(_role invoker)
RETURNS TABLE (id uuid, name text, hook_id uuid, binding jsonb, is_paused boolean, writes boolean)
LANGUAGE plpgsql STABLE ROWS 3 SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
DECLARE
    _owners text[] := owners_of_role(_role::text COLLATE "default");
    _sees_all boolean := pg_has_role(_role, 'agents_admin', 'USAGE') AND agents.current_end_user() IS NULL OR pg_has_role(_role, current_user, 'USAGE');
BEGIN
    RETURN QUERY SELECT m.id, m.name, m.hook_id, m.binding, m.options @> '{"paused": true}', m.options ? 'write' FROM automations m
                 WHERE m.hook_id IS NOT NULL AND (_sees_all OR m.owner = ANY (_owners));
END $$;

-- Whether agents.user_id gives this session its end user. An agent's or a runner's login gets its own from its agent.
-- It calls none of our functions, since inlining those too made a chat's view take a quarter longer to plan.
CREATE FUNCTION is_end_users_session() RETURNS boolean
LANGUAGE sql STABLE PARALLEL SAFE
RETURN current_setting('agents.user_id', true) <> '' AND session_user !~ '^agent(_|s_runner_)[0-9a-f]{32}$';

CREATE FUNCTION my_owner() RETURNS text
LANGUAGE plpgsql STABLE PARALLEL RESTRICTED SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
DECLARE
    _run_id uuid := agents.current_agent_run_id();
BEGIN
    RETURN (SELECT r.owner FROM runs r WHERE r.id = _run_id);
END $$;

DO $$
DECLARE
    -- current_user has the collation "C", which the indexes do not.
    _owners CONSTANT text := 'owners_of_role(current_user::text COLLATE "default")';
    _owned CONSTANT text := format('owner = ANY ((SELECT %s)::text[])', _owners);
    _no_end_user CONSTANT text := '(SELECT agents.current_end_user()) IS NULL';
    _all_users CONSTANT text := '(SELECT agents.current_end_user() IS NULL AND asks_for_all_users())';
    _of_end_user CONSTANT text := format('(%s OR user_id IS NOT DISTINCT FROM (SELECT agents.current_end_user()))', _all_users);
    _in_trees CONSTANT text := format('%s AND %s', _owned, _of_end_user);
    -- The same rows, in a form that can use an index on (owner, user_id). See "An end user's rows" in sql/README.md.
    _in_indexed_trees CONSTANT text := _in_trees || ' AND (owner >= CASE WHEN is_end_users_session() THEN NULL ELSE '''' END'
        ' OR user_id BETWEEN (SELECT agents.current_end_user()) AND (SELECT agents.current_end_user()))';
    -- For a table with no user_id.
    _of_visible_agent CONSTANT text := format('(%s OR (SELECT true FROM agents a WHERE a.id = %%s))', _all_users);
    _readable CONSTANT text := ' = ANY ((SELECT readable_agents())::uuid[])';
    _has_visible_media CONSTANT text := '(SELECT true FROM media m WHERE m.content_id = media_contents.id LIMIT 1)';
    _policy record;
BEGIN
    FOR _policy IN SELECT c.relname FROM pg_class c WHERE c.relnamespace = 'agents_private'::regnamespace AND c.relkind = 'r' LOOP
        EXECUTE format('ALTER TABLE %I ENABLE ROW LEVEL SECURITY', _policy.relname);
    END LOOP;

    -- A table that is not listed is read by no role.
    FOR _policy IN SELECT * FROM (VALUES
        ('agents', _in_indexed_trees, 'id' || _readable),
        ('accounts', _in_trees, 'id' || _readable),
        ('tasks', _in_indexed_trees, 'agent_id' || _readable),
        ('runs', _in_indexed_trees, 'agent_id' || _readable),
        ('waits', _in_trees, 'agent_id' || _readable),
        ('events', _in_trees, 'agent_id' || _readable),
        ('drafts', _in_indexed_trees, 'agent_id' || _readable),
        ('ledger', _in_indexed_trees, 'agent_id' || _readable),
        ('warnings', _in_indexed_trees, 'agent_id' || _readable),
        ('forks', 'EXISTS (SELECT FROM agents a WHERE a.id = forks.agent_id)', 'agent_id' || _readable),
        ('items', _in_trees, 'agent_id' || _readable
            || ' OR is_shared_item(id) AND agent_id = ANY ((SELECT readable_item_holders())::uuid[])'
            || ' OR EXISTS (SELECT FROM forks f WHERE f.source_id = items.agent_id AND items.id <= f.last_item_id)'),
        ('messages', format('%s OR id = ANY ((SELECT foreign_messages(%s))::uuid[])', _in_indexed_trees, _owners),
            'created_by_agent_id' || _readable || ' OR id = ANY ((SELECT received_messages())::uuid[])'),
        ('media', format('%s OR id = ANY ((SELECT foreign_media(%s))::uuid[])', _in_indexed_trees, _owners), 'id = ANY ((SELECT readable_media())::uuid[])'),
        ('media_contents', _has_visible_media, _has_visible_media),
        -- An end user's agent may be stopped with the batch above it.
        ('stop_requests', format('%s AND (%s OR user_id IS NULL AND is_above_end_user(owner, agent_id))', _owned, _of_end_user),
            'agent_id = ANY ((SELECT readable_lineage())::uuid[])'),
        ('resources', _in_indexed_trees, 'id = ANY ((SELECT usable_resources())::uuid[])'),
        ('grants', _in_trees, 'false'),
        ('tokens', _in_trees, 'false'),
        ('audit_log', _in_trees, 'actor_agent_id = (SELECT agents.current_agent_id())'),
        ('callbacks', _in_trees, 'false'),
        ('asks', _in_indexed_trees, 'agent_id' || _readable),
        ('automations', _in_trees, 'false'),
        ('automation_states', _in_trees, 'false'),
        ('automation_errors', _in_trees, 'false'),
        ('row_states', _in_trees, 'false'),
        ('reusable_agents', _in_trees, 'false'),
        ('evals', _in_trees, 'false'),
        ('eval_examples', _in_trees, 'false'),
        ('eval_runs', _in_trees, 'false'),
        ('eval_trials', _in_trees, 'false'),
        ('searches', _in_trees, 'false'),
        ('candidates', _in_trees, 'false'),
        ('trigger_notes', format('%s AND hook_id = ANY (ARRAY(SELECT m.hook_id FROM triggers_of_role(current_user COLLATE "default") m))', _of_end_user), 'false'),
        ('webhooks', format('%s AND %s', _owned, _no_end_user), 'false'),
        ('deliveries', format('%s AND %s', _in_trees, _no_end_user), 'false'),
        ('provider_batches', format('%s AND %s', _owned, _no_end_user), 'false'),
        ('tools', _owned, 'false'),
        ('definitions', format('owner = '''' OR %s AND (author_agent_id IS NULL OR %s AND %s)',
                               _owned, _no_end_user, format(_of_visible_agent, 'author_agent_id')),
            'owner = '''' OR ref = ANY ((SELECT my_definitions())::bigint[])'),
        ('definition_names', 'owner = '''' OR ' || _owned, 'owner = '''' OR ref = ANY ((SELECT my_definitions())::bigint[])'),
        ('definition_history', 'owner = '''' OR ' || _owned, 'false'),
        ('message_schemas', 'owner = '''' OR ' || _owned, 'owner IN ('''', (SELECT my_owner()))'),
        ('owner_limits', 'owner = '''' OR ' || _owned, 'false'),
        ('models', 'true', 'true'),
        ('model_changes', 'true', 'true'),
        ('queue', format('%s AND %s AND %s', _owned, _no_end_user, format(_of_visible_agent, 'agent_id')), 'false'),
        ('worker_providers', 'true', 'false'),
        ('provider_pauses', 'true', 'false'),
        ('workers', 'true', 'false')
    ) p(relation, for_owners, for_agents) LOOP
        EXECUTE format('CREATE POLICY owners ON %I FOR SELECT TO agents_user USING (%s)', _policy.relation, _policy.for_owners);
        EXECUTE format('CREATE POLICY agents ON %I FOR SELECT TO agents_agent USING (%s)', _policy.relation, _policy.for_agents);
        EXECUTE format('CREATE POLICY admins ON %I FOR SELECT TO agents_admin USING (%s AND %s)', _policy.relation, _no_end_user, CASE
            WHEN _policy.relation IN ('forks', 'queue') THEN format(_of_visible_agent, 'agent_id')
            WHEN _policy.relation = 'definitions' THEN format('(author_agent_id IS NULL OR %s)', format(_of_visible_agent, 'author_agent_id'))
            WHEN EXISTS (SELECT FROM pg_attribute a WHERE a.attrelid = _policy.relation::regclass AND a.attname = 'user_id') THEN _of_end_user
            ELSE 'true' END);
        EXECUTE format('GRANT SELECT %s ON %I TO agents_user, agents_agent, agents_admin',
                       CASE _policy.relation WHEN 'tokens' THEN '(id, expires_at)'
                                             WHEN 'webhooks' THEN '(id, owner, name, url, events, created_at, paused_until, disabled_at)' END,
                       _policy.relation);
    END LOOP;
END $$;
