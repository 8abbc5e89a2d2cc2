-- News: the tasks and replies that the built-in loop's model has not been shown.

-- All three APIs take a user's text in this form.
CREATE FUNCTION user_item(_text text) RETURNS text
LANGUAGE sql STABLE RETURN '{"role":"user","content":' || to_json(_text)::text || '}';

CREATE FUNCTION message_text(_message messages, _max_bytes int, _shows_id boolean) RETURNS text
LANGUAGE sql STABLE
RETURN CASE WHEN octet_length((_message).content::text) > _max_bytes THEN '(too long to show here)'
            WHEN (_message).schema_type = 'plaintext' AND (_message).content - 'text' = '{}' THEN (_message).content ->> 'text'
            WHEN (_message).schema_type = 'task'
                THEN concat_ws(E'\n\n', (_message).content ->> 'text', (_message).content -> 'input')
            ELSE (_message).content::text END
       || CASE WHEN _shows_id THEN format(E'\n[message %s]', (_message).id) ELSE '' END;

-- Whether an agent has a tool that can use a message's id. An id costs about 25 tokens and makes equal inputs differ,
-- and a small model imitates its brackets.
CREATE FUNCTION uses_message_ids(_spec jsonb) RETURNS boolean
LANGUAGE sql IMMUTABLE RETURN (_spec -> 'tools' ?| '{send_message,upsert_message,sql,exec}') IS TRUE;

-- A task that the model has seen, as a run shows it again.
CREATE FUNCTION task_text(_run runs, _message_id uuid, _max_bytes int = NULL) RETURNS text
LANGUAGE sql STABLE
RETURN (SELECT message_text(m, _max_bytes, (SELECT uses_message_ids(d.spec) FROM definitions d WHERE d.ref = (_run).definition_ref))
        FROM messages m WHERE m.id = _message_id);

-- An open task that the model has seen, or else the one that closed last. A backward scan (sql/README.md).
CREATE FUNCTION last_shown_task(_agent_id uuid) RETURNS tasks
LANGUAGE plpgsql STABLE SET enable_bitmapscan = off AS $$
BEGIN
    RETURN (SELECT t FROM tasks t WHERE t.agent_id = _agent_id AND t.is_shown AND t.set_aside_at IS NULL ORDER BY t.closed_at DESC, t.id DESC LIMIT 1);
END $$;

-- A row with no item is marked as shown, and adds nothing to the transcript.
CREATE FUNCTION news_for(_agent_id uuid, _spec jsonb, _has_transcript boolean)
RETURNS TABLE (is_task boolean, task_id bigint, item text)
LANGUAGE sql STABLE
BEGIN ATOMIC
    -- How the tasks that it gave to others have ended.
    SELECT false, t.id, CASE WHEN (SELECT true FROM tasks again WHERE again.reopens = t.id) IS NULL THEN user_item(coalesce(
        (SELECT format(E'Agent %s replied:\n%s', t.agent_id, message_text(m, 8000, uses_message_ids(_spec))) FROM messages m WHERE m.id = t.reply_id),
        ending_text(t))) END
    FROM tasks t WHERE t.sender_agent_id = _agent_id AND NOT t.is_reply_seen AND t.outcome IS NOT NULL
    UNION ALL
    -- Its own tasks.
    SELECT true, t.id, (
        SELECT CASE WHEN m.attachments IS NULL
                    THEN user_item(message_text(m, NULL, uses_message_ids(_spec)))
                    ELSE attached_item(message_text(m, NULL, uses_message_ids(_spec)), m.attachments, _spec -> 'tools' -> 0 IS NOT NULL) END
        FROM messages m WHERE m.id = t.message_id AND NOT t.is_wake)
    FROM open_tasks t WHERE t.agent_id = _agent_id AND NOT t.is_shown
    UNION ALL
    -- A cancelled task stays in the conversation, and a model that gets a new task would take it up again.
    -- Likewise, it would go on waiting for a pending call.
    SELECT false, NULL, user_item(notice.text)
    FROM (SELECT concat_ws(E'\n', CASE WHEN (last_shown_task(_agent_id)).outcome = 'cancelled' THEN cancel_notice(_agent_id) END,
                           withdrawn_calls_notice(_agent_id), calls_left_behind_notice(_agent_id))
          WHERE _has_transcript AND (SELECT true FROM open_tasks t WHERE t.agent_id = _agent_id AND NOT t.is_shown LIMIT 1)
          OFFSET 0) notice(text)
    WHERE notice.text <> '';
END;

-- A row of news_for, with its place in a transcript.
CREATE TYPE news AS (agent_id uuid, owner text, user_id text, seq int, item_id bigint, is_task boolean, task_id bigint, item text);

CREATE FUNCTION show_news(_news news[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    WITH shown AS (
        UPDATE tasks t SET is_shown = true WHERE t.id = ANY (ARRAY(SELECT n.task_id FROM unnest(_news) n WHERE n.is_task))
    ), seen AS (
        UPDATE tasks t SET is_reply_seen = true WHERE t.id = ANY (ARRAY(SELECT n.task_id FROM unnest(_news) n WHERE NOT n.is_task))
    ), stored AS (
        INSERT INTO items SELECT n.item_id, n.owner, n.user_id, n.agent_id, n.item FROM unnest(_news) n WHERE n.item IS NOT NULL)
    INSERT INTO events (agent_id, seq, owner, user_id, event_type, item_ranges, detail)
    SELECT n.agent_id, n.seq, n.owner, n.user_id, 'message', n.item_id || '-' || n.item_id,
           -- For a fork from before the task.
           CASE WHEN n.is_task AND n.seq > 0 THEN jsonb_build_object('task_id', n.task_id, 'tick', nextval('ticks')) ELSE '{}' END
    FROM unnest(_news) n WHERE n.item IS NOT NULL;
END $$;

-- A run's oldest active task, and what take_inboxes must do before the next step. All NULL without a task.
CREATE FUNCTION inbox_of(_agent_id uuid, _run_id uuid) RETURNS TABLE (task_id bigint, work inbox_work)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT min(t.id) FILTER (WHERE t.set_aside_at IS NULL),
           CASE WHEN bool_or((SELECT true FROM answers w WHERE w.task_id = t.id AND w.run_id = _run_id LIMIT 1))
                    THEN 'close_answered'::inbox_work
                WHEN count(t.set_aside_at) > 0 AND call_to_bring_back(_agent_id) IS NOT NULL
                    THEN CASE WHEN NOT has_unread_answer(_agent_id) THEN 'bring_back'::inbox_work END
                WHEN count(*) > count(t.set_aside_at) AND (SELECT true FROM news_for(_agent_id, NULL, false) LIMIT 1)
                    THEN CASE WHEN NOT has_unread_answer(_agent_id) THEN 'show_news'::inbox_work END END
    FROM open_tasks t WHERE t.agent_id = _agent_id;
END;
