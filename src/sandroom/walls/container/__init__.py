"""The container wall: bubblewrap, seccomp and cgroups."""
