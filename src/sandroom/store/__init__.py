"""The audit log and the external-action ledger."""
