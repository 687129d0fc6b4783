"""Id-mapped mounts, which show a folder's owner as another user. They need root."""

import os
import struct

from sandroom.linux.libc import system_call

_OPEN_TREE, _MOUNT_SETATTR = 428, 442  # the same on every processor
_CLONE, _EMPTY_PATH, _RECURSIVE = 0x1, 0x1000, 0x8000
_IDMAP, _PRIVATE = 0x100000, 0x40000


def mapped_copy(source: int, user_namespace: int) -> int:
    """Returns a detached copy of the mount at `source`, with ids as the namespace maps them."""
    tree = system_call(_OPEN_TREE, source, b"", _CLONE | os.O_CLOEXEC | _EMPTY_PATH | _RECURSIVE)
    attributes = struct.pack("QQQQ", _IDMAP, 0, _PRIVATE, user_namespace)
    try:
        system_call(
            _MOUNT_SETATTR, tree, b"", _EMPTY_PATH | _RECURSIVE, attributes, len(attributes)
        )
    except OSError:
        os.close(tree)
        raise
    return tree
