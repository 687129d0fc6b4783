"""Nodes that hold rooms, and gateways that lead to them. docs/cluster.md says how."""
