"""Clusters, virtual machines and installations."""
