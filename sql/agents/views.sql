-- The public views of agents, their work and their rights. All read with the caller's rights, and call lookup
-- functions (sql/README.md) for the rows that those let through.

-- Whoever sees an agent sees its definition's hash and type, though perhaps not the rest.
CREATE FUNCTION definition_hash(_ref bigint) RETURNS text
LANGUAGE plpgsql STABLE PARALLEL SAFE SECURITY DEFINER SET search_path = agents_private, pg_temp
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN (SELECT d.id FROM definitions d WHERE d.ref = _ref);
END $$;

CREATE FUNCTION definition_type(_ref bigint) RETURNS text
LANGUAGE plpgsql STABLE PARALLEL SAFE SECURITY DEFINER SET search_path = agents_private, pg_temp
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN (SELECT coalesce(d.spec ->> 'type', 'generic') FROM definitions d WHERE d.ref = _ref);
END $$;

CREATE FUNCTION count_steps(_agent_id uuid) RETURNS int
LANGUAGE plpgsql STABLE PARALLEL SAFE SECURITY DEFINER SET search_path = agents_private, pg_temp
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN (SELECT count(*) FROM events e WHERE e.agent_id = _agent_id AND e.event_type = 'assistant');
END $$;

CREATE FUNCTION last_activity(_agent_id uuid) RETURNS timestamptz
LANGUAGE plpgsql STABLE PARALLEL SAFE SECURITY DEFINER SET search_path = agents_private, pg_temp
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN greatest((SELECT e.created_at FROM events e WHERE e.agent_id = _agent_id ORDER BY e.seq DESC LIMIT 1),
                    (SELECT coalesce(r.ended_at, r.started_at) FROM runs r WHERE r.agent_id = _agent_id ORDER BY r.started_at DESC LIMIT 1));
END $$;

-- That of the first task to close, or else of the oldest open one.
CREATE FUNCTION first_message_of(_agent_id uuid) RETURNS uuid
LANGUAGE plpgsql STABLE PARALLEL SAFE SECURITY DEFINER SET search_path = agents_private, pg_temp
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN (SELECT t.message_id FROM tasks t WHERE t.agent_id = _agent_id ORDER BY t.closed_at, t.id LIMIT 1);
END $$;

CREATE VIEW agents.agents WITH (security_invoker) AS
SELECT a.id, leak_barrier(a.name) AS name, definition_type(a.definition_ref) AS type, a.parent_id, a.root_id,
       shown_owner(a.owner, (SELECT changed_names())) AS owner, a.user_id,
       definition_hash(a.definition_ref) AS definition_id, a.model, a.status, a.waiting_for, a.input_schema,
       a.output_schema, a.type_config, a.labels, a.budget_usd, a.budget_period, a.timeout_seconds, a.priority,
       count_steps(a.id) AS step_count, a.created_at, greatest(a.created_at, last_activity(a.id)) AS last_active_at,
       a.owner AS owner_key, first.id AS first_message_id
-- Fenced, since under row security a join on a function's result can use no index of messages.
FROM agent_states a CROSS JOIN LATERAL (SELECT first_message_of(a.id) OFFSET 0) first(id);
COMMENT ON VIEW agents.agents IS 'Agents, with their place in a tree and their status.';

CREATE VIEW agents.agent_results WITH (security_invoker) AS SELECT * FROM results;
COMMENT ON VIEW agents.agent_results IS 'Each agent''s status and latest result, as get_status returns it.';

CREATE VIEW agents.agent_runs WITH (security_invoker) AS
SELECT r.id, r.agent_id, r.status::text, r.worker_id, r.started_at, r.ended_at, r.exit_code AS container_exit_code,
       leak_barrier(r.stdout) AS container_stdout, leak_barrier(r.stderr) AS container_stderr, leak_barrier(r.error) AS error,
       r.image_digest
FROM runs r;
COMMENT ON VIEW agents.agent_runs IS 'Each waking of an agent. Its output can be read while it goes on.';

CREATE FUNCTION task_type(_agent_id uuid) RETURNS text
LANGUAGE plpgsql STABLE PARALLEL SAFE SECURITY DEFINER SET search_path = agents_private, pg_temp
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN (SELECT CASE WHEN d.spec ->> 'tool' IS NULL THEN 'agent' ELSE 'tool' END FROM definitions d
            WHERE d.ref = (SELECT a.definition_ref FROM agents a WHERE a.id = _agent_id));
END $$;

CREATE FUNCTION state_of_task(_id bigint) RETURNS task_outcome
LANGUAGE plpgsql STABLE PARALLEL SAFE SECURITY DEFINER SET search_path = agents_private, pg_temp
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN (SELECT t.state FROM task_states t WHERE t.id = _id);
END $$;

