"""Protects and hides paths in a host folder that a room can write.

`rules` says which paths, `guard` and `masks` turn them into mounts before the command runs, and
`sweep` sets aside the protected paths that the command created.
"""
