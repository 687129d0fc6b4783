"""Carries operations and files to the engine in this process, or to a server."""
