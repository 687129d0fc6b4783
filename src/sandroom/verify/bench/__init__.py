"""The benchmark: a workload beside the installed peers, and rows that each time one thing."""
