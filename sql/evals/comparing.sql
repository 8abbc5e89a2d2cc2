-- Comparing two definitions, example by example.

CREATE TYPE contender AS (definition_id text, model text);

-- With no model, it is the one that the definition has been run on, or else the one that run_eval would pick.
CREATE FUNCTION contender_for(_caller caller, _eval evals, _name text, _model text, _split text) RETURNS contender
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _definition definitions := definition_for(_caller, _eval.owner, _name);
    _models text[] := ARRAY(SELECT DISTINCT t.model FROM example_totals t
                            WHERE (t.eval_id, t.definition_id, t.split) = (_eval.id, _definition.id, _split) AND t.score IS NOT NULL);
BEGIN
    _model := coalesce(_model, CASE WHEN cardinality(_models) = 1 THEN _models[1] END, model_for_eval(_definition, NULL));
    PERFORM wrong_state(t.score_error, 'Fix that, and run_eval scores the results at no cost.') FROM example_totals t
    WHERE (t.eval_id, t.definition_id, t.split) = (_eval.id, _definition.id, _split) AND t.model = _model AND t.unscored > 0;
    IF _model <> ALL (_models) THEN
        PERFORM wrong_state(format('the definition "%s" has no scores on the split "%s" with the model "%s"', left(_name, 100), left(_split, 100), left(_model, 100)),
            CASE WHEN _models = '{}' THEN 'Call run_eval, and wait for it.' ELSE format('It has been run on: %s.', array_to_string(_models, ', ')) END);
    END IF;
    RETURN (_definition.id, _model)::contender;
END $$;

-- The examples on which both have a score.
CREATE FUNCTION paired_scores(_caller caller, _name text, _a text, _b text, _split text, _model_a text, _model_b text)
RETURNS TABLE (example_id uuid, weight numeric, score_a numeric, score_b numeric, a contender, b contender)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _eval evals := eval_for(_caller, _name, true);
    _first contender := contender_for(_caller, _eval, _a, _model_a, as_split(_split));
    _second contender := contender_for(_caller, _eval, _b, _model_b, as_split(_split));
BEGIN
    RETURN QUERY
    SELECT s.example_id, min(s.weight), min(s.score) FILTER (WHERE c.is_first), min(s.score) FILTER (WHERE NOT c.is_first), _first, _second
    FROM (VALUES (true, _first), (false, _second)) c(is_first, who), example_scores(_eval.id, (c.who).definition_id, (c.who).model) s
    WHERE s.split = as_split(_split) GROUP BY s.example_id HAVING count(*) = 2;
END $$;

CREATE FUNCTION compare_definitions(_caller caller, _name text, _a text, _b text, _split text, _model_a text, _model_b text)
RETURNS TABLE (examples bigint, score_a numeric, score_b numeric, difference numeric, low numeric, high numeric, better bigint, worse bigint)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT s.examples, (agents.score_interval(s.a, s.weights)).score, (agents.score_interval(s.b, s.weights)).score, d.*, s.better, s.worse
    FROM (SELECT count(*) AS examples, array_agg(p.weight) AS weights, array_agg(p.score_a) AS a, array_agg(p.score_b) AS b,
                 array_agg(p.score_b - p.score_a) AS differences,
                 count(*) FILTER (WHERE p.score_b > p.score_a) AS better, count(*) FILTER (WHERE p.score_b < p.score_a) AS worse
          FROM paired_scores(_caller, _name, _a, _b, _split, _model_a, _model_b) p) s,
         agents.score_interval(s.differences, s.weights, -1) d;
END $$;

CREATE FUNCTION agents.compare_definitions(name text, a text, b text, split text = 'valid', model_a text = NULL, model_b text = NULL)
RETURNS TABLE (examples bigint, score_a numeric, score_b numeric, difference numeric, low numeric, high numeric, better bigint, worse bigint)
LANGUAGE entry;
COMMENT ON FUNCTION agents.compare_definitions IS
    'How much higher b scores than a on the examples that both have run, with a paired 95% interval. better and worse count b''s examples.';

-- Of several repeats, it shows the lower one's worst run and the higher one's best.
CREATE FUNCTION eval_differences(_caller caller, _name text, _a text, _b text, _split text, _model_a text, _model_b text)
RETURNS TABLE (row_key jsonb, input jsonb, expected jsonb, score_a numeric, score_b numeric, result_a jsonb, result_b jsonb,
               feedback_a text, feedback_b text, agent_a uuid, agent_b uuid)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT x.key, x.input, x.expected, trim_scale(round(p.score_a, 6)), trim_scale(round(p.score_b, 6)), a.result, b.result,
           coalesce(a.feedback, a.error), coalesce(b.feedback, b.error), a.agent_id, b.agent_id
    FROM paired_scores(_caller, _name, _a, _b, _split, _model_a, _model_b) p,
         LATERAL (SELECT * FROM eval_examples x WHERE x.id = p.example_id OFFSET 0) x,
         trial_to_show(p.example_id, p.a, p.score_b - p.score_a) a, trial_to_show(p.example_id, p.b, p.score_a - p.score_b) b
    WHERE p.score_a <> p.score_b ORDER BY abs(p.score_b - p.score_a) DESC, x.place;
END $$;

-- A contender's worst run on an example if it is behind there, and otherwise its best.
CREATE FUNCTION trial_to_show(_example_id uuid, _contender contender, _behind_by numeric) RETURNS SETOF eval_trials
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT * FROM eval_trials t
    WHERE (t.example_id, unindexed(t.definition_id), t.model) = (_example_id, (_contender).definition_id, (_contender).model) AND t.score IS NOT NULL
    ORDER BY t.score * _behind_by, t.repeat LIMIT 1;
END;

CREATE FUNCTION agents.eval_differences(name text, a text, b text, split text = 'valid', model_a text = NULL, model_b text = NULL)
RETURNS TABLE (row_key jsonb, input jsonb, expected jsonb, score_a numeric, score_b numeric, result_a jsonb, result_b jsonb,
               feedback_a text, feedback_b text, agent_a uuid, agent_b uuid)
LANGUAGE entry;
COMMENT ON FUNCTION agents.eval_differences IS 'The examples on which two definitions score differently, the largest difference first.';
