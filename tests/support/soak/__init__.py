"""The soak behind scripts/soak. `run.py` has its stages, and docs/internals/soak.md its method."""
