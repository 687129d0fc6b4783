"""What a room does, checked on every wall and through a server."""
