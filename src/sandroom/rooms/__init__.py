"""Room lifecycle, commands, cells, files and doors, on any wall."""
