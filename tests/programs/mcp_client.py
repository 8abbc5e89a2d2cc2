"""The official MCP client: spawns an agent, follows it, and prints what it saw.

Usage: mcp_client.py auto|legacy URL AUTHORIZATION, or mcp_client.py auto|legacy PROGRAM for stdio.
"""

import asyncio
import json
import os
import sys

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client


async def main(mode, place, authorization=None):
    if authorization:
        http = httpx2.AsyncClient(headers={"Authorization": authorization}, timeout=60, trust_env=False)
        server = streamable_http_client(place, http_client=http)
    else:
        server = StdioServerParameters(command=place, args=["mcp"], env=dict(os.environ))
    updated = asyncio.Event()

    async def on_message(message):
        if "resources/updated" in str(message):
            updated.set()

    async with Client(server, mode=mode, message_handler=on_message) as client:

        async def call(tool, **arguments):
            result = await client.call_tool(tool, arguments)
            return {"is_error": result.is_error, "value": json.loads(result.content[0].text)}

        async def read(uri):
            return json.loads((await client.read_resource(uri)).contents[0].text)

        agent = (await call("spawn_subagent", prompt="Say hello", definition="basic"))["value"]["agent_id"]
        seen = {
            "tools": [tool.name for tool in (await client.list_tools()).tools],
            "result": (await call("await_completion", agent=agent))["value"],
            "transcript": (await call("read_transcript", agent=agent))["value"],
            "schemas": [schema["name"] for schema in await read("pg-agents://schemas")],
            "role": (await call("sql", query="SELECT current_user AS role"))["value"][0]["role"],
            "function": await call("double", n=21),
            "http": await call("ping"),
            "mistake": await call("get_status", agent="nobody"),
        }

        uri = f"pg-agents://agents/{agent}/transcript"
        if mode == "legacy":
            await client.subscribe_resource(uri)
            await call("send_message", agent=agent, text="Hang")
            await updated.wait()
        else:
            async with client.listen(resource_subscriptions=[uri]) as updates:
                await call("send_message", agent=agent, text="Hang")
                async for _ in updates:
                    if len(await read(uri)) > 2:
                        break
        seen["updated"] = (await read(uri))[-1]["content"]
        seen["is_listed"] = uri in [
            str(resource.uri) for resource in (await client.list_resources()).resources
        ]
        print(json.dumps(seen))


asyncio.run(asyncio.wait_for(main(*sys.argv[1:]), 80))
