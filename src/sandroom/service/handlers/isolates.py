"""The handlers that an isolate has in place of those of in_room.py."""

from collections.abc import Awaitable, Callable
from typing import Any

from sandroom.api.errors import UnsupportedError
from sandroom.api.operations import rooms as ops
from sandroom.api.operations.base import Operation
from sandroom.api.specs import room_path
from sandroom.rooms.features import isolate_files
from sandroom.rooms.open_isolate import OpenIsolate
from sandroom.service.handler import Handler
from sandroom.walls.isolate.runtime import Runtime

Handle = Callable[..., Awaitable[Any]]


def _file_call(call: Callable[[Runtime, str, Any], object]) -> Handle:
    async def handle(opened: OpenIsolate, op: ops.OnPath[Any]) -> object:
        room = opened.room
        isolate_files.check_user(op)
        return await room.in_thread(lambda: call(room.runtime, room_path(op.path), op))

    return handle


async def _interrupt(opened: OpenIsolate, op: ops.InterruptCell) -> None:
    opened.room.instance.interrupt()
    opened.room.note_pending()


_HANDLERS: dict[type[Operation[Any]], Handle] = {
    ops.RunCell: lambda opened, op, emit: opened.room.run(op, emit),
    ops.InterruptCell: _interrupt,
    ops.ReadFile: lambda opened, op: opened.files.read(op),
    ops.WriteFile: lambda opened, op: opened.files.write(op),
    ops.ListFiles: _file_call(lambda runtime, path, op: runtime.list_files(path, op.recursive)),
    ops.Stat: _file_call(lambda runtime, path, op: runtime.stat(path)),
    ops.MakeFolder: _file_call(lambda runtime, path, op: runtime.file_call("mkdir", path)),
    ops.Move: _file_call(
        lambda runtime, path, op: runtime.file_call("move", path, room_path(op.destination))
    ),
    ops.Remove: _file_call(
        lambda runtime, path, op: runtime.file_call("remove", path, op.recursive)
    ),
    ops.StartWatch: lambda opened, op: opened.watches.start(op),
    ops.ReadWatch: lambda opened, op: opened.watches.read(op),
}


def handler_for(op: Operation[Any]) -> Handler:
    if type(op) not in _HANDLERS or getattr(op, "context", None) or getattr(op, "env", None):
        raise UnsupportedError(
            "An isolate has no processes, ports, links, mounts, contexts or variables for a cell.",
            'Use run() with JavaScript, or wall="container".',
        )
    if any(getattr(op, name, None) for name in ("attribute_prefix", "attributes", "detailed")):
        raise UnsupportedError("An isolate's files have no attributes.", 'Use wall="container".')
    return Handler(_HANDLERS[type(op)], in_room=True, streams=isinstance(op, ops.RunCell))
