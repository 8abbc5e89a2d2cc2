-- The built-in schemas and definitions, and the default limits.

INSERT INTO message_schemas (owner, name, json_schema, description) VALUES
('', 'plaintext', '{"type": "object", "required": ["text"], "properties": {"text": {"type": "string"}}}', 'Text.'),
('', 'json', 'true', 'Any JSON.'),
('', 'task', '{"type": "object", "required": ["text", "input"], "properties": {"text": {"type": "string"}}}',
 'A prompt with its input.'),
('', 'structured_critique',
 '{"type": "object", "required": ["issues"],
   "properties": {"issues": {"type": "array"}, "notes_md": {"type": ["string", "null"]}}}',
 'The issues that a critic found, and its notes in Markdown.'),
('', 'structured_grade',
 '{"type": "object", "required": ["recall", "precision"],
   "properties": {"recall": {"type": "number", "minimum": 0, "maximum": 1},
                  "precision": {"type": "number", "minimum": 0, "maximum": 1}}}',
 'How well a critique did.');

WITH builtin(ref, name, spec) AS (VALUES
    (-1, 'basic', '{"description": "Answers from its task alone, with no tools."}'::jsonb),
    (-2, 'general', jsonb_build_object(
        'description', 'Runs commands and SQL, and leads a team of agents.', 'tools', builtin_tools()))
), stored AS (
    INSERT INTO definitions (ref, id, owner, spec) SELECT b.ref, hash_of(b.spec), '', b.spec FROM builtin b)
INSERT INTO definition_names SELECT '', b.name, b.ref FROM builtin b;

INSERT INTO owner_limits (owner, daily_budget_usd, max_depth, max_descendants, require_user_id)
VALUES ('', 50, 8, 1000, false);
