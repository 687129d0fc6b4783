"""The caller's side of a transfer, which reads or writes one version of a file in several calls.

The SDK, the REST routes and E2B's routes all go through here.
"""

import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from types import TracebackType
from typing import Any, Self

from msgspec.structs import replace

from sandroom.api.errors import ConnectionLostError, FileError, SandroomError
from sandroom.api.operations import rooms as ops
from sandroom.api.operations.base import MAX_COUNT, Operation
from sandroom.api.operations.transfers import CancelTransfer

Call = Callable[[Any], Awaitable[Any]]
_SMALL_FILE = 256 << 10


def cancellation(op: Any) -> Operation[None] | None:
    """The operation that gives up the transfer of which `op` is a part, if it is part of one."""
    if not (hasattr(op, "part") and (transfer := op.transfer)):
        return None
    if isinstance(op, ops.FilePart):
        return CancelTransfer(room=op.room, transfer=transfer)
    from sandroom.api.operations.agents import CancelAgentTransfer

    return CancelAgentTransfer(agent=op.agent, transfer=transfer)


def is_last_part(op: Any, result: bytes | None) -> bool:
    return not op.more if result is None else len(result) < op.length


class _Transfer:
    """One transfer, which is cancelled if its `async with` block ends before the last part.

    A caller that was interrupted should not have to wait for that. If there is a `send`, which
    starts an operation without waiting, it is used then.
    """

    def __init__(self, call: Call, op: Any, send: Callable[[Any], object] | None = None) -> None:
        self._call = call
        self._send = send
        self._op = op
        self._is_open = False

    async def _next_part(self, **fields: object) -> Any:
        op = replace(self._op, **fields)
        self._is_open = True
        try:
            result = await self._call(op)
        except (FileError, ConnectionLostError):  # the other side has ended it, or will
            self._is_open = False
            raise
        self._is_open = not is_last_part(op, result)
        self._op = replace(self._op, part=op.part + 1)
        return result

    def _name_transfer(self) -> None:
        self._op = replace(self._op, transfer=self._op.transfer or os.urandom(12).hex())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        if not (self._is_open and (cancel := cancellation(self._op))):
            return
        self._is_open = False
        with suppress(SandroomError):  # the room or the server has gone, and the transfer with it
            if self._send and kind and not issubclass(kind, Exception):
                self._send(cancel)
            else:
                await self._call(cancel)


class Download(_Transfer):
    """Takes a ReadFile, whose `length` is the size of each chunk."""

    is_done = False

    async def read(self) -> bytes:
        if not self._op.transfer:
            # Most files are small, and one plain call reads them with nothing left open.
            length = min(_SMALL_FILE, self._op.limit)
            start: bytes = await self._call(replace(self._op, length=length, limit=MAX_COUNT))
            if len(start) < length or length == self._op.limit:
                self.is_done = True
                return start
        self._name_transfer()
        chunk: bytes = await self._next_part()
        self.is_done = not self._is_open
        return chunk


class Upload(_Transfer):
    """Takes a WriteFile. The file changes only at `finish`, which is all that a small one needs."""

    async def write(self, data: bytes) -> None:
        self._name_transfer()
        await self._next_part(data=data, more=True)

    async def finish(self, data: bytes) -> None:
        await self._next_part(data=data)
