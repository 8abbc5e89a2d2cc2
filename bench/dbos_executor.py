"""A DBOS executor with two queued workflows: one model call, and two with a transaction between them.
It serves until its input ends.

Usage: dbos_executor.py CONCURRENCY POLL_SECONDS [STARTS_A_SECOND], where a concurrency of 0 is no limit.
The benchmark enqueues with DBOS's own SQL function.
"""

import json
import os
import sys
import uuid
from typing import Any

import urllib3
from dbos import DBOS, SQLAlchemyDatasource
from sqlalchemy import text

CONCURRENCY, POLL_SECONDS = int(sys.argv[1]), float(sys.argv[2])
STARTS_A_SECOND = int(sys.argv[3]) if len(sys.argv) > 3 else None
URL = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
# A bare client with kept connections, so that DBOS is not charged for the time of a provider's SDK.
HTTP = urllib3.PoolManager(
    maxsize=CONCURRENCY or 1, headers={"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
)
DATA = SQLAlchemyDatasource.create(os.environ["DATABASE_URL"], {"pool_size": 4, "max_overflow": 0})
QUERY = {"type": "object", "properties": {"query": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "sql", "parameters": QUERY}}]


@DBOS.step(retries_allowed=STARTS_A_SECOND is not None, max_attempts=5)
def call_model(prompt: str) -> str:
    body = {"model": "bench", "messages": [{"role": "user", "content": prompt}]}
    return str(HTTP.request("POST", URL, json=body).json()["choices"][0]["message"]["content"])


@DBOS.workflow(name="agent")
def agent(prompt: str) -> str:
    return call_model(prompt)


@DBOS.step()
def converse(messages: list[Any]) -> Any:
    body = {"model": "bench", "messages": messages, "tools": TOOLS}
    return HTTP.request("POST", URL, json=body).json()["choices"][0]["message"]


@DATA.transaction(isolation_level="READ COMMITTED")
def run_query(query: str) -> str:
    return str(DATA.sql_session().execute(text(query)).scalar_one())


@DBOS.workflow(name="reader")
def reader(prompt: str) -> str:
    messages = [{"role": "user", "content": prompt}]
    reply = converse(messages)
    call = reply["tool_calls"][0]
    note = run_query(json.loads(call["function"]["arguments"])["query"])
    answer = converse([*messages, reply, {"role": "tool", "tool_call_id": call["id"], "content": note}])
    if answer["content"] != f"Done: {prompt}":
        raise ValueError(answer)
    return str(answer["content"])


def main() -> None:
    DBOS(
        config={
            "name": "bench",
            "system_database_url": os.environ["DATABASE_URL"],
            "executor_id": str(uuid.uuid4()),
            "enable_otlp": False,
            "log_level": "ERROR",
        }
    )
    DBOS.launch()
    DBOS.register_queue(
        "agents",
        worker_concurrency=CONCURRENCY or None,
        limiter={"limit": STARTS_A_SECOND, "period": 1} if STARTS_A_SECOND else None,
        polling_interval_sec=POLL_SECONDS,
        on_conflict="always_update",
    )
    print("ready", flush=True)
    sys.stdin.read()
    DBOS.destroy()


if __name__ == "__main__":
    main()
