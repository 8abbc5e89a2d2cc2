-- trigger_rows, and what a purge and an erasure take from it.

CREATE FUNCTION version_of_trigger(_id uuid) RETURNS uuid
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
BEGIN
    RETURN (SELECT trigger_version(m) FROM automations m WHERE m.id = _id);
END $$;

-- A row that has fired counts as pending from its writer's commit, before a worker has taken the note.
CREATE VIEW agents.trigger_rows WITH (security_invoker) AS
SELECT m.name AS trigger, shown_key(m.binding, r.key) AS row_key, r.state, r.result, leak_barrier(r.error) AS error, r.agent_id, r.cost_usd,
       m.id AS batch_id, r.user_id, r.is_reused
FROM triggers_of_role(current_user COLLATE "default") m
CROSS JOIN LATERAL (
    WITH facts AS MATERIALIZED (
        SELECT version_of_trigger(m.id) AS version, m.is_paused, m.writes
    ), noted AS MATERIALIZED (
        SELECT DISTINCT ON (k.hash, CASE WHEN NOT f.writes THEN (n.id, k.place)::text END) k.key, k.hash, n.user_id, n.error,
               CASE WHEN n.error IS NOT NULL THEN 'failed' WHEN n.kind = 'delete' THEN NULL
                    WHEN f.is_paused AND n.kind <> 'sample' THEN 'missing' ELSE 'pending' END AS state
        FROM facts f, trigger_notes n,
             LATERAL (SELECT e.key::jsonb, hash_key(m.id, e.key::jsonb), e.place FROM unnest(n.keys) WITH ORDINALITY e(key, place)) k(key, hash, place)
        WHERE n.hook_id = m.hook_id AND (n.fires OR n.kind IN ('sample', 'delete'))
        ORDER BY k.hash, CASE WHEN NOT f.writes THEN (n.id, k.place)::text END, n.id DESC)
    SELECT n.key, n.state, NULL::jsonb AS result, n.error, NULL::uuid AS agent_id, NULL::numeric AS cost_usd, n.user_id,
           false AS is_reused
    FROM noted n WHERE n.state IS NOT NULL
    UNION ALL
    SELECT r.key, s.state, coalesce(r.result, r.written_result, (SELECT g.content FROM messages g WHERE g.id = t.reply_id)),
           CASE WHEN s.state = 'failed' THEN coalesce(r.error, t.error, 'its agent was ' || t.outcome) END,
           CASE WHEN r.wish IS NULL OR f.is_paused THEN r.agent_id END,
           CASE WHEN s.is_free THEN 0 ELSE trim_scale(coalesce(r.cost_usd, (SELECT c.total_usd FROM accounts c WHERE c.id = r.agent_id))) END,
           r.user_id, s.is_free
    FROM facts f JOIN row_states r ON r.trigger_id = m.id AND r.stage <> 'gone'
    LEFT JOIN LATERAL last_outcome(r.agent_id) t ON true
    CROSS JOIN LATERAL (SELECT shown_state(r, t.outcome, f.version, f.is_paused), r.is_reused AND has_earlier_sharer(r.agent_id, r.id)) s(state, is_free)
    WHERE NOT f.writes OR (SELECT coalesce(jsonb_object_agg(n.hash, true), '{}') FROM noted n) -> r.key_hash::text IS NULL) r;
COMMENT ON VIEW agents.trigger_rows IS
    'The rows that triggers know of. A state is missing, pending, sampled, written, stale, failed or kept.';

-- A row's state outlives its agent, so that the row is still refreshed. It keeps its key and some hashes, and no text.
CREATE FUNCTION release_rows_of_agents(_ids uuid[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM row_states r WHERE r.trigger_id = ANY (_ids);
    DELETE FROM row_states r WHERE r.agent_id = ANY (_ids) AND (SELECT NOT a.writes_row FROM agents a WHERE a.id = r.agent_id);
    DELETE FROM reusable_agents u WHERE u.agent_id = ANY (_ids);
    -- A row that has only just come to an old agent runs again.
    PERFORM save_row(abandon_run(r, NULL)) FROM row_states r WHERE r.agent_id = ANY (_ids) AND r.is_reused AND r.stage = 'ready';
    UPDATE row_states r
    SET agent_id = NULL, result = NULL, written_result = NULL, is_sample = false, is_reused = false,
        cost_usd = CASE WHEN r.is_reused AND has_earlier_sharer(r.agent_id, r.id) THEN 0
                        ELSE coalesce(r.cost_usd, (SELECT c.total_usd FROM accounts c WHERE c.id = r.agent_id)) END,
        stage = CASE WHEN r.stage IN ('running', 'starved', 'ready') THEN 'failed' WHEN r.stage = 'sampled' THEN 'missing' ELSE r.stage END,
        error = CASE WHEN r.stage IN ('running', 'starved', 'ready', 'failed') THEN 'its agent has been purged' END
    WHERE r.agent_id = ANY (_ids);
END $$;

-- What rows that got no agent still hold: an event's input, and an error that may quote the row.
CREATE FUNCTION purge_failed_rows(_trigger_id uuid, _before timestamptz, _user_id text, _all_users boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _purged CONSTANT text := 'its error has been purged';
    _ids bigint[] := ARRAY(SELECT r.id FROM row_states r
                           WHERE r.trigger_id = _trigger_id AND r.stage = 'failed' AND r.agent_id IS NULL AND r.wish IS NULL AND r.error <> _purged
                             AND coalesce(r.changed_at, _before) <= _before AND (_all_users OR r.user_id IS NOT DISTINCT FROM _user_id));
BEGIN
    DELETE FROM row_states r WHERE r.id = ANY (_ids) AND r.input IS NOT NULL;
    UPDATE row_states r SET error = _purged WHERE r.id = ANY (_ids);
END $$;

-- The triggers that hold something of an end user's.
CREATE FUNCTION triggers_of_end_user(_owners text[], _user_id text) RETURNS uuid[]
LANGUAGE sql STABLE
RETURN ARRAY(SELECT r.trigger_id FROM row_states r WHERE r.owner = ANY (_owners) AND r.user_id = _user_id
             UNION
             SELECT m.id FROM automations m JOIN trigger_notes n ON n.hook_id IN (m.hook_id, m.id)
             WHERE m.kind = 'trigger' AND m.owner = ANY (_owners) AND n.user_id = _user_id);

CREATE FUNCTION erase_trigger_rows(_owners text[], _user_id text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM trigger_notes n USING automations m
    WHERE m.kind = 'trigger' AND m.owner = ANY (_owners) AND n.hook_id IN (m.hook_id, m.id) AND n.user_id = _user_id;
    DELETE FROM row_states r WHERE r.owner = ANY (_owners) AND r.user_id = _user_id;
END $$;
