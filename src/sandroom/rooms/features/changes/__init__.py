"""What a room changed in a copy-on-write mount, and how that reaches the host."""
