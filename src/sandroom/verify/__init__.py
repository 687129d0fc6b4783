"""Proof on the user's own machine: fixtures, the fit selector and the benchmark."""
