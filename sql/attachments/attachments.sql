-- Storing attachments, and who may use them. An id confers nothing: a message or an agent that has it does.

CREATE FUNCTION no_such_attachment() RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM not_allowed('no such attachment, or no right to read it',
        'Check the id. agents.attachments shows those that you can read, and one that is not sent within a day is deleted.');
END $$;

-- The lock keeps them from being deleted as unused before this commits.
CREATE FUNCTION use_media(_ids uuid[], _owner text, _user_id text, _message_id uuid, _agent_id uuid) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _count int;
BEGIN
    INSERT INTO media_uses (owner, user_id, media_id, message_id, agent_id, is_foreign)
    SELECT _owner, _user_id, m.id, _message_id, _agent_id, (m.owner, m.user_id) IS DISTINCT FROM (_owner, _user_id)
    FROM (SELECT * FROM media m WHERE m.id = ANY (_ids) FOR KEY SHARE) m;
    GET DIAGNOSTICS _count = ROW_COUNT;
    IF _count < (SELECT count(DISTINCT id) FROM unnest(_ids) id) THEN
        PERFORM no_such_attachment();
    END IF;
END $$;

-- An agent that stores the same file again gets the same id, unless that one is left out of its calls.
CREATE FUNCTION store_media(_owner text, _user_id text, _agent_id uuid, _content bytea, _format media_format, _name text) RETURNS uuid
LANGUAGE plpgsql AS $$
DECLARE
    _hash bytea := sha256(_content);
    _content_id uuid;
    _id uuid;
BEGIN
    SELECT c.id INTO _content_id FROM media_contents c
    WHERE c.id = ANY (ARRAY(SELECT same.id FROM media_contents same WHERE (same.owner, same.user_id, same.hash) = (_owner, _user_id, _hash)
                            UNION ALL
                            SELECT same.id FROM media_contents same
                            WHERE same.owner = _owner AND same.user_id IS NULL AND same.hash = _hash AND _user_id IS NULL))
    LIMIT 1 FOR KEY SHARE SKIP LOCKED;
    IF NOT FOUND THEN
        INSERT INTO media_contents (id, owner, user_id, hash, media_type, content, width, height)
        VALUES (gen_random_uuid(), _owner, _user_id, _hash, _format.media_type, _content, _format.width, _format.height)
        RETURNING id INTO _content_id;
    ELSIF _agent_id IS NOT NULL THEN
        SELECT m.id INTO _id FROM media_uses u, LATERAL (SELECT * FROM media m WHERE m.id = u.media_id OFFSET 0) m
        WHERE u.agent_id = _agent_id AND m.content_id = _content_id AND m.name IS NOT DISTINCT FROM _name
          AND m.id::text <> ALL ((SELECT turned_down_media(_agent_id))::text[]) LIMIT 1;
        IF FOUND THEN
            RETURN _id;
        END IF;
    END IF;
    INSERT INTO media (id, owner, user_id, content_id, name) VALUES (gen_random_uuid(), _owner, _user_id, _content_id, _name)
    RETURNING id INTO _id;
    IF _agent_id IS NULL THEN
        INSERT INTO untidy_media (media_id, not_before) VALUES (_id, clock_timestamp() + interval '1 day');
    ELSE
        PERFORM use_media(ARRAY[_id], _owner, _user_id, NULL, _agent_id);
    END IF;
    RETURN _id;
END $$;

CREATE FUNCTION create_attachment(_caller caller, _content bytea, _media_type text, _name text) RETURNS uuid
LANGUAGE plpgsql AS $$
DECLARE
    _stated text := lower(btrim(split_part(_media_type, ';', 1)));
    _format media_format;
BEGIN
    PERFORM require_argument('content', _content IS NOT NULL);
    PERFORM check_name('name', _name) WHERE _name IS NOT NULL;
    _format := checked_format(coalesce('"' || _name || '"', 'the attachment'), _content);
    IF replace(_stated, 'image/jpg', 'image/jpeg') NOT IN (_format.media_type, 'application/octet-stream', '') THEN
        PERFORM bad_input(format('media_type is "%s", but the content is %s', left(_media_type, 100), _format.media_type),
            'Leave media_type out, and it is read from the content.');
    END IF;
    RETURN store_media(_caller.owners[1], _caller.user_id, _caller.agent_id, _content, _format, _name);
END $$;

CREATE FUNCTION agents.create_attachment(content bytea, media_type text = NULL, name text = NULL) RETURNS uuid
LANGUAGE entry;
COMMENT ON FUNCTION agents.create_attachment IS 'Stores an image or a PDF, and returns the id by which a spawn or send_text takes it.';

-- What an agent has, with what those have whose transcripts it may read.
CREATE FUNCTION media_for_agent(_agent_id uuid) RETURNS uuid[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _readable uuid[] := _agent_id || targets_of(_agent_id, 'read_transcript');
BEGIN
    RETURN ARRAY(SELECT u.media_id FROM media_uses u WHERE u.agent_id = ANY (_readable)
                 UNION
                 SELECT unnest(m.attachments) FROM messages m
                 WHERE m.id = ANY (ARRAY(SELECT t.message_id FROM tasks t WHERE t.agent_id = ANY (_readable)))
                 UNION
                 SELECT unnest(m.attachments) FROM messages m WHERE m.created_by_agent_id = ANY (_readable));
END $$;

-- The ids that a caller gives for a message, or NULL if there are none.
CREATE FUNCTION attachments_for(_caller caller, _ids uuid[]) RETURNS uuid[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF coalesce(cardinality(_ids), 0) = 0 THEN
        RETURN NULL;
    ELSIF cardinality(_ids) > 100 THEN
        PERFORM past_limit(format('a message may have 100 attachments, and this has %s', cardinality(_ids)), 'Send them in several messages.');
    END IF;
    _ids := ARRAY(SELECT unnest(_ids));
    IF array_position(_ids, NULL) IS NOT NULL THEN
        PERFORM bad_input('attachments has something that is not an id', 'Pass the ids that create_attachment returns.');
    ELSIF NOT (CASE WHEN _caller.agent_id IS NOT NULL THEN _ids <@ media_for_agent(_caller.agent_id) ELSE _ids <@ ARRAY(
        SELECT m.id FROM media m
        WHERE m.id = ANY (_ids) AND (
            owns(_caller, m.owner, m.user_id)
            OR EXISTS (SELECT FROM media_uses u WHERE u.media_id = m.id AND (
                owns(_caller, u.owner, u.user_id)
                OR EXISTS (SELECT FROM tasks t WHERE t.message_id = u.message_id AND owns(_caller, t.owner, t.user_id)))))) END)
    THEN
        PERFORM no_such_attachment();
    END IF;
    RETURN _ids;
END $$;

-- A JSON list of ids as an array, with NULL for a malformed one. NULL if the list is empty.
CREATE FUNCTION ids_in(_list jsonb) RETURNS uuid[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN nullif(ARRAY(SELECT as_id(id) FROM unnest(texts(nullif(_list, 'null'))) id), '{}');
END $$;
