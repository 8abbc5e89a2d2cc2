-- Agents, their messages and their rights. Callers insert these rows, and never update a row that a
-- worker writes, so a transaction that a caller holds open blocks no worker.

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
    -- The grants made on spawn. They live here, so that a batch needs no three more rows an agent.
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
    -- {function, role, schemas}
    on_complete jsonb,
    -- The same, where the spawn put one in the place of the definition's.
    completion_check jsonb,
    is_daemon boolean NOT NULL,
    idempotency_key text,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON agents (owner, user_id, tick) WHERE user_id IS NOT NULL;
CREATE INDEX ON agents (owner, created_at, id);
CREATE INDEX ON agents (parent_id, created_at, id) WHERE parent_id IS NOT NULL;
CREATE INDEX ON agents (created_at) WHERE parent_id IS NULL;
CREATE INDEX ON agents (origin_id, tick) WHERE origin_id IS NOT NULL;
CREATE UNIQUE INDEX ON agents (owner, idempotency_key, user_id, spawner_id, (seal_id = id)) NULLS NOT DISTINCT
    WHERE idempotency_key IS NOT NULL;

-- How much of each agent that it descends from by forking a fork shares.
CREATE TABLE forks (
    agent_id uuid NOT NULL,
    source_id uuid NOT NULL,
    event_count int NOT NULL,
    last_item_id bigint NOT NULL,
    last_file_tick bigint NOT NULL,
    PRIMARY KEY (agent_id, source_id)
);
CREATE INDEX ON forks (source_id);

CREATE TABLE messages (
    id uuid PRIMARY KEY,
    owner text NOT NULL,
    user_id text,
    schema_type text NOT NULL,
    content jsonb NOT NULL,
    created_by_agent_id uuid,
    in_reply_to uuid,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp()
);
CREATE INDEX ON messages (owner, user_id);
CREATE INDEX ON messages (created_by_agent_id) WHERE created_by_agent_id IS NOT NULL;

-- Once a task is committed, only workers and end_external_run change it.
CREATE TABLE tasks (
    id bigint PRIMARY KEY DEFAULT nextval('ticks'),
    owner text NOT NULL,
    user_id text,
    agent_id uuid NOT NULL,
    path uuid[] NOT NULL,
    message_id uuid NOT NULL,
    -- The message belongs to another owner or end user.
    is_foreign boolean NOT NULL DEFAULT false,
    sender_agent_id uuid,
    -- The owner's message that all this work is for.
    origin_id uuid NOT NULL,
    -- The agent that was given that message, or the automation that began the work. NULL for the message's own task.
    chat_id uuid,
    -- No task of anybody's, but the turn that wake_on_reply gives an agent when a reply has come.
    is_wake boolean NOT NULL DEFAULT false,
    -- The task that resume_agent replaced with this one.
    reopens bigint,
    xact xid8 NOT NULL DEFAULT pg_current_xact_id(),
    is_shown boolean NOT NULL DEFAULT false,
    lost_runs int NOT NULL DEFAULT 0,
    -- completed, failed, timed_out or cancelled. A CHECK would be parsed anew for each spawn.
    outcome text,
    reply_id uuid,
    error_code text,
    error text,
    is_reply_seen boolean NOT NULL DEFAULT false,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    closed_at timestamptz,
    -- The transaction that closed it, or else the one that made it.
    changed_xact xid8 NOT NULL DEFAULT pg_current_xact_id()
    -- Room beside each task for its next version, so that showing it touches no index.
) WITH (fillfactor = 50);
CREATE INDEX ON tasks (agent_id, closed_at, id);
CREATE INDEX ON tasks (message_id);
CREATE INDEX ON tasks (owner, user_id);
-- The planner takes a partial index for tiny, and will scan all of it to find one row. So only a query
-- by tree says "outcome IS NULL", and any other says "closed_at IS NULL", which is the same.
CREATE INDEX ON tasks ((path[1])) WHERE outcome IS NULL;
CREATE INDEX ON tasks (owner) WHERE is_foreign;
CREATE INDEX ON tasks (sender_agent_id, is_reply_seen) WHERE sender_agent_id IS NOT NULL;
CREATE INDEX ON tasks (origin_id) WHERE chat_id IS NOT NULL;
CREATE INDEX ON tasks (chat_id) WHERE chat_id IS NOT NULL;
CREATE INDEX ON tasks (changed_xact);
CREATE UNIQUE INDEX ON tasks (reopens) WHERE reopens IS NOT NULL;

-- What a run says of a task. The host turns it into the task's outcome.
CREATE TABLE answers (
    id bigint PRIMARY KEY DEFAULT nextval('ticks'),
    task_id bigint NOT NULL,
    run_id uuid NOT NULL,
    reply_id uuid,
    failure text,
    -- NULL until the completion check has run, then '' or what it found wrong.
    verdict text
);
CREATE INDEX ON answers (task_id);

-- A cancel covers the tasks in and under its agent that are older than it; a termination covers all.
CREATE TABLE stop_requests (
    id bigint PRIMARY KEY DEFAULT nextval('ticks'),
    owner text NOT NULL,
    user_id text,
    agent_id uuid NOT NULL,
    kind text NOT NULL CHECK (kind IN ('cancel', 'terminate', 'resume')),
    is_handled boolean NOT NULL DEFAULT false
);
CREATE INDEX ON stop_requests (agent_id, id);
CREATE INDEX ON stop_requests (id) WHERE NOT is_handled;

CREATE TABLE grants (
    id bigint PRIMARY KEY DEFAULT nextval('ticks'),
    owner text NOT NULL,
    user_id text,
    -- NULL for an owner.
    grantor_agent_id uuid,
    grantee_agent_id uuid NOT NULL,
    target_agent_id uuid NOT NULL,
    capability text NOT NULL,
    token_id bigint,
    granted_at timestamptz NOT NULL DEFAULT clock_timestamp()
);
CREATE INDEX ON grants (grantee_agent_id, target_agent_id);
CREATE INDEX ON grants (target_agent_id);

CREATE TABLE tokens (
    id bigint PRIMARY KEY DEFAULT nextval('ticks'),
    hash bytea NOT NULL UNIQUE,
    owner text NOT NULL,
    user_id text,
    creator_agent_id uuid,
    target_agent_id uuid NOT NULL,
    capabilities text[] NOT NULL,
    expires_at timestamptz NOT NULL
);
CREATE INDEX ON tokens (target_agent_id);
CREATE INDEX ON tokens (creator_agent_id);

CREATE TABLE audit_log (
    id bigint PRIMARY KEY DEFAULT nextval('ticks'),
    owner text NOT NULL,
    user_id text,
    action text NOT NULL,
    actor_role text,
    actor_agent_id uuid,
    target_agent_id uuid NOT NULL,
    grantee_agent_id uuid,
    capability text,
    token_id bigint,
    -- The host of a connection, the name of an image, or what a conflict was.
    detail text,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp()
);
CREATE INDEX ON audit_log (target_agent_id);
CREATE INDEX ON audit_log (actor_agent_id);
