-- An agent's rights on another agent or a resource. A chain of grants is checked at each use.

CREATE FUNCTION all_capabilities() RETURNS text[]
LANGUAGE sql IMMUTABLE RETURN ARRAY['read_transcript', 'send_messages', 'administer_grants'];

CREATE VIEW all_grants WITH (security_invoker) AS
SELECT g.grantor_agent_id, g.grantee_agent_id, g.target_agent_id, g.capability, g.granted_at
FROM grants g
WHERE g.token_id IS NULL
   OR (SELECT t.expires_at > clock_timestamp() FROM tokens t WHERE t.id = g.token_id)
UNION ALL
SELECT NULL, a.parent_id, a.id, c, a.created_at
FROM agents a, unnest(a.parent_capabilities) c;

-- True if a chain of grants leads back to the owner, the spawn, or the target itself. A cycle does not count.
CREATE FUNCTION holds(_agent_id uuid, _target uuid, _capability text) RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
BEGIN
    RETURN _agent_id IS NOT NULL AND EXISTS (
        WITH RECURSIVE chain(holder) AS (
            SELECT _agent_id
            UNION
            SELECT g.grantor_agent_id
            FROM chain c JOIN all_grants g ON g.grantee_agent_id = c.holder
            WHERE g.target_agent_id = _target AND g.capability = _capability)
        SELECT FROM chain c
        WHERE c.holder IS NULL OR c.holder = _target AND _capability <> 'administer_grants');
END $$;

CREATE VIEW live_grants WITH (security_invoker) AS
SELECT g.* FROM all_grants g
WHERE g.grantor_agent_id IS NULL OR holds(g.grantor_agent_id, g.target_agent_id, g.capability);

CREATE FUNCTION targets_of(_agent_id uuid, _capability text) RETURNS uuid[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT g.target_agent_id FROM live_grants g
                 WHERE g.grantee_agent_id = _agent_id AND g.capability = _capability);
END $$;

-- Returns the agent if the caller owns it or holds the capability on it. Admins may read and stop any
-- agent, but give work and rights only to their own, since another's may have database roles.
CREATE FUNCTION agent_for(_caller caller, _agent_id uuid, _capability text, _or_admin boolean = false)
RETURNS agents
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _agent agents;
BEGIN
    SELECT * INTO _agent FROM agents a WHERE a.id = _agent_id;
    IF NOT FOUND OR NOT may(_caller, _agent_id, _agent.owner, _agent.user_id, _capability, _or_admin) THEN
        PERFORM no_such_agent();
    END IF;
    RETURN _agent;
END $$;

-- A resource ends with its creator, from the moment that the termination commits.
CREATE VIEW live_resources WITH (security_invoker) AS
SELECT r.* FROM resources r
WHERE NOT EXISTS (SELECT FROM stop_requests s WHERE s.agent_id = ANY (r.path) AND s.kind = 'terminate');

-- What a grant can be on. Its kind is agent, or that of a resource.
CREATE TYPE target AS (
    id uuid,
    kind text,
    owner text,
    user_id text,
    seal_id uuid,
    path uuid[],
    is_writable boolean
);

CREATE FUNCTION find_target(_id uuid) RETURNS target
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(
        (SELECT (a.id, 'agent', a.owner, a.user_id, a.seal_id, a.path, false)::target FROM agents a WHERE a.id = _id),
        (SELECT (r.id, r.kind, r.owner, r.user_id, r.seal_id, r.path, r.spec @> '{"mode": "rw"}')::target
         FROM live_resources r WHERE r.id = _id));
END $$;

CREATE FUNCTION capabilities_on(_target target) RETURNS text[]
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN (_target).kind = 'agent' THEN all_capabilities()
            WHEN (_target).is_writable THEN ARRAY['use', 'write', 'administer_grants']
            ELSE ARRAY['use', 'administer_grants'] END;

-- Whether the caller owns an agent or a resource, or holds the capability on it. With _or_admin, an admin passes too.
CREATE FUNCTION may(_caller caller, _id uuid, _owner text, _user_id text, _capability text, _or_admin boolean)
RETURNS boolean
LANGUAGE sql STABLE
RETURN owns(_caller, _owner, _user_id) OR _or_admin AND (_caller).is_admin AND (_caller).user_id IS NULL AND acts_for(_caller, _user_id)
    OR holds((_caller).agent_id, _id, _capability);

CREATE FUNCTION target_for(_caller caller, _id uuid, _capability text, _or_admin boolean = false) RETURNS target
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _target target := find_target(_id);
BEGIN
    IF _target.id IS NULL OR NOT may(_caller, _id, _target.owner, _target.user_id, _capability, _or_admin) THEN
        PERFORM no_such_agent();
    END IF;
    RETURN _target;
END $$;

CREATE FUNCTION readable_agent(_caller caller, _agent_id uuid) RETURNS agents
LANGUAGE sql STABLE RETURN agent_for(_caller, _agent_id, 'read_transcript', true);

CREATE FUNCTION require_not_terminated(_agent agents) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF EXISTS (SELECT FROM stop_requests s WHERE s.agent_id = ANY (_agent.path) AND s.kind = 'terminate') THEN
        PERFORM wrong_state(format('agent %s is terminated', _agent.id),
            'Termination is permanent. Spawn a new agent.');
    END IF;
END $$;

-- Locks an agent's tree against a purge, before the agent is given work or children.
CREATE FUNCTION hold_for_work(_agent agents) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM require_not_terminated(_agent) FROM agents root WHERE root.id = _agent.root_id FOR KEY SHARE;
    IF NOT FOUND THEN
        PERFORM no_such_agent();
    END IF;
END $$;

-- An agent and all under it.
CREATE FUNCTION subtree(_agent_id uuid) RETURNS uuid[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        WITH RECURSIVE tree(id) AS (
            SELECT _agent_id
            UNION ALL
            -- A fence (sql/README.md): a join would read a large batch's children for every parent.
            SELECT a.id FROM tree t, LATERAL (SELECT a.id FROM agents a WHERE a.parent_id = t.id OFFSET 0) a)
        SELECT t.id FROM tree t);
END $$;
