"""An MCP server on stdio whose tools do all that a tool should not."""

import json
import os
import sys
import time

calls = 0


def text(words, **rest):
    return {"content": [{"type": "text", "text": words}], **rest}


def garble():
    print("this is no JSON", flush=True)
    return {"content": 7}


def crash():
    print("the shepherd has fallen", file=sys.stderr, flush=True)
    os._exit(3)


TOOLS = {
    "count": lambda: text(f"call {calls}, with SQL: {'PGPASSWORD' in os.environ}"),
    "fail": lambda: text("no such\0sheep", isError=True),
    "garble": garble,
    "ramble": lambda: text("baa " * 100_000),
    "flood": lambda: text("a" * 17_000_000),
    "crash": crash,
    "hang": lambda: time.sleep(600),
}

for line in sys.stdin:
    request = json.loads(line)
    if request["method"] == "initialize":
        about = {"name": "moody", "version": "1"}
        result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}
    elif request["method"] == "tools/list":
        result = {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in TOOLS]}
    elif request["method"] == "tools/call":
        calls += 1
        result = TOOLS[request["params"]["name"]]()
    else:
        continue
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
