//! pg_agents as an MCP server.
