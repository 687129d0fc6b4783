"""The host's side of a copy-on-write mount: what is there, and how the room's version differs."""

import itertools
import os
import posixpath
import stat
from collections.abc import Iterator

from msgspec.structs import replace

from sandroom.linux.tree import Tree
from sandroom.rooms.features.changes.entries import (
    CHUNK,
    Change,
    ContentFile,
    Entry,
    blob_digest,
    same,
)

LARGEST_KEPT = 32 << 20  # a larger file of the host is known only by its hash


def leads_outside(path: str, target: bytes) -> bool:
    """Whether a symlink could point out of the mount.

    ".." is allowed only at the start of the target, since a name before it could itself be a link.
    """
    names = [name for name in os.fsdecode(target).split("/") if name != "."]
    climbs = len(list(itertools.takewhile(lambda name: name == "..", names)))
    return target.startswith(b"/") or ".." in names[climbs:] or climbs > path.count("/")


def is_link_out(contents: ContentFile, change: Change) -> bool:
    link = change.after
    return bool(link and link.type == "symlink" and leads_outside(change.path, contents.read(link)))


def granted_mode(before: Entry | None, after: Entry) -> int:
    """The mode that the room's file gets on the host. Nobody else gains the right to write it."""
    mode = after.mode & 0o755 | 0o400
    if not before or before.type != "file":
        return mode
    if before.mode == after.mode:
        return before.mode
    if before.id == after.id:  # a chmod
        return mode | after.mode & before.mode & 0o022
    # Many programs save by making a new file. That must neither publish a private file, nor take
    # a shared one away from its group.
    readers = before.mode & mode & 0o044
    writers = before.mode & readers >> 1 if mode & 0o200 else 0
    return mode & (0o700 | readers >> 2) | readers | writers


def read_entry(tree: Tree, path: str, keep_in: ContentFile | None = None) -> Entry | None:
    """Describes a path on the host. With `keep_in`, its contents are stored there too."""
    if not (info := tree.stat(path)):
        return None
    mode = info.st_mode & 0o777
    if stat.S_ISDIR(info.st_mode):
        return Entry("directory", mode)
    if stat.S_ISLNK(info.st_mode):
        digest = blob_digest(len(target := tree.read_link(path)))
        digest.update(target)
        unkept = Entry("symlink", 0, len(target), digest.hexdigest())
        return keep_in.add("symlink", target) if keep_in else unkept
    if not stat.S_ISREG(info.st_mode):
        return Entry("other")
    try:
        file = tree.open(path)
    except PermissionError:
        return Entry("file", mode, info.st_size, f"unreadable-{info.st_ctime_ns}")
    with file:
        if keep_in and info.st_size <= LARGEST_KEPT:
            return keep_in.add("file", file.read(LARGEST_KEPT), mode)
        digest = blob_digest(info.st_size)
        while data := file.read(CHUNK):
            digest.update(data)
        return Entry("file", mode, info.st_size, digest.hexdigest())


class Originals:
    """Reads a mount's source, and tells what the host changed since `since_ns`. It blocks."""

    def __init__(self, folder: str, since_ns: int) -> None:
        self.tree = Tree(folder)
        self.since_ns = since_ns
        self.applied: dict[str, tuple[int, Entry]] = {}  # the ctime we left, and the room's entry

    def note_applied(self, written: dict[str, Entry]) -> None:
        """Records the files that an apply wrote, so that they are not the host's changes."""
        for path, entry in written.items():
            if info := self.tree.stat(path):
                self.applied[path] = info.st_ctime_ns, entry

    def is_applied(self, path: str, entry: Entry) -> bool:
        return path in self.applied and same(self.applied[path][1], entry) and self._is_ours(path)

    def _is_ours(self, path: str) -> bool:
        info = self.tree.stat(path)
        return bool(info and path in self.applied and info.st_ctime_ns == self.applied[path][0])

    def has_changed(self, path: str) -> bool:
        info = self.tree.stat(path)
        if not info or stat.S_ISDIR(info.st_mode):
            return False
        return info.st_ctime_ns > self.since_ns and not self._is_ours(path)

    def change(self, path: str, after: Entry | None, keep_in: ContentFile | None) -> Change:
        before = read_entry(self.tree, path, keep_in)
        if after and after.type == "file":
            after = replace(after, mode=granted_mode(before, after))
        return Change(path, before, after, self.has_changed(path))

    def paths_below(self, folder: str, but: set[str]) -> Iterator[str]:
        """Yields every path under the folder, except in the children that `but` names."""
        pending = [posixpath.join(folder, name) for name in set(self.tree.names(folder)) - but]
        while pending:
            yield (path := pending.pop())
            if (info := self.tree.stat(path)) and stat.S_ISDIR(info.st_mode):
                pending += (f"{path}/{name}" for name in self.tree.names(path))
