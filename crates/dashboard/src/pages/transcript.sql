-- $3 entries of the transcript of $1, from the index $2 on. Texts are cut off at $4 characters.
WITH entries AS MATERIALIZED (
    SELECT t.*, e.event_type, e.created_at, e.side_call,
           -- A transcript has a line for each of an entry's attachments.
           ARRAY(SELECT json_build_object('id', a.id, 'name', a.name, 'media_type', a.media_type, 'bytes', a.bytes)
                 FROM regexp_matches(t.content, '^[[]attachment ([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})]$', 'gn') line,
                      LATERAL (SELECT * FROM agents.attachments a WHERE a.id = line[1]::uuid OFFSET 0) a
                 WHERE t.role <> 'assistant' LIMIT 100) AS attachments
    FROM agents.read_transcript($1, $2, $3) t
    -- What a fork shares with its source has no event of its own.
    LEFT JOIN LATERAL (SELECT e.event_type, e.created_at, e.side_call FROM agents.events e
                       WHERE e.agent_id = $1 AND e.seq = t.index OFFSET 0) e ON true
)
SELECT json_build_object(
    'entries', ARRAY(
        SELECT json_build_object(
            'index', e.index, 'role', e.role, 'event_type', e.event_type, 'created_at', e.created_at,
            'content', left(CASE WHEN cardinality(e.attachments) = 0 THEN e.content
                                 ELSE regexp_replace(e.content, '\n?^[[]attachment [0-9a-f-]{36}]$', '', 'gn') END, $4),
            'attachments', e.attachments, 'call_id', e.tool_call_id, 'side_call', e.side_call,
            'is_cut', coalesce(greatest(length(e.content), length(e.tool_calls::text)) > $4, false),
            'calls', ARRAY(SELECT json_build_object('id', c ->> 'id', 'name', c ->> 'name',
                                                    'arguments', left(c ->> 'arguments', $4))
                           FROM jsonb_array_elements(e.tool_calls) c))
        FROM entries e ORDER BY e.index),
    'draft', (SELECT json_build_object('text', right(d.text, $4), 'tool', d.tool) FROM agents.reply_drafts d WHERE d.agent_id = $1),
    'failed_calls', ARRAY(
        SELECT c.call_id FROM agents.tool_calls c WHERE c.agent_id = $1 AND c.status = 'failed' AND c.call_id IS NOT NULL
          -- The page may begin with the results of the reply before it.
          AND c.seq >= coalesce((SELECT e.seq FROM agents.events e
                                 WHERE e.agent_id = $1 AND e.seq < $2 AND e.event_type = 'assistant' AND e.side_call IS NULL
                                 ORDER BY e.seq DESC LIMIT 1), 0)
          AND c.seq < $2::bigint + $3))
