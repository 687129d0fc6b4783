"""The contenders of the rows for databases."""
