-- Schemas. The files in order.txt, joined, are the install script.

SET LOCAL search_path = pg_catalog, pg_temp;

CREATE SCHEMA review;
COMMENT ON SCHEMA review IS 'Measures how well a code-review agent finds known issues, and lets another agent improve it.';

CREATE SCHEMA review_private;
COMMENT ON SCHEMA review_private IS 'The rules behind the schema review. It changes between versions.';

-- From here on, a new object with a bare name is a private one.
SET LOCAL search_path = review_private, review, pg_temp;
