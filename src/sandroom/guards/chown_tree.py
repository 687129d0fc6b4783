"""The program that `owners` runs, with the right to change owners. It imports nothing of ours.

A room may be changing the tree meanwhile, so each file is opened first, and no symlink is followed.
"""

import json
import os
import resource
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress

_NOTE = "user.sandroom.owner"  # "UID:GID" in the room, where 0 stands for the folder's owner


def _walk(top: str, skipped: Sequence[str]) -> Iterator[tuple[str, os.stat_result]]:
    """Yields a path that stays with each file whatever is renamed, and the file's status."""
    if any(f"{top}/".startswith(f"{path}/") for path in skipped):
        return
    folders: list[tuple[int | None, str, list[str]]] = [(None, "", [top])]
    while folders:
        parent, prefix, names = folders[-1]
        if not names:
            folders.pop()
            if parent is not None:
                os.close(parent)
            continue
        name = names.pop()
        try:
            fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
        except (FileNotFoundError, PermissionError):
            continue
        file, info, inside = f"/proc/self/fd/{fd}", os.fstat(fd), []
        if prefix + name not in skipped and (parent is not None or os.readlink(file) == top):
            yield file, info
            if stat.S_ISDIR(info.st_mode):
                with suppress(FileNotFoundError, PermissionError):
                    inside = os.listdir(file)
        folders.append((fd, f"{prefix}{name}/", inside))


class Tree:
    """`owner` is the user's ids, and the room's are `count` ids from `first`."""

    def __init__(self, top: str, owner: list[int], first: list[int], count: int) -> None:
        self._top, self._owner, self._first, self._count = top, owner, first, count

    def _in_room(self, info: os.stat_result) -> list[int | None]:
        """Gives the file's user and group in the room. None is an id of the host's."""
        return [
            found - first if found != own and 0 <= found - first < self._count else None
            for found, own, first in zip(
                (info.st_uid, info.st_gid), self._owner, self._first, strict=True
            )
        ]

    def give_back(self, skipped: list[str]) -> None:
        for file, info in _walk(self._top, skipped):
            if (ids := self._in_room(info)) == [None, None]:
                continue
            uid, gid = (-1 if id is None else own for id, own in zip(ids, self._owner, strict=True))
            try:
                os.chown(file, uid, gid)
            except PermissionError:  # another account's, which the namespace shows as nobody's
                continue
            if any(ids):  # root needs no note, since it can use the user's files
                with suppress(OSError):  # a symlink takes none, nor does every file system
                    os.setxattr(file, _NOTE, ":".join(str(id or 0) for id in ids).encode())

    def _lend(self, file: str, info: os.stat_result, ids: Sequence[int | None]) -> None:
        if info.st_uid == self._owner[0] and all(0 <= (id or 0) < self._count for id in ids):
            pairs = zip(ids, self._first, strict=True)
            uid, gid = (-1 if id is None else first + id for id, first in pairs)
            os.chown(file, uid, gid)

    def restore(self, _: None) -> None:
        for file, info in _walk(self._top, ()):
            with suppress(OSError, ValueError):  # it has no note, or one that a room wrote
                uid, gid = map(int, os.getxattr(file, _NOTE).split(b":"))
                os.removexattr(file, _NOTE)
                self._lend(file, info, (uid or None, gid or None))

    def lend(self, uid: int) -> None:
        for file, info in _walk(self._top, ()):
            return self._lend(file, info, (uid, None))
        return None


def main(request: str) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)  # a descriptor for each level of a tree
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    action, argument, tops, first, count = json.loads(request)
    for top, owner in tops.items():
        getattr(Tree(top, owner, first, count), action)(argument)


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except OSError as error:
        sys.exit(error.strerror)
