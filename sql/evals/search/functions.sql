-- Starting a search, watching it, and deleting it.

-- Checks the options, and fills in the defaults. The proposer becomes a hash.
CREATE FUNCTION search_options(_caller caller, _eval evals, _options jsonb) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    _proposer definitions;
BEGIN
    PERFORM check_settings('options', '{
        "seed": {"type": "integer"},
        "max_examples": {"type": "integer", "minimum": 0, "maximum": 1000},
        "advice": {"type": "string", "maxLength": 100000},
        "proposer": {"type": "string"},
        "proposer_model": {"type": "string"}}', _options);
    PERFORM check_model(_options ->> 'proposer_model') WHERE _options ? 'proposer_model';
    IF _options ? 'proposer' THEN
        _proposer := definition_for(_caller, _eval.owner, _options ->> 'proposer');
        PERFORM check_expected_is_hidden(_eval, _proposer);
    END IF;
    -- A worked example can quote neither a file nor what a spawn function shows its agent.
    RETURN jsonb_build_object('seed', 0, 'max_examples', CASE WHEN _eval.options ? 'spawn' OR _eval.files <> '{}' THEN 0 ELSE 32 END) || _options
        || jsonb_build_object('proposer', coalesce(_proposer.id, store_definition(_eval.owner, NULL, default_proposer(), '{}')));
END $$;

-- A search can't run more examples than it has calls, and needs a few more to quote.
CREATE FUNCTION shuffled_split(_search searches, _split text) RETURNS uuid[]
LANGUAGE plpgsql AS $$
DECLARE
    _ids uuid[] := examples_of_split(search_eval(_search), _split);
BEGIN
    _ids := ARRAY(SELECT e.id FROM search_examples(_search, _split, _ids) e WHERE e.weight > 0
                  ORDER BY shuffle_key(_search.options ->> 'seed', e.input) LIMIT greatest(_search.max_calls, 500));
    IF _ids = '{}' THEN
        PERFORM bad_input(format('every example of the split "%s" has the weight 0', _split), 'Add examples that count.');
    END IF;
    RETURN _ids;
END $$;

CREATE FUNCTION start_search(_caller caller, _name text, _definition_name text, _max_calls int, _budget_usd numeric, _model text,
                             _options jsonb) RETURNS uuid
LANGUAGE plpgsql AS $$
DECLARE
    _eval evals;
    _first definitions;
    _search searches;
BEGIN
    PERFORM require_argument('definition', _definition_name IS NOT NULL), require_argument('max_calls', _max_calls IS NOT NULL);
    IF _max_calls NOT BETWEEN 10 AND 100000 THEN
        PERFORM bad_input(format('max_calls is %s', _max_calls), 'Give 10 to 100,000. A few hundred suit most tasks.');
    END IF;
    _eval := lock_eval((eval_for(_caller, _name)).id);
    IF coalesce(_eval.user_id, _caller.user_id) IS NOT NULL THEN
        PERFORM not_allowed('a search cannot be for an end user, since all of an owner''s end users share its definitions',
            'Make the eval, and optimize, with agents.user_id unset.');
    END IF;
    _first := definition_for(_caller, _eval.owner, _definition_name);
    _search.model := model_for_eval(_first, _model);
    IF _first.spec ? 'tool' OR is_embedding_model(_search.model) THEN
        PERFORM bad_input('this definition follows no instructions, so the search has nothing to change', 'Give one that prompts a model.');
    END IF;

    _search.owner := _eval.owner;
    _search.eval_id := _eval.id;
    _search.max_calls := _max_calls;
    _search.options := search_options(_caller, _eval, coalesce(_options, '{}'));
    _search.output_schema := CASE WHEN NOT _first.spec ? 'output_schema' THEN _eval.output_schema
        ELSE resolve_schema(_first.owner || _caller.owners, 'output_schema', _first.spec -> 'output_schema') END;
    _search.train_order := shuffled_split(_search, 'train');
    _search.valid_order := shuffled_split(_search, 'valid');
    -- Each wave adds a step to the transcript that every later run reads, so a long search has larger ones.
    _search.wave := greatest(2, least(_max_calls / 16, 8), _max_calls / 200);
    _search.train_place := 0;
    _search.calls := 0;
    _search.best := 0;
    _search.id := spawn_agent(eval_caller(_eval), NULL, store_definition(_eval.owner, NULL, search_spec(), '{}'),
        jsonb_build_object('eval', _eval.name, 'definition', _first.id, 'max_calls', _max_calls),
        nullif(_search.model, ''), NULL, _budget_usd, NULL, NULL, NULL, NULL, '{}');
    -- Whatever would stop the first batch is raised here and now.
    PERFORM trial_template(eval_caller(_eval), _eval, _first, _search.model, a) FROM agents a WHERE a.id = _search.id AND NOT _eval.options ? 'spawn';
    INSERT INTO searches VALUES (_search.*);
    INSERT INTO candidates (search_id, number, owner, state, definition_ref, instructions, worked_ids, has_led, calls)
    SELECT _search.id, 0, _search.owner, 'raced', _first.ref, s.instructions, s.ids, true, 0
    FROM split_worked_examples(_search, _first.spec ->> 'instructions') s;
    RETURN _search.id;
