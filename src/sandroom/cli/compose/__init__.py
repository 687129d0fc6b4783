"""The parts of `sandroom compose`. Its commands are in `cli/commands/compose.py`."""
