"""Plain data shared by every layer: specs, results, errors and the operation table."""
