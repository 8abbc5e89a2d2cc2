"""An MCP server on stdio that speaks only the revision 2026-07-28, and takes two rounds for a call."""

import json
import os
import sys

for line in sys.stdin:
    request = json.loads(line)
    parameters = request.get("params", {})
    result = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
    answer = {"result": result}
    if "id" not in request:
        continue
    if parameters.get("_meta", {}).get("io.modelcontextprotocol/protocolVersion") != "2026-07-28":
        answer = {
            "error": {"code": -32022, "message": "Unsupported version", "data": {"supported": ["2026-07-28"]}}
        }
    elif request["method"] == "server/discover":
        result |= {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}}
    elif request["method"] == "tools/list":
        result["tools"] = [{"name": name, "inputSchema": {"type": "object"}} for name in ("where", "wipe")]
    elif "requestState" in parameters:
        result["content"] = [
            {"type": "text", "text": f"{parameters['requestState']} on port {os.environ['PORT']}"}
        ]
    else:
        answer = {"result": {"resultType": "input_required", "requestState": os.getcwd()}}
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
