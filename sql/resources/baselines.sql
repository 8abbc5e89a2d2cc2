-- What has changed in a volume since a moment of its owner's choice. put_entry keeps each path's original.

CREATE FUNCTION set_baseline(_caller caller, _id uuid) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _volume resources := resource_for(_caller, _id, 'volume', 'administer_grants');
    _previous bigint;
BEGIN
    SELECT v.baseline INTO _previous FROM volumes v WHERE v.id = _volume.id FOR UPDATE;
    -- Only a path that has changed since then has an original.
    UPDATE volume_files f SET original = NULL
    WHERE uuid_send(f.volume_id) = uuid_send(_volume.id) AND f.version > _previous AND f.original IS NOT NULL;
    IF FOUND THEN
        PERFORM mark_untidy(_volume.id);
    END IF;
    UPDATE volumes v SET baseline = volume_version(v.id) WHERE v.id = _volume.id;
END $$;

CREATE FUNCTION agents.set_baseline(volume uuid) RETURNS void
LANGUAGE entry;
COMMENT ON FUNCTION agents.set_baseline IS 'Keeps a volume''s files as they are now, for changed_files to compare with.';

CREATE FUNCTION changed_files(_caller caller, _id uuid)
RETURNS TABLE (path text, kind text, executable boolean, target text, content bytea,
               old_kind text, old_executable boolean, old_target text, old_content bytea)
LANGUAGE plpgsql AS $$
DECLARE
    _named uuid := named_target(_caller, _id::text);
    _source target := target_for(_caller, _named, 'administer_grants');
BEGIN
    IF (SELECT v.baseline FROM volumes v WHERE v.id = _source.id) IS NULL THEN
        PERFORM wrong_state(format('%s has no baseline to compare with', _source.id),
            'Call set_baseline before a volume changes, or compare with a folder: pg-agents volume diff SOURCE FOLDER.');
    END IF;
    RETURN QUERY
    SELECT a.path, a.kind, a.executable, a.target, content_of(_source, f.entry),
           b.kind, b.executable, b.target, content_of(_source, f.original)
    FROM volumes v, LATERAL (SELECT * FROM changed_rows(v.id, v.baseline) OFFSET 0) f,
         describe_entry(f.path, f.entry) a, describe_entry(f.path, f.original) b
    WHERE v.id = _source.id AND (f.entry -> 'content', a.executable) IS DISTINCT FROM (f.original -> 'content', b.executable)
    ORDER BY f.path;
END $$;

CREATE FUNCTION agents.changed_files(volume uuid)
RETURNS TABLE (path text, kind text, executable boolean, target text, content bytea,
               old_kind text, old_executable boolean, old_target text, old_content bytea)
LANGUAGE entry;
COMMENT ON FUNCTION agents.changed_files IS
    'Each path of a volume that differs from its baseline, as it is and as it was. The kind is NULL where there is or was nothing.';
