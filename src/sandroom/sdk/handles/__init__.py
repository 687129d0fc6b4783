"""The objects that programs hold: rooms, processes, databases, agents and isolates."""
