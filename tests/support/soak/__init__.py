"""The soak behind scripts/soak. `run.py` has its stages, and docs/soak.md its method."""
