"""The contenders of the rows for images and snapshots."""
