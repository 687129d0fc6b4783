"""The ways out of a room: the network, host functions and exposed ports."""
