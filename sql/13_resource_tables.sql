-- What agents share besides messages. Rights on a resource are rows of grants, as on an agent.

CREATE TABLE resources (
    id uuid PRIMARY KEY,
    tick bigint NOT NULL DEFAULT nextval('ticks'),
    owner text NOT NULL,
    user_id text,
    kind text NOT NULL CHECK (kind IN ('volume', 'mcp_server', 'k8s_scope')),
    -- Where a volume is mounted, or what a server's or a scope's tools are prefixed with.
    name text NOT NULL,
    spec jsonb NOT NULL,
    -- NULL, with an empty path, for an owner's.
    creator_agent_id uuid,
    path uuid[] NOT NULL,
    seal_id uuid,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp()
);
CREATE INDEX ON resources (owner, user_id);
CREATE INDEX ON resources USING gin (path) WITH (fastupdate = off);

-- The servers and scopes whose tools an agent is shown. A grant alone would let any agent put words in its prompt.
CREATE TABLE attachments (
    agent_id uuid NOT NULL,
    resource_id uuid NOT NULL,
    -- What its tools' names begin with. The row outlives the resource, so that a name never comes to mean another.
    prefix text NOT NULL,
    PRIMARY KEY (agent_id, resource_id)
);
