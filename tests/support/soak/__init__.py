"""The soak behind scripts/soak. `run.py` has its stages, and docs/benchmark.md its method."""
