-- The hosts that an agent may reach, and the record of its connections.

CREATE FUNCTION check_host(_host text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF _host !~ '^(\*\.)?[A-Za-z0-9]([A-Za-z0-9.-]{0,251}[A-Za-z0-9])?(:[0-9]{1,5})?$'
       OR substring(_host FROM ':([0-9]{1,5})$')::int NOT BETWEEN 1 AND 65535 THEN
        PERFORM bad_input(format('"%s" is not a host', left(_host, 100)), 'Write it as example.com or example.com:8080.');
    END IF;
END $$;

-- Whether a list of hosts covers a URL, which has no user or password. A host without a port means 80 and 443.
CREATE FUNCTION lists_host(_hosts text[], _url text) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    _parts text[] := regexp_match(lower(_url), '^(https?)://(\[[^]]*\]|[^:/?]+)(?::([0-9]+))?');
    _port text := coalesce(_parts[3], CASE _parts[1] WHEN 'http' THEN '80' ELSE '443' END);
BEGIN
    RETURN EXISTS (
        SELECT FROM unnest(_hosts) listed,
                    unnest(ARRAY[_parts[2] || ':' || _port, CASE WHEN _port IN ('80', '443') THEN _parts[2] END]) wanted
        WHERE wanted = lower(listed) OR listed LIKE '*.%' AND right(wanted, length(listed) - 1) = lower(substr(listed, 2)));
END $$;

CREATE FUNCTION audit_sandbox(_run_id uuid, _action text, _detail text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO audit_log (owner, user_id, action, actor_agent_id, target_agent_id, detail)
    SELECT o.owner, o.user_id, _action, o.id, o.id, _detail FROM occupant_of(_run_id) o;
END $$;

CREATE FUNCTION agents_worker.audit_connection(_run_id uuid, _action text, _address text) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    PERFORM audit_sandbox(_run_id, _action, left(_address, 300));
    RETURN true;
END $$;
