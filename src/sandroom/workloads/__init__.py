"""Kinds of room, as recipes over the engine."""
