"""Translates the protocols of E2B's SDKs into Sandroom's operations.

docs/reference/e2b.md lists what is supported.
"""