CREATE FUNCTION status_of_active_task(_id bigint, _agent_id uuid, _is_shown boolean, _paused_models text[]) RETURNS text
LANGUAGE plpgsql STABLE PARALLEL SAFE SECURITY DEFINER SET search_path = agents_private, pg_temp
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN CASE
        WHEN (SELECT _is_shown OR _id = ANY (r.task_ids) FROM runs r WHERE r.agent_id = _agent_id AND r.ended_at IS NULL) THEN 'running'
        WHEN _is_shown AND (SELECT true FROM waits w WHERE w.agent_id = _agent_id AND w.set_aside_at IS NULL LIMIT 1) THEN 'waiting'
        WHEN (SELECT waits_for_provider(a.model, a.definition_ref, a.run_at, _paused_models) FROM agents a WHERE a.id = _agent_id) THEN 'waiting'
        WHEN waits_for_budget(_agent_id) THEN 'waiting'
        ELSE 'pending' END;
END $$;

CREATE VIEW agents.tasks WITH (security_invoker) AS
SELECT t.message_id, t.agent_id, task_type(t.agent_id) AS type, t.sender_agent_id, t.trigger_message_id,
       CASE WHEN t.outcome = 'completed' THEN 'success'
            WHEN t.outcome IS NOT NULL OR state_of_task(t.id) IS NOT NULL THEN 'failed'
            WHEN t.set_aside_at IS NOT NULL THEN 'waiting'
            ELSE status_of_active_task(t.id, t.agent_id, t.is_shown, (SELECT paused_models())) END AS status,
       t.reply_id, t.error_code::text,
       coalesce(leak_barrier(t.error), nullif(coalesce(t.outcome, state_of_task(t.id)), 'completed')::text) AS error, t.created_at,
       coalesce(t.closed_at, t.created_at) AS updated_at, t.its_chat_id AS chat_id, t.user_id
-- In two halves, each with indexes of its own for a chat and for a triggering message.
FROM (SELECT t.*, t.agent_id AS its_chat_id, t.message_id AS trigger_message_id FROM tasks t WHERE t.chat_id IS NULL
      UNION ALL
      SELECT t.*, t.chat_id, t.origin_id FROM tasks t WHERE t.chat_id IS NOT NULL) t
WHERE NOT t.is_wake AND (SELECT true FROM tasks again WHERE again.reopens = t.id) IS NULL;
COMMENT ON VIEW agents.tasks IS 'Messages that were given to agents, and what came of each.';

CREATE FUNCTION my_inbox() RETURNS TABLE (message_id uuid, sender_agent_id uuid, schema_type text, content jsonb)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
BEGIN
    RETURN QUERY SELECT m.id, t.sender_agent_id, m.schema_type, m.content FROM runs r, unanswered_tasks(r) t, messages m
                 WHERE r.id = (SELECT agents.current_agent_run_id()) AND m.id = t.message_id ORDER BY t.id;
END $$;

CREATE VIEW agents.inbox WITH (security_invoker) AS SELECT * FROM my_inbox();
COMMENT ON VIEW agents.inbox IS 'The calling agent''s open tasks, oldest first.';

CREATE VIEW agents.events WITH (security_invoker) AS
SELECT e.agent_id, e.seq, e.event_type::text, (SELECT to_jsonb(r) FROM read_event(e) r) AS payload, e.created_at,
       e.detail ->> 'side_call' AS side_call
FROM events e;
COMMENT ON VIEW agents.events IS
    'Each agent''s own transcript entries. read_transcript adds those that a fork shares with its source.';

-- The chat and the message that an event was for: those of the next task to close, or else of the oldest open one.
CREATE FUNCTION cause_of_event(_agent_id uuid, _created_at timestamptz, OUT chat_id uuid, OUT origin_id uuid)
LANGUAGE plpgsql STABLE PARALLEL SAFE SECURITY DEFINER SET search_path = agents_private, pg_temp
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    SELECT coalesce(t.chat_id, t.agent_id), t.origin_id INTO chat_id, origin_id
    FROM ((SELECT * FROM tasks t WHERE t.agent_id = _agent_id AND t.closed_at >= _created_at ORDER BY t.closed_at, t.id LIMIT 1)
          UNION ALL
          (SELECT * FROM tasks t WHERE t.agent_id = _agent_id ORDER BY t.closed_at DESC, t.id LIMIT 1)) t LIMIT 1;
END $$;

-- Where the result is of a call that the event _seq made. It has no row while there is none.
CREATE FUNCTION result_of_call(_agent_id uuid, _seq int, _call_id text, _side_call jsonb)
RETURNS TABLE (seq int, is_error boolean, is_pending boolean, is_repeated boolean)
LANGUAGE plpgsql STABLE PARALLEL SAFE ROWS 1 SECURITY DEFINER SET search_path = agents_private, pg_temp
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN QUERY
    SELECT later.seq, later.detail ? 'is_error',
           CASE WHEN later.detail ? 'is_set_aside' THEN
               (SELECT true FROM waits w WHERE w.agent_id = _agent_id AND w.set_aside_at = later.seq LIMIT 1) END,
           CASE WHEN later.detail ? 'is_set_aside' THEN
               (SELECT true FROM events again
                WHERE again.agent_id = _agent_id AND again.seq > later.seq AND (again.detail -> 'repeats')::int = later.seq LIMIT 1) END
    FROM events later
    WHERE later.agent_id = _agent_id AND later.seq > _seq AND later.detail ->> 'call_id' = _call_id
      -- A subagent of Codex's inherits the call that spawned it, with a result of its own.
      AND later.detail -> 'side_call' IS NOT DISTINCT FROM _side_call
    ORDER BY later.seq LIMIT 1;
