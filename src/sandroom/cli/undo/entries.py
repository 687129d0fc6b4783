"""What undo knows of a project's paths. Does no I/O."""

import stat
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

# Paths are relative to the project. Those of a git folder outside it start with this.
OUTSIDE = "../.git"


class Entry(Struct, frozen=True, array_like=True, gc=False):
    """A file, a symlink or a folder. It is stored."""

    mode: int
    uid: int
    gid: int
    inode: int = 0
    size: int = 0
    mtime: int = 0
    ctime: int = 0  # 0 if the file could have changed again within the same tick
    content: bytes | None = b""  # the ids of its chunks, or None if no copy was kept


Files = dict[str, Entry]


class Places(NamedTuple):
    """The folders that a wrap can write, by their real paths."""

    project: Path
    git_folder: Path | None = None  # if it is outside the project

    def split(self, path: str) -> tuple[Path, str]:
        """The folder that holds a path, and the path within it."""
        if self.git_folder and path.startswith(f"{OUTSIDE}/"):
            return self.git_folder, path[len(OUTSIDE) + 1 :]
        return self.project, path

    def on_host(self, path: str) -> Path:
        return Path(*self.split(path))

    def name_of(self, path: Path) -> str | None:
        """The reverse of `on_host`, or None for a path that is elsewhere."""
        if path.is_relative_to(self.project):
            return str(path.relative_to(self.project))
        if self.git_folder and path.is_relative_to(self.git_folder):
            return str(OUTSIDE / path.relative_to(self.git_folder))
        return None


def is_folder(entry: Entry | None) -> bool:
    return entry is not None and stat.S_ISDIR(entry.mode)


def same(first: Entry | None, second: Entry | None) -> bool:
    """Whether two entries have one type, mode and content. Any two folders are the same.

    `first` is the earlier one.
    """
    if first is None or second is None:
        return first is second
    if first.mode != second.mode:
        return is_folder(first) and is_folder(second)
    if first.content is not None and second.content is None:
        # A room can put the mtime back, and the copy of the first would then be dropped.
        return first.ctime == second.ctime != 0 and first.inode == second.inode
    if first.content is None:
        return (first.inode, first.size, first.mtime) == (second.inode, second.size, second.mtime)
    return first.content == second.content


def parent_of(path: str) -> str:
    """Gives "" for a path at the top of the project, or of the git folder outside it."""
    parent = path.rpartition("/")[0]
    return "" if parent == OUTSIDE else parent


def folders_above(paths: Iterable[str]) -> set[str]:
    folders: set[str] = set()
    for path in {path.rpartition("/")[0] for path in paths} - {OUTSIDE}:
        while path and path not in folders:
            folders.add(path)
            path = parent_of(path)
    return folders


def is_within(path: str, tops: Iterable[str]) -> bool:
    return any(path == top or path.startswith(f"{top}/") for top in tops)
