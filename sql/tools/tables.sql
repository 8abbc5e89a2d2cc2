-- Owners' own tools.

CREATE TABLE tools (
    name text NOT NULL,
    owner text NOT NULL,
    spec jsonb NOT NULL,
    -- The search path under which its function runs as a callback.
    schemas text[] NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (name, owner)
);
