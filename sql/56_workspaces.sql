-- Workspaces: the newest change to each path, with content in chunks that a tree shares.
-- The worker has checked each change, and each chunk's hash, before it comes here.

CREATE FUNCTION save_files(_run runs, _changes jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = agents_private, pg_temp AS $$
BEGIN
    INSERT INTO file_changes (agent_id, path, entry)
    SELECT _run.agent_id, c.change ->> 'path', nullif(c.change -> 'entry', 'null')
    FROM jsonb_array_elements(_changes) WITH ORDINALITY c(change, n) ORDER BY c.n;
END $$;

-- The lock makes the run's end wait for the caller, so that the next run finds all that this one saved.
CREATE FUNCTION run_with_workspace(_run_id uuid) RETURNS runs
LANGUAGE plpgsql SET search_path = agents_private, pg_temp AS $$
DECLARE
    _run runs;
BEGIN
    SELECT * INTO _run FROM runs r WHERE r.id = _run_id AND r.status = 'running' FOR SHARE;
    IF NOT FOUND THEN
        PERFORM wrong_state('this run has ended', 'Only a live run reads and saves its workspace.');
    END IF;
    RETURN _run;
END $$;

-- By path. A fork has its sources' changes, up to where it left each of them.
CREATE FUNCTION workspace_entries(_agent_id uuid) RETURNS TABLE (path text, entry jsonb)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT newest.path, newest.entry
    FROM (SELECT DISTINCT ON (c.path COLLATE "C") c.path, c.entry
          FROM (SELECT own.* FROM file_changes own WHERE own.agent_id = _agent_id
                UNION ALL
                SELECT shared.* FROM forks f
                JOIN file_changes shared ON shared.agent_id = f.source_id AND shared.tick <= f.last_file_tick
                WHERE f.agent_id = _agent_id) c
          ORDER BY c.path COLLATE "C", c.tick DESC) newest
    WHERE newest.entry IS NOT NULL;
END;

-- In the order asked for, with NULL for a chunk that the tree does not have.
CREATE FUNCTION workspace_contents(_root_id uuid, _hashes text[]) RETURNS bytea[]
LANGUAGE plpgsql STABLE SET search_path = agents_private, pg_temp AS $$
BEGIN
    RETURN ARRAY(SELECT (SELECT c.content FROM chunks c WHERE c.root_id = _root_id AND c.hash = wanted.hash)
                 FROM unnest(_hashes) WITH ORDINALITY wanted(hash, n) ORDER BY wanted.n);
END $$;

-- An object from paths to entries.
CREATE FUNCTION agents_worker.read_workspace(_run_id uuid) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
DECLARE
    _agent_id uuid := (SELECT r.agent_id FROM run_with_workspace(_run_id) r);
BEGIN
    RETURN (SELECT coalesce(json_object_agg(e.path, e.entry), '{}') FROM workspace_entries(_agent_id) e);
END $$;

CREATE FUNCTION agents_worker.read_chunks(_run_id uuid, _hashes text[]) RETURNS bytea[]
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
BEGIN
    RETURN workspace_contents((run_with_workspace(_run_id)).path[1], _hashes);
END $$;

CREATE FUNCTION agents_worker.store_chunks(_run_id uuid, _hashes text[], _contents bytea[]) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
DECLARE
    _root_id uuid := (SELECT r.path[1] FROM run_with_workspace(_run_id) r);
BEGIN
    -- In one order, so that forks that store the same chunks can't deadlock.
    INSERT INTO chunks (root_id, hash, content)
    SELECT _root_id, c.hash, c.content FROM unnest(_hashes, _contents) c(hash, content) ORDER BY c.hash
    ON CONFLICT DO NOTHING;
    RETURN true;
END $$;

-- For a custom program, when it exits. A command's changes are saved with its result instead.
CREATE FUNCTION agents_worker.save_workspace(_run_id uuid, _changes jsonb) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
BEGIN
    PERFORM save_files(run_with_workspace(_run_id), _changes);
    RETURN true;
END $$;
