//! Users' own tools, and the catalogue over MCP.