END $$;

-- Whether an agent's last task failed, timed out or was cancelled. A lookup function (sql/README.md).
CREATE FUNCTION was_cut_short(_agent_id uuid) RETURNS boolean
LANGUAGE plpgsql STABLE PARALLEL SAFE SECURITY DEFINER SET search_path = agents_private, pg_temp
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN (SELECT t.outcome <> 'completed' FROM latest_task(_agent_id) t);
END $$;

CREATE VIEW agents.tool_calls WITH (security_invoker) AS
SELECT e.agent_id, c.call ->> 'id' AS call_id, c.call ->> 'name' AS tool_name, c.call -> 'arguments' AS args,
       CASE WHEN r.is_pending THEN 'waiting' WHEN r.is_error THEN 'failed' WHEN NOT r.is_error THEN 'success'
            WHEN (SELECT w.until > now() FROM waits w WHERE (w.agent_id, w.call_id) = (e.agent_id, c.call ->> 'id')) THEN 'waiting'
            WHEN was_cut_short(e.agent_id) THEN 'failed' ELSE 'running' END AS status,
       CASE WHEN NOT r.is_error THEN as_json(r.content) END AS result,
       CASE WHEN r.is_error AND r.is_pending IS NULL THEN r.content
            WHEN r.is_error IS NULL AND was_cut_short(e.agent_id) THEN 'the agent stopped before this call had a result' END AS error,
       -- Keeps the calls of one reply in their order.
       e.created_at + (c.place - 1) * interval '1 microsecond' AS created_at, e.user_id,
       (cause_of_event(e.agent_id, e.created_at)).chat_id, (cause_of_event(e.agent_id, e.created_at)).origin_id AS trigger_message_id,
       e.seq
FROM events e
CROSS JOIN LATERAL read_event(e) said
CROSS JOIN LATERAL few_elements(said.tool_calls) WITH ORDINALITY c(call, place)
LEFT JOIN LATERAL (
    SELECT r.*, (SELECT told.content FROM events later, read_event(later) told WHERE (later.agent_id, later.seq) = (e.agent_id, r.seq))
    FROM result_of_call(e.agent_id, e.seq, c.call ->> 'id', e.detail -> 'side_call') r OFFSET 0) r ON true
-- Leave out the call by which a tool task submits its result, and one that was set aside and made again.
WHERE e.event_type = 'assistant' AND NOT e.detail ? 'hands_in' AND r.is_repeated IS NULL;
COMMENT ON VIEW agents.tool_calls IS 'The tool calls in each agent''s transcript, with their results.';

CREATE FUNCTION my_grants() RETURNS SETOF live_grants
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
DECLARE
    _agent_id uuid := agents.current_agent_id();
    _administered uuid[] := _agent_id || targets_of(_agent_id, 'administer_grants');
BEGIN
    RETURN QUERY SELECT * FROM live_grants g WHERE g.grantee_agent_id = _agent_id
                 UNION
                 SELECT * FROM live_grants g
                 WHERE g.target_agent_id = ANY (_administered)
                   AND (g.target_agent_id <> _agent_id OR g.grantor_agent_id = _agent_id);
END $$;

CREATE VIEW agents.agent_grants WITH (security_invoker) AS
SELECT * FROM live_grants WHERE run_of_role(current_user::text) IS NULL
UNION ALL
SELECT * FROM my_grants() WHERE run_of_role(current_user::text) IS NOT NULL;
COMMENT ON VIEW agents.agent_grants IS 'The grants in force. The grantor is NULL for an owner''s, and for those made on spawn.';

CREATE VIEW agents.audit_log WITH (security_invoker) AS
SELECT l.action, l.actor_role, l.actor_agent_id, l.target_agent_id, l.grantee_agent_id, l.capability, l.token_id,
       l.created_at, l.detail
FROM audit_log l
UNION ALL
-- An owner's spawns are left out, since a batch would bury the rest. agent_grants has their grants.
SELECT 'grant', NULL, a.spawner_id, a.id, a.parent_id, c, NULL, a.created_at, 'spawn'
FROM agents a, unnest(all_capabilities()) c WHERE a.spawner_id IS NOT NULL AND a.parent_id IS NOT NULL AND a.seal_id IS DISTINCT FROM a.id;
COMMENT ON VIEW agents.audit_log IS
    'Each grant, redemption, revocation, token, termination, decision on an approval, connection, push, conflict and read of a transcript.';

CREATE VIEW agents.callbacks WITH (security_invoker) AS
SELECT c.agent_id, (SELECT t.message_id FROM tasks t WHERE t.id = c.task_id),
       (SELECT a.on_complete ->> 'function' FROM agents a WHERE a.id = c.agent_id) AS function,
       c.attempts, c.last_error, c.next_attempt_at
FROM callbacks c;
COMMENT ON VIEW agents.callbacks IS 'The on_complete calls that have not succeeded yet.';
