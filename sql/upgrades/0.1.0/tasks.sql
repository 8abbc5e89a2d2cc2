ALTER TABLE tasks ADD CHECK (outcome IN ('completed', 'failed', 'timed_out', 'cancelled'));
