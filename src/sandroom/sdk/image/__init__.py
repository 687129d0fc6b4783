"""Describes images, and sends what their builds need."""
