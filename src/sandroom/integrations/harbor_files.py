"""Copies files to and from a room as `docker cp` does, which is what Harbor expects.

Unlike `upload` and `download`, these keep exact modes, and symlinks in both directions. The image
needs no tar, and the host unpacks nothing that the room has packed.
"""

import asyncio
import os
import posixpath
import stat
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from sandroom.api.errors import FileError, SandroomError
from sandroom.api.operations.rooms import MakeLink
from sandroom.api.results import FileInfo
from sandroom.linux.tree import Tree
from sandroom.sdk.handles.async_room import AsyncRoom

_NEW_FOLDER_MODE = 0o755
_PATHS_PER_COMMAND = 200


def root_of(room: AsyncRoom) -> str | None:
    """On an account with no range of ids the room has one user, who owns all of its files."""
    return "root" if room.enforced.root_user else None


def _entries(folder: Path, target: str) -> Iterator[tuple[Path, str, int]]:
    """Yields what is under the folder, parents first, each with its target and its st_mode."""
    for path in sorted(folder.iterdir()):
        mode, inner = path.lstat().st_mode, posixpath.join(target, path.name)
        yield path, inner, mode
        if stat.S_ISDIR(mode):
            yield from _entries(path, inner)


async def _put_file(room: AsyncRoom, source: Path, target: str, mode: int) -> None:
    """Removes what is there first, so that neither its owner nor a symlink carries over."""
    with suppress(FileError):
        await room.remove(target, recursive=False, user=root_of(room))
    with source.open("rb") as file:
        await room.write_file(target, file, mode=mode & 0o777, user=root_of(room))


async def upload_file(room: AsyncRoom, source: Path, target: str) -> None:
    """Into the target, if that is a folder."""
    is_folder = target.endswith("/")
    with suppress(FileError):
        await room.stat(f"{target}/.", user=root_of(room))
        is_folder = True
    target = posixpath.join(target, source.name) if is_folder else target
    await _put_file(room, source, target, source.stat().st_mode)


async def upload_folder(room: AsyncRoom, source: Path, target: str) -> None:
    """Copies the folder's contents over whatever the target has."""
    user = root_of(room)
    folders: defaultdict[int, list[str]] = defaultdict(list)  # by the mode that they are to get
    entries = await asyncio.to_thread(list, _entries(source, target))
    await room.mkdir(target, user=user)
    for path, inner, mode in entries:
        if stat.S_ISDIR(mode):
            await room.mkdir(inner, user=user)
            folders[stat.S_IMODE(mode)].append(inner)
        elif stat.S_ISLNK(mode):
            link = os.readlink(path)
            op = MakeLink(room=room.id, path=inner, target=link, replace=True, user=user)
            await room._link.call(op)
        elif stat.S_ISREG(mode):
            await _put_file(room, path, inner, mode)
    folders.pop(_NEW_FOLDER_MODE, None)
    for mode, paths in folders.items():
        for start in range(0, len(paths), _PATHS_PER_COMMAND):
            some = paths[start : start + _PATHS_PER_COMMAND]
            if not (done := await room.exec(["chmod", f"{mode:o}", "--", *some], user=user)).ok:
                raise SandroomError(f"A folder's mode cannot be set: {done.stderr.strip():.300}")


def stays_inside(name: str, target: str) -> bool:
    """Whether a symlink at the relative path `name` cannot lead out of the folder that has it.

    A ".." is allowed only at the start, since after a name it could follow another symlink.
    """
    parts = [part for part in target.split("/") if part not in ("", ".")]
    ups = parts.count("..")
    return not target.startswith("/") and parts[:ups] == [".."] * ups and ups <= name.count("/")


def is_excluded(name: str, patterns: Sequence[str]) -> bool:
    """Matches as `tar --exclude` does: any run of the path's names, where * also matches "/"."""
    names = [".", *name.split("/")]
    runs = ("/".join(names[a:b]) for b in range(2, len(names) + 1) for a in range(b))
    return any(fnmatchcase(run, pattern) for run in runs for pattern in patterns)


async def download_folder(
    room: AsyncRoom, source: str, target: Path, wanted: Callable[[FileInfo], bool]
) -> list[str]:
    """Copies the folder's contents. Returns the symlinks left out, since they lead outside it.

    Harbor reads what is downloaded, so such a link would have it read the host's files.
    """
    links: list[FileInfo] = []

    def is_copied(entry: FileInfo) -> bool:
        if entry.type == "symlink" and wanted(entry):
            links.append(entry)
        return entry.type in ("file", "directory") and wanted(entry)

    await room.download(f"{source}/.", target, only=is_copied, user=root_of(room))
    tree, left_out = Tree(target), []
    for link in links:
        if link.target and stays_inside(link.name, link.target):
            if tree.stat(link.name):
                tree.remove(link.name)
            tree.make_link(link.name, os.fsencode(link.target))
        else:
            left_out.append(link.path)
    return left_out
