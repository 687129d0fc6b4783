"""The command line's side of `sandroom.guards`: its flags, and the masks that hide paths."""
