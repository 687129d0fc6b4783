"""Runs compose projects. Each service is a room, and a stack holds them together."""
