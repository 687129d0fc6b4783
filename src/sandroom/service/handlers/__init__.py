"""One function for each operation, grouped as in `api/operations`."""
