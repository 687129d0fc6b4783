"""What a room changed in a copy-on-write mount: captured, then applied or dropped."""

import asyncio
import itertools
import os
import posixpath
import stat
from collections.abc import Iterator
from typing import NamedTuple

from sandroom.engine import files
from sandroom.engine.diffs import Entry, render
from sandroom.engine.room import LiveRoom
from sandroom.linux.tree import Tree
from sandroom.model import operations as ops
from sandroom.model.errors import ConflictError, InvalidRequestError, NotFoundError
from sandroom.model.results import ChangeReport, FileChange, FileInfo
from sandroom.model.specs import Mount, room_path
from sandroom.walls.base import changes_folder

_MAX_BYTES = 256 << 20


class _Change(NamedTuple):
    path: str
    before: Entry | None
    after: Entry | None

    @property
    def replaces_in_place(self) -> bool:
        return bool(self.before and self.after and self.before.type == self.after.type == "file")


def _on_host(tree: Tree, path: str) -> Entry | None:
    mode = info.st_mode if (info := tree.stat(path)) else 0
    if stat.S_ISDIR(mode):
        return Entry("directory")
    if stat.S_ISLNK(mode):
        return Entry("symlink", tree.read(path))
    return Entry("file", tree.read(path), bool(mode & 0o100)) if stat.S_ISREG(mode) else None


def _removed(tree: Tree, folder: str, remaining: set[str]) -> Iterator[_Change]:
    for name in set(tree.names(folder)) - remaining:
        path = posixpath.join(folder, name)
        if before := _on_host(tree, path):
            yield _Change(path, before, None)
            if before.type == "directory":
                yield from _removed(tree, path, set())


def _leads_outside(path: str, target: bytes) -> bool:
    """Allows ".." only at the start, since a name before it could itself be a link."""
    names = [name for name in os.fsdecode(target).split("/") if name != "."]
    climbs = len(list(itertools.takewhile(lambda name: name == "..", names)))
    return target.startswith(b"/") or ".." in names[climbs:] or climbs > path.count("/")


