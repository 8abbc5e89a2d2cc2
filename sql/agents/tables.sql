-- Agents. Callers insert these rows, and never update a row that a worker writes, so a transaction that a
-- caller holds open blocks no worker.

CREATE TABLE agents (
    id uuid PRIMARY KEY,
    tick bigint NOT NULL DEFAULT nextval('ticks'),
    owner text NOT NULL,
    user_id text,
    name text,
    parent_id uuid,
    root_id uuid NOT NULL,
    -- The root first, the agent itself last.
    path uuid[] NOT NULL,
    -- How many agents led to this one: its ancestors, or those whose writes fired its trigger.
    depth int NOT NULL,
    -- The ancestors that have work of their own, and so may block on this agent.
    waiters uuid[],
    -- The grants made on spawn. Keeping them here saves three rows of grants for each agent.
    parent_capabilities text[] NOT NULL,
    -- The top of the sealed subtree that holds this agent.
    seal_id uuid,
    -- If an agent spawned this one: which, for which of its messages, and for which of the owner's.
    spawner_id uuid,
    cause_id uuid,
    origin_id uuid,
    definition_ref bigint NOT NULL,
    definition_kind text NOT NULL,
    model text,
    input_message_id uuid,
    input_schema jsonb,
    output_schema jsonb,
    output_schema_type text NOT NULL,
    -- By definition ref, the two columns above as they were, for a run that began before set_definition.
    earlier_outputs jsonb,
    type_config jsonb,
    labels jsonb NOT NULL,
    budget_usd numeric,
    budget_period text,
    timeout_seconds int NOT NULL,
    priority int NOT NULL,
    run_at timestamptz,
    -- {function, role, schemas}, where role is an owner's key.
    on_complete jsonb,
    -- The same, if the spawn overrode the definition's check.
    completion_check jsonb,
    is_daemon boolean NOT NULL,
    idempotency_key text,
    created_at timestamptz NOT NULL DEFAULT now(),
    -- Set for a trigger's agent: whether its result is to be written to its row.
    writes_row boolean,
    -- The options of these names. NULL leaves it to the definition.
    batch_api boolean,
    stream boolean
);
CREATE INDEX ON agents (owner, user_id, tick) WHERE user_id IS NOT NULL;
CREATE INDEX ON agents (owner, created_at, id);
CREATE INDEX ON agents (parent_id, created_at, id) WHERE parent_id IS NOT NULL;
CREATE INDEX ON agents (created_at) WHERE parent_id IS NULL;
-- A view's name has a leak barrier, and so can use only this index's condition.
CREATE INDEX ON agents (owner) WHERE name IS NOT NULL;
-- For is_schema_in_use. An agent has an entry only if its results have a registered schema.
CREATE INDEX ON agents (output_schema_type) WHERE output_schema_type NOT IN ('plaintext', 'json', 'task');
CREATE INDEX ON agents (origin_id, tick) WHERE origin_id IS NOT NULL;
CREATE UNIQUE INDEX ON agents (owner, idempotency_key, user_id, spawner_id, (seal_id = id)) NULLS NOT DISTINCT
    WHERE idempotency_key IS NOT NULL;

-- How much a fork shares of its source, and of its source's sources.
CREATE TABLE forks (
    agent_id uuid NOT NULL,
    source_id uuid NOT NULL,
    event_count int NOT NULL,
    last_item_id bigint NOT NULL,
    last_file_tick bigint NOT NULL,
    -- Its chat shows the source's tasks that are older than this one, as they were at that time. NULL for an agent's fork.
    next_task_id bigint,
    history_until timestamptz,
    PRIMARY KEY (agent_id, source_id)
);
CREATE INDEX ON forks (source_id);

-- A cancel covers the tasks in and under its agent that are older than it; a termination covers all.
CREATE TABLE stop_requests (
    id bigint PRIMARY KEY DEFAULT nextval('ticks'),
    owner text NOT NULL,
    user_id text,
    agent_id uuid NOT NULL,
    kind stop_kind NOT NULL,
    is_handled boolean NOT NULL DEFAULT false
);
CREATE INDEX ON stop_requests (agent_id, id);
CREATE INDEX ON stop_requests (id) WHERE NOT is_handled;

-- What went wrong for an agent without failing its task.
CREATE TABLE warnings (
    id bigint PRIMARY KEY DEFAULT nextval('ticks'),
    owner text NOT NULL,
    user_id text,
    agent_id uuid NOT NULL,
    text text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp()
);
CREATE INDEX ON warnings (agent_id, created_at);
CREATE INDEX ON warnings (owner, user_id);
