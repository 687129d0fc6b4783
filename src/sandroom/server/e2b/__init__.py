"""The protocols of E2B's SDKs, translated into calls at the desk. docs/e2b.md says how far."""
