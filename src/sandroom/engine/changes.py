"""What a room changed in a copy-on-write mount: captured, then applied or dropped."""

import asyncio
import errno
import itertools
import os
import posixpath

from sandroom.engine import files
from sandroom.engine.diffs import Entry, render, same
from sandroom.engine.linux_room import LinuxRoom
from sandroom.engine.originals import Change, Originals, leads_outside
from sandroom.model import operations as ops
from sandroom.model.errors import ConflictError, InvalidRequestError, NotFoundError, file_error
from sandroom.model.results import ChangeReport, FileChange, FileInfo
from sandroom.model.specs import Mount
from sandroom.walls.base import changes_folder

_MAX_BYTES = 256 << 20


class Changes:
    def __init__(self, room: LinuxRoom) -> None:
        self._room = room
        self._numbers = itertools.count(1)
        self._turn = asyncio.Lock()
        self._latest: dict[str, tuple[Mount, list[Change]]] = {}
        self._originals = {
            mount: Originals(mount.source, room.started_ns)
            for mount in room.blueprint.mounts
            if mount.copy_on_write
        }

    def _mount(self, target: str | None) -> Mount:
        path = target and posixpath.normpath(self._room.path(target))
        if len(chosen := [mount for mount in self._originals if path in (None, mount.target)]) != 1:
            targets = [mount.target for mount in self._originals]
            raise InvalidRequestError(
                f"Name one copy-on-write mount. The room has: {targets}.",
                "Mount(source, target, copy_on_write=True) makes one.",
            )
        return chosen[0]

    async def _list(self, path: str, *, recursive: bool = False) -> list[FileInfo]:
        op = ops.ListFiles(room=self._room.id, path=path, recursive=recursive)
        return await files.list_files(self._room, op)

    async def _in_room(self, info: FileInfo) -> Entry:
        if info.is_closed_folder:
            raise file_error(errno.EACCES, info.name, hint="Make it readable in the room first.")
        if info.type == "directory":
            return Entry("directory")
        if info.type == "symlink":
            return Entry.holding("symlink", os.fsencode(info.target or ""))
        data = bytearray()
        for offset in range(0, info.size, ops.MAX_READ):
            length = min(info.size - offset, ops.MAX_READ)
            op = ops.ReadFile(room=self._room.id, path=info.path, offset=offset, length=length)
            data += await files.read_file(self._room, op)
        return Entry.holding("file", bytes(data), info.mode & 0o777)

    async def _capture(self, mount: Mount) -> list[Change]:
        originals, changes = self._originals[mount], []
        touched = await self._list(changes_folder(self._room.blueprint, mount), recursive=True)
        if sum(info.size for info in touched if info.type == "file") > _MAX_BYTES:
            raise ConflictError("The changes exceed 256 MiB.", "Use download, or a writable mount.")
        originals.begin_reading()
        folders = [""]  # in both; a name that the room's listing lacks was deleted
        for info in (info for info in touched if info.type != "other"):
            after = await self._in_room(info)
            before = await asyncio.to_thread(originals.entry, info.name)
            if not same(before, after):
                changes.append(Change(info.name, before, after))
            if before and before.type == after.type == "directory":
                folders.append(info.name)
            elif before and before.type == "directory":
                changes += await asyncio.to_thread(list, originals.removed(info.name, set()))
        for folder in folders:
            remaining = {info.name for info in await self._list(f"{mount.target}/{folder}")}
            changes += await asyncio.to_thread(list, originals.removed(folder, remaining))
        return sorted(changes, key=lambda change: change.path.split("/"))

    async def read(self, target: str | None) -> ChangeReport:
        mount, report_id = self._mount(target), f"c{next(self._numbers)}"
        async with self._turn:
            changes = await self._capture(mount)
        self._latest = {key: held for key, held in self._latest.items() if held[0] != mount}
        self._latest[report_id] = (mount, changes)
        shown = list(filter(_is_safe, changes))
        listed = [
            FileChange(path, "modified" if before and after else "added" if after else "deleted")
            for path, before, after in shown
            if any(entry and entry.type != "directory" for entry in (before, after))
        ]
        diff = await asyncio.to_thread(lambda: "".join(render(*change) for change in shown))
        return ChangeReport(report_id, listed, diff, [c.path for c in changes if not _is_safe(c)])

    async def settle(self, op: ops.SettleChanges) -> None:
        async with self._turn:
            if op.changes not in self._latest:
                raise NotFoundError(
                    "Those changes are settled or outdated.", "Call changes() again."
                )
            mount, changes = self._latest[op.changes]
            paths = [change.path for change in changes]
            self._room.audit.record(f"mount.{op.action}", source=mount.source, paths=paths)
            if op.action == "apply":
                safe = list(filter(_is_safe, changes))
                await asyncio.to_thread(self._originals[mount].apply, safe)
            else:
                await self._drop(mount, changes)
            self._latest.pop(op.changes, None)

    async def _drop(self, mount: Mount, changes: list[Change]) -> None:
        room = self._room
        for path, _, after in reversed(changes):
            if after:
                await files.remove(room, ops.Remove(room=room.id, path=f"{mount.target}/{path}"))
        for name, before, _ in changes:
            path = f"{mount.target}/{name}"
            if before and before.type == "directory":
                await files.make_folder(room, ops.MakeFolder(room=room.id, path=path))
            elif before and before.type == "symlink":
                target = os.fsdecode(before.data or b"")
                await files.make_link(room, ops.MakeLink(room=room.id, path=path, target=target))
            elif before:
                with self._originals[mount].tree.open(name) as file:
                    while data := await asyncio.to_thread(file.read, ops.MAX_READ):
                        await files.write_file(
                            room, ops.WriteFile(room=room.id, path=path, data=data, append=True)
                        )
                op = ops.WriteFile(room=room.id, path=path, data=b"", append=True, mode=before.mode)
                await files.write_file(room, op)


def _is_safe(change: Change) -> bool:
    path, _, after = change
    return not (after and after.type == "symlink" and leads_outside(path, after.data or b""))
