"""A LangGraph agent with one tool and the Postgres checkpointer. It answers each line of its input.

Usage: langgraph_agent.py default|delta. With delta, its messages are kept in a DeltaChannel.
"""

import json
import os
import sys
import uuid
from typing import Annotated, Any

import psycopg
from langchain.agents import AgentState, create_agent
from langchain_core.messages import AnyMessage
from langchain_openai import ChatOpenAI
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.pregel._messages import _messages_delta_reducer
from psycopg.rows import dict_row


class DeltaState(AgentState[Any]):
    messages: Annotated[list[AnyMessage], DeltaChannel(_messages_delta_reducer)]


def main() -> None:
    state = {"default": None, "delta": DeltaState}[sys.argv[1]]
    url = os.environ["DATABASE_URL"]
    with (
        psycopg.connect(url, autocommit=True, row_factory=dict_row) as connection,
        PostgresSaver.from_conn_string(url) as checkpointer,
    ):

        def sql(query: str) -> str:
            """Runs one PostgreSQL statement, and returns its rows as JSON."""
            return json.dumps(connection.execute(query.encode()).fetchall())

        checkpointer.setup()
        model = ChatOpenAI(model="bench", use_responses_api=False)
        agent = create_agent(model, [sql], checkpointer=checkpointer, state_schema=state)
        print("ready", flush=True)
        for prompt in sys.stdin:
            result = agent.invoke(
                {"messages": [{"role": "user", "content": prompt.strip()}]},
                {"configurable": {"thread_id": str(uuid.uuid4())}, "recursion_limit": 10_000},
            )
            print(result["messages"][-1].content, flush=True)


if __name__ == "__main__":
    main()
