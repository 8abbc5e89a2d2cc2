-- A system prompt and a tool list are often most of a request, and the same for every agent of a definition. So those
-- agents share one copy. The worker makes its id from a hash of its text and its holder, and it is never deleted.

CREATE FUNCTION is_shared_item(_id bigint) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN _id >= 4611686018427387904;

-- Stands for the agent of a shared item. A trigger has its own, since its schema is part of the prompt.
CREATE FUNCTION item_holder(_agent agents, _definition_ref bigint) RETURNS uuid
LANGUAGE sql STABLE PARALLEL SAFE
RETURN hashed_id(convert_to(concat(_definition_ref, ' ', CASE WHEN (_agent).writes_row IS NOT NULL THEN (_agent).parent_id END, ' ',
                                   (_agent).owner), 'UTF8'));

-- Not if an agent or a spawn wrote some of its prompt, which must be deleted with it. An end user sees only her own items.
CREATE FUNCTION may_share_items(_agent agents, _definition definitions) RETURNS boolean
LANGUAGE sql STABLE
RETURN (_definition).kind = 'loop' AND (_definition).author_agent_id IS NULL AND (_agent).user_id IS NULL AND NOT (_agent).is_daemon
   AND ((_agent).output_schema IS NULL OR (_agent).writes_row IS NOT NULL
        OR (_definition).spec -> 'output_schema' IN ((_agent).output_schema, to_jsonb((_agent).output_schema_type)));

-- Stores the shared items that these calls name, unless they are there.
CREATE FUNCTION store_shared_items(_call_ids uuid[], _ids bigint[], _bodies text[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _missing bigint[] := ARRAY(SELECT named.id FROM (SELECT DISTINCT id FROM unnest(_ids) id WHERE is_shared_item(id) OFFSET 0) named
                               WHERE (SELECT true FROM items i WHERE i.id = named.id) IS NULL);
BEGIN
    IF _missing <> '{}' THEN
        INSERT INTO items
        SELECT DISTINCT ON (i.id) i.id, r.owner, NULL, (SELECT item_holder(a, r.definition_ref) FROM agents a WHERE a.id = r.agent_id), i.body
        FROM (SELECT unnest(_call_ids), unnest(_ids), unnest(_bodies)) i(call_id, id, body)
        CROSS JOIN LATERAL (SELECT r.* FROM runs r WHERE r.id = (SELECT v.run_id FROM reservations v WHERE v.id = i.call_id) OFFSET 0) r
        WHERE i.id = ANY (_missing)
        ON CONFLICT DO NOTHING;
    END IF;
END $$;

CREATE FUNCTION readable_item_holders() RETURNS uuid[]
LANGUAGE plpgsql STABLE PARALLEL RESTRICTED SECURITY DEFINER SET search_path = agents_private, pg_temp AS $$
DECLARE
    _readable uuid[] := readable_agents();
BEGIN
    RETURN ARRAY(SELECT DISTINCT (SELECT item_holder(a, r.definition_ref) FROM agents a WHERE a.id = r.agent_id)
                 FROM runs r WHERE r.agent_id = ANY (_readable));
END $$;
