ALTER TABLE tasks ALTER outcome TYPE task_outcome USING outcome::task_outcome,
    ALTER error_code TYPE error_code USING error_code::error_code;
ALTER TABLE runs ALTER status DROP DEFAULT, ALTER status TYPE run_status USING status::run_status, ALTER status SET DEFAULT 'running';
ALTER TABLE stop_requests DROP CONSTRAINT stop_requests_kind_check, ALTER kind TYPE stop_kind USING kind::stop_kind;
ALTER TABLE waits ALTER waiting_for TYPE wait_reason USING waiting_for::wait_reason;
ALTER TABLE asks DROP CONSTRAINT asks_kind_check, ALTER kind TYPE ask_kind USING kind::ask_kind,
    DROP CONSTRAINT asks_outcome_check, ALTER outcome TYPE ask_outcome USING outcome::ask_outcome;
CREATE INDEX ON asks (created_at, id) WHERE outcome IS NULL;
CREATE INDEX ON asks USING gin (path) WITH (fastupdate = off) WHERE outcome IS NULL;
ALTER TABLE events ALTER event_type TYPE event_type USING event_type::event_type;

DROP INDEX server_runs_server_id_idx, server_runs_worker_id_idx;
ALTER TABLE server_runs DROP CONSTRAINT server_runs_status_check, ALTER status DROP DEFAULT,
    ALTER status TYPE server_status USING status::server_status, ALTER status SET DEFAULT 'running';
CREATE UNIQUE INDEX ON server_runs (server_id) WHERE status = 'running';
CREATE INDEX ON server_runs (worker_id) WHERE status = 'running';

ALTER TABLE automations RENAME CONSTRAINT automations_kind_check TO kind_is_known;

-- A new type discards a column's statistics.
ANALYZE tasks (outcome), runs (status), events (event_type);
