"""Coding agents: a real CLI in a room, with one result for all of them."""
