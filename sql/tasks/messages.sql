-- Typed, immutable messages, and the registry of their schemas.

CREATE FUNCTION find_schema(_owners text[], _name text) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _path text[] := _owners || ''::text;
    _schema jsonb;
BEGIN
    SELECT s.json_schema INTO _schema FROM message_schemas s
    WHERE s.owner = ANY (_path) AND s.name = _name ORDER BY array_position(_path, s.owner) LIMIT 1;
    IF NOT FOUND THEN
        PERFORM unknown_name('message schema', _name,
            ARRAY(SELECT s.name FROM message_schemas s WHERE s.owner = ANY (_path)),
            'agents.message_schemas lists them, and register_message_schema adds one.');
    END IF;
    RETURN _schema;
END $$;

-- Takes a JSON Schema, or a JSON string that names a registered one.
CREATE FUNCTION resolve_schema(_owners text[], _what text, _given jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF jsonb_typeof(_given) = 'string' THEN
        RETURN find_schema(_owners, _given #>> '{}');
    END IF;
    PERFORM check_schema(_what, _given::text);
    RETURN _given;
END $$;

-- Every schema that a caller gives passes through here once. Returns it without a provider's wrapper, and refuses one
-- that constrains less than it was meant to. A schema's name, or a repeat of _stored, is returned as it is.
CREATE FUNCTION accept_schema(_what text, _given jsonb, _stored jsonb = NULL) RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    -- Chat Completions' response_format has a second wrapper around the first.
    _wrapper jsonb := CASE WHEN _given ->> 'type' = 'json_schema' THEN coalesce(_given -> 'json_schema', _given - 'type') ELSE _given END;
BEGIN
    IF jsonb_typeof(_given) IS DISTINCT FROM 'object' OR _given = _stored THEN
        RETURN _given;
    ELSIF jsonb_typeof(_wrapper -> 'schema') = 'object' THEN
        _given := CASE WHEN _wrapper - '{name,description,strict,schema}'::text[] = '{}' THEN _wrapper -> 'schema' ELSE _given END;
    END IF;
    PERFORM check_schema(_what, _given::text, _is_new => true);
    RETURN _given;
END $$;

-- The schema_type of the messages that fit what resolve_schema was given.
CREATE FUNCTION schema_type_of(_given jsonb) RETURNS text
LANGUAGE sql IMMUTABLE RETURN CASE WHEN jsonb_typeof(_given) = 'string' THEN _given #>> '{}' ELSE 'json' END;

-- Each lookup repeats its partial index's condition, and hides the owner from the indexes that begin with it.
CREATE FUNCTION is_schema_in_use(_owner text, _name text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN _name IN ('plaintext', 'json', 'task')
        OR EXISTS (SELECT FROM messages m
                   WHERE m.schema_type = _name AND m.schema_type NOT IN ('plaintext', 'json', 'task') AND unindexed(m.owner) = _owner)
        OR EXISTS (SELECT FROM agents a
                   WHERE a.output_schema_type = _name AND a.output_schema_type NOT IN ('plaintext', 'json', 'task')
                     AND unindexed(a.owner) = _owner);
END $$;

CREATE FUNCTION register_message_schema(_caller caller, _name text, _schema jsonb, _description text)
RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _old jsonb;
BEGIN
    PERFORM require_owner(_caller, 'register a message schema'), require_no_end_user(_caller, 'register a message schema');
    PERFORM check_name('the schema''s name', _name), require_argument('json_schema', _schema IS NOT NULL);
    SELECT s.json_schema INTO _old FROM message_schemas s
    WHERE s.owner IN (_caller.owners[1], '') AND s.name = _name ORDER BY s.owner DESC LIMIT 1;
    _schema := accept_schema('json_schema', _schema, _old);
    PERFORM check_schema('json_schema', _schema::text);
    IF (_old <> _schema) IS TRUE AND is_schema_in_use(_caller.owners[1], _name) THEN
        PERFORM wrong_state(format('message schema "%s" is in use, and cannot change', _name),
            format('Register the new form under another name, such as "%s_v2".', _name));
    END IF;
    INSERT INTO message_schemas (owner, name, json_schema, description)
    VALUES (_caller.owners[1], _name, _schema, _description)
    ON CONFLICT (owner, name) DO UPDATE SET json_schema = _schema, description = _description;
END $$;

CREATE FUNCTION agents.register_message_schema(name text, json_schema jsonb, description text = NULL) RETURNS void
LANGUAGE entry;
COMMENT ON FUNCTION agents.register_message_schema IS
    'Names a JSON Schema for messages. It cannot change once a message or an agent uses it.';

CREATE FUNCTION message_for(_caller caller, _message_id uuid) RETURNS messages
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _message messages;
BEGIN
    SELECT * INTO _message FROM messages m WHERE m.id = _message_id;
    IF NOT FOUND OR NOT (
        owns(_caller, _message.owner, _message.user_id)
        OR holds(_caller.agent_id, _message.created_by_agent_id, 'read_transcript')
        OR EXISTS (SELECT FROM tasks t WHERE t.message_id = _message_id
                   AND (owns(_caller, t.owner, t.user_id) OR holds(_caller.agent_id, t.agent_id, 'read_transcript')))
        OR EXISTS (SELECT FROM tasks t WHERE t.message_id = _message.in_reply_to
                   AND t.agent_id = _message.created_by_agent_id
                   AND holds(_caller.agent_id, t.sender_agent_id, 'read_transcript')))
    THEN
        PERFORM not_allowed('no such message, or no right to read it',
            'Check the id. agents.messages shows the messages that you can read.');
    END IF;
    RETURN _message;
END $$;

CREATE FUNCTION upsert_message(_caller caller, _schema_type text, _content jsonb, _in_reply_to uuid, _id uuid)
RETURNS uuid
LANGUAGE plpgsql AS $$
DECLARE
    _new_id uuid := coalesce(_id, gen_random_uuid());
    _task_id bigint;
BEGIN
    PERFORM require_argument('content', _content IS NOT NULL);
    PERFORM check_fits('content', find_schema(_caller.owners, _schema_type), _content);
    IF _id IS NOT NULL AND (SELECT a.seal_id IS NOT NULL FROM agents a WHERE a.id = _caller.agent_id) THEN
        -- Whether an id is taken shows outside the seal.
        PERFORM not_allowed('a sealed agent may not choose a message''s id', 'Leave id out.');
    ELSIF _in_reply_to IS NOT NULL THEN
        PERFORM message_for(_caller, _in_reply_to);
    END IF;

    INSERT INTO messages (id, owner, user_id, schema_type, content, created_by_agent_id, in_reply_to)
    VALUES (_new_id, _caller.owners[1], _caller.user_id, _schema_type, _content, _caller.agent_id, _in_reply_to)
    ON CONFLICT (id) DO NOTHING;
    IF NOT FOUND THEN
        IF NOT EXISTS (SELECT FROM message_for(_caller, _id) m
                       WHERE (m.schema_type, m.content, m.in_reply_to)
                             IS NOT DISTINCT FROM (_schema_type, _content, _in_reply_to)) THEN
            PERFORM bad_input(format('message %s exists, with other content', _id),
                'Messages never change. Leave id out to make a new one.');
        END IF;
        RETURN _id;
    END IF;

    SELECT t.id INTO _task_id FROM runs r, unanswered_tasks(r) t WHERE r.id = _caller.run_id AND t.message_id = _in_reply_to;
    IF FOUND THEN
        PERFORM check_reply(_caller, _content);
        INSERT INTO answers (task_id, run_id, reply_id) VALUES (_task_id, _caller.run_id, _new_id);
    END IF;
    RETURN _new_id;
END $$;

CREATE FUNCTION agents.upsert_message(schema_type text, content jsonb, in_reply_to uuid = NULL, id uuid = NULL)
RETURNS uuid
LANGUAGE entry;
COMMENT ON FUNCTION agents.upsert_message IS
    'Stores a message that fits a registered schema. An agent''s message in reply to an open task answers it.';
