"""For scripts in a room: `from sandroom_host import host`. Cells have `host` already."""

from _sandroom.host import HostError, host

__all__ = ["HostError", "host"]
