-- Messages, the tasks that they make, and their answers.

CREATE TABLE message_schemas (
    owner text NOT NULL,
    name text NOT NULL,
    json_schema jsonb NOT NULL,
    description text,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (owner, name)
);

CREATE TABLE messages (
    id uuid PRIMARY KEY,
    owner text NOT NULL,
    user_id text,
    schema_type text NOT NULL,
    content jsonb NOT NULL,
    created_by_agent_id uuid,
    in_reply_to uuid,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    attachments uuid[]
);
CREATE INDEX ON messages (owner, user_id);
-- For is_schema_in_use. These three schemas never change, so their messages need no entry.
CREATE INDEX ON messages (schema_type) WHERE schema_type NOT IN ('plaintext', 'json', 'task');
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
    -- Nobody sent it. It is the turn that wake_on_reply gives an agent when a reply has come.
    is_wake boolean NOT NULL DEFAULT false,
    -- The task that resume_agent replaced with this one.
    reopens bigint,
    xact xid8 NOT NULL DEFAULT pg_current_xact_id(),
    is_shown boolean NOT NULL DEFAULT false,
    lost_runs int NOT NULL DEFAULT 0,
    outcome task_outcome,
    reply_id uuid,
    error_code error_code,
    error text,
    is_reply_seen boolean NOT NULL DEFAULT false,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    closed_at timestamptz,
    -- The transaction that closed it, or else the one that made it.
    changed_xact xid8 NOT NULL DEFAULT pg_current_xact_id(),
    -- It is a batch's row, or is done for one, and so yields to a person's message.
    is_batch boolean NOT NULL DEFAULT false,
    -- While it waits for a call that was set aside, that wait's set_aside_at.
    set_aside_at int,
    -- When its draft's latest attempt began, and the draft's text if the task was then cancelled.
    draft_at timestamptz,
    stopped_text text
    -- Leaves room on the page for a task's next version, so that showing it updates no index.
) WITH (fillfactor = 50);
CREATE INDEX ON tasks (agent_id, closed_at, id);
CREATE INDEX ON tasks (message_id);
CREATE INDEX ON tasks (owner, user_id);
-- Only a query by tree says "outcome IS NULL". Others say "closed_at IS NULL" (partial indexes, in sql/README.md).
CREATE INDEX ON tasks ((path[1])) WHERE outcome IS NULL;
CREATE INDEX ON tasks (owner) WHERE is_foreign;
CREATE INDEX ON tasks (sender_agent_id, is_reply_seen) WHERE sender_agent_id IS NOT NULL;
CREATE INDEX ON tasks (origin_id) WHERE chat_id IS NOT NULL;
CREATE INDEX ON tasks (chat_id) WHERE chat_id IS NOT NULL;
CREATE INDEX ON tasks (changed_xact);
CREATE UNIQUE INDEX ON tasks (reopens) WHERE reopens IS NOT NULL;

-- A run's answer to a task, until close_answered makes it the task's outcome.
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

-- The external runs that have exited with 0, until a worker has checked their answers.
CREATE TABLE exited_runs (run_id uuid PRIMARY KEY);

CREATE TABLE callbacks (
    task_id bigint PRIMARY KEY,
    owner text NOT NULL,
    user_id text,
    agent_id uuid NOT NULL,
    attempts int NOT NULL DEFAULT 0,
    last_error text,
    next_attempt_at timestamptz NOT NULL DEFAULT now(),
    -- Only says which queue it is in. The function that is called is the agent's.
    function text NOT NULL DEFAULT ''
);
CREATE INDEX ON callbacks (owner, function, next_attempt_at);
CREATE INDEX ON callbacks (agent_id);

CREATE TYPE agents.agent_result AS (
    agent_id uuid,
    status text,
    final_result jsonb,
    result_message_id uuid,
    error_code text,
    error text,
    message_count int,
    cost_usd numeric,
    input jsonb,
    labels jsonb
);
COMMENT ON TYPE agents.agent_result IS 'An agent''s status and latest result. cost_usd includes its descendants.';
