-- Owners' own tools: SQL functions and HTTP calls.

CREATE FUNCTION user_tool(_owner text, _name text) RETURNS tools
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _tool tools;
BEGIN
    -- A built-in definition has only built-in tools.
    IF _owner = '' OR NOT EXISTS (SELECT FROM tools t WHERE t.name = _name) THEN
        RETURN NULL;
    END IF;
    SELECT * INTO _tool FROM tools t WHERE t.name = _name AND t.owner = _owner;
    IF FOUND THEN
        RETURN _tool;
    END IF;
    RETURN (SELECT t FROM unnest(owners_of(_owner)) WITH ORDINALITY o(owner, place)
            JOIN tools t ON t.owner = o.owner AND t.name = _name ORDER BY o.place LIMIT 1);
END $$;

CREATE FUNCTION check_tool_name(_owner text, _name text) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF (_name = ANY (builtin_tools())) IS NOT TRUE AND (user_tool(_owner, _name)).name IS NULL THEN
        PERFORM unknown_name('tool', _name,
            builtin_tools() || ARRAY(SELECT t.name FROM tools t WHERE t.owner = ANY (owners_of(_owner))));
    END IF;
END $$;

-- The JSON Schema of the values that jsonb_to_record turns into this type.
CREATE FUNCTION schema_of_type(_oid oid) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _type pg_type := (SELECT t FROM pg_type t WHERE t.oid = _oid);
BEGIN
    RETURN CASE
        WHEN _type.typtype = 'd' THEN schema_of_type(_type.typbasetype)
        WHEN _type.typtype = 'e' THEN jsonb_build_object('type', 'string', 'enum',
            ARRAY(SELECT e.enumlabel FROM pg_enum e WHERE e.enumtypid = _oid ORDER BY e.enumsortorder))
        WHEN _type.typtype = 'c' THEN jsonb_build_object('type', 'object', 'additionalProperties', false, 'properties', (
            SELECT coalesce(jsonb_object_agg(a.attname, schema_of_type(a.atttypid)), '{}') FROM pg_attribute a
            WHERE a.attrelid = _type.typrelid AND a.attnum > 0 AND NOT a.attisdropped))
        WHEN _type.typcategory = 'A' THEN jsonb_build_object('type', 'array', 'items', schema_of_type(_type.typelem))
        WHEN _oid = 'boolean'::regtype THEN '{"type": "boolean"}'
        WHEN _oid = ANY ('{int2,int4,int8}'::regtype[]) THEN '{"type": "integer"}'
        WHEN _oid = ANY ('{numeric,float4,float8}'::regtype[]) THEN '{"type": "number"}'
        WHEN _oid = ANY ('{json,jsonb}'::regtype[]) THEN '{}'
        WHEN _type.typcategory = 'S' THEN '{"type": "string"}'
        ELSE jsonb_build_object('type', 'string', 'description', format_type(_oid, NULL)) END;
END $$;

-- _oid is what prepare_define_tool found for the name, with the caller's rights.
CREATE FUNCTION find_function(_caller caller, _name text, _oid oid) RETURNS pg_proc
LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_proc p WHERE p.oid = _oid) THEN
        PERFORM unknown_name('function', _name,
            ARRAY(SELECT p.proname::text FROM pg_proc p JOIN pg_namespace n ON n.oid = p.pronamespace
                  WHERE n.nspname = ANY (_caller.schemas)),
            'If several have that name, add the types: name(int, text).');
    ELSIF NOT has_function_privilege(role_oid(_caller.role), _oid, 'EXECUTE') THEN
        PERFORM not_allowed(format('role "%s" may not execute %s', _caller.role, _oid::regprocedure),
            'Grant that role EXECUTE on the function.');
    END IF;
    RETURN (SELECT p FROM pg_proc p WHERE p.oid = _oid);
END $$;

