"""Turns a room's changes into a layer, and layers into folders. It runs in a room of its own.

A layer is a tar archive, with OCI's whiteouts. sandroom/rooms/snapshots/packer.py is the other end.
"""

WHITEOUT = ".wh."
OPAQUE = ".wh..wh..opq"
OPAQUE_ATTRIBUTE = "user.overlay.opaque"
LITERAL = "SANDROOM.literal"  # marks a real file whose name begins like a whiteout's
RESERVED = (".sandroom", "dev", "proc")  # always Sandroom's own
MAX_ENTRIES = 1_000_000
MAX_PATH = 4000


class Refused(Exception):
    """Its message goes on from "The layer ..."."""


class Budget:
    def __init__(self, size: int) -> None:
        self._limit = size
        self.renew()

    def renew(self) -> None:
        self._size = self._limit
        self._entries = MAX_ENTRIES

    def spend(self, name: str, size: int) -> None:
        self._size -= size
        self._entries -= 1
        if self._size < 0:
            raise Refused(f"is too large, at {name!r}")
        if self._entries < 0:
            raise Refused(f"has over {MAX_ENTRIES:,} entries")
        if len(name) > MAX_PATH:
            raise Refused(f"has a path of over {MAX_PATH:,} characters")
