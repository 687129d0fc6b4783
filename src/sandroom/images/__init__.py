"""What a room's files are made of: the root, package layers, and tools for the host."""
