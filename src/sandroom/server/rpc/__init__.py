"""JSON-RPC 2.0 on a WebSocket, which the Python and JavaScript clients use."""
