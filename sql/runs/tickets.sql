-- Tickets: all that a worker needs to carry out a run.

CREATE TYPE first_task AS (id bigint, item text);

-- Begins runs, and returns a ticket for each. A new agent that runs in the worker is shown its one short task here,
-- which saves a transaction. Any other task waits for take_inboxes, since a sandbox may still fail to start.
CREATE FUNCTION issue_tickets(_runs runs[]) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    _tickets json;
    _news news[];
BEGIN
    IF _runs = '{}' THEN
        RETURN '[]';
    END IF;
    WITH begun AS (
        SELECT r AS run, r.agent_id, r.owner, r.user_id, a.*, d.kind, d.spec, first.*, nextval('item_blocks') AS item_id
        FROM begin_runs(_runs) r
        CROSS JOIN LATERAL (SELECT d AS definition, d.kind, d.spec FROM definitions d WHERE d.ref = r.definition_ref OFFSET 0) d
        CROSS JOIN LATERAL (
            SELECT a.root_id, a.timeout_seconds, a.is_daemon, a.stream, a.batch_api, a.on_complete IS NOT NULL AS has_callback,
                   a.completion_check IS NOT NULL AS has_own_check, trigger_to_write(a) AS trigger,
                   CASE WHEN a.output_schema_type <> 'plaintext' THEN a.output_schema END AS output_schema,
                   CASE WHEN may_share_items(a, d.definition) THEN item_holder(a, r.definition_ref) END AS item_holder,
                   coalesce((SELECT true FROM events e WHERE e.agent_id = a.id LIMIT 1),
                            (SELECT true FROM forks f WHERE f.agent_id = a.id LIMIT 1), false) AS has_transcript
            FROM agents a WHERE a.id = r.agent_id OFFSET 0) a
        LEFT JOIN LATERAL (
            SELECT n.task_id, n.item FROM news_for(r.agent_id, d.spec, false) n
            WHERE d.kind = 'loop' AND NOT a.has_transcript AND cardinality(r.task_ids) = 1 AND n.is_task AND n.task_id = r.task_ids[1]
            OFFSET 0) first
            ON octet_length(first.item) <= 16000 AND (SELECT true FROM tasks t WHERE t.id = first.task_id FOR NO KEY UPDATE SKIP LOCKED))
    SELECT coalesce(json_agg(ticket), '[]'),
           ARRAY(SELECT (b.agent_id, b.owner, b.user_id, 0, b.item_id, true, b.task_id, b.item)::news FROM begun b WHERE b.item IS NOT NULL)
    INTO _tickets, _news FROM (
        SELECT b.agent_id, b.root_id, b.owner, b.kind, (b.run).definition_ref, b.timeout_seconds, b.output_schema,
               b.has_callback, b.is_daemon, CASE WHEN b.has_own_check OR b.spec ? 'completion_check' THEN check_for(b.agent_id, (b.run).definition_ref) END AS check,
               b.trigger, b.spec ? 'tool' AS is_tool_task, b.item_id AS first_item_id, b.item_holder,
               streams(b.stream, b.spec) AS streams,
               CASE WHEN b.item IS NOT NULL THEN (b.task_id, b.item)::first_task END AS first_task,
               CASE WHEN b.kind = 'program' THEN (
                   SELECT json_build_array(t.id, t.message_id) FROM tasks t WHERE t.id = (b.run).task_ids[1]) END AS program_task,
               CASE WHEN b.kind <> 'loop' THEN issue_keys((b.run).id) END AS keys,
               CASE WHEN uses_batch_api(b.batch_api, b.spec) THEN json_build_object('has_many_tasks', has_many_tasks(b.root_id)) END AS batch_api,
               CASE WHEN b.has_transcript THEN (SELECT true FROM batch_calls c WHERE c.agent_id = b.agent_id LIMIT 1) END AS has_batch_calls,
               gateway_pass(b.run, b.kind, b.spec, b.has_transcript) AS pass,
               (SELECT jsonb_object_agg(m.model, m.revision) FROM current_models m
                WHERE m.model = ANY (ARRAY(SELECT DISTINCT r.model FROM unnest(_runs) r))) -> (b.run).model AS model_revision,
               (SELECT count(*) FROM attachments t WHERE t.agent_id = b.agent_id) AS server_count,
               CASE WHEN (b.run).waiters IS NOT NULL THEN (
                   SELECT r.agent_id FROM runs r WHERE r.agent_id = ANY ((b.run).waiters) AND r.ended_at IS NULL
                   ORDER BY array_position((b.run).waiters, r.agent_id) DESC LIMIT 1) END AS waiter_id,
               CASE WHEN b.kind <> 'loop' OR b.spec -> 'tools' ?| '{spawn_subagent,run_subagent}' THEN describe_credentials(b.run) END AS credentials,
               CASE WHEN b.kind <> 'loop'
                    THEN spec_defaults() || with_definer(b.spec, (b.run).definition_ref) || jsonb_build_object(
                        'mounts', mount_paths(b.agent_id),
                        'is_sealed', (SELECT a.seal_id IS NOT NULL FROM agents a WHERE a.id = b.agent_id)) END AS sandbox
        FROM begun b) ticket;
    PERFORM show_news(_news) WHERE cardinality(_news) > 0;
    RETURN _tickets;
END $$;
