-- The feed of what is new.
--
-- A cursor is a snapshot, and a change is new if its transaction was not visible in it. So a transaction that commits
-- late is neither skipped nor waited for. A page that was cut short has the cursor SEEN/BEGUN/PLACE: its reader has
-- all that was visible in the snapshot SEEN, and what was visible in BEGUN as far as PLACE.

CREATE FUNCTION agents.changes_cursor() RETURNS text
LANGUAGE sql STABLE RETURN pg_current_snapshot()::text;
COMMENT ON FUNCTION agents.changes_cursor IS 'The cursor of now, for changes(). Take it before you read what you show.';

-- Checks the arguments of changes().
CREATE FUNCTION read_cursor(_cursor text, _max_rows int, OUT seen pg_snapshot, OUT begun pg_snapshot, OUT place text)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
DECLARE
    _snapshot CONSTANT text := '([0-9]{1,19}:[0-9]{1,19}:[0-9,]*)';
    _parts text[] := regexp_match(CASE WHEN coalesce(_cursor, '') IN ('', '0') THEN '1:1:' ELSE _cursor END,
                                  format('^%1$s(?:/%1$s/([0-9a-f-]{1,80}))?$', _snapshot));
BEGIN
    IF _max_rows < 1 THEN
        PERFORM bad_input(format('max_rows is %s', _max_rows), 'Give the most rows for a page, or NULL for all.');
    END IF;
    BEGIN
        seen := _parts[1];
        begun := coalesce(_parts[2], _parts[1]);
        place := _parts[3];
    EXCEPTION WHEN invalid_text_representation THEN
        begun := NULL;
    END;
    IF (pg_snapshot_xmax(begun) BETWEEN pg_snapshot_xmax(seen) AND pg_snapshot_xmax(pg_current_snapshot())) IS NOT TRUE THEN
        PERFORM bad_input('since is no cursor of this server''s',
            'Pass the cursor of an earlier row, changes_cursor() to start from now, or NULL to start again.');
    END IF;
END $$;

