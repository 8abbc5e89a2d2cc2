-- The optimizer: starting one, and its tools.

CREATE FUNCTION this_optimizer() RETURNS SETOF optimizers
LANGUAGE plpgsql STABLE SET search_path = review_private, review, pg_temp AS $$
DECLARE
    _agent_id uuid := agents.current_agent_id();
    _owner text := owner_of(_agent_id);
BEGIN
    RETURN QUERY SELECT * FROM optimizers o WHERE (o.owner, o.agent_id) = (_owner, _agent_id);
END $$;

CREATE FUNCTION calling_optimizer() RETURNS optimizers
LANGUAGE plpgsql STABLE SET search_path = review_private, review, pg_temp AS $$
DECLARE
    _optimizer optimizers;
BEGIN
    SELECT * INTO _optimizer FROM this_optimizer();
    IF NOT FOUND THEN
        PERFORM not_allowed('only an optimizer may call this', 'review.optimize makes one.');
    END IF;
    RETURN _optimizer;
END $$;

CREATE FUNCTION optimizers_scores() RETURNS SETOF critique_scores
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT c.* FROM this_optimizer() o JOIN critique_scores c ON (c.owner, c.parent_id) = (o.owner, o.agent_id)
    -- A snapshot may have been moved to another split since.
    WHERE c.split = 'train' OR c.split = 'valid' AND c.files IS NULL;
END;

-- The optimizer's first critic, or one that it wrote: a sealed critic could leak data by defining other hashes.
-- It must be the owner's, or the spawn could pick a superuser's definition and the roles that it lends.
CREATE FUNCTION candidate(_optimizer optimizers, _name text) RETURNS agents.agent_definitions
LANGUAGE plpgsql STABLE SET search_path = review_private, review, pg_temp AS $$
DECLARE
    _definition agents.agent_definitions;
BEGIN
    IF _name IN (_optimizer.critic, _optimizer.critic_id) THEN
        SELECT * INTO _definition FROM agents.agent_definitions d
        WHERE d.id = _optimizer.critic_id AND (d.owner IS NULL OR agents.owner_key(d.owner::name) = _optimizer.owner);
        _definition.name := _optimizer.critic;
        _definition.author_agent_id := NULL;
    ELSE
        SELECT * INTO _definition FROM agents.agent_definitions d
        WHERE (agents.owner_key(d.owner::name), d.author_agent_id, d.id) = (_optimizer.owner, _optimizer.agent_id, _name);
    END IF;
    IF NOT FOUND THEN
        PERFORM not_allowed(format('you have no critic "%s"', left(_name, 100)),
            format('Pass "%s", or a whole hash that define_agent gave you.', _optimizer.critic));
    END IF;
    RETURN _definition;
END $$;

-- A critic that the optimizer wrote is the optimizer's code, so on held-out data it gets no right that could
-- leak. A key that pg_agents gains later is refused until it is listed here.
CREATE FUNCTION require_sealable(_spec jsonb) RETURNS void
LANGUAGE plpgsql STABLE SET search_path = review_private, review, pg_temp AS $$
BEGIN
    PERFORM not_allowed(format('a critic with "%s" may not run on valid', way.name),
        'It could carry held-out code out. Leave it out of the spec, and put what the critic needs in its image.')
    FROM (SELECT e.key FROM jsonb_each(_spec) e
          WHERE e.value NOT IN ('[]', '{}', 'false') AND (e.key, e.value) NOT IN (('sandbox', '"auto"'), ('sandbox', '"isolated"'))
            AND e.key NOT IN ('type', 'description', 'instructions', 'model', 'extra_models', 'fallback_models', 'model_params',
                              'input_schema', 'output_schema', 'tools', 'image', 'command', 'env', 'loop', 'budget_usd', 'timeout_seconds',
                              'max_steps', 'max_attempts', 'memory_mb', 'cpus', 'disk_mb', 'wake_on_reply', 'require_approval',
                              'agents_md')
          UNION ALL
          SELECT t FROM jsonb_array_elements_text(_spec -> 'tools') t
          WHERE t NOT IN ('submit', 'report_failure', 'exec', 'sql', 'insert_issue', 'delete_issue', 'define_agent',
                          'spawn_subagent', 'run_subagent', 'fork_and_continue', 'await_completion', 'await_many', 'get_status',
                          'read_transcript', 'send_message', 'upsert_message', 'cancel_agent', 'sleep')) way(name);
