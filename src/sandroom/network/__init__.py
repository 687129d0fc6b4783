"""The proxy that is a room's only route out."""