CREATE FUNCTION agents.changes(since text, chat uuid, max_rows int = NULL)
RETURNS TABLE (cursor text, event text, agent_id uuid, chat_id uuid, user_id text, id uuid, content jsonb, created_at timestamptz)
LANGUAGE sql STABLE SET enable_bitmapscan = off SET jit = off
BEGIN ATOMIC
    -- With both bounds, the planner expects few rows, and reads them by transaction. With stale statistics, a bitmap scan
    -- would read all of the owner's index too. Only a whole history is read by its chat, or else by its end user.
    WITH given AS MATERIALIZED (
        SELECT c.*, pg_snapshot_xmin(c.seen) AS first, '18446744073709551615'::xid8 AS last, pg_current_snapshot() AS present,
               CASE WHEN pg_snapshot_xmin(c.seen) <> '1' THEN 'xact' WHEN chat IS NOT NULL THEN 'chat'
                    WHEN is_end_users_session() AND row_security_active('tasks'::regclass) THEN 'user' ELSE 'xact' END AS read_by,
               agents.current_end_user() AS user_id
        FROM read_cursor(since, max_rows) c
    ), happened AS (
        SELECT e.*, t.id::text AS key, t.agent_id, coalesce(t.chat_id, t.agent_id) AS chat_id, t.user_id, t.message_id AS id
        FROM (SELECT t.* FROM tasks t
              WHERE (SELECT g.read_by = 'xact' FROM given g) AND t.changed_xact BETWEEN (SELECT g.first FROM given g) AND (SELECT g.last FROM given g)
              UNION ALL
              SELECT t.* FROM tasks t
              WHERE (SELECT g.read_by = 'user' FROM given g) AND t.user_id BETWEEN (SELECT g.user_id FROM given g) AND (SELECT g.user_id FROM given g)
              UNION ALL
              SELECT t.* FROM tasks t WHERE (SELECT g.read_by = 'chat' FROM given g) AND t.chat_id = chat
              UNION ALL
              SELECT t.* FROM tasks t WHERE (SELECT g.read_by = 'chat' FROM given g) AND t.agent_id = chat AND t.chat_id IS NULL) t
        CROSS JOIN LATERAL (VALUES
            (CASE WHEN NOT t.is_wake THEN t.xact END, 0, 'task.created', t.created_at, t.message_id, NULL),
            (CASE WHEN t.outcome IS NOT NULL THEN t.changed_xact END, 1,
             CASE t.outcome WHEN 'completed' THEN 'task.completed' ELSE 'task.failed' END, greatest(t.closed_at, t.created_at),
             t.reply_id, jsonb_build_object('status', t.outcome, 'error_code', t.error_code, 'error', t.error))
        ) e(xact, step, event, created_at, content_id, content)
        UNION ALL
        SELECT e.*, k.id::text, k.agent_id, k.chat_id, k.user_id, k.id
        FROM (SELECT k.* FROM asks k
              WHERE (SELECT g.read_by = 'xact' FROM given g) AND k.changed_xact BETWEEN (SELECT g.first FROM given g) AND (SELECT g.last FROM given g)
              UNION ALL
              SELECT k.* FROM asks k
              WHERE (SELECT g.read_by = 'user' FROM given g) AND k.user_id BETWEEN (SELECT g.user_id FROM given g) AND (SELECT g.user_id FROM given g)
              UNION ALL
              SELECT k.* FROM asks k WHERE (SELECT g.read_by = 'chat' FROM given g) AND k.chat_id = chat) k
        CROSS JOIN LATERAL (VALUES
            (k.xact, 0, k.kind::text || '.created', k.created_at, NULL::uuid,
             CASE k.kind WHEN 'question' THEN jsonb_build_object('text', k.text)
                         ELSE jsonb_build_object('tool_name', k.tool_name, 'args', k.args) END),
            (k.closed_xact, 1, k.kind::text || '.' || k.outcome, k.closed_at, NULL, jsonb_build_object('text', k.reply))
        ) e(xact, step, event, created_at, content_id, content)
    ), unread AS MATERIALIZED (
        SELECT h.*, p.* FROM happened h, given g,
            LATERAL (SELECT NOT pg_visible_in_snapshot(h.xact, g.begun) AS is_later,
                            (to_char(h.created_at AT TIME ZONE 'UTC', 'YYYYMMDDHH24MISSUS') || h.step::text || h.key) COLLATE "C" AS place) p
        -- A restored row may have a transaction id that is yet to come.
        WHERE NOT pg_visible_in_snapshot(h.xact, g.seen) AND h.xact < pg_snapshot_xmax(g.present)
          AND (p.is_later OR p.place > g.place) AND coalesce(h.chat_id = chat, true)
        ORDER BY p.is_later, p.place LIMIT (SELECT max_rows + 1::bigint FROM given)
    ), page AS MATERIALIZED (
        SELECT * FROM unread u ORDER BY u.is_later, u.place LIMIT (SELECT max_rows FROM given))
    SELECT (SELECT CASE WHEN (SELECT count(*) FROM unread) = (SELECT count(*) FROM page) THEN g.present::text
                        ELSE (SELECT CASE WHEN last.is_later THEN concat_ws('/', g.begun, g.present, last.place)
                                          ELSE concat_ws('/', g.seen, g.begun, last.place) END
                              FROM page last ORDER BY last.is_later DESC, last.place DESC LIMIT 1) END COLLATE "default"
            FROM given g),
           p.event, p.agent_id, p.chat_id, p.user_id, p.id,
           coalesce((SELECT m.content FROM messages m WHERE m.id = p.content_id), p.content), p.created_at
    FROM page p ORDER BY p.is_later, p.place;
END;
COMMENT ON FUNCTION agents.changes(text, uuid, int) IS
    'changes(since) for one chat, or with NULL for all, in pages of max_rows. Each page''s cursor leads to the next.';

-- A function of its own, since adding arguments to a released one would break users' objects that call it.
CREATE FUNCTION agents.changes(since text = NULL)
RETURNS TABLE (cursor text, event text, agent_id uuid, chat_id uuid, user_id text, id uuid, content jsonb, created_at timestamptz)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT * FROM agents.changes(since, NULL::uuid);
END;
COMMENT ON FUNCTION agents.changes(text) IS
    'The tasks, questions and approvals that have begun or ended since a cursor. LISTEN agents_changes says when to ask.';
