"""Previews: a room's exposed ports, as a server offers them to browsers and programs."""
