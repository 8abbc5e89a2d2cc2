-- The invoker's halves of the entries that name code. An entry passes one argument through prepare_ENTRY, which has
-- the caller's own rights. What that returns is trusted no more than the argument was.

-- An agent may name no code, which the entry itself will tell it.
CREATE FUNCTION with_runner(_value anyelement) RETURNS anyelement
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF has_schema_privilege('agents_runners', 'CREATE') THEN
        PERFORM agents.create_runner();
    END IF;
    RETURN _value;
END $$;

CREATE FUNCTION prepare_spawn_agent(options jsonb) RETURNS jsonb
LANGUAGE sql RETURN CASE WHEN options ?| '{on_complete,completion_check}' THEN with_runner(options) ELSE options END;

CREATE FUNCTION prepare_spawn_agents(options jsonb) RETURNS jsonb
LANGUAGE sql RETURN prepare_spawn_agent(options);

CREATE FUNCTION prepare_create_schedule(options jsonb) RETURNS jsonb
LANGUAGE sql RETURN prepare_spawn_agent(options);

-- An approved call of a function tool runs as the definition's owner.
CREATE FUNCTION prepare_define_agent(spec jsonb) RETURNS jsonb
LANGUAGE sql RETURN CASE WHEN spec ?| '{on_complete,completion_check,require_approval}' THEN with_runner(spec) ELSE spec END;

-- Whether a caller's tool of this name is a function. It may have the tool from a role that it inherits.
CREATE FUNCTION is_function_tool(_role invoker, _tool text) RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
BEGIN
    RETURN (user_tool(key_of(_role::text COLLATE "default"), _tool)).spec ? 'function';
END $$;

CREATE FUNCTION prepare_spawn_tool(tool text) RETURNS text
LANGUAGE sql RETURN CASE WHEN is_function_tool(current_user COLLATE "default", tool) THEN with_runner(tool) ELSE tool END;

CREATE FUNCTION prepare_create_daemon(pending regclass) RETURNS regclass
LANGUAGE sql RETURN with_runner(pending);

-- The function that a name or a signature means on a search path, or NULL.
CREATE FUNCTION look_up_function(_name text, _search_path text) RETURNS oid
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    _has_types boolean := _name LIKE '%)';
BEGIN
    PERFORM set_config('search_path', _search_path, true);
    IF _has_types THEN
        RETURN pg_catalog.to_regprocedure(_name);
    END IF;
    RETURN pg_catalog.to_regproc(_name);
EXCEPTION WHEN syntax_error OR invalid_name OR undefined_object OR invalid_text_representation
               OR feature_not_supported OR invalid_schema_name THEN
    RETURN NULL;
END $$;

-- Only the caller has the right to look into its schemas.
CREATE FUNCTION prepare_define_tool(spec jsonb) RETURNS jsonb
LANGUAGE sql
RETURN CASE WHEN jsonb_typeof(spec -> 'function') = 'string'
            THEN with_runner(spec) || jsonb_build_object('function_oid', look_up_function(spec ->> 'function', current_setting('search_path')))
            ELSE spec END;
