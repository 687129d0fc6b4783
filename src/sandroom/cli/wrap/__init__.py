"""Decides what a wrapped command sees of the host besides its project."""

# The labels of a wrap's room, by which `sandroom allow` finds it.
PROJECT_LABEL, COMMAND_LABEL = "wrap.project", "wrap.command"
REVIEW_LABEL = "wrap.review"  # closing such a room would lose its changes
