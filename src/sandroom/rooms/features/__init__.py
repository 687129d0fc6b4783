"""What a caller does inside a room: commands, cells, files, processes and watches."""