END $$;

CREATE FUNCTION as_caller_start_search(name text, definition text, max_calls int, budget_usd numeric, model text, options jsonb) RETURNS uuid
LANGUAGE entry;

CREATE FUNCTION agents.optimize_definition(name text, definition text, max_calls int, budget_usd numeric = NULL, model text = NULL,
                                           options jsonb = '{}') RETURNS uuid
LANGUAGE sql RETURN as_caller_start_search(load_eval(name), definition, max_calls, budget_usd, model, options);
COMMENT ON FUNCTION agents.optimize_definition IS
    'Searches for instructions that score higher on an eval. Returns an agent, whose result is {"definition": hash}.';

CREATE VIEW agents.optimizations WITH (security_invoker) AS
SELECT s.id AS agent_id, (SELECT leak_barrier(e.name) FROM evals e WHERE e.id = s.eval_id) AS eval, s.model, r.status, s.stopped_by,
       s.calls, s.max_calls, r.cost_usd,
       (SELECT d.id FROM candidates c JOIN definitions d ON d.ref = c.definition_ref
        WHERE (c.search_id, c.number) = (s.id, s.best)) AS best_definition_id,
       s.options
FROM searches s CROSS JOIN LATERAL (SELECT r.status, r.cost_usd FROM results r WHERE r.agent_id = s.id OFFSET 0) r;
COMMENT ON VIEW agents.optimizations IS 'Each search of optimize_definition: how far it has come, and its best definition so far.';

CREATE VIEW agents.optimization_candidates WITH (security_invoker) AS
SELECT c.search_id AS agent_id, c.number, c.parent, c.change,
       CASE WHEN c.state <> 'raced' THEN c.state
            WHEN c.number = (SELECT s.best FROM searches s WHERE s.id = c.search_id) THEN 'best'
            WHEN c.wins > 0 THEN 'kept' ELSE 'dropped' END AS state,
       (SELECT d.id FROM definitions d WHERE d.ref = c.definition_ref) AS definition_id,
       leak_barrier(c.instructions) AS instructions, cardinality(c.worked_ids) AS worked_examples,
       c.rival, c.examples, trim_scale(round(c.score, 6)) AS score, trim_scale(round(c.rival_score, 6)) AS rival_score,
       c.has_led, c.wins, c.calls, c.proposer_id, leak_barrier(c.error) AS error
FROM candidates c;
COMMENT ON VIEW agents.optimization_candidates IS 'What each search has tried, and how each candidate did against the best of its time.';

-- The candidates' definitions stay, as all of an owner's do.
CREATE FUNCTION delete_searches(_ids uuid[]) RETURNS void
LANGUAGE sql
BEGIN ATOMIC
    DELETE FROM candidates c WHERE c.search_id = ANY (_ids);
    DELETE FROM searches s WHERE s.id = ANY (_ids);
END;
