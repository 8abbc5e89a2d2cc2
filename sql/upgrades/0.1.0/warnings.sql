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
