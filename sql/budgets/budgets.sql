-- Budgets and owners' limits: setting them, and working out what is left of them.

CREATE FUNCTION limits_of(_owner text) RETURNS owner_limits
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _limits owner_limits;
BEGIN
    SELECT * INTO _limits FROM owner_limits l WHERE l.owner IN (_owner, '') ORDER BY l.owner DESC LIMIT 1;
    RETURN _limits;
END $$;

CREATE FUNCTION set_owner_limits(_caller caller, _owner name, _limits jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _usd CONSTANT jsonb := '{"type": ["number", "null"], "minimum": 0, "maximum": 1e9}';
    _count CONSTANT jsonb := '{"type": ["integer", "null"], "minimum": 0, "maximum": 100000000}';
    _key text;
    _new owner_limits;
BEGIN
    PERFORM require_admin(_caller, 'set an owner''s limits');
    IF role_oid(nullif(_owner, '')) IS NULL THEN
        PERFORM unknown_name('role', _owner, ARRAY(SELECT r.rolname::text FROM pg_roles r), 'An owner is a role.');
    END IF;
    PERFORM check_settings('limits', jsonb_build_object(
        'daily_budget_usd', _usd, 'user_daily_budget_usd', _usd, 'max_running', _count, 'max_depth', _count,
        'max_descendants', _count, 'require_user_id', '{"type": "boolean"}'::jsonb), _limits);
    _key := coalesce(registered_key(role_oid(_owner)), register_owner(role_oid(_owner)));
    _new := jsonb_populate_record(limits_of(_key), with_trimmed_numbers(_limits));
    _new.owner := _key;
    INSERT INTO owner_limits SELECT _new.*
    ON CONFLICT (owner) DO UPDATE
    SET daily_budget_usd = _new.daily_budget_usd, user_daily_budget_usd = _new.user_daily_budget_usd,
        max_running = _new.max_running, max_depth = _new.max_depth, max_descendants = _new.max_descendants,
        require_user_id = _new.require_user_id;
    PERFORM pg_notify('agents_work', '');
END $$;

CREATE FUNCTION agents.set_owner_limits(owner name, limits jsonb) RETURNS void
LANGUAGE entry;
COMMENT ON FUNCTION agents.set_owner_limits IS
    'Changes the given limits of an owner and keeps the rest (admins). null lifts a limit.';

CREATE FUNCTION set_budget(_caller caller, _agent_id uuid, _budget_usd numeric) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _agent agents := readable_agent(_caller, _agent_id);
    _ceiling numeric;
BEGIN
    PERFORM check_usd('budget_usd', _budget_usd);
    IF _caller.agent_id IS NOT NULL THEN
        IF _caller.agent_id = _agent_id OR _caller.agent_id <> ALL (_agent.path) THEN
            PERFORM not_allowed('only an owner or an ancestor sets an agent''s budget', 'Ask one of them for more.');
        END IF;
        SELECT (d.spec -> 'budget_usd')::numeric INTO _ceiling FROM definitions d WHERE d.ref = _agent.definition_ref;
    END IF;
    UPDATE agents a SET budget_usd = least(_budget_usd, _ceiling) WHERE a.id = _agent_id;
END $$;

CREATE FUNCTION agents.set_budget(agent_id uuid, budget_usd numeric) RETURNS void
LANGUAGE entry;
COMMENT ON FUNCTION agents.set_budget IS
    'Sets what an agent and its descendants may spend in all. Follow it with resume_agent if they ran out.';

CREATE FUNCTION utc_today() RETURNS date
LANGUAGE sql STABLE RETURN (now() AT TIME ZONE 'UTC')::date;

CREATE FUNCTION spent_in(_account accounts, _period text) RETURNS numeric
LANGUAGE sql STABLE
RETURN CASE WHEN _period IS NULL THEN (_account).total_usd
            WHEN _period = 'day' AND (_account).day >= utc_today() THEN (_account).day_usd
            WHEN _period = 'month' AND (_account).day >= date_trunc('month', utc_today()::timestamp)
                THEN (_account).month_usd
            ELSE 0 END;

-- No owner's key holds a zero byte, so no two owners or end users share an account.
CREATE FUNCTION end_user_account(_owner text, _user_id text) RETURNS uuid
LANGUAGE sql STABLE
RETURN hashed_id(convert_to(_owner, 'UTF8') || decode('00', 'hex') || convert_to(_user_id, 'UTF8'));

CREATE FUNCTION owner_account(_owner text) RETURNS uuid
LANGUAGE sql STABLE RETURN hashed_id(convert_to(_owner, 'UTF8'));

-- Every account that an agent's call is charged to, the owner's first.
CREATE FUNCTION account_ids(_owner text, _user_id text, _path uuid[]) RETURNS uuid[]
LANGUAGE sql STABLE
RETURN array_remove(ARRAY[owner_account(_owner), end_user_account(_owner, _user_id)], NULL) || _path;

-- Finds an account's row, newest version first (sql/README.md). Valid while its owner's account is locked.
CREATE FUNCTION account_ctid(_id uuid) RETURNS SETOF tid
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT c.ctid FROM accounts c WHERE c.id BETWEEN _id AND _id ORDER BY c.id DESC LIMIT 1;
END;

-- The accounts that have a limit, with what is left of it before reservations. place is the ctid, as account_ctid gives it.
CREATE VIEW budgets WITH (security_invoker) AS
SELECT c.id, c.reserved_usd, c.refused_usd, b.limit_usd, b.limit_usd - spent_in(c, b.period) AS left_usd,
       b.kind, c.owner, c.user_id, c.ctid AS place, c.batched_usd
FROM accounts c
CROSS JOIN LATERAL (
    (SELECT a.budget_usd AS limit_usd, a.budget_period AS period, 'agent' AS kind FROM agents a WHERE a.id = c.id)
    UNION ALL
    (SELECT CASE WHEN c.user_id IS NULL THEN l.daily_budget_usd ELSE l.user_daily_budget_usd END, 'day',
            CASE WHEN c.user_id IS NULL THEN 'owner' ELSE 'end_user' END
     FROM owner_limits l WHERE l.owner IN (c.owner, '') ORDER BY l.owner DESC LIMIT 1)
    LIMIT 1) b
WHERE b.limit_usd IS NOT NULL;

-- _refused_usd is the least that a refused call would have reserved.
CREATE FUNCTION describe_spent_budget(_account_id uuid, _refused_usd numeric = NULL) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT format('%s, %s USD, %s. Raise it with %s, then call resume_agent.',
            CASE b.kind WHEN 'agent' THEN format('the budget of agent %s', b.id)
                        WHEN 'owner' THEN format('the daily budget of owner "%s"', owner_name(b.owner))
                        ELSE format('the daily budget of end user "%s"', b.user_id) END,
            trim_scale(b.limit_usd),
            CASE WHEN _refused_usd > b.limit_usd AND b.limit_usd > 0
                 THEN format('is less than the %s USD that one call may cost', trim_scale(ceil(_refused_usd * 1e6) * 1e-6))
                 ELSE 'ran out' END,
            CASE b.kind WHEN 'agent' THEN 'set_budget' ELSE 'set_owner_limits' END)
        FROM budgets b WHERE b.id = _account_id);
END $$;
