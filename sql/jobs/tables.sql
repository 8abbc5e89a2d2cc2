-- The logins on which owners' code runs, and the jobs that are under way.

CREATE TABLE runner_logins (
    role_name text PRIMARY KEY,
    owner text NOT NULL,
    -- NULL once its worker has no more use for it.
    worker_id uuid,
    -- The database that made it, which in a copy is another.
    database_id oid NOT NULL
);
CREATE INDEX ON runner_logins (worker_id, owner);

-- A row lasts for one job, so only its own transaction ever sees it.
CREATE UNLOGGED TABLE current_jobs (
    xact xid8 PRIMARY KEY,
    -- Only run_jobs has it, so the owner's query cannot end its own job and shed its agent.
    ticket uuid NOT NULL,
    kind text NOT NULL,
    agent_id uuid,
    state jsonb
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);
-- Compressing a state would take longer than most steps do.
ALTER TABLE current_jobs ALTER state SET STORAGE EXTERNAL;
