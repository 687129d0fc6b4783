"""The protocols of E2B's SDKs, translated into Sandroom's operations. docs/e2b.md says how far."""
