"""Carries operations to the rooms of this process, or to a server."""
