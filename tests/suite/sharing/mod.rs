//! Volumes, MCP servers, the network and images.
