-- What the plain install has in place of the simplest native functions.

-- Only native code can leave our private functions out of an error's CONTEXT.
CREATE FUNCTION refuse(_sqlstate text, _message text, _hint text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    RAISE USING ERRCODE = _sqlstate, MESSAGE = coalesce(_message, ''), HINT = coalesce(_hint, '');
END $$;

CREATE FUNCTION may_have_notified() RETURNS boolean
LANGUAGE sql RETURN true;
