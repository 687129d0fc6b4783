"""Databases, coding agents and image builds. Each runs in ordinary rooms."""
