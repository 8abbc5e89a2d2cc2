#!/bin/sh
# Hands its task, less the first word, to a child of the definition that the word names, and blocks until it ends.
set -eu
task=$(psql -XAt -c "SELECT content ->> 'text' FROM inbox")
if [ "$task" = end ]; then
    echo end
    exit
fi
psql -XAtq -v ON_ERROR_STOP=1 -v definition="${task%% *}" -v rest="${task#* }" <<'SQL'
SELECT spawn_agent(:'rest', :'definition') AS child \gset
SELECT :'definition' || ' ' || (final_result ->> 'text') FROM await_completion(:'child');
SQL
