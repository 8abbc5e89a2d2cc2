//! MCP servers as tools: hosting them, and calling them from any worker.
