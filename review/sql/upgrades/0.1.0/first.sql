DO $$
BEGIN
    IF (SELECT e.extversion FROM pg_extension e WHERE e.extname = 'pg_agents') = '0.1.0' THEN
        RAISE USING ERRCODE = '55000', MESSAGE = 'the review kit needs a newer pg_agents',
            HINT = 'First run: ALTER EXTENSION pg_agents UPDATE;';
    END IF;
END $$;
