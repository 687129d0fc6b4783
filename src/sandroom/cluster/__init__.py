"""Nodes that hold rooms, and gateways that route calls to them. See docs/reference/cluster.md."""