class Changes:
    def __init__(self, room: LiveRoom) -> None:
        self._room = room
        self._numbers = itertools.count(1)
        self._latest: dict[Mount, tuple[str, list[_Change]]] = {}
        self._applied: dict[str, int] = {}  # host path: its ctime after we wrote it
        self._budget = 0

    def _mount(self, target: str | None) -> Mount:
        mounts = [mount for mount in self._room.blueprint.mounts if mount.copy_on_write]
        path = target and posixpath.normpath(room_path(target))
        if len(chosen := [mount for mount in mounts if path in (None, mount.target)]) != 1:
            raise InvalidRequestError(
                f"Name one copy-on-write mount. The room has: {[m.target for m in mounts]}.",
                "Mount(source, target, copy_on_write=True) makes one.",
            )
        return chosen[0]

    async def _list(self, path: str, *, recursive: bool = False) -> list[FileInfo]:
        op = ops.ListFiles(room=self._room.id, path=path, recursive=recursive)
        return await files.list_files(self._room, op)

    async def _in_room(self, info: FileInfo, path: str) -> Entry | None:
        if info.type != "file":
            return (
                None if info.type == "other" else Entry(info.type, os.fsencode(info.target or ""))
            )
        data = bytearray()
        for offset in range(0, info.size, ops.MAX_READ):
            op = ops.ReadFile(room=self._room.id, path=path, offset=offset)
            data += (chunk := await files.read_file(self._room, op))
            self._budget -= len(chunk)
            if self._budget < 0 or info.size > _MAX_BYTES:
                raise ConflictError(
                    "The changes exceed 256 MiB.", "Use download, or a writable mount."
                )
        return Entry("file", bytes(data), bool(info.mode & 0o100))

    async def _capture(self, mount: Mount) -> list[_Change]:
        tree, changes, self._budget = Tree(mount.source), [], _MAX_BYTES
        touched = await self._list(changes_folder(self._room.blueprint, mount), recursive=True)
        folders = [""]  # in both; a name that the room's listing lacks was deleted
        for info in touched:
            if not (after := await self._in_room(info, info.path)):
                continue
            before = await asyncio.to_thread(_on_host, tree, info.name)
            if before != after:
                changes.append(_Change(info.name, before, after))
            if before and before.type == "directory":
                if after.type == "directory":
                    folders.append(info.name)
                else:
                    changes += await asyncio.to_thread(list, _removed(tree, info.name, set()))
        for folder in folders:
            remaining = {info.name for info in await self._list(f"{mount.target}/{folder}")}
            changes += await asyncio.to_thread(list, _removed(tree, folder, remaining))
        return sorted(changes, key=lambda change: change.path.split("/"))

    async def read(self, target: str | None) -> ChangeReport:
        mount = self._mount(target)
        changes, report_id = await self._capture(mount), f"c{next(self._numbers)}"
        self._latest[mount] = (report_id, changes)
        listed = [
            FileChange(path, "modified" if before and after else "added" if after else "deleted")
            for path, before, after in changes
            if any(entry and entry.type != "directory" for entry in (before, after))
        ]
        diff = await asyncio.to_thread(lambda: "".join(render(*change) for change in changes))
        return ChangeReport(report_id, listed, diff)

    async def settle(self, op: ops.SettleChanges) -> None:
        for mount, (report_id, changes) in self._latest.items():
            if report_id == op.changes:
                paths = [change.path for change in changes]
                self._room.audit.record(f"mount.{op.action}", source=mount.source, paths=paths)
                if op.action == "apply":
                    await asyncio.to_thread(self._apply, Tree(mount.source), changes)
                else:
                    await self._drop(mount, changes)
                del self._latest[mount]
                return
        raise NotFoundError("Those changes were settled or superseded.", "Call changes() again.")

    def _check(self, tree: Tree, change: _Change) -> None:
        path, before, after = change
        if after and after.type == "symlink" and _leads_outside(path, after.data):
            raise ConflictError(
                f"Nothing was applied: the symlink {path!r} leads out of the mount.",
                "Remove it in the room, and read the changes again.",
            )
        info = tree.stat(path)
        edited = (
            info
            and not stat.S_ISDIR(info.st_mode)
            and info.st_ctime_ns > self._room.started_ns
            and info.st_ctime_ns != self._applied.get(f"{tree.root}/{path}")
        )
        if edited or _on_host(tree, path) != before:
            raise ConflictError(
                f"Nothing was applied: {path!r} changed on the host while the room was open.",
                "Merge the diff by hand, or drop the changes.",
            )

    def _apply(self, tree: Tree, changes: list[_Change]) -> None:
        for change in changes:
            self._check(tree, change)
        for change in reversed(changes):
            if change.before and not change.replaces_in_place:
                tree.remove(change.path)
        for path, _, after in changes:
            if not after:
                continue
            if after.type == "directory":
                tree.make_folder(path)
            elif after.type == "symlink":
                tree.make_link(path, after.data)
            else:
                with tree.replace(path, executable=after.executable) as file:
                    file.write(after.data)
            if info := tree.stat(path):
                self._applied[f"{tree.root}/{path}"] = info.st_ctime_ns

    async def _drop(self, mount: Mount, changes: list[_Change]) -> None:
        room = self._room
        for path, _, after in reversed(changes):
            if after:
                await files.remove(room, ops.Remove(room=room.id, path=f"{mount.target}/{path}"))
        for path, before, _ in changes:
            path = f"{mount.target}/{path}"
            if before and before.type == "directory":
                await files.make_folder(room, ops.MakeFolder(room=room.id, path=path))
            elif before and before.type == "symlink":
                target = os.fsdecode(before.data)
                await files.make_link(room, ops.MakeLink(room=room.id, path=path, target=target))
            elif before:
                mode = 0o755 if before.executable else 0o644
                op = ops.WriteFile(room=room.id, path=path, data=before.data, mode=mode)
                await files.write_file(room, op)
