-- Granting and revoking capabilities, directly and by token.

CREATE FUNCTION audit(_caller caller, _action text, _target target, _grantee_id uuid = NULL,
                      _capability text = NULL, _token_id bigint = NULL, _detail text = NULL) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO audit_log (owner, user_id, action, actor_role, actor_agent_id, target_agent_id, grantee_agent_id,
                           capability, token_id, detail)
    VALUES (_target.owner, _target.user_id, _action, CASE WHEN _caller.agent_id IS NULL THEN _caller.role END,
            _caller.agent_id, _target.id, _grantee_id, _capability, _token_id, _detail);
END $$;

CREATE FUNCTION check_capability(_target target, _capability text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF _capability IS NULL OR _capability <> ALL (capabilities_on(_target)) THEN
        PERFORM unknown_name('capability', _capability, capabilities_on(_target));
    END IF;
END $$;

CREATE FUNCTION target_to_administer(_caller caller, _id uuid) RETURNS target
LANGUAGE sql STABLE
RETURN target_for(_caller, _id, CASE WHEN _id = (_caller).agent_id THEN 'read_transcript' ELSE 'administer_grants' END);

-- Sharing a capability needs it and administer_grants. An agent may always share reading and messaging itself.
CREATE FUNCTION target_to_share(_caller caller, _target_id uuid, _capability text) RETURNS target
LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM check_capability(t, _capability), check_sharing(_caller, t) FROM target_to_administer(_caller, _target_id) t;
    RETURN target_for(_caller, _target_id, _capability);
END $$;

CREATE FUNCTION add_grant(_caller caller, _action text, _target target, _grantor_id uuid, _grantee_id uuid,
                          _capability text, _token_id bigint = NULL) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO grants (owner, user_id, grantor_agent_id, grantee_agent_id, target_agent_id, capability, token_id)
    SELECT _target.owner, _target.user_id, _grantor_id, _grantee_id, _target.id, _capability, _token_id
    WHERE NOT EXISTS (SELECT FROM grants g
                      WHERE (g.grantee_agent_id, g.target_agent_id, g.capability) = (_grantee_id, _target.id, _capability)
                        AND (g.grantor_agent_id, g.token_id) IS NOT DISTINCT FROM (_grantor_id, _token_id));
    IF FOUND THEN
        PERFORM audit(_caller, _action, _target, _grantee_id, _capability, _token_id);
    END IF;
END $$;

CREATE FUNCTION grant_access(_caller caller, _target_id uuid, _grantee_id uuid, _capability text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _target target := target_to_share(_caller, _target_id, _capability);
BEGIN
    IF NOT EXISTS (
        SELECT FROM agents a
        WHERE a.id = _grantee_id AND a.owner = _target.owner
          AND (owns(_caller, a.owner, a.user_id)
               -- An agent may not grant across end users or a seal.
               OR _caller.agent_id IS NOT NULL
                  AND (a.user_id, a.seal_id) IS NOT DISTINCT FROM (_target.user_id, _target.seal_id)))
    THEN
        PERFORM no_such_agent();
    ELSIF _target.kind = 'credential' AND (find_target(_grantee_id)).seal_id IS NOT NULL THEN
        PERFORM not_allowed('a sealed agent may hold no credential', 'Its requests could carry data out of the seal.');
    END IF;
    PERFORM add_grant(_caller, 'grant', _target, _caller.agent_id, _grantee_id, _capability);
END $$;

CREATE FUNCTION agents.grant_access(target uuid, grantee uuid, capability text) RETURNS void
LANGUAGE entry;
COMMENT ON FUNCTION agents.grant_access IS
    'Gives an agent a capability on an agent or a resource of the same owner.';

-- Deletes the grants and token rights that depended on a revoked one, so that no later grant revives them.
CREATE FUNCTION cascade_revocation(_caller caller, _target target) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _grant grants;
BEGIN
    FOR _grant IN
        DELETE FROM grants g
        WHERE g.target_agent_id = _target.id
          AND (g.token_id IS NOT NULL AND NOT EXISTS (SELECT FROM tokens t WHERE t.id = g.token_id)
               OR g.grantor_agent_id IS NOT NULL AND NOT holds(g.grantor_agent_id, _target.id, g.capability))
        RETURNING *
    LOOP
        PERFORM audit(_caller, 'revoke', _target, _grant.grantee_agent_id, _grant.capability, _grant.token_id);
    END LOOP;
    UPDATE tokens t
    SET capabilities = ARRAY(SELECT c FROM unnest(t.capabilities) c WHERE holds(t.creator_agent_id, _target.id, c))
    WHERE t.target_agent_id = _target.id AND t.creator_agent_id IS NOT NULL
      AND EXISTS (SELECT FROM unnest(t.capabilities) c WHERE NOT holds(t.creator_agent_id, _target.id, c));
END $$;

CREATE FUNCTION revoke_access(_caller caller, _target_id uuid, _grantee_id uuid, _capability text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    -- On itself, an agent revokes only its own grants, so that it cannot hide from its parent.
    _on_itself boolean := coalesce(_target_id = _caller.agent_id, false);
    _target target := target_to_administer(_caller, _target_id);
    _revoked boolean;
BEGIN
    PERFORM check_capability(_target, _capability), require_argument('grantee', _grantee_id IS NOT NULL);
    DELETE FROM grants g
    WHERE (g.grantee_agent_id, g.target_agent_id, g.capability) = (_grantee_id, _target_id, _capability)
      AND (NOT _on_itself OR g.grantor_agent_id = _target_id);
    _revoked := FOUND;
    UPDATE agents a SET parent_capabilities = array_remove(a.parent_capabilities, _capability)
    WHERE a.id = _target_id AND a.parent_id = _grantee_id AND _capability = ANY (a.parent_capabilities)
      AND NOT _on_itself;
    IF _revoked OR FOUND THEN
        PERFORM audit(_caller, 'revoke', _target, _grantee_id, _capability);
        PERFORM cascade_revocation(_caller, _target);
    END IF;
END $$;

CREATE FUNCTION agents.revoke_access(target uuid, grantee uuid, capability text) RETURNS void
LANGUAGE entry;
COMMENT ON FUNCTION agents.revoke_access IS 'Takes a capability away, and with it all that the grantee passed on.';

CREATE FUNCTION token_hash(_token uuid) RETURNS bytea
LANGUAGE sql IMMUTABLE RETURN sha256(uuid_send(_token));

CREATE FUNCTION live_token(_secret uuid) RETURNS tokens
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT t FROM tokens t WHERE t.hash = token_hash(_secret) AND t.expires_at > clock_timestamp());
END $$;

CREATE FUNCTION create_token(_caller caller, _target_id uuid, _capabilities text[], _expires_in interval)
RETURNS uuid
LANGUAGE plpgsql AS $$
DECLARE
    _token uuid := gen_random_uuid();
    _target target;
    _capability text;
    _id bigint;
BEGIN
    IF _capabilities IS NULL THEN
        _capabilities := ARRAY(SELECT c FROM unnest(array_remove(capabilities_on(find_target(_target_id)), 'administer_grants')) c
                               WHERE _caller.agent_id IS NULL OR holds(_caller.agent_id, _target_id, c));
        IF _capabilities = '{}' THEN
            PERFORM no_such_agent();
        END IF;
    ELSIF _capabilities = '{}' THEN
        PERFORM bad_input('capabilities is empty', 'Name at least one, or pass NULL for the default.');
    END IF;
    IF _expires_in <= interval '0' OR _expires_in > interval '1000 years' THEN
        PERFORM bad_input(format('expires_in is %s', _expires_in), 'Give a positive interval, or NULL for no expiry.');
    END IF;
    FOREACH _capability IN ARRAY _capabilities LOOP
        _target := target_to_share(_caller, _target_id, _capability);
    END LOOP;
    PERFORM require_not_terminated(a) FROM agents a WHERE a.id = _target_id;

    INSERT INTO tokens (hash, owner, user_id, creator_agent_id, target_agent_id, capabilities, expires_at)
    VALUES (token_hash(_token), _target.owner, _target.user_id, _caller.agent_id, _target_id,
            ARRAY(SELECT DISTINCT unnest(_capabilities)), coalesce(clock_timestamp() + _expires_in, 'infinity'))
    RETURNING id INTO _id;
    PERFORM audit(_caller, 'create_token', _target, NULL, array_to_string(_capabilities, ','), _id);
    RETURN _token;
END $$;

CREATE FUNCTION agents.create_token(target uuid, capabilities text[] = NULL, expires_in interval = NULL)
RETURNS uuid
LANGUAGE entry;
COMMENT ON FUNCTION agents.create_token IS
    'Makes a grant that any agent who bears it can claim. Only its hash is stored.';

CREATE FUNCTION redeem_token(_caller caller, _secret uuid) RETURNS uuid
LANGUAGE plpgsql AS $$
DECLARE
    _token tokens := live_token(_secret);
    _target target;
BEGIN
    PERFORM require_agent(_caller, 'redeem a token');
    SELECT * INTO _target FROM find_target(_token.target_agent_id) a
    WHERE a.seal_id IS NOT DISTINCT FROM (SELECT bearer.seal_id FROM agents bearer WHERE bearer.id = _caller.agent_id)
      AND NOT EXISTS (SELECT FROM stop_requests s WHERE s.agent_id = ANY (a.path) AND s.kind = 'terminate');
    PERFORM add_grant(_caller, 'redeem', _target, _token.creator_agent_id, _caller.agent_id, c, _token.id)
    FROM unnest(_token.capabilities) c
    WHERE _target.id IS NOT NULL AND (_token.creator_agent_id IS NULL OR holds(_token.creator_agent_id, _target.id, c));
    IF NOT FOUND THEN
        PERFORM no_such_agent();
    END IF;
    RETURN _target.id;
END $$;

CREATE FUNCTION agents.redeem_token(token uuid) RETURNS uuid
LANGUAGE entry;
COMMENT ON FUNCTION agents.redeem_token IS 'Gives the calling agent a token''s grants, and returns their target.';

CREATE FUNCTION end_token(_caller caller, _token tokens) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _target target := find_target(_token.target_agent_id);
BEGIN
    DELETE FROM tokens t WHERE t.id = _token.id;
    PERFORM audit(_caller, 'revoke_token', _target, NULL, NULL, _token.id);
    PERFORM cascade_revocation(_caller, _target);
END $$;

CREATE FUNCTION revoke_token(_caller caller, _secret uuid) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _token tokens;
BEGIN
    SELECT * INTO _token FROM tokens t WHERE t.hash = token_hash(_secret);
    -- A resource whose creator was terminated is gone, although its tokens stay until a worker deletes it.
    IF (_token.creator_agent_id = _caller.agent_id) IS NOT TRUE OR (find_target(_token.target_agent_id)).id IS NULL THEN
        PERFORM target_for(_caller, _token.target_agent_id, 'administer_grants', true);
    END IF;
    PERFORM end_token(_caller, _token);
END $$;

CREATE FUNCTION agents.revoke_token(token uuid) RETURNS void
LANGUAGE entry;
COMMENT ON FUNCTION agents.revoke_token IS 'Ends a token, and every grant that was redeemed from it.';
