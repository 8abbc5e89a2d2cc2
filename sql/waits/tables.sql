-- What agents sleep on: tool calls, and questions for people.

-- A tool call in which an agent sleeps, or its call to a Batch API. It lasts until that call has a result.
CREATE TABLE waits (
    agent_id uuid NOT NULL,
    call_id text NOT NULL,
    owner text NOT NULL,
    user_id text,
    tool text NOT NULL,
    waiting_for wait_reason NOT NULL,
    -- Agents, or a question or an approval.
    targets uuid[] NOT NULL,
    since timestamptz NOT NULL DEFAULT clock_timestamp(),
    until timestamptz NOT NULL,
    check_at timestamptz,
    -- The index of the call's interim result, while its agent does other work (setting_aside.sql).
    set_aside_at int,
    PRIMARY KEY (agent_id, call_id)
);
CREATE INDEX ON waits USING gin (targets) WITH (fastupdate = off);
CREATE INDEX ON waits (check_at) WHERE check_at IS NOT NULL;

-- A question or an approval. The agent sleeps in the tool call that made it.
CREATE TABLE asks (
    id uuid PRIMARY KEY,
    kind ask_kind NOT NULL,
    owner text NOT NULL,
    user_id text,
    agent_id uuid NOT NULL,
    chat_id uuid NOT NULL,
    origin_id uuid NOT NULL,
    text text,
    tool_name text,
    args jsonb,
    is_for_end_user boolean NOT NULL,
    deadline timestamptz,
    xact xid8 NOT NULL DEFAULT pg_current_xact_id(),
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    outcome ask_outcome,
    -- The answer, or the reason for a decision.
    reply text,
    decided_by text,
    closed_xact xid8,
    changed_xact xid8 GENERATED ALWAYS AS (coalesce(closed_xact, xact)) STORED,
    closed_at timestamptz,
    -- Its agent's.
    path uuid[] NOT NULL DEFAULT '{}',
    -- Whoever replied is not the chat's user. NULL if no person replied, or one did under 0.1.0.
    is_by_staff boolean
);
CREATE INDEX ON asks (agent_id);
CREATE INDEX ON asks (chat_id);
CREATE INDEX ON asks (origin_id);
CREATE INDEX ON asks (owner, user_id, outcome);
CREATE INDEX ON asks (changed_xact);
CREATE INDEX ON asks (created_at, id) WHERE outcome IS NULL;
CREATE INDEX ON asks USING gin (path) WITH (fastupdate = off) WHERE outcome IS NULL;
