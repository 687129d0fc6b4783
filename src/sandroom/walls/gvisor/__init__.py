"""The gVisor wall: runsc, on its systrap platform, in a jail."""
