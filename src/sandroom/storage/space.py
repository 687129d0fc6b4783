"""Whether the disk of SANDROOM_HOME is full, and the ballast that makes some room when it is.

The ballast is a file that only takes space. Removing it lets the audit log and the store work on
while someone deletes things.
"""

import os
from contextlib import suppress
from pathlib import Path

FULL = "The disk of SANDROOM_HOME is full."
FREE_SPACE = (
    "Remove snapshots, images or rooms, which still works. `sandroom doctor` shows what takes the "
    "space."
)
_BALLAST = 1 << 20
_LEAST_FREE = 2 << 20
_LEAST_INODES = 64


def drop_ballast(home: str) -> None:
    with suppress(OSError):
        Path(home, "ballast").unlink()


def is_full(home: str) -> bool:
    """The ballast counts as free space, so dropping it does not change the answer."""
    try:
        disk = os.statvfs(home)
    except OSError:  # whatever uses the home next names the cause
        return False
    free = disk.f_bavail * disk.f_frsize
    if free < _LEAST_FREE + _BALLAST and Path(home, "ballast").exists():
        free += _BALLAST
    # A file system with no limit on bytes or on inodes gives 0 as their number.
    lacks_bytes = disk.f_blocks > 0 and free < _LEAST_FREE + _BALLAST
    return lacks_bytes or (disk.f_files > 0 and disk.f_favail < _LEAST_INODES)


def tend_ballast(home: str) -> bool:
    """Drops the ballast if the disk is full, or else makes it. Returns whether it is full."""
    if is_full(home):
        drop_ballast(home)
        return True
    with suppress(OSError), Path(home, "ballast").open("xb") as file:
        file.write(os.urandom(_BALLAST))  # zeros would take no space where files are compressed
    return False
