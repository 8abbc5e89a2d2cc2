-- The queue, and what workers write: runs, transcripts, the ledger and workspaces.

-- A row means "look at this agent". Whether it runs is decided from its tasks, when it is claimed.
CREATE TABLE queue (
    id bigint PRIMARY KEY DEFAULT nextval('ticks'),
    owner text NOT NULL,
    agent_id uuid NOT NULL,
    needs_sandbox boolean NOT NULL,
    priority int NOT NULL,
    waiters uuid[],
    -- NULL once it is due.
    not_before timestamptz
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);
CREATE INDEX ON queue (owner, needs_sandbox, priority DESC, id) WHERE not_before IS NULL;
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
    last_seen_at timestamptz NOT NULL DEFAULT now()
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
    status text NOT NULL DEFAULT 'running',
    started_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    ended_at timestamptz,
    exit_code int,
    stdout text,
    stderr text,
    error text,
    image_digest text
);
-- As with tasks, a query by id keeps off this index by saying "status = 'running'".
CREATE UNIQUE INDEX ON runs (agent_id) WHERE ended_at IS NULL;
CREATE INDEX ON runs (agent_id, started_at);
CREATE INDEX ON runs (owner, started_at);

-- The hashes of a live run's secrets. Nobody reads them but the functions that check them.
CREATE TABLE run_keys (
    run_id uuid PRIMARY KEY,
    key_hash bytea NOT NULL UNIQUE,
    verifier text NOT NULL,
    recorder_hash bytea NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);

-- A tool call in which an agent sleeps. It lasts until that call has a result.
CREATE TABLE waits (
    agent_id uuid NOT NULL,
    call_id text NOT NULL,
    owner text NOT NULL,
    user_id text,
    tool text NOT NULL,
    waiting_for text NOT NULL,
    -- Agents, or a question or an approval.
    targets uuid[] NOT NULL,
    since timestamptz NOT NULL DEFAULT clock_timestamp(),
    until timestamptz NOT NULL,
    check_at timestamptz,
    PRIMARY KEY (agent_id, call_id)
);
CREATE INDEX ON waits USING gin (targets) WITH (fastupdate = off);
CREATE INDEX ON waits (check_at) WHERE check_at IS NOT NULL;

CREATE TABLE callbacks (
    task_id bigint PRIMARY KEY,
    owner text NOT NULL,
    user_id text,
    agent_id uuid NOT NULL,
    attempts int NOT NULL DEFAULT 0,
    last_error text,
    next_attempt_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON callbacks (owner, next_attempt_at);
CREATE INDEX ON callbacks (agent_id);

-- A piece of provider JSON, as the text that came. A writer takes a block of ids and uses them in
-- order, so a conversation of any length is named by a few ranges, such as '7-7,100-140'.
CREATE SEQUENCE item_blocks INCREMENT 16777216 MINVALUE 0;
CREATE TABLE items (
    id bigint PRIMARY KEY,
    owner text NOT NULL,
    user_id text,
    agent_id uuid NOT NULL,
    body text NOT NULL
);
CREATE INDEX ON items (agent_id);
-- Most items are a few kilobytes, which TOAST's own table and its default compression make dear.
ALTER TABLE items ALTER body SET STORAGE MAIN;
DO $$
BEGIN
    ALTER TABLE items ALTER body SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN
    NULL;
END $$;

CREATE TABLE events (
    agent_id uuid NOT NULL,
    seq int NOT NULL,
    owner text NOT NULL,
    user_id text,
    event_type text NOT NULL,
    item_ranges text NOT NULL,
    detail jsonb NOT NULL,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    PRIMARY KEY (agent_id, seq)
);
CREATE INDEX ON events (owner, user_id);

-- What has been spent under one budget: an agent's tree, an owner, or one end user of an owner.
CREATE TABLE accounts (
    -- For place_of: a list of equal keys is read oldest first, even in a backward scan.
    id uuid PRIMARY KEY WITH (deduplicate_items = off),
    owner text NOT NULL,
    user_id text,
    own_usd numeric NOT NULL DEFAULT 0,
    total_usd numeric NOT NULL DEFAULT 0,
    -- The UTC day of the last charge, and what was spent on that day and in its month.
    day date NOT NULL DEFAULT '-infinity',
    day_usd numeric NOT NULL DEFAULT 0,
    month_usd numeric NOT NULL DEFAULT 0,
    reserved_usd numeric NOT NULL DEFAULT 0,
    -- The least that a call needed which this budget refused.
    refused_usd numeric
    -- A batch reserves and settles a whole page of rows at once, and their next versions should fit beside them.
) WITH (fillfactor = 35);

CREATE TABLE reservations (
    id uuid PRIMARY KEY,
    worker_id uuid NOT NULL,
    owner text NOT NULL,
    user_id text,
    agent_id uuid NOT NULL,
    run_id uuid NOT NULL,
    account_ids uuid[] NOT NULL,
    model text NOT NULL,
    request text NOT NULL,
    cap int NOT NULL,
    input_usd numeric NOT NULL,
    output_usd numeric NOT NULL,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp()
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);

-- request and response are outlines: JSON text in which ranges of items stand between two chr(1).
CREATE TABLE ledger (
    id uuid PRIMARY KEY,
    owner text NOT NULL,
    user_id text,
    agent_id uuid NOT NULL,
    run_id uuid NOT NULL,
    model text NOT NULL,
    request text NOT NULL,
    response text,
    status_code int,
    input_tokens bigint,
    cached_input_tokens bigint,
    cache_write_tokens bigint,
    output_tokens bigint,
    input_usd numeric NOT NULL,
    output_usd numeric NOT NULL,
    estimated boolean NOT NULL,
    latency_ms int,
    created_at timestamptz NOT NULL
);
CREATE INDEX ON ledger (agent_id);
CREATE INDEX ON ledger (owner, user_id);
CREATE INDEX ON ledger USING brin (created_at) WITH (autosummarize = on);

-- A workspace is the newest change to each path. Equal chunks are kept once a tree.
CREATE TABLE file_changes (
    agent_id uuid NOT NULL,
    tick bigint NOT NULL DEFAULT nextval('ticks'),
    path text NOT NULL,
    -- NULL where the path was removed.
    entry jsonb,
    PRIMARY KEY (agent_id, tick)
);

CREATE TABLE chunks (
    root_id uuid NOT NULL,
    hash text NOT NULL,
    content bytea NOT NULL,
    PRIMARY KEY (root_id, hash)
);
