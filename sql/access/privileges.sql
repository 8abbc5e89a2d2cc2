-- Who may call and read what, and the settings of the worker's functions.

REVOKE ALL ON ALL ROUTINES IN SCHEMA agents, agents_private, agents_worker FROM PUBLIC;

-- Everyone may call the current_* functions, so that users' own policies can.
GRANT USAGE ON SCHEMA agents TO PUBLIC;
GRANT EXECUTE ON FUNCTION agents.current_agent_id, agents.current_agent_run_id, agents.current_agent_type,
                          agents.current_end_user TO PUBLIC;

GRANT EXECUTE ON ALL ROUTINES IN SCHEMA agents TO agents_user, agents_admin, agents_agent;
GRANT SELECT ON ALL TABLES IN SCHEMA agents TO agents_user, agents_admin, agents_agent;

-- What the views and policies use, with their reader's rights. Nobody can name these.
GRANT SELECT ON agent_states, all_grants, current_models, live_grants, live_resources, open_asks, open_tasks, results, task_states
TO agents_user, agents_admin, agents_agent;
GRANT EXECUTE ON FUNCTION all_capabilities, answer_id, as_json, chat_text, default_model, definition_label, expand,
                          few_elements, foreign_messages, holds, item_bodies, item_ids, my_definitions, my_grants, my_inbox,
                          my_owner, owners_of, read_cursor, read_event, read_items, readable_agents, readable_lineage,
                          received_messages, run_of_role, spent_in, stops_of, task_at, unprobed, usable_resources, utc_today
TO agents_user, agents_admin, agents_agent;

GRANT USAGE ON SCHEMA agents_worker TO agents_worker;
GRANT EXECUTE ON ALL ROUTINES IN SCHEMA agents_worker TO agents_worker;

-- Plans are cached while the tables are still tiny, so they are held to the indexes. An owner's
-- callback keeps the server's own settings.
DO $$
DECLARE
    _function regprocedure;
BEGIN
    FOR _function IN SELECT p.oid FROM pg_proc p
                     WHERE p.pronamespace = 'agents_worker'::regnamespace AND p.proname NOT LIKE 'call\_back\_%' LOOP
        EXECUTE format('ALTER FUNCTION %s SET lock_timeout = ''2s'' SET enable_seqscan = off SET enable_hashjoin = off '
                       'SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan', _function);
    END LOOP;
END $$;

-- A tool acts as its agent, and so can meet a row that another caller has not committed. It gives its
-- connection back at once, and is tried again.
ALTER FUNCTION agents_worker.call_tool SET lock_timeout = '50ms';

-- A SET clause costs more than most of these functions' work. One that no role may call is reached only
-- from an entry point or a SECURITY DEFINER function, which has pinned the same search path.
DO $$
DECLARE
    _function regprocedure;
BEGIN
    FOR _function IN SELECT p.oid FROM pg_proc p
                     WHERE p.pronamespace = 'agents_private'::regnamespace AND NOT p.prosecdef AND p.proconfig IS NOT NULL
                       AND NOT has_function_privilege('agents_user', p.oid, 'EXECUTE') LOOP
        EXECUTE format('ALTER FUNCTION %s RESET search_path', _function);
    END LOOP;
END $$;
