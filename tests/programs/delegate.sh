#!/bin/sh
# Counts down by handing the rest to a child, and blocks on its own connection until the child ends.
set -eu
left=$(psql -XAt -c "SELECT content ->> 'text' FROM inbox")
if [ "$left" = 0 ]; then
    echo liftoff
    exit
fi
psql -XAtq -v ON_ERROR_STOP=1 -v left="$left" <<'SQL'
SELECT spawn_agent((:left - 1)::text, 'countdown') AS child \gset
SELECT :left || ' ' || (final_result ->> 'text') FROM await_completion(:'child');
SQL
