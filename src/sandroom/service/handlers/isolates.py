"""What each operation does in an isolate room. Its audit event is the one in handlers.py."""

from collections.abc import Awaitable, Callable
from typing import Any

from sandroom.api.errors import UnsupportedError
from sandroom.api.operations import rooms as ops
from sandroom.api.specs import room_path
from sandroom.rooms.features import isolate_files
from sandroom.rooms.features.isolate_watches import IsolateWatches
from sandroom.rooms.isolate_room import IsolateRoom
from sandroom.walls.isolate.runtime import Runtime

Handle = Callable[..., Awaitable[Any]]


def _file_call(call: Callable[[Runtime, str, Any], object]) -> Handle:
    async def handle(room: IsolateRoom, op: ops.OnPath[Any]) -> object:
        isolate_files.check_user(op)
        return await room.off_loop(lambda: call(room.runtime, room_path(op.path), op))

    return handle


async def _interrupt(room: IsolateRoom, op: ops.InterruptCell) -> None:
    room.interrupt()


async def _stop_watch(room: IsolateRoom, op: ops.StopWatch) -> None:
    room.part(IsolateWatches).stop(op.watch)


_HANDLERS: dict[type[ops.Operation[Any]], Handle] = {
    ops.RunCell: IsolateRoom.run,
    ops.InterruptCell: _interrupt,
    ops.ReadFile: isolate_files.read_file,
    ops.WriteFile: isolate_files.write_file,
    ops.ListFiles: _file_call(lambda it, path, op: it.list_files(path, op.recursive)),
    ops.Stat: _file_call(lambda it, path, op: it.stat(path)),
    ops.MakeFolder: _file_call(lambda it, path, op: it.file_call("mkdir", path)),
    ops.Move: _file_call(
        lambda it, path, op: it.file_call("move", path, room_path(op.destination))
    ),
    ops.Remove: _file_call(lambda it, path, op: it.file_call("remove", path, op.recursive)),
    ops.StartWatch: lambda room, op: room.part(IsolateWatches).start(op),
    ops.ReadWatch: lambda room, op: room.part(IsolateWatches).read(op),
    ops.StopWatch: _stop_watch,
}


def handler_for(op: ops.Operation[Any]) -> Handle:
    if type(op) not in _HANDLERS or getattr(op, "context", None) or getattr(op, "env", None):
        raise UnsupportedError(
            "An isolate has no processes, ports, links, mounts, contexts or variables for a cell.",
            'Use run() with JavaScript, or wall="container".',
        )
    return _HANDLERS[type(op)]
