"""The Python that runs inside a room. It uses only the standard library."""
