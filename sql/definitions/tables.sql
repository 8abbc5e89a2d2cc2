-- What agents are made from.

-- Built-ins have negative refs, which stay the same through a dump and restore.
CREATE TABLE definitions (
    ref bigint PRIMARY KEY DEFAULT nextval('ticks'),
    id text NOT NULL,
    owner text NOT NULL,
    author_agent_id uuid,
    spec jsonb NOT NULL,
    -- The search path under which the definition's callbacks run.
    schemas text[] NOT NULL DEFAULT '{}',
    kind text NOT NULL GENERATED ALWAYS AS (
        CASE WHEN spec ->> 'sandbox' = 'external' THEN 'external'
             WHEN spec ? 'command' OR spec ->> 'loop' = 'image' THEN 'program'
             WHEN spec ->> 'sandbox' = 'isolated' OR spec -> 'tools' ? 'exec' THEN 'sandboxed_loop'
             ELSE 'loop' END) STORED,
    created_at timestamptz NOT NULL DEFAULT now(),
    UNIQUE NULLS NOT DISTINCT (owner, id, author_agent_id)
);
CREATE INDEX ON definitions (id);
CREATE INDEX ON definitions (author_agent_id) WHERE author_agent_id IS NOT NULL;

CREATE TABLE definition_names (
    owner text NOT NULL,
    name text NOT NULL,
    ref bigint NOT NULL,
    PRIMARY KEY (owner, name)
);
CREATE INDEX ON definition_names (ref);

-- The definitions that each name has pointed at before.
CREATE TABLE definition_history (
    owner text NOT NULL,
    name text NOT NULL,
    ref bigint NOT NULL,
    replaced_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    PRIMARY KEY (owner, ref, name)
);
CREATE INDEX ON definition_history (name);
