"""The layer packer: turns a folder into an archive, and archives into a folder.

It runs in a room of its own, since its input is hostile.

A layer is a tar archive, with OCI's whiteouts. sandroom/rooms/snapshots/packer.py is the other end.
"""

import errno
import os

WHITEOUT = ".wh."
OPAQUE = ".wh..wh..opq"
OPAQUE_ATTRIBUTE = "user.overlay.opaque"
CAPABILITY_ATTRIBUTE = "security.capability"
LITERAL = "SANDROOM.literal"  # marks a real file whose name begins like a whiteout's
ATTRIBUTE_KEY = "SCHILY.xattr."  # in a pax header, followed by an extended attribute's name
RESERVED = (".sandroom", "dev", "proc", "sys")  # top-level folders that no layer has
MAX_ENTRIES = 1_000_000
MAX_PATH = 4000


def is_carried(attribute: str) -> bool:
    """Overlay's own attributes could redirect a layer's folders, so no archive chooses those."""
    if attribute == CAPABILITY_ATTRIBUTE:
        return True
    return attribute.startswith("user.") and not attribute.startswith("user.overlay.")


def carried_attributes(file: int | str) -> list[str]:
    """Lists the extended attributes of a file or folder that a layer keeps."""
    try:
        return sorted(filter(is_carried, os.listxattr(file)))
    except OSError as error:
        if error.errno == errno.EOPNOTSUPP:
            return []
        raise


class Refused(Exception):
    """A layer cannot be packed or unpacked. The message completes "A layer ..."."""


class Budget:
    """Counts a layer's bytes and entries, and refuses it once either passes its limit."""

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
