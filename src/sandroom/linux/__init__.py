"""Linux mechanisms: cgroups, seccomp, ids and every ctypes call. Failures are OSError."""
