"""A parent that has a critic's work graded, and lets the grader read the critic for a while."""

import json

import psycopg
from psycopg.rows import dict_row

db = psycopg.connect(autocommit=True, row_factory=dict_row)


def row(query, *params):
    return db.execute(query, params).fetchone()


def ask_grader(message):
    row("SELECT send_message(%s, %s)", grader, message)
    return row("SELECT * FROM await_reply(%s)", message)["content"]


critic = row("SELECT spawn_agent('Review parser.c', 'critic') AS id")["id"]
critique = row("SELECT * FROM await_completion(%s)", critic)["result_message_id"]
grader = row("SELECT spawn_agent(definition => 'grader') AS id")["id"]

row("SELECT grant_access(%s, %s, 'read_transcript')", critic, grader)
grade = ask_grader(critique)

row("SELECT revoke_access(%s, %s, 'read_transcript')", critic, grader)
ask_grader(row("""SELECT upsert_message('plaintext', '{"text": "Look again"}') AS id""")["id"])

row("SELECT submit(%s::jsonb)", json.dumps(grade))
