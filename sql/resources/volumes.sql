-- Making volumes, and changing their files from SQL.

-- Returns the path, normalized. An agent cannot refuse a grant, so no volume may be mounted where programs or
-- their settings are looked for.
CREATE FUNCTION checked_mount_path(_path text) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    _plain text := rtrim(regexp_replace(_path, '/+', '/', 'g'), '/');
BEGIN
    PERFORM require_argument('path', _path IS NOT NULL);
    IF _plain !~ '^(/[^/.[:cntrl:]][^/[:cntrl:]]*)+$' OR _plain ~ '[:,\\]' OR octet_length(_plain) > 200 THEN
        PERFORM bad_input(format('a volume cannot be mounted at "%s"', left(_path, 100)),
            'Give an absolute path of up to 200 bytes, such as /shared or /workspace/repo. No part of it may '
            'begin with a dot, or hold a colon, a comma or a backslash.');
    ELSIF _plain IN ('/workspace', '/tmp')
          OR _plain ~ '^/(proc|sys|dev|etc|s?bin|lib|lib32|lib64|libx32|usr)(/|$)' AND _plain !~ '^/usr/src(/|$)' THEN
        PERFORM bad_input(format('a volume at %s would hide what the sandbox needs', _plain),
            'Use a folder of its own, such as /shared, /data/docs or /workspace/repo.');
    END IF;
    RETURN _plain;
END $$;

-- Names are stored as agentctl writes them, with %XX for a % and for each byte that is not UTF-8.
CREATE FUNCTION escaped_name(_name text) RETURNS text
LANGUAGE sql IMMUTABLE RETURN replace(_name, '%', '%25');

CREATE FUNCTION file_key(_path text) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    _plain text := regexp_replace(_path, '^\./', '');
BEGIN
    PERFORM require_argument('path', _path IS NOT NULL);
    IF _plain = '' OR octet_length(escaped_name(_plain)) > 2000 OR EXISTS (
        SELECT FROM unnest(string_to_array(_plain, '/')) part WHERE part IN ('', '.', '..') OR octet_length(part) > 255)
    THEN
        PERFORM bad_input(format('"%s" is not the path of a file in a volume or a workspace', left(_path, 100)),
            'Give a relative path with no "..", such as docs/a.txt. A name may have 255 bytes, and a path 2,000.');
    END IF;
    RETURN escaped_name(_plain);
END $$;

CREATE FUNCTION new_file_entry(_content jsonb, _is_executable boolean) RETURNS jsonb
LANGUAGE sql STABLE
RETURN jsonb_build_object('content', _content, 'mtime', ARRAY[floor(extract(epoch FROM statement_timestamp()))::bigint, 0],
                          -- 755 and 644, in octal.
                          'mode', CASE WHEN _is_executable THEN 493 ELSE 420 END);