END $$;

CREATE FUNCTION review.run_critic(definition text, snapshot text = NULL, split text = NULL, files text[] = NULL,
                                  repeats int = 1, budget_usd numeric = NULL) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = review_private, review, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    _optimizer optimizers := calling_optimizer();
    _definition agents.agent_definitions := candidate(_optimizer, definition);
    _snapshots snapshots[] := ARRAY(
        SELECT s FROM snapshots s
        WHERE s.owner = _optimizer.owner AND s.split <> 'test' AND num_nonnulls(snapshot, split) > 0
          AND s.slug = coalesce(snapshot, s.slug) AND s.split = coalesce(split, s.split) ORDER BY s.slug);
BEGIN
    PERFORM check_runs(snapshot, files, repeats);
    IF _snapshots = '{}' THEN
        PERFORM not_allowed('no such snapshot or split', 'Give the split train or valid, or a snapshot from review.my_snapshots.');
    ELSIF (_snapshots[1]).split = 'valid' THEN
        IF files IS NOT NULL THEN
            PERFORM not_allowed('a snapshot in valid is run whole', 'Leave files out.');
        END IF;
        PERFORM require_sealable(_definition.spec) WHERE _definition.author_agent_id IS NOT NULL;
        UPDATE optimizers o SET valid_runs_left = o.valid_runs_left - cardinality(_snapshots) * repeats
        WHERE (o.owner, o.agent_id) = (_optimizer.owner, _optimizer.agent_id) AND o.valid_runs_left >= cardinality(_snapshots) * repeats;
        IF NOT FOUND THEN
            PERFORM past_limit(format('you have %s runs on valid left', _optimizer.valid_runs_left), 'Ask for fewer, or submit the best so far.');
        END IF;
    END IF;
    RETURN jsonb_build_object('critiques', ARRAY(
        SELECT jsonb_build_object('snapshot', s.slug, 'critique_id', start_critic(
            s, files, _definition, _optimizer.critic_model, _optimizer.agent_id,
            least(budget_usd, (_definition.spec -> 'budget_usd')::numeric), jsonb_build_object('sealed', s.split <> 'train')))
        FROM generate_series(1, repeats), unnest(_snapshots) s));
END $$;
COMMENT ON FUNCTION review.run_critic IS
    'Starts a critic on one snapshot, on some files of a training snapshot, or on each snapshot of the split train or valid. '
    'Returns the critiques'' ids at once. budget_usd is for each run.';

CREATE FUNCTION review.wait_until_graded(critique_ids uuid[] = NULL) RETURNS jsonb
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = review_private, review, pg_temp AS $$
DECLARE
    _scores critique_scores[] := ARRAY(SELECT c FROM optimizers_scores() c WHERE coalesce(c.critique_id = ANY (critique_ids), critique_ids IS NULL));
BEGIN
    PERFORM calling_optimizer();
    PERFORM not_allowed(format('you started no critique %s', id), 'Pass ids that run_critic gave you, or none to wait for all.')
    FROM unnest(critique_ids) id WHERE NOT EXISTS (SELECT FROM unnest(_scores) c WHERE c.critique_id = id);
    IF EXISTS (SELECT FROM unnest(_scores) c
               WHERE c.status = 'running' OR c.status = 'grading' AND NOT EXISTS (
                   SELECT FROM stalled_grading s WHERE (s.owner, s.snapshot) = (c.owner, c.snapshot))) THEN
        RETURN NULL;
    END IF;
    RETURN jsonb_strip_nulls(jsonb_build_object(
        'totals', ARRAY(SELECT to_jsonb(t) - '{owner,definition}'::text[] FROM optimizers_totals() t
                        WHERE t.definition_id IN (SELECT c.definition_id FROM unnest(_scores) c)),
        'training', ARRAY(SELECT to_jsonb(c) - '{owner,parent_id,split,definition_id,model,created_at}'::text[]
                          FROM unnest(_scores) c WHERE c.split = 'train' ORDER BY c.created_at DESC LIMIT 50),
        'notice', (SELECT 'A grader has stalled, so the pending critiques are left out of the totals.'
                   FROM unnest(_scores) c WHERE c.status = 'grading' LIMIT 1)));
END $$;
COMMENT ON FUNCTION review.wait_until_graded IS
    'Sleeps until these critiques, or all of yours, are graded. Returns their definitions'' totals, and each training run''s score.';

