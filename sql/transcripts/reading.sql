-- read_transcript, and the record of who called it.

-- An agent's read names the grant that allowed it: that of the token it gave, else a parent's, else its oldest.
CREATE FUNCTION audit_agents_read(_caller caller, _target target, _given_token_id bigint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM audit(_caller, 'read_transcript', _target, _caller.agent_id, 'read_transcript', ground.token_id, ground.detail)
    FROM (SELECT * FROM (
              SELECT g.token_id, g.granted_at,
                     concat(CASE WHEN g.token_id IS NULL THEN 'grant' ELSE 'token' END, ' from ', coalesce(g.grantor_agent_id::text, 'owner'))
              FROM grants g
              WHERE (g.grantee_agent_id, g.target_agent_id, g.capability) = (_caller.agent_id, _target.id, 'read_transcript')
                -- Not clock_timestamp(): a token that expires during this call must not leave it with no record.
                AND (g.token_id IS NULL OR (SELECT t.expires_at > statement_timestamp() FROM tokens t WHERE t.id = g.token_id))
                AND (g.grantor_agent_id IS NULL OR holds(g.grantor_agent_id, _target.id, 'read_transcript'))
              UNION ALL
              SELECT NULL, '-infinity', 'parent' FROM agents a
              WHERE (a.id, a.parent_id) = (_target.id, _caller.agent_id) AND 'read_transcript' = ANY (a.parent_capabilities)
          ) held(token_id, granted_at, detail)
          ORDER BY (held.token_id = _given_token_id) IS NOT TRUE, held.granted_at LIMIT 1) ground;
END $$;

-- The dashboard and applications poll, so a role's reads of one transcript are recorded once in ten minutes.
CREATE FUNCTION audit_roles_read(_caller caller, _target target) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    -- Not as actor_agent_id, which would show that agent the row, and with it the id of an agent that may be sealed.
    _detail text := concat(CASE WHEN _target.owner = ANY (_caller.owners) THEN 'owner' ELSE 'admin' END, ' for ' || _caller.via_agent_id);
BEGIN
    PERFORM audit(_caller, 'read_transcript', _target, _detail => _detail)
    WHERE NOT EXISTS (SELECT FROM audit_log l
                      WHERE (l.target_agent_id, l.action, l.actor_role, l.detail) = (_target.id, 'read_transcript', _caller.role, _detail)
                        AND l.created_at > clock_timestamp() - interval '10 minutes');
END $$;

CREATE FUNCTION read_transcript(_caller caller, _agent_id uuid, _since int, _max_rows int = NULL, _given_token_id bigint = NULL)
RETURNS TABLE (index int, role text, content text, tool_calls jsonb, tool_call_id text)
LANGUAGE plpgsql AS $$
DECLARE
    _first CONSTANT int := greatest(_since, 0);
    _end CONSTANT bigint := _first::bigint + coalesce(_max_rows, 2147483647);
BEGIN
    PERFORM readable_agent(_caller, _agent_id);
    IF _max_rows < 1 THEN
        PERFORM bad_input(format('max_rows is %s', _max_rows), 'Give the most rows for a page, or NULL for all.');
    END IF;
    -- A standby can record nothing.
    IF coalesce(_caller.agent_id, _caller.via_agent_id) IS DISTINCT FROM _agent_id AND NOT current_setting('transaction_read_only')::boolean THEN
        PERFORM CASE WHEN _caller.agent_id IS NULL THEN audit_roles_read(_caller, find_target(_agent_id))
                     ELSE audit_agents_read(_caller, find_target(_agent_id), _given_token_id) END;
    END IF;
    RETURN QUERY SELECT e.seq, r.* FROM transcript(_agent_id, _first) e, read_event(e) r WHERE e.seq < _end ORDER BY e.seq;
END $$;

CREATE FUNCTION agents.read_transcript(agent_id uuid, since_index int = 0)
RETURNS TABLE (index int, role text, content text, tool_calls jsonb, tool_call_id text)
LANGUAGE entry;
COMMENT ON FUNCTION agents.read_transcript(uuid, int) IS
    'An agent''s conversation with its model, from since_index on. audit_log records the call.';

-- A function of its own, since adding an argument to a released one would break users' objects that call it.
CREATE FUNCTION agents.read_transcript(agent_id uuid, since_index int, max_rows int)
RETURNS TABLE (index int, role text, content text, tool_calls jsonb, tool_call_id text)
LANGUAGE entry;
COMMENT ON FUNCTION agents.read_transcript(uuid, int, int) IS 'One page of read_transcript: at most max_rows entries from since_index on.';
