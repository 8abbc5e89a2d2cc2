-- The queue, the workers and their runs.

-- A row means "look at this agent". Whether it runs is decided from its tasks, when it is claimed.
CREATE TABLE queue (
    id bigint PRIMARY KEY DEFAULT nextval('ticks'),
    owner text NOT NULL,
    agent_id uuid NOT NULL,
    needs_sandbox boolean NOT NULL,
    priority int NOT NULL,
    waiters uuid[],
    -- NULL once it is due.
    not_before timestamptz,
    -- The end user's account, since a row may outlive its agent and must hold no name. Nil for none.
    end_user uuid NOT NULL DEFAULT '00000000-0000-0000-0000-000000000000',
    is_batch boolean NOT NULL DEFAULT false,
    -- A claim queues the agent again if this is not its definition.
    definition_ref bigint NOT NULL DEFAULT 0,
    -- '' for the default.
    model text NOT NULL DEFAULT '',
    -- The account on which it sleeps until there is room, or nil, and that budget's contested_usd at the time.
    budget_id uuid NOT NULL DEFAULT '00000000-0000-0000-0000-000000000000',
    contested_usd numeric
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);
CREATE INDEX queue_lanes ON queue (owner, budget_id, definition_ref, model, is_batch, needs_sandbox, end_user, (-priority), id)
    WHERE not_before IS NULL;
CREATE INDEX ON queue (agent_id) WHERE budget_id <> '00000000-0000-0000-0000-000000000000';
CREATE INDEX ON queue (not_before) WHERE not_before IS NOT NULL;
CREATE INDEX ON queue USING gin (waiters) WITH (fastupdate = off) WHERE waiters IS NOT NULL;

-- One lease covers all of a worker's runs and reservations. A worker without a row is dead for good.
CREATE TABLE workers (
    id uuid PRIMARY KEY,
    host text NOT NULL,
    version text NOT NULL,
    max_running int NOT NULL,
    allowed_hosts text[] NOT NULL,
    k8s_scopes jsonb NOT NULL,
    lease interval NOT NULL,
    started_at timestamptz NOT NULL DEFAULT now(),
    last_seen_at timestamptz NOT NULL DEFAULT now(),
    -- {owner: {a secret's name: its hosts}}
    secrets jsonb NOT NULL DEFAULT '{}'
);

CREATE TABLE runs (
    id uuid PRIMARY KEY,
    owner text NOT NULL,
    user_id text,
    agent_id uuid NOT NULL,
    path uuid[] NOT NULL,
    waiters uuid[],
    definition_ref bigint NOT NULL,
    model text,
    -- The tasks that were open when it began.
    task_ids bigint[] NOT NULL,
    -- A cancel that is newer than this stops the run.
    tick bigint NOT NULL,
    -- NULL for an external run, which has a deadline instead.
    worker_id uuid,
    deadline timestamptz,
    role_oid oid,
    status run_status NOT NULL DEFAULT 'running',
    started_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    ended_at timestamptz,
    exit_code int,
    stdout text,
    stderr text,
    error text,
    image_digest text,
    -- The database that made its role, which in a copy is another.
    role_database_id oid,
    priority int NOT NULL DEFAULT 0,
    -- All its tasks are a batch's.
    is_batch boolean NOT NULL DEFAULT false,
    -- The account on which its agent slept.
    budget_id uuid
);
-- A query by id avoids this index by saying "status = 'running'" (partial indexes, in sql/README.md).
CREATE UNIQUE INDEX ON runs (agent_id) WHERE ended_at IS NULL;
CREATE INDEX ON runs (agent_id, started_at);
CREATE INDEX ON runs (owner, started_at);
CREATE INDEX ON runs (owner, user_id) WHERE user_id IS NOT NULL;

-- The hashes of a live run's secrets. Nobody reads them but the functions that check them.
CREATE TABLE run_keys (
    run_id uuid PRIMARY KEY,
    key_hash bytea NOT NULL UNIQUE,
    -- Only a dump of 0.1.0 has one.
    verifier text,
    recorder_hash bytea NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);
