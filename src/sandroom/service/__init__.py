"""The one dispatcher that every operation goes through."""