-- What a function's signature adds to its tool's spec. All is kept by name, so that a dump restores.
CREATE FUNCTION describe_function(_function pg_proc) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF _function.prokind <> 'f' OR _function.prorettype = 'trigger'::regtype
       OR EXISTS (SELECT FROM pg_type t WHERE t.oid = ANY (_function.proargtypes) AND t.typtype = 'p') THEN
        PERFORM bad_input(format('%s cannot be a tool', _function.oid::regprocedure),
            'A tool is a plain function whose arguments have fixed types. Wrap this one in such a function.');
    END IF;
    RETURN (
        WITH argument AS (
            SELECT coalesce(nullif(a.name, ''), 'arg' || row_number() OVER in_order) AS name, a.name <> '' AS is_named,
                   a.type, a.mode, row_number() OVER in_order AS place
            FROM unnest(coalesce(_function.proallargtypes, ARRAY(SELECT unnest(_function.proargtypes))),
                        _function.proargnames, _function.proargmodes) WITH ORDINALITY a(type, name, mode, n)
            WHERE coalesce(a.mode, 'i') IN ('i', 'b', 'v')
            WINDOW in_order AS (ORDER BY a.n))
        SELECT jsonb_build_object(
            'function', format('%s.%I', _function.pronamespace::regnamespace, _function.proname),
            'signature', _function.oid::regprocedure::text,
            'returns', CASE WHEN _function.proretset THEN 'rows' WHEN _function.prorettype = 'void'::regtype THEN 'nothing'
                            ELSE 'value' END,
            'is_by_name', coalesce(bool_and(a.is_named IS TRUE AND a.mode IS DISTINCT FROM 'v'), true),
            'arguments', coalesce(jsonb_agg(jsonb_build_object('name', a.name, 'type', format_type(a.type, -1),
                                                               'is_variadic', a.mode = 'v') ORDER BY a.place), '[]'),
            'parameters', jsonb_build_object('type', 'object',
                'properties', coalesce(jsonb_object_agg(a.name, schema_of_type(a.type)), '{}'),
                'required', coalesce(jsonb_agg(a.name ORDER BY a.place)
                                     FILTER (WHERE a.place <= _function.pronargs - _function.pronargdefaults), '[]')))
        FROM argument a);
END $$;

-- NULL if the function is gone. to_regprocedure would need the right to look into the owner's schemas.
CREATE FUNCTION function_of(_tool tools) RETURNS oid
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _name name := (parse_ident(_tool.spec ->> 'function'))[2];
BEGIN
    -- Quotes depend on quote_all_identifiers, so they only break a tie.
    RETURN (SELECT p.oid FROM pg_proc p, LATERAL (SELECT p.oid::regprocedure::text) found(signature)
            WHERE p.proname = _name AND replace(found.signature, '"', '') = replace(_tool.spec ->> 'signature', '"', '')
            ORDER BY found.signature = _tool.spec ->> 'signature' DESC LIMIT 1);
END $$;

