#!/bin/sh
# Logs in with one startup setting after another, and prints what the session has or why it was refused.
show() {
    name=$1
    shift
    env "$@" psql -XAtc "SHOW $name" 2>&1 | sed -n 's/.*FATAL: *//; 1p'
}
show application_name PGAPPNAME=mine
show application_name PGOPTIONS='-c application_name=hidden' PGAPPNAME=mine
show client_encoding PGCLIENTENCODING=LATIN1
show TimeZone PGTZ=Asia/Tokyo
show search_path PGOPTIONS='-c search_path="café\ noir",public'
show transaction_read_only PGOPTIONS='--default-transaction-read-only=on -cjit=off'
show work_mem PGOPTIONS='-c work_mem=1GB'
show geqo PGGEQO=off
show DateStyle PGOPTIONS='-c datestyle=nonsense'
show post_auth_delay PGOPTIONS='--Post-Auth-Delay=1'
show post_auth_delay PGOPTIONS='-W 1'
