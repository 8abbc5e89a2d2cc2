-- What agents are made from: models, definitions, message schemas, tools and owners' limits.
--
-- No table here or later has a foreign key. An uncommitted child row would block the workers, so
-- the functions keep references whole instead. Roles are stored by name, so that a dump restores.
-- The owner of a built-in is ''.

-- One counter orders agents, tasks and stop requests against each other.
CREATE SEQUENCE ticks;

CREATE TABLE models (
    model text NOT NULL,
    source text NOT NULL CHECK (source IN ('shipped', 'refreshed', 'registered')),
    revision bigint NOT NULL DEFAULT nextval('ticks'),
    api text NOT NULL,
    input_usd_per_mtok numeric NOT NULL,
    output_usd_per_mtok numeric NOT NULL,
    options jsonb NOT NULL,
    PRIMARY KEY (model, source)
);

CREATE TABLE default_models (
    chosen_by text PRIMARY KEY CHECK (chosen_by IN ('admin', 'worker')),
    model text NOT NULL
);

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
CREATE INDEX ON definitions (author_agent_id) WHERE author_agent_id IS NOT NULL;

CREATE TABLE definition_names (
    owner text NOT NULL,
    name text NOT NULL,
    ref bigint NOT NULL,
    PRIMARY KEY (owner, name)
);

CREATE TABLE message_schemas (
    owner text NOT NULL,
    name text NOT NULL,
    json_schema jsonb NOT NULL,
    description text,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (owner, name)
);

CREATE TABLE tools (
    name text NOT NULL,
    owner text NOT NULL,
    spec jsonb NOT NULL,
    -- The search path under which its function runs as a callback.
    schemas text[] NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (name, owner)
);

-- The row of the owner '' holds the defaults.
CREATE TABLE owner_limits (
    owner text PRIMARY KEY,
    daily_budget_usd numeric,
    user_daily_budget_usd numeric,
    max_running int,
    max_depth int,
    max_descendants int,
    require_user_id boolean
);
