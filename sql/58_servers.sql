-- MCP servers.

CREATE FUNCTION check_defined_servers(_caller caller, _servers jsonb) RETURNS void
LANGUAGE sql RETURN bad_input('mcp_servers is not supported', 'Leave it out.');
