CREATE TABLE stored_chunks (
    agent_id uuid NOT NULL,
    hash text NOT NULL,
    PRIMARY KEY (agent_id, hash)
);
