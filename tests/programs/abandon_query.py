"""Cancels a long query as a driver does, and prints how it ended."""

import threading

import psycopg

db = psycopg.connect(autocommit=True)
# The notice says that the query has begun, so that the cancel has something to stop.
db.add_notice_handler(lambda _: threading.Thread(target=db.cancel).start())
try:
    db.execute("DO $$ BEGIN RAISE NOTICE 'begun'; PERFORM pg_sleep(600); END $$")
except psycopg.errors.QueryCanceled as error:
    print(error.diag.message_primary)
