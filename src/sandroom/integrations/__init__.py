"""Rooms as the sandboxes of other frameworks. Each module needs the extra of its own name."""
