"""What the walls that give a room a kernel of its own have in common."""
