-- The ids of agents, runs and messages. Those of one period share their first byte, so that recent work touches a
-- 256th of each index's pages. After a checkpoint, every page that is touched goes into the WAL whole.

-- The next three bytes scatter the ticks of a period, so the eight digits that people see of an id differ. The rest is random.
-- The server's start is mixed in, or else staging's short ids would all name agents in production too.
CREATE FUNCTION id_at(_tick bigint) RETURNS uuid
LANGUAGE sql
RETURN (lpad(to_hex(((_tick >> 16 & 255) << 24 | ((_tick & 2147483647) * 2654435761 >> 8 & 16777215))
                    # ((date_part('epoch', pg_postmaster_start_time()) * 1e6)::bigint & 4294967295)), 8, '0')
        || right(gen_random_uuid()::text, 28))::uuid;

CREATE FUNCTION id_near(_agent_id uuid) RETURNS uuid
LANGUAGE sql RETURN (left(_agent_id::text, 2) || right(gen_random_uuid()::text, 34))::uuid;

CREATE FUNCTION hashed_id(_bytes bytea) RETURNS uuid
LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN encode(substr(sha256(_bytes), 1, 16), 'hex')::uuid;
