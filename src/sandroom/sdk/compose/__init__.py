"""Reads compose files on the caller's side."""
