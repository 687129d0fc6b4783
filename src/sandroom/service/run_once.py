"""A room for one piece of work."""

from collections.abc import Awaitable, Callable
from typing import Any

from msgspec.structs import asdict, replace

from sandroom.api.capture import Emit
from sandroom.api.errors import InvalidRequestError
from sandroom.api.operations import rooms as ops
from sandroom.api.results import Cell


async def run_once(call: Callable[..., Awaitable[Any]], op: ops.RunOnce, emit: Emit | None) -> Cell:
    if (op.code is None) == (op.command is None):
        raise InvalidRequestError("Pass either code or command.", 'Try {"code": "6 * 7"}.')
    if op.stdin and op.command is None:
        raise InvalidRequestError("Only a command takes stdin.", "Pass it among the files.")
    spec = op.spec
    if spec.wall is None and (op.language or "").lower() in ("javascript", "js"):
        spec = replace(spec, wall="isolate")
    room = (await call(ops.CreateRoom(spec=spec))).id
    try:
        for path, data in op.files.items():
            await call(ops.WriteFile(room=room, path=path, data=data))
        work: ops.Operation[Any]
        if op.command is not None:
            work = ops.Exec(room=room, command=op.command, stdin=op.stdin, timeout=op.timeout)
        else:
            work = ops.RunCell(
                room=room, code=op.code or "", language=op.language, timeout=op.timeout
            )
        return Cell(**asdict(await call(work, emit)))
    finally:
        await call(ops.CloseRoom(room=room))
