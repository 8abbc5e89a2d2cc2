-- Stopping a tree, and starting it again. A request is one row, however large the tree.

CREATE FUNCTION request_stop(_agent agents, _kind stop_kind) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO stop_requests (owner, user_id, agent_id, kind, is_handled)
    VALUES (_agent.owner, _agent.user_id, _agent.id, _kind, _kind = 'resume');
    PERFORM pg_notify('agents_stop', '');
END $$;

CREATE FUNCTION cancel_agent(_caller caller, _agent_id uuid) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM request_stop(agent_for(_caller, _agent_id, 'administer_grants', true), 'cancel');
    PERFORM withdraw_asks_under(_agent_id);
END $$;

CREATE FUNCTION agents.cancel_agent(agent_id uuid) RETURNS void
LANGUAGE entry;
COMMENT ON FUNCTION agents.cancel_agent IS
    'Stops an agent and its descendants. A message or resume_agent wakes it again.';

CREATE FUNCTION terminate_agent(_caller caller, _agent_id uuid) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _agent agents := agent_for(_caller, _agent_id, 'administer_grants', true);
    _tree uuid[] := subtree(_agent_id);
BEGIN
    PERFORM end_token(_caller, t) FROM tokens t
    WHERE (t.target_agent_id = ANY (_tree) OR t.creator_agent_id = ANY (_tree))
      AND (find_target(t.target_agent_id)).id IS NOT NULL;
    PERFORM request_stop(_agent, 'terminate'), audit(_caller, 'terminate', find_target(_agent_id)), withdraw_asks_under(_agent_id);
END $$;

CREATE FUNCTION agents.terminate_agent(agent_id uuid) RETURNS void
LANGUAGE entry;
COMMENT ON FUNCTION agents.terminate_agent IS
    'Ends an agent, its descendants, and their tokens and resources for good. The record stays.';

-- Reopens the tasks of these agents that did not complete, and returns how many.
CREATE FUNCTION reopen_tasks(_agent_ids uuid[]) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    _reopened uuid[];
BEGIN
    WITH reopened AS (
        INSERT INTO tasks (owner, user_id, agent_id, path, message_id, is_foreign, sender_agent_id, origin_id,
                           chat_id, is_wake, is_batch, reopens, is_shown)
        SELECT t.owner, t.user_id, t.agent_id, t.path, t.message_id, t.is_foreign, t.sender_agent_id, t.origin_id,
               t.chat_id, t.is_wake, t.is_batch, t.id,
               -- The loop goes on where it stopped, unless it gave up or has done other work since.
               t.is_shown AND t.error_code IS DISTINCT FROM 'reported_failure' AND t.set_aside_at IS NULL
                   AND NOT EXISTS (SELECT FROM tasks later WHERE later.agent_id = t.agent_id AND later.id > t.id
                                   AND later.is_shown AND later.created_at > t.closed_at)
        -- Fenced, so that the functions below are not called for each task that completed.
        FROM (SELECT * FROM task_states t WHERE t.agent_id = ANY (_agent_ids) AND t.state <> 'completed' OFFSET 0) t
        WHERE NOT is_superseded(t.agent_id) AND NOT has_lost_trial(t.agent_id)
          AND NOT is_counted_by_search(t.path)
          -- A daemon's later batch has taken the place of an earlier one.
          AND NOT (t.chat_id IS NOT DISTINCT FROM t.agent_id AND NOT t.is_wake
                   AND EXISTS (SELECT FROM tasks later WHERE later.agent_id = t.agent_id AND later.id > t.id))
          AND NOT EXISTS (SELECT FROM stop_requests s WHERE s.agent_id = ANY (t.path) AND s.kind = 'terminate')
        ORDER BY t.id
        ON CONFLICT (reopens) WHERE reopens IS NOT NULL DO NOTHING
        RETURNING agent_id)
    SELECT coalesce(array_agg(r.agent_id), '{}') INTO _reopened FROM reopened r;
    PERFORM enqueue(a) FROM agents a WHERE a.id = ANY (_reopened) ORDER BY a.tick;
    PERFORM pg_notify('agents_changes', '');
    RETURN cardinality(_reopened);
END $$;

CREATE FUNCTION resume_agent(_caller caller, _agent_id uuid) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    _top agents := agent_for(_caller, _agent_id, 'administer_grants', true);
BEGIN
    PERFORM hold_for_work(_top);
    PERFORM request_stop(_top, 'resume');
    RETURN reopen_tasks(subtree(_agent_id));
END $$;

CREATE FUNCTION agents.resume_agent(agent_id uuid) RETURNS bigint
LANGUAGE entry;
COMMENT ON FUNCTION agents.resume_agent IS
    'Reopens every failed, timed-out or cancelled task in and under an agent, and returns how many.';
