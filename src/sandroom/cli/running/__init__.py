"""Runs one command in a new room: the room's flags, the terminal, and the files that come out."""
