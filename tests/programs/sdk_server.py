"""A server of the official SDK on loopback. It prints its port. Its argument is older, newest or both."""

import socket
import sys
from typing import Annotated

import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from mcp.types import CallToolResult, TextContent
from pydantic import Field
from starlette.responses import JSONResponse

REVISIONS = sys.argv[1]
server = MCPServer("shop", log_level="WARNING")


@server.tool()
def orders() -> CallToolResult:
    summary = TextContent(type="text", text="Found 2 orders.")
    return CallToolResult(content=[summary], structured_content={"orders": [7001, 7002]})


@server.tool()
def stock() -> dict[str, int]:
    return {"wool": 4711}


@server.tool()
def colours() -> list[str]:
    return ["black", "white"]


@server.tool()
def greet(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]) -> str:
    return f"Hello, {region}"


def refund() -> str:
    return "Refunded"


@server.tool()
async def log_in(context: Context) -> str:
    server.add_tool(refund)
    server.remove_tool("log_in")
    await (
        context.session.send_tool_list_changed() if REVISIONS == "older" else context.notify_tools_changed()
    )
    return "Welcome"


app = server.streamable_http_app()


async def gate(scope, receive, send):
    is_newest = dict(scope.get("headers", [])).get(b"mcp-protocol-version", b"") >= b"2026"
    if scope["type"] == "http" and REVISIONS == ("older" if is_newest else "newest"):
        error = {
            "jsonrpc": "2.0",
            "id": None,
            "error": {"code": -32600, "message": "Unsupported protocol version"},
        }
        await JSONResponse(error, 400)(scope, receive, send)
    else:
        await app(scope, receive, send)


listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
uvicorn.Server(uvicorn.Config(gate, log_level="warning")).run([listener])
