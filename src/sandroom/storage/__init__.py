"""Where layers, snapshots and images are kept: on this machine's disk, and in a bucket."""