-- Prepares a value for jsonb_to_record, which would drop a field that the type lacks, and refuse 3.0 as an integer.
CREATE FUNCTION value_for_type(_oid oid, _value jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _type pg_type := (SELECT t FROM pg_type t WHERE t.oid = _oid);
    _types oid[];
    _names text[];
BEGIN
    IF _type.typtype = 'd' THEN
        RETURN value_for_type(_type.typbasetype, _value);
    ELSIF _oid = ANY ('{int2,int4,int8}'::regtype[]) AND jsonb_typeof(_value) = 'number' THEN
        RETURN to_jsonb(trim_scale(_value::numeric));
    ELSIF _type.typcategory = 'A' AND jsonb_typeof(_value) = 'array' THEN
        RETURN to_jsonb(ARRAY(SELECT value_for_type(_type.typelem, e.value)
                              FROM jsonb_array_elements(_value) WITH ORDINALITY e ORDER BY e.ordinality));
    ELSIF _type.typtype = 'c' AND jsonb_typeof(_value) = 'object' THEN
        SELECT array_agg(a.atttypid), coalesce(array_agg(a.attname::text), '{}') INTO _types, _names
        FROM pg_attribute a WHERE a.attrelid = _type.typrelid AND a.attnum > 0 AND NOT a.attisdropped;
        PERFORM unknown_name('field', k, _names) FROM jsonb_object_keys(_value) k WHERE k <> ALL (_names);
        RETURN (SELECT coalesce(jsonb_object_agg(e.key, value_for_type(_types[array_position(_names, e.key)], e.value)), '{}')
                FROM jsonb_each(_value) e);
    END IF;
    RETURN _value;
END $$;

-- The default of a function's argument, as SQL. _place counts only those that a caller passes.
CREATE FUNCTION default_argument(_function pg_proc, _place bigint) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _default text := pg_get_function_arg_default(_function.oid, coalesce((
        SELECT m.n FROM unnest(_function.proargmodes) WITH ORDINALITY m(mode, n) WHERE m.mode IN ('i', 'b', 'v')
        ORDER BY m.n OFFSET _place - 1 LIMIT 1), _place)::int);
BEGIN
    IF _default IS NULL THEN
        PERFORM bad_input(format('argument %s of %s has no default any more', _place, _function.oid::regprocedure), 'Give it a value.');
    END IF;
    RETURN format('(%s)::%s', _default, format_type(_function.proargtypes[_place - 1], -1));
END $$;

-- A query for the text of a function tool's result. The arguments are one literal, and so stay data.
CREATE FUNCTION function_query(_tool tools, _arguments jsonb) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _oid oid := function_of(_tool);
    _function pg_proc := (SELECT p FROM pg_proc p WHERE p.oid = _oid);
    _is_by_name boolean := _tool.spec -> 'is_by_name';
    _call text;
    _source text;
BEGIN
    IF _oid IS NULL THEN
        PERFORM wrong_state(format('the function %s no longer exists', _tool.spec ->> 'signature'),
            'Its owner must create it again, or define the tool anew.');
    END IF;
    -- A call by position can't skip an argument, so it spells that one's default out.
    SELECT format('%s(%s)', _tool.spec ->> 'function', string_agg(
               CASE WHEN _is_by_name THEN format('%I => ', a.name) WHEN a.is_variadic THEN 'VARIADIC ' ELSE '' END
               || CASE WHEN _arguments ? a.name THEN format('given.%I', a.name) ELSE default_argument(_function, a.place) END,
               ', ' ORDER BY a.place)),
           coalesce(format('pg_catalog.jsonb_to_record(%L) given(',
                           jsonb_object_agg(a.name, value_for_type(_function.proargtypes[a.place - 1], _arguments -> a.name)))
                    || string_agg(format('%I %s', a.name, a.type), ', ') FILTER (WHERE _arguments ? a.name) || ')', '(SELECT) given')
    INTO _call, _source
    FROM (SELECT a.*, bool_or(_arguments ? a.name) OVER (ORDER BY a.place DESC) AS is_before_a_given_one
          FROM ROWS FROM (jsonb_to_recordset(_tool.spec -> 'arguments') AS (name text, type text, is_variadic boolean))
               WITH ORDINALITY a(name, type, is_variadic, place)) a
    WHERE _arguments ? a.name OR NOT _is_by_name AND a.is_before_a_given_one;
    RETURN CASE _tool.spec ->> 'returns'
        WHEN 'rows' THEN format('SELECT agents.sql_tool_run(%L, true)', format('SELECT result.* FROM %s, %s result', _source, _call))
        WHEN 'nothing' THEN format('SELECT pg_catalog.concat(''{"ok": true}'', %s) FROM %s', _call, _source)
        ELSE format('SELECT coalesce(pg_catalog.to_json(%s)::pg_catalog.text, %L) FROM %s', _call,
                    CASE WHEN NOT _tool.spec @> '{"waits": true}' THEN 'null' END, _source) END;
END $$;

-- Returns the host and the port. _placeholders may stand in the path and the query.
CREATE FUNCTION check_url(_url text, _placeholders text[], OUT host text, OUT port int)
LANGUAGE plpgsql AS $$
DECLARE
    _parts text[] := regexp_match(_url,
        '^(https?)://([a-z0-9_]([a-z0-9_.-]*[a-z0-9])?|\[[0-9a-f:.]+\])(:([0-9]{1,5}))?([/?][^[:space:][:cntrl:]#\\]*)?$', 'i');
    _name text;
BEGIN
    host := lower(_parts[2]);
    port := coalesce(_parts[5]::int, CASE lower(_parts[1]) WHEN 'http' THEN 80 ELSE 443 END);
    IF _parts IS NULL OR length(_url) > 4000 OR port NOT BETWEEN 1 AND 65535 THEN
        PERFORM bad_input('url is not an http or https URL with a fixed host',
            'Write it like https://example.com/path, with no user name, password or spaces.');
    END IF;
    FOR _name IN SELECT m[1] FROM regexp_matches(_url, '\{([^}]*)\}', 'g') m WHERE m[1] <> ALL (_placeholders) LOOP
        PERFORM unknown_name('placeholder', _name, _placeholders, 'A placeholder names one of a tool''s parameters.');
    END LOOP;
END $$;

CREATE FUNCTION checked_http_tool(_spec jsonb, _stored jsonb) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    _parameters jsonb := '{"type": "object", "properties": {}}'
                         || accept_schema('parameters', coalesce(_spec -> 'parameters', '{}'), _stored -> 'parameters');
    _http jsonb := '{"method": "GET", "timeout_seconds": 30}' || (_spec -> 'http');
BEGIN
    PERFORM check_fits('parameters', '{"properties": {"type": {"const": "object"}, "properties": {"type": "object"}}}', _parameters);
    _http := _http || jsonb_build_object('method', upper(_http ->> 'method'));
    PERFORM check_settings('http', '{
        "method": {"enum": ["GET", "POST", "PUT", "PATCH", "DELETE"]},
        "url": {"type": "string"},
        "secret": {"type": "string"},
        "headers": {"type": "object", "additionalProperties": {"type": "string", "pattern": "^[ -~]*$"},
                    "propertyNames": {"pattern": "^[A-Za-z0-9_-]+$", "not": {"pattern": "^[Hh][Oo][Ss][Tt]$"}}},
        "timeout_seconds": {"type": "integer", "minimum": 1, "maximum": 300}}', _http);
    PERFORM check_url(_http ->> 'url', ARRAY(SELECT jsonb_object_keys(_parameters -> 'properties')));
    RETURN jsonb_build_object('parameters', _parameters,
                              'http', _http || jsonb_build_object('timeout_seconds', (_http -> 'timeout_seconds')::int));
END $$;

CREATE FUNCTION define_tool(_caller caller, _name text, _spec jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _function_oid text := _spec ->> 'function_oid';
    _function pg_proc;
BEGIN
    PERFORM require_owner(_caller, 'define a tool'), require_no_end_user(_caller, 'define a tool');
    IF jsonb_typeof(_spec -> 'function') = 'string' THEN
        _spec := _spec - 'function_oid';
    END IF;
    IF _name IS NULL OR _name !~ '^[a-zA-Z0-9_-]{1,64}$' THEN
        PERFORM bad_input('the tool''s name is missing or malformed', 'Providers take 1 to 64 letters, digits, _ and -.');
    ELSIF _name IN ('exec', 'view_media', 'sql', 'submit', 'report_failure') THEN
        PERFORM bad_input(format('the built-in tool "%s" cannot be replaced', _name), 'Pick another name.');
    END IF;
    PERFORM check_settings('spec', '{
        "description": {"type": "string", "maxLength": 10000},
        "function": {"type": "string"},
        "waits": {"type": "boolean"},
        "parameters": {"type": "object"},
        "http": {"type": "object"}}', _spec);
    IF (_spec ?| '{function,waits}') = (_spec ?| '{http,parameters}') OR NOT _spec ?| '{function,http}' THEN
        PERFORM bad_input('a tool is either a function or an HTTP call',
            'Give "function", whose signature says the parameters, or "parameters" and "http".');
    ELSIF _spec ? 'function' THEN
        _function := find_function(_caller, _spec ->> 'function', _function_oid::oid);
        _spec := jsonb_build_object('description', coalesce(obj_description(_function.oid, 'pg_proc'), _name))
                 || _spec || describe_function(_function);
    ELSE
        _spec := jsonb_build_object('description', _name) || _spec || checked_http_tool(_spec, (user_tool(_caller.owners[1], _name)).spec);
    END IF;
    INSERT INTO tools (owner, name, spec, schemas) VALUES (_caller.owners[1], _name, _spec, _caller.schemas)
    ON CONFLICT (name, owner) DO UPDATE SET spec = _spec, schemas = _caller.schemas;
END $$;

CREATE FUNCTION agents.define_tool(name text, spec jsonb) RETURNS void
LANGUAGE entry;
COMMENT ON FUNCTION agents.define_tool IS
    'Makes a SQL function or an HTTP call a tool that definitions can list. Defining it again replaces it.';

CREATE FUNCTION drop_tool(_caller caller, _name text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _owner text := (user_tool(_caller.owners[1], _name)).owner;
BEGIN
    PERFORM require_owner(_caller, 'drop a tool'), require_no_end_user(_caller, 'drop a tool');
    DELETE FROM tools t WHERE (t.name, t.owner) = (_name, _owner);
    IF NOT FOUND THEN
        PERFORM unknown_name('tool', _name, ARRAY(SELECT t.name FROM tools t WHERE t.owner = ANY (_caller.owners)),
            'agents.tools lists them.');
    END IF;
END $$;

CREATE FUNCTION agents.drop_tool(name text) RETURNS void
LANGUAGE entry;
COMMENT ON FUNCTION agents.drop_tool IS 'Removes a tool. Agents whose definitions list it go on without it.';
