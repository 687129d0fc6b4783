"""The engine behind one port: REST, RPC, MCP, previews and the dashboard."""