CREATE FUNCTION check_volume_size(_volume resources, _bytes bigint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF _bytes > (_volume.spec -> 'max_mb')::bigint << 20 THEN
        PERFORM past_limit(format('the volume at %s may hold %s MB', _volume.name, _volume.spec -> 'max_mb'),
            'Put in less. An owner may pass create_shared_volume a max_mb of up to 1024.');
    END IF;
END $$;

-- Puts an entry in, with the folders that lead to it.
CREATE FUNCTION place_entry(_volume resources, _key text, _entry jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _parts text[] := string_to_array(_key, '/');
    _path text;
    _is_folder boolean;
    _was_folder boolean;
BEGIN
    FOR _depth IN 1..cardinality(_parts) LOOP
        _path := array_to_string(_parts[:_depth], '/');
        _is_folder := _path <> _key OR _entry -> 'content' = '"folder"';
        _was_folder := (SELECT f.entry -> 'content' = '"folder"' FROM volume_files f
                        WHERE f.volume_id = _volume.id AND f.path = _path);
        IF _was_folder <> _is_folder THEN
            PERFORM bad_input(format('"%s" is %s', left(_path, 100), CASE WHEN _was_folder THEN 'a folder' ELSE 'not a folder' END),
                'Use another path, or call remove_file first. No path leads through a symbolic link.');
        ELSIF _was_folder IS NOT TRUE THEN
            PERFORM check_volume_size(_volume,
                put_entry(_volume.id, _path, CASE WHEN _is_folder THEN new_file_entry('"folder"', true) ELSE _entry END));
        END IF;
    END LOOP;
END $$;

CREATE FUNCTION place_file(_volume resources, _path text, _content bytea, _is_executable boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _chunk_bytes CONSTANT int := 262144;
    _key text := file_key(_path);
    _hashes text[] := '{}';
BEGIN
    PERFORM require_argument('content', _content IS NOT NULL), check_volume_size(_volume, length(_content));
    -- Unpacks a compressed value once, and not for each chunk.
    _content := _content || ''::bytea;
    FOR _at IN 1..length(_content) BY _chunk_bytes LOOP
        _hashes := _hashes || store_volume_chunk(_volume, substr(_content, _at, _chunk_bytes));
    END LOOP;
    PERFORM place_entry(_volume, _key, new_file_entry(
        jsonb_build_object('file', jsonb_build_object('size', length(_content), 'chunks', _hashes)), _is_executable));
END $$;

CREATE FUNCTION create_shared_volume(_caller caller, _path text, _content jsonb, _mode text, _max_mb int = NULL)
RETURNS uuid
LANGUAGE plpgsql AS $$
DECLARE
    _limit_mb int := CASE WHEN _caller.agent_id IS NULL THEN 1024 ELSE 100 END;
    _volume resources;
BEGIN
    _path := checked_mount_path(_path);
    IF _mode NOT IN ('ro', 'rw') THEN
        PERFORM unknown_name('mode', _mode, ARRAY['ro', 'rw']);
    ELSIF _max_mb NOT BETWEEN 1 AND _limit_mb THEN
        PERFORM bad_input(format('max_mb is %s', _max_mb), format('Give a size from 1 to %s.', _limit_mb));
    ELSIF jsonb_typeof(_content) <> 'object' OR _content @? 'strict $.* ? (@.type() != "string")' THEN
        PERFORM bad_input('content is not an object from file names to texts',
            'Write it like {"docs/a.txt": "Hello"}. write_file adds binary and executable files.');
    END IF;
    _volume := create_resource(_caller, 'volume', _path,
                               jsonb_build_object('mode', coalesce(_mode, 'ro'), 'max_mb', coalesce(_max_mb, 100)));
    INSERT INTO volumes (id) VALUES (_volume.id);
    PERFORM place_file(_volume, f.key, convert_to(f.value, 'UTF8'), false) FROM jsonb_each_text(_content) f;
    RETURN _volume.id;
END $$;

CREATE FUNCTION agents.create_shared_volume(path text, content jsonb = '{}', mode text = 'ro', max_mb int = 100)
RETURNS uuid
LANGUAGE entry;
COMMENT ON FUNCTION agents.create_shared_volume IS
    'Makes a folder of {"file name": "text"}, which appears at path for the agents that may use it. Its mode is ro or rw.';

-- Locks a volume that the caller may change.
CREATE FUNCTION volume_to_write(_caller caller, _id uuid) RETURNS resources
LANGUAGE plpgsql AS $$
DECLARE
    _volume resources := resource_for(_caller, _id, 'volume', 'use');
BEGIN
    IF _volume.spec ->> 'mode' = 'rw' THEN
        PERFORM target_for(_caller, _volume.id, 'write');
    ELSIF NOT EXISTS (SELECT FROM volumes v
                      WHERE v.id = _volume.id AND v.xact = pg_current_xact_id() AND _volume.created_at >= now()) THEN
        PERFORM wrong_state(format('the volume at %s is read-only', _volume.name),
            'Fill it in the transaction that makes it, or make one with the mode rw.');
    END IF;
    PERFORM FROM volumes v WHERE v.id = _volume.id FOR UPDATE;
    IF NOT FOUND THEN
        PERFORM no_such_agent();
    END IF;
    RETURN _volume;
END $$;

CREATE FUNCTION write_file(_caller caller, _id uuid, _path text, _content bytea, _is_executable boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM place_file(volume_to_write(_caller, _id), _path, _content, _is_executable);
END $$;

CREATE FUNCTION agents.write_file(volume uuid, path text, content bytea, executable boolean = false) RETURNS void
LANGUAGE entry;
COMMENT ON FUNCTION agents.write_file IS
    'Adds or replaces a file of a volume. A read-only volume takes files only in the transaction that makes it.';

CREATE FUNCTION write_symlink(_caller caller, _id uuid, _path text, _target text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _volume resources := volume_to_write(_caller, _id);
BEGIN
    IF _target IS NULL OR octet_length(_target) NOT BETWEEN 1 AND 4095 THEN
        PERFORM bad_input('target is missing or too long', 'Give a path of 1 to 4,095 bytes.');
    END IF;
    PERFORM place_entry(_volume, file_key(_path), new_file_entry(jsonb_build_object('symlink', escaped_name(_target)), true));
END $$;

CREATE FUNCTION agents.write_symlink(volume uuid, path text, target text) RETURNS void
LANGUAGE entry;
COMMENT ON FUNCTION agents.write_symlink IS 'Adds a symbolic link to a volume. It is followed only inside a sandbox.';

CREATE FUNCTION write_folder(_caller caller, _id uuid, _path text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM place_entry(volume_to_write(_caller, _id), file_key(_path), new_file_entry('"folder"', true));
END $$;

CREATE FUNCTION agents.write_folder(volume uuid, path text) RETURNS void
LANGUAGE entry;
COMMENT ON FUNCTION agents.write_folder IS 'Adds an empty folder to a volume. Those that lead to a file are made with it.';

CREATE FUNCTION remove_file(_caller caller, _id uuid, _path text) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    _volume resources := volume_to_write(_caller, _id);
    _key text := file_key(_path);
    _keys text[] := ARRAY(SELECT f.path FROM volume_files f
                          WHERE f.volume_id = _volume.id AND f.entry IS NOT NULL AND f.path = _key
                          UNION ALL
                          SELECT f.path FROM volume_files f
                          WHERE f.volume_id = _volume.id AND f.entry IS NOT NULL AND f.path >= _key || '/' AND f.path < _key || '0');
BEGIN
    PERFORM put_entry(_volume.id, k, NULL) FROM unnest(_keys) k;
    RETURN cardinality(_keys);
END $$;

CREATE FUNCTION agents.remove_file(volume uuid, path text) RETURNS bigint
LANGUAGE entry;
COMMENT ON FUNCTION agents.remove_file IS 'Removes a file, a link or a whole folder from a volume, and returns how many paths went.';