-- The core's limit on the volumes in one sandbox.
CREATE FUNCTION most_mounts() RETURNS int
LANGUAGE sql IMMUTABLE RETURN 32;

CREATE FUNCTION review.mount_snapshots(snapshots text[]) RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = review_private, review, pg_temp AS $$
DECLARE
    _optimizer optimizers := calling_optimizer();
    _slugs text[] := ARRAY(SELECT DISTINCT unnest(snapshots));
BEGIN
    IF cardinality(_slugs) > most_mounts() THEN
        PERFORM past_limit(format('a sandbox holds %s snapshots at once', most_mounts()), 'Name fewer, and mount the others afterwards.');
    END IF;
    PERFORM not_allowed(format('there is no training snapshot "%s"', left(slug, 200)), 'review.my_snapshots lists them.')
    FROM (SELECT unnest(_slugs) EXCEPT SELECT m.snapshot FROM my_snapshots m WHERE m.split = 'train') unknown(slug);
    PERFORM agents.revoke_access(s.volume_id, _optimizer.agent_id, 'use')
    FROM my_snapshots m JOIN review.snapshots s ON (s.owner, s.slug) = (_optimizer.owner, m.snapshot)
    WHERE m.path IS NOT NULL AND s.slug <> ALL (_slugs);
    PERFORM agents.grant_access(s.volume_id, _optimizer.agent_id, 'use')
    FROM review.snapshots s WHERE s.owner = _optimizer.owner AND s.slug = ANY (_slugs) AND s.split = 'train';
    RETURN jsonb_build_object('paths', ARRAY(SELECT mount_path(slug) FROM unnest(_slugs) slug ORDER BY 1));
END $$;
COMMENT ON FUNCTION review.mount_snapshots IS
    'Puts the code of up to 32 training snapshots in your sandbox, in place of those that are there. It may empty /tmp.';

CREATE FUNCTION check_choice(_agent_id uuid, _result jsonb) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = review_private, review, pg_temp AS $$
BEGIN
    RETURN (SELECT 'definition is not a critic that you have run. Give its whole hash, as in review.recall.'
            WHERE NOT EXISTS (SELECT FROM this_optimizer() o JOIN critiques c ON (c.owner, c.parent_id) = (o.owner, o.agent_id)
                              WHERE c.definition_id = CASE _result ->> 'definition' WHEN o.critic THEN o.critic_id
                                                                                    ELSE _result ->> 'definition' END));
END $$;

CREATE FUNCTION review.optimize(critic text = 'review_critic', budget_usd numeric = NULL, model text = NULL,
                                critic_model text = NULL, advice text = NULL, valid_runs int = 100,
                                definition text = 'review_optimizer') RETURNS uuid
LANGUAGE plpgsql SET search_path = review_private, review, pg_temp AS $$
DECLARE
    _volumes uuid[] := ARRAY(SELECT s.volume_id FROM chosen_snapshots('train', NULL) s LIMIT most_mounts());
    _critic agents.agent_definitions;
    _agent_id uuid;
BEGIN
    IF valid_runs IS NULL OR valid_runs < 0 THEN
        PERFORM bad_input('valid_runs is NULL or negative', 'Give the number of critics that it may run on valid.');
    ELSIF critic_model NOT IN (SELECT m.model FROM agents.model_metadata m) THEN
        PERFORM bad_input(format('unknown model "%s"', left(critic_model, 100)), 'agents.model_metadata lists them.');
    END IF;
    PERFORM start_graders();
    _critic := own_definition(critic);
    -- The two keys that are left out may hold the owner's credentials.
    _agent_id := agents.spawn_agent(concat_ws(' ', 'Improve this critic.', advice), definition,
        jsonb_build_object('definition', critic, 'spec', _critic.spec - '{env,mcp_servers}'::text[], 'valid_runs', valid_runs), model, budget_usd => budget_usd,
        options => jsonb_build_object('resources', _volumes, 'completion_check', 'review_private.check_choice'));
    INSERT INTO optimizers VALUES (my_key(), _agent_id, coalesce(_critic.name, critic), _critic.id, critic_model, valid_runs);
    RETURN _agent_id;
END $$;
COMMENT ON FUNCTION review.optimize IS
    'Spawns an optimizer, and returns its id. Its result names the best critic that it found. It and its critics share its budget.';
