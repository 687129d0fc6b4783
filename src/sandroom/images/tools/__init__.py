"""Finds or installs the programs that Sandroom runs on the host."""
