"""The operation table: one struct for each thing that a caller can ask for."""
