"""Tries an owner's password at /mcp, then submits what came of that with the run's own key."""

import json
import os
import sys
import urllib.error
import urllib.request


def post(authorization, message, session=None):
    headers = {"Authorization": authorization, "Content-Type": "application/json"}
    headers |= {"Accept": "application/json, text/event-stream"} | (
        {"Mcp-Session-Id": session} if session else {}
    )
    url = os.environ["PG_AGENTS_MCP_URL"]
    request = urllib.request.Request(url, json.dumps({"jsonrpc": "2.0"} | message).encode(), headers)
    with urllib.request.urlopen(request) as response:
        response.read()
        return response.headers["Mcp-Session-Id"]


greeting = {
    "protocolVersion": "2025-06-18",
    "capabilities": {},
    "clientInfo": {"name": "test", "version": "1"},
}
hello = {"id": 1, "method": "initialize", "params": greeting}
try:
    post(sys.argv[1], hello)
    outcome = "an owner got in"
except urllib.error.HTTPError as error:
    outcome = f"an owner got {error.code}"

key = "Bearer " + os.environ["OPENAI_API_KEY"]
session = post(key, hello)
post(key, {"method": "notifications/initialized"}, session)
post(
    key,
    {"id": 2, "method": "tools/call", "params": {"name": "submit", "arguments": {"result": outcome}}},
    session,
)
