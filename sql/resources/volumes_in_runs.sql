-- What the worker does with volumes for a run. It has merged and checked each change before it comes here.

-- The volumes that an agent may use. Of two that overlap, the older is mounted, so that no grant can hide one.
CREATE FUNCTION mounts_of(_agent_id uuid) RETURNS TABLE (volume resources, obstacle text)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _limit CONSTANT int := 32;
    _paths text[] := '{}';
BEGIN
    FOR volume IN SELECT * FROM resources_of(_agent_id, 'volume') LOOP
        obstacle := (SELECT 'an older volume is at ' || p FROM unnest(_paths) p
                     WHERE starts_with(p || '/', volume.name || '/') OR starts_with(volume.name, p || '/') LIMIT 1);
        IF cardinality(_paths) = _limit THEN
            obstacle := format('a sandbox has at most %s volumes', _limit);
        ELSIF obstacle IS NULL THEN
            _paths := _paths || volume.name;
        END IF;
        RETURN NEXT;
    END LOOP;
END $$;

-- For a run's ticket.
CREATE FUNCTION mount_paths(_agent_id uuid) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT (m.volume).name FROM mounts_of(_agent_id) m WHERE m.obstacle IS NULL);
END $$;

CREATE FUNCTION agents_worker.usable_volumes(_run_id uuid) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _agent_id uuid := (caller_of_run(_run_id)).agent_id;
    _volumes json[];
BEGIN
    _volumes := ARRAY(
        SELECT json_build_object(
            'id', (m.volume).id, 'path', (m.volume).name, 'obstacle', m.obstacle, 'version', volume_version((m.volume).id),
            'is_writable', (m.volume).spec ->> 'mode' = 'rw' AND holds(_agent_id, (m.volume).id, 'write'),
            'max_bytes', ((m.volume).spec -> 'max_mb')::bigint << 20, 'bytes', coalesce((newest_change((m.volume).id)).volume_bytes, 0),
            'epoch', server_epoch())
        FROM mounts_of(_agent_id) m);
    PERFORM record_warning(_agent_id, format('The volume %s is not mounted at %s: %s.', v ->> 'id', v ->> 'path', v ->> 'obstacle'))
    FROM unnest(_volumes) v WHERE v ->> 'obstacle' IS NOT NULL;
    RETURN to_json(_volumes);
END $$;

-- Those of these volumes that a worker's cache should let go of.
CREATE FUNCTION agents_worker.ended_volumes(_ids uuid[]) RETURNS uuid[]
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN ARRAY(SELECT wanted FROM unnest(_ids) wanted WHERE (SELECT true FROM resources r WHERE r.id = wanted) IS NULL);
END $$;

-- Whether a run has been cancelled, and has neither ended nor been terminated. A program's files are then still saved.
CREATE FUNCTION agents_worker.is_cancelled(_run_id uuid) RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN (SELECT coalesce(bool_and(s.kind = 'cancel'), false)
            FROM runs r, stops_of(r.path, r.tick) s WHERE r.id = _run_id AND r.status = 'running');
END $$;

-- A run's rights for saving its changes, which outlast a cancel. Its own SQL and calls have none by then.
CREATE FUNCTION saver_of_run(_run_id uuid) RETURNS caller
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF agents_worker.is_cancelled(_run_id) THEN
        RETURN (SELECT run_as_caller(r.id, r.agent_id, r.owner, r.user_id) FROM runs r WHERE r.id = _run_id);
    END IF;
    RETURN caller_of_run(_run_id);
END $$;

-- Returns the newest version, and the changes since an earlier one.
CREATE FUNCTION agents_worker.volume_changes(_run_id uuid, _volume_id uuid, _since bigint) RETURNS json
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    PERFORM target_for(saver_of_run(_run_id), _volume_id, 'use');
    IF volume_version(_volume_id) < _since THEN
        PERFORM refuse_lost_state('changes to a volume');
    END IF;
    RETURN (SELECT json_build_array(coalesce(max(f.version), _since),
                                    coalesce(json_agg(json_build_object('path', f.path, 'entry', f.entry)), '[]'))
            FROM changed_rows(_volume_id, _since) f);
END $$;

-- Locks a volume that the run may change. Returns a NULL row if another writer has it.
CREATE FUNCTION volume_to_save(_run_id uuid, _volume_id uuid) RETURNS resources
LANGUAGE plpgsql AS $$
DECLARE
    _volume resources := resource_for(saver_of_run(_run_id), _volume_id, 'volume', 'write');
BEGIN
    PERFORM FROM volumes v WHERE v.id = _volume.id FOR UPDATE SKIP LOCKED;
    RETURN CASE WHEN FOUND THEN _volume END;
END $$;

-- Returns the new version, or NULL if the volume is busy or no longer at _version.
CREATE FUNCTION agents_worker.save_volume(_run_id uuid, _volume_id uuid, _version bigint, _changes jsonb, _conflicts jsonb)
RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = agents_private, pg_temp SET lock_timeout = '2s'
SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    _volume resources := volume_to_save(_run_id, _volume_id);
    _agent_id uuid := (saver_of_run(_run_id)).agent_id;
BEGIN
    IF _volume.id IS NULL OR volume_version(_volume_id) <> _version THEN
        RETURN NULL;
    END IF;
    IF EXISTS (SELECT FROM jsonb_array_elements(_changes) c, unnest(chunks_of(c -> 'entry')) h
               WHERE (SELECT true FROM volume_chunks v WHERE v.volume_id = _volume_id AND v.hash = h) IS NULL) THEN
        PERFORM wrong_state('some of its content is no longer stored', 'Make the change again.');
    END IF;
    PERFORM put_entry(_volume_id, c ->> 'path', nullif(c -> 'entry', 'null')) FROM jsonb_array_elements(_changes) c;
    INSERT INTO audit_log (owner, user_id, action, actor_agent_id, target_agent_id, detail)
    SELECT _volume.owner, _volume.user_id, 'conflict', _agent_id, _volume_id, c FROM unnest(texts(_conflicts)) c;
    RETURN volume_version(_volume_id);
END $$;
