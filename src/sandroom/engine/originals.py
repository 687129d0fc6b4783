"""The host's side of a copy-on-write mount: reading what was there, and applying changes to it."""

import itertools
import os
import posixpath
import stat
from collections.abc import Iterator
from typing import NamedTuple

from sandroom.engine.diffs import Entry, blob_id, same
from sandroom.linux.tree import Tree
from sandroom.model.errors import ConflictError

_HELD_FOR_DIFFS = 32 << 20  # past this, a file is known by its hash and shown as binary


class Change(NamedTuple):
    path: str
    before: Entry | None
    after: Entry | None


def leads_outside(path: str, target: bytes) -> bool:
    """Allows ".." only at the start, since a name before it could itself be a link."""
    names = [name for name in os.fsdecode(target).split("/") if name != "."]
    climbs = len(list(itertools.takewhile(lambda name: name == "..", names)))
    return target.startswith(b"/") or ".." in names[climbs:] or climbs > path.count("/")


class Originals:
    """Every method blocks."""

    def __init__(self, folder: str, since_ns: int) -> None:
        self.tree = Tree(folder)
        self._since_ns = since_ns
        self._applied: dict[str, int] = {}  # path: its ctime after we wrote it
        self._budget = 0

    def begin_reading(self) -> None:
        self._budget = _HELD_FOR_DIFFS

    def entry(self, path: str) -> Entry | None:
        mode = info.st_mode if (info := self.tree.stat(path)) else 0
        if stat.S_ISDIR(mode):
            return Entry("directory")
        if stat.S_ISLNK(mode):
            return Entry.holding("symlink", self.tree.read_link(path))
        if not info or not stat.S_ISREG(mode):
            return None
        with self.tree.open(path) as file:
            if info.st_size > self._budget:
                chunks = iter(lambda: file.read(1 << 20), b"")
                return Entry("file", None, mode & 0o777, blob_id(info.st_size, chunks))
            self._budget -= info.st_size
            return Entry.holding("file", file.read(info.st_size), mode & 0o777)

    def removed(self, folder: str, remaining: set[str]) -> Iterator[Change]:
        pending = [
            posixpath.join(folder, name) for name in set(self.tree.names(folder)) - remaining
        ]
        while pending:
            if before := self.entry(path := pending.pop()):
                yield Change(path, before, None)
                if before.type == "directory":
                    pending += (f"{path}/{name}" for name in self.tree.names(path))

    def _conflict(self, change: Change, paths: set[str]) -> str | None:
        path, before, _ = change
        info = self.tree.stat(path)
        if info and not before:
            return f"{path!r} exists on the host"
        if info and stat.S_ISDIR(info.st_mode):
            if unseen := {f"{path}/{name}" for name in self.tree.names(path)} - paths:
                return f"{min(unseen)!r} is new or special, and its folder would be removed"
        elif info and self._since_ns < info.st_ctime_ns != self._applied.get(path):
            return f"{path!r} changed on the host while the room was open"
        return None if same(self.entry(path), before) else f"{path!r} changed on the host"

    def apply(self, changes: list[Change]) -> None:
        paths = {change.path for change in changes}
        for change in changes:
            if conflict := self._conflict(change, paths):
                raise ConflictError(
                    f"Nothing was applied: {conflict}.", "Merge the diff by hand, or drop it."
                )
        for path, before, after in reversed(changes):
            if before and not (after and before.type == after.type == "file"):
                self.tree.remove(path)
        for path, _, after in changes:
            if after:
                self._write(path, after)

    def _write(self, path: str, entry: Entry) -> None:
        assert entry.data is not None
        if entry.type == "directory":
            self.tree.make_folder(path)
        elif entry.type == "symlink":
            self.tree.make_link(path, entry.data)
        else:
            with self.tree.replace(path, entry.mode) as file:
                file.write(entry.data)
        if info := self.tree.stat(path):
            self._applied[path] = info.st_ctime_ns
