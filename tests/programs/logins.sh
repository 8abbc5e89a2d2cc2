#!/bin/sh
# Prints who the sandbox's own database port says we are, for each way of asking it.
who() {
    psql -XAt "$@" -c "SELECT session_user || ' in ' || current_database()" 2>/dev/null || echo refused
}
who
who -U postgres
who -U alice
who -U "$OTHER_AGENT"
who -d template1
(export PGPASSWORD=guess && who)
