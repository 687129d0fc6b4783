"""Decides what a wrapped command sees of the host besides its project."""
