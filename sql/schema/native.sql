-- The functions written in Rust that the rules call.

-- RAISE, less our private functions in the error's CONTEXT.
CREATE FUNCTION refuse(_sqlstate text, _message text, _hint text) RETURNS void
LANGUAGE c AS 'MODULE_PATHNAME', 'refuse_wrapper';

CREATE FUNCTION check_json(_what text, _json text) RETURNS void
LANGUAGE c IMMUTABLE STRICT AS 'MODULE_PATHNAME', 'check_json_wrapper';

-- With _is_new, it also refuses a schema that constrains less than it was meant to.
CREATE FUNCTION check_schema(_what text, _schema text, _is_new boolean = false) RETURNS void
LANGUAGE c IMMUTABLE STRICT AS 'MODULE_PATHNAME', 'check_schema_wrapper';

CREATE FUNCTION schema_violation(_what text, _schema text, _json text) RETURNS text
LANGUAGE c IMMUTABLE STRICT AS 'MODULE_PATHNAME', 'schema_violation_wrapper';

-- As schema_violation, with the common formats enforced.
CREATE FUNCTION result_violation(_schema text, _json text) RETURNS text
LANGUAGE c IMMUTABLE STRICT AS 'MODULE_PATHNAME', 'result_violation_wrapper';

CREATE FUNCTION may_have_notified() RETURNS boolean
LANGUAGE c AS 'MODULE_PATHNAME', 'has_notified_wrapper';
