"""What every call passes, whatever its protocol: identity, rate, paging and metrics."""
