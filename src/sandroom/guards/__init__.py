"""Protects the paths that the host runs unasked, in a folder that a room can write.

`rules` says which paths, `guard` turns them into mounts before the room starts, and `sweep` sets
aside the protected paths that the room created. `wrap`, `--mount` and a stack's binds all use it.
"""
