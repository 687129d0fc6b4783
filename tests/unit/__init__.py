"""Tests that start no room, and need only the virtual environment."""
