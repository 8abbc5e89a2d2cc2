-- Making, altering and running an eval. Each first reads the table again, with the caller's rights.

CREATE FUNCTION start_eval(_caller caller, _name text, _definition_name text, _model text, _split text, _repeats int, _budget_usd numeric)
RETURNS uuid
LANGUAGE plpgsql AS $$
DECLARE
    _eval evals := lock_eval((eval_for(_caller, _name)).id);
    _definition definitions := definition_for(_caller, _eval.owner, _definition_name);
    _example_ids uuid[] := examples_of_split(_eval, _split);
BEGIN
    IF (_repeats BETWEEN 1 AND 100) IS NOT TRUE THEN
        PERFORM bad_input(format('repeats is %s', coalesce(_repeats::text, 'NULL')), 'Give a number from 1 to 100.');
    ELSIF cardinality(_example_ids) * _repeats > max_examples() THEN
        PERFORM past_limit(format('that is over %s runs', max_examples()), 'Ask for fewer repeats.');
    END IF;
    RETURN start_eval_run(eval_caller(_eval), _eval, _definition, model_for_eval(_definition, _model), _example_ids, _repeats, _budget_usd, NULL);
END $$;

CREATE FUNCTION as_caller_start_eval(name text, definition text, model text, split text, repeats int, budget_usd numeric) RETURNS uuid
LANGUAGE entry;

CREATE FUNCTION rescore_eval(_caller caller, _name text) RETURNS uuid
LANGUAGE plpgsql AS $$
DECLARE
    _eval evals := lock_eval((eval_for(_caller, _name)).id);
BEGIN
    PERFORM score_again(ARRAY(SELECT t.id FROM eval_trials t WHERE t.eval_id = _eval.id AND t.status <> 'answered'));
    RETURN start_eval_run(eval_caller(_eval), _eval, NULL, NULL, '{}', 1, NULL, NULL);
END $$;

CREATE FUNCTION as_caller_rescore_eval(name text) RETURNS uuid
LANGUAGE entry;

CREATE FUNCTION agents.create_eval(name text, examples regclass, options jsonb) RETURNS uuid
LANGUAGE sql RETURN load_eval(as_caller_store_eval(name, options, true, examples)::text)::uuid;
COMMENT ON FUNCTION agents.create_eval IS 'Makes an eval whose examples are the rows of a table or a view, and returns its id.';

CREATE FUNCTION agents.alter_eval(name text, options jsonb = '{}') RETURNS uuid
LANGUAGE sql RETURN as_caller_rescore_eval(load_eval(as_caller_store_eval(name, options, false)::text));
COMMENT ON FUNCTION agents.alter_eval IS
    'Merges options into an eval''s, reads its table again, and scores its stored results again. Returns the batch to wait for.';

CREATE FUNCTION agents.run_eval(name text, definition text, model text = NULL, split text = 'valid', repeats int = 1,
                                budget_usd numeric = NULL) RETURNS uuid
LANGUAGE sql RETURN as_caller_start_eval(load_eval(name), definition, model, split, repeats, budget_usd);
COMMENT ON FUNCTION agents.run_eval IS
    'Runs a definition on each example of a split that it has no result for. Returns the batch to wait for.';
