"""Handlers for transfers. Each file of a batch has the audit event that a call of its own has."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from sandroom.api.audit import Audit
from sandroom.api.errors import FileError
from sandroom.api.operations import rooms as ops
from sandroom.api.operations.transfers import (
    BatchEntry,
    CancelTransfer,
    FileContents,
    ReadFiles,
    WriteFiles,
)
from sandroom.api.slices import in_slices
from sandroom.rooms.managed_room import ManagedRoom
from sandroom.rooms.open_room import OpenLinuxRoom, OpenRoom
from sandroom.service.handler import handles

_Event = tuple[str, dict[str, Any]]
_EVENTS_AT_ONCE = 32


def _event_of(entry: BatchEntry) -> _Event:
    if entry.type == "directory":
        return "file.mkdir", {"path": entry.path}
    if entry.type == "symlink":
        return "file.link", {"path": entry.path, "target": entry.target}
    return "file.write", {"path": entry.path, "bytes": entry.size}


async def _record(audit: Audit, events: Iterable[_Event], user: str | None) -> None:
    async for some in in_slices(events, _EVENTS_AT_ONCE):
        for event, detail in some:
            audit.record(event, **detail, user=user)


@contextmanager
def _recording_failure(audit: Audit, event: str) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        code, path = getattr(error, "code", "interrupted"), getattr(error, "filename", None)
        audit.record_end(f"{event}.failed", error=code, path=path)
        raise


async def _in_isolate(opened: OpenRoom, op: ops.OnPath[Any]) -> Any:
    """An isolate starts no process for a file call, so it takes a batch one call at a time."""
    from sandroom.service.handlers import isolates

    return await isolates.handler_for(op).function(opened, op)


async def _write_in_isolate(opened: OpenRoom, op: WriteFiles) -> None:
    for entry, data in op.contents():
        at: dict[str, Any] = {"room": op.room, "path": entry.path, "user": op.user}
        if entry.type == "directory":
            await _in_isolate(opened, ops.MakeFolder(**at))
        elif entry.type == "symlink":
            await _in_isolate(opened, ops.MakeLink(**at, target=entry.target))
        else:
            await _in_isolate(opened, ops.WriteFile(**at, data=data))


async def _read_in_isolate(opened: OpenRoom, op: ReadFiles) -> FileContents:
    sizes: list[int | None] = []
    data = bytearray()
    for path in op.paths:
        sizes.append(None)
        left = op.limit - len(data)
        with suppress(FileError):
            read = ops.ReadFile(room=op.room, path=path, user=op.user, length=left + 1)
            if len(contents := await _in_isolate(opened, read)) <= left:
                sizes[-1] = len(contents)
                data += contents
    return FileContents(sizes=sizes, data=bytes(data))


@handles(WriteFiles, in_room=True)
async def write_files(opened: OpenRoom, op: WriteFiles) -> None:
    op.check_entries()
    audit = opened.room.audit
    with _recording_failure(audit, "file.write"):
        await _record(audit, map(_event_of, op.entries), op.user)
        if isinstance(opened, OpenLinuxRoom):
            from sandroom.rooms.features import file_batches

            await file_batches.write_files(opened.room, op)
        else:
            await _write_in_isolate(opened, op)


@handles(ReadFiles, in_room=True)
async def read_files(opened: OpenRoom, op: ReadFiles) -> FileContents:
    audit = opened.room.audit
    with _recording_failure(audit, "file.read"):
        await _record(audit, (("file.read", {"path": path}) for path in op.paths), op.user)
        if isinstance(opened, OpenLinuxRoom):
            from sandroom.rooms.features import file_batches

            contents = await file_batches.read_files(opened.room, op)
        else:
            contents = await _read_in_isolate(opened, op)
    audit.record_end("file.read.done", bytes=len(contents.data))
    return contents


@handles(CancelTransfer, on_room=True)
async def cancel_transfer(room: ManagedRoom, op: CancelTransfer) -> None:
    if room.opened:
        await room.opened.room.transfers.cancel(op.transfer, wait=room.state == "running")
