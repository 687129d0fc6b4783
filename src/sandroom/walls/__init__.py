"""What contains a room. Each wall implements the protocols in base."""
