"""Whether the disk of SANDROOM_HOME is full, and the ballast that makes some room when it is.

The ballast is a file that only takes space. Removing it lets the audit log and the store work on
while someone deletes things.
"""

import os
import shutil
import sys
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


def _disk_of(home: str) -> tuple[int, int, bool]:
    """Returns the disk's size, its free bytes, and whether it is short of inodes."""
    if sys.platform == "win32":
        size, _, free = shutil.disk_usage(home)
        return size, free, False
    disk = os.statvfs(home)
    lacks_inodes = disk.f_files > 0 and disk.f_favail < _LEAST_INODES
    return disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize, lacks_inodes


def is_full(home: str) -> bool:
    """The ballast counts as free space, so dropping it does not change the answer."""
    try:
        size, free, lacks_inodes = _disk_of(home)
    except OSError:  # whatever uses the home next names the cause
        return False
    if free < _LEAST_FREE + _BALLAST and Path(home, "ballast").exists():
        free += _BALLAST
    # A file system with no limit on bytes or on inodes gives 0 as their number.
    return lacks_inodes or (size > 0 and free < _LEAST_FREE + _BALLAST)


def tend_ballast(home: str) -> bool:
    """Drops the ballast if the disk is full, or else makes it. Returns whether it is full."""
    if is_full(home):
        drop_ballast(home)
        return True
    with suppress(OSError), Path(home, "ballast").open("xb") as file:
        file.write(os.urandom(_BALLAST))  # zeros would take no space where files are compressed
    return False
