"""Builds the isolate's guest. hatch_build.py calls `guest.build`."""
