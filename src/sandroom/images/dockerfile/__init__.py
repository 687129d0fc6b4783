"""Reads Dockerfiles and their contexts, on the caller's side."""
