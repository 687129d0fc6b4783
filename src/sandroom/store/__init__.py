"""The audit log, the ledger, usage, tenants and tokens."""
