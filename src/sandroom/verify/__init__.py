"""Checks and measures Sandroom on the user's own machine: `verify`, `fit` and `bench`."""
