"""The subcommands. Each module parses flags and prints results, and is imported on first use."""
