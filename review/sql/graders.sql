-- Starting graders: a daemon for each snapshot, or one agent for one critique.

CREATE VIEW review.assigned_pending WITH (security_invoker) AS
SELECT p.snapshot, p.critique_id, p.issue_id, p.gt_id, p.occurrence_id
FROM graders g JOIN grading_pending p ON (p.owner, p.snapshot) = (g.owner, g.snapshot)
WHERE g.agent_id = (SELECT agents.current_agent_id()) AND g.owner = (SELECT owner_of(agents.current_agent_id()))
  AND p.critique_id = coalesce(g.critique_id, p.critique_id);
COMMENT ON VIEW review.assigned_pending IS 'The pending pairs of the grader that is running. Each daemon keeps it empty.';

CREATE VIEW daemon_graders WITH (security_invoker) AS
SELECT g.owner, g.snapshot, g.agent_id, d.name, d.stalls
FROM graders g JOIN agents.automations d ON d.agent_id = g.agent_id AND agents.owner_key(d.owner::name) = g.owner;

CREATE VIEW review.stalled_grading WITH (security_invoker) AS
SELECT s.owner, s.slug AS snapshot, d.agent_id AS grader_id,
       CASE WHEN r.status IS NULL OR r.status IN ('cancelled', 'terminated') THEN 'it has no daemon. review.start_graders makes one.'
            ELSE coalesce(r.error, 'its daemon ends each batch with the same pairs pending.') END AS error
FROM snapshots s
LEFT JOIN daemon_graders d ON (d.owner, d.snapshot) = (s.owner, s.slug)
LEFT JOIN LATERAL (SELECT r.status, r.error FROM agents.agent_results r WHERE r.agent_id = d.agent_id OFFSET 0) r ON true
WHERE (r.status IS NULL OR r.status IN ('cancelled', 'terminated') OR d.stalls >= 2 AND r.status NOT IN ('pending', 'running'))
  AND (SELECT true FROM grading_pending p WHERE (p.owner, p.snapshot) = (s.owner, s.slug) LIMIT 1);
COMMENT ON VIEW review.stalled_grading IS 'The snapshots that have pending pairs, and no daemon that is getting through them.';

CREATE FUNCTION wake_grader(_owner text, _snapshot text) RETURNS void
LANGUAGE plpgsql SET search_path = review_private, review, pg_temp AS $$
BEGIN
    -- A restore fires the triggers that call this, and must change nothing.
    PERFORM agents.wake_daemon(d.agent_id::text) FROM daemon_graders d
    WHERE (d.owner, d.snapshot) = (_owner, _snapshot) AND agents.database_is_active();
END $$;

CREATE FUNCTION wake_on_edit() RETURNS trigger
LANGUAGE plpgsql SET search_path = review_private, review, pg_temp AS $$
BEGIN
    PERFORM wake_grader(NEW.owner, NEW.snapshot);
    RETURN NULL;
END $$;
CREATE TRIGGER waking AFTER UPDATE ON ground_truth FOR EACH ROW EXECUTE FUNCTION wake_on_edit();
CREATE TRIGGER waking AFTER INSERT OR UPDATE ON occurrences FOR EACH ROW EXECUTE FUNCTION wake_on_edit();

CREATE FUNCTION start_daemon(_snapshot snapshots, _definition text, _model text, _budget_usd numeric) RETURNS uuid
LANGUAGE plpgsql SET search_path = review_private, review, pg_temp AS $$
DECLARE
    _old record;
    _agent_id uuid;
BEGIN
    SELECT d.name, a.id, a.definition_id, a.model, a.budget_usd, a.status INTO _old
    FROM daemon_graders d JOIN agents.agents a ON a.id = d.agent_id WHERE (d.owner, d.snapshot) = (_snapshot.owner, _snapshot.slug);
    _definition := CASE WHEN _definition IS NULL AND FOUND THEN _old.definition_id
                        ELSE (own_definition(coalesce(_definition, 'review_grader'))).id END;
    IF _old.status NOT IN ('cancelled', 'terminated') AND _old.definition_id = _definition AND (_model IS NULL OR _model = _old.model) THEN
        PERFORM agents.set_budget(_old.id, _budget_usd) WHERE _budget_usd <> _old.budget_usd;
        PERFORM wake_grader(_snapshot.owner, _snapshot.slug);
        RETURN _old.id;
    END IF;
    PERFORM agents.drop_daemon(_old.name) WHERE _old.id IS NOT NULL;
    DELETE FROM graders g WHERE (g.owner, g.snapshot) = (_snapshot.owner, _snapshot.slug) AND g.critique_id IS NULL;
    _agent_id := agents.create_daemon('review/' || _snapshot.slug, _definition, 'review.assigned_pending', jsonb_strip_nulls(
        jsonb_build_object('prompt', format('Grade all that is pending. The code is in %s.', mount_path(_snapshot.slug)),
                           'model', _model, 'budget_usd', coalesce(_budget_usd, _old.budget_usd, 5),
                           'resources', ARRAY[_snapshot.volume_id], 'poll_seconds', 15)));
    INSERT INTO graders (owner, agent_id, snapshot) VALUES (_snapshot.owner, _agent_id, _snapshot.slug);
    RETURN _agent_id;
END $$;

CREATE FUNCTION review.start_graders(split text = NULL, snapshot text = NULL, definition text = NULL, model text = NULL,
                                     budget_usd numeric = NULL) RETURNS SETOF uuid
LANGUAGE plpgsql SET search_path = review_private, review, pg_temp AS $$
BEGIN
    PERFORM set_up();
    RETURN QUERY SELECT start_daemon(s, definition, model, budget_usd) FROM chosen_snapshots(split, snapshot) s;
END $$;
COMMENT ON FUNCTION review.start_graders IS
    'Gives each chosen snapshot a daemon grader, and returns their ids. One that exists keeps what is not given here.';

CREATE FUNCTION check_graded(_agent_id uuid, _result jsonb) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = review_private, review, pg_temp AS $$
BEGIN
    RETURN (SELECT format('%s pairs are still pending. list_pending shows them.', count(*)) FROM assigned_pending HAVING count(*) > 0);
END $$;

CREATE FUNCTION review.grade(critique_id uuid, definition text = 'review_grader', model text = NULL, budget_usd numeric = NULL)
RETURNS uuid
LANGUAGE plpgsql SET search_path = review_private, review, pg_temp AS $$
DECLARE
    _snapshot snapshots;
    _agent_id uuid;
BEGIN
    SELECT s.* INTO _snapshot FROM critiques c JOIN snapshots s ON (s.owner, s.slug) = (c.owner, c.snapshot)
    WHERE (c.owner, c.id) = (my_key(), critique_id) AND c.status = 'completed';
    IF NOT FOUND THEN
        PERFORM not_allowed('no such completed critique', 'review.critiques lists yours, with their status.');
    END IF;
    PERFORM set_up();
    _agent_id := agents.spawn_agent(format('Grade the critique %s. The code is in %s.', critique_id, mount_path(_snapshot.slug)),
        definition, model => model, budget_usd => budget_usd,
        options => jsonb_build_object('resources', ARRAY[_snapshot.volume_id], 'completion_check', 'review_private.check_graded'));
    INSERT INTO graders (agent_id, snapshot, critique_id) VALUES (_agent_id, _snapshot.slug, critique_id);
    RETURN _agent_id;
END $$;
COMMENT ON FUNCTION review.grade IS 'Spawns a grader for one critique. It cannot submit while a pair is pending.';
