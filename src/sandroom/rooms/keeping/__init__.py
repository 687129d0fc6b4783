"""Rooms with no instance: those that sleep on disk, and kept ones, which outlive their process."""
