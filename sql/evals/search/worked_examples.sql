-- Worked examples: training examples with their right answers, at the end of a definition's instructions.

CREATE FUNCTION worked_heading() RETURNS text
LANGUAGE sql IMMUTABLE RETURN E'\n\nExamples of inputs, with their right results:';

-- Those of these examples that are short, and whose answer is known. That is what is expected if it is a whole result,
-- and otherwise a result that has had the full score in this search.
CREATE FUNCTION worked_examples(_search searches, _ids uuid[]) RETURNS TABLE (id uuid, place bigint, input jsonb, answer jsonb, text text)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT e.id, e.place, e.input, known.answer, shown.text
    FROM search_examples(_search, 'train', _ids) e,
    LATERAL (SELECT CASE
        WHEN CASE WHEN (_search).output_schema IS NULL THEN e.expected = jsonb_build_object('text', e.expected ->> 'text')
                  ELSE e.expected IS NOT NULL AND result_violation((_search).output_schema::text, e.expected::text) IS NULL END
        THEN e.expected
        ELSE (SELECT r.result FROM candidates c, candidate_results(_search, c, 'train', ARRAY[e.id]) r
              WHERE c.search_id = (_search).id AND e.id = ANY (c.train_ids) AND r.score = 1 ORDER BY c.number LIMIT 1) END
        OFFSET 0) known(answer),
    LATERAL (SELECT format(E'\n\nInput: %s\nResult: %s', e.input,
                           coalesce(CASE WHEN (_search).output_schema IS NULL THEN known.answer ->> 'text' END, known.answer::text))) shown(text)
    WHERE known.answer IS NOT NULL AND length(shown.text) <= 4000;
END;

-- The parent's worked examples, then the failures, then examples of the answers that those show least. Past max_examples
-- or 16,000 characters, the oldest go. New ones go last, so a provider's cache still has the prompt's start.
CREATE FUNCTION choose_worked_examples(_search searches, _candidate candidates) RETURNS uuid[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _old uuid[] := (candidate_at(_search, _candidate.parent)).worked_ids;
    _seed text := format('%s/%s', _search.options -> 'seed', _candidate.number);
    -- The other half is where it finds failures.
    _most int := least((_search.options -> 'max_examples')::int, cardinality(_search.train_order) / 2);
    _pool uuid[] := ARRAY(SELECT DISTINCT unnest(_old || _candidate.failure_ids || _search.train_order[:500]));
BEGIN
    RETURN ARRAY(
        WITH pool AS (
            SELECT w.id, w.answer, length(w.text) AS size, array_position(_old, w.id) AS old_place,
                   w.id = ANY (_candidate.failure_ids) AS is_failure, shuffle_key(_seed, w.input) AS shuffled
            FROM worked_examples(_search, _pool) w
        ), ranked AS (
            SELECT p.*, row_number() OVER (PARTITION BY p.answer ORDER BY p.old_place, p.is_failure DESC, p.shuffled) AS nth_of_answer FROM pool p
        ), chosen AS (
            SELECT * FROM ranked r WHERE r.old_place IS NOT NULL
            UNION ALL
            (SELECT * FROM ranked r WHERE r.old_place IS NULL ORDER BY r.is_failure DESC, r.nth_of_answer, r.shuffled
             LIMIT least(CASE WHEN _old = '{}' THEN 16 ELSE 8 END, _most))
        ), measured AS (
            SELECT c.*, count(*) OVER newest_first AS count, sum(c.size) OVER newest_first AS total_size FROM chosen c
            WINDOW newest_first AS (ORDER BY c.old_place DESC, c.is_failure DESC, c.nth_of_answer, c.shuffled))
        SELECT m.id FROM measured m WHERE m.count <= _most AND m.total_size <= 16000 ORDER BY m.old_place, m.shuffled);
END $$;

CREATE FUNCTION with_worked_examples(_search searches, _instructions text, _ids uuid[]) RETURNS text
LANGUAGE sql STABLE
RETURN concat(_instructions, worked_heading() || (SELECT string_agg(w.text, '' ORDER BY w.place) FROM worked_examples(_search, _ids) w));

-- The reverse, so that a search which begins with another's result adds no second list.
CREATE FUNCTION split_worked_examples(_search searches, _text text, OUT instructions text, OUT ids uuid[])
LANGUAGE plpgsql STABLE AS $$
BEGIN
    instructions := split_part(coalesce(_text, ''), worked_heading(), 1);
    ids := ARRAY(SELECT w.id FROM worked_examples(_search, _search.train_order) w
                 WHERE instructions <> _text AND strpos(_text, w.text) > 0 ORDER BY strpos(_text, w.text));
    -- Someone has edited the list, or its examples have changed. It is all instructions then.
    IF with_worked_examples(_search, instructions, ids) <> _text THEN
        instructions := _text;
        ids := '{}';
    END IF;
END $$;
