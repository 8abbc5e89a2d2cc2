-- Who may call and read what.

REVOKE ALL ON ALL ROUTINES IN SCHEMA agents, agents_private, agents_worker FROM PUBLIC;
-- Whoever could declare a column of this type could store another role's name in it, unchecked.
REVOKE ALL ON DOMAIN invoker FROM PUBLIC;

-- Everyone may call the current_* functions, so that users' own policies can.
GRANT USAGE ON SCHEMA agents TO PUBLIC;
GRANT EXECUTE ON FUNCTION agents.current_agent_id, agents.current_agent_run_id, agents.current_agent_type,
                          agents.current_end_user, agents.version TO PUBLIC;

-- A trigger must not fail its table's writer, whoever that is, and whatever rights the trigger's owner has lost.
GRANT EXECUTE ON FUNCTION agents.has_columns, agents.note_trigger_row, agents.note_trigger_rows,
                          enter_note_trigger_row, enter_note_trigger_rows TO PUBLIC;

GRANT EXECUTE ON ALL ROUTINES IN SCHEMA agents TO agents_user, agents_admin, agents_agent;
REVOKE EXECUTE ON FUNCTION agents.allow_lending FROM agents_agent;
GRANT SELECT ON ALL TABLES IN SCHEMA agents TO agents_user, agents_admin, agents_agent;

-- The private entries, and what all entries call. Even a role that can name one of these can pass only itself as the invoker.
DO $$
BEGIN
    EXECUTE format('GRANT EXECUTE ON FUNCTION %s TO agents_user, agents_admin, agents_agent', (
        SELECT string_agg(p.oid::regprocedure::text, ', ') FROM pg_proc p
        WHERE p.pronamespace = 'agents_private'::regnamespace
          AND (p.proname ~ '^as_caller_' OR p.proname ~ '^enter_' AND p.proargtypes[0] = 'invoker'::regtype)));
END $$;

-- An owner makes its own runner, even one that may create nothing elsewhere.
GRANT USAGE ON SCHEMA agents_runners TO agents_agent;
GRANT USAGE, CREATE ON SCHEMA agents_runners TO agents_user, agents_admin;

-- What runs with a caller's own rights before an entry, or on a runner's login. Nobody can name these.
GRANT EXECUTE ON FUNCTION add_runner, call_by_name, is_function_tool, look_up_function, runner_body, runner_of, runner_of_session,
                          runner_padding, with_runner, prepare_alter_schedule, prepare_create_daemon, prepare_create_schedule,
                          prepare_define_agent, prepare_define_tool, prepare_spawn_agent, prepare_spawn_agents, prepare_spawn_tool,
                          load_eval, read_examples, may_have_notified
TO agents_user, agents_admin, agents_agent;

-- What the views and policies use, with their reader's rights. Nobody can name these.
GRANT SELECT ON active_tasks, chat_lines, example_totals, live_workers TO agents_user, agents_admin, agents_agent;
GRANT SELECT ON agent_states, all_grants, current_models, live_grants, live_resources, model_faults, open_asks, open_tasks, results, task_states
TO agents_user, agents_admin, agents_agent;
GRANT EXECUTE ON FUNCTION all_capabilities, answer_id, as_json, chat_text, default_model, definition_hash, definition_type, expand,
                          few_elements, foreign_messages, holds, item_bodies, item_ids, my_definitions, my_grants, my_inbox,
                          my_owner, read_cursor, read_event, read_items, readable_agents, readable_lineage,
                          received_messages, result_details, run_of_role, spent_in, stops_of, transcript_length, leak_barrier, usable_resources, utc_today,
                          needs_model_now, paused_models, waits_for_budget, waits_for_provider,
                          asks_for_all_users, changed_names, owners_of_role, shown_owner, hash_key, last_outcome, short_hash, shown_key, shown_state,
                          foreign_media, readable_media, is_shared_item, readable_item_holders,
                          cause_of_event, count_steps, first_message_of, has_shown_task, is_above_end_user, last_activity, result_of_call,
                          state_of_task, status_of, status_of_active_task, task_type, wait_reason_of,
                          batch_totals, expanded_text, failed_tasks, has_children, has_earlier_sharer, latest_task, stopped_draft, stopped_reply,
                          reads_as_agent, without_env_and_headers, triggers_of_role, version_of_trigger, unindexed(bigint),
                          is_end_users_session, latest_task_id, was_cut_short
TO agents_user, agents_admin, agents_agent;

GRANT USAGE ON SCHEMA agents_worker TO agents_worker;
GRANT EXECUTE ON ALL ROUTINES IN SCHEMA agents_worker TO agents_worker;
