"""Reads and writes of files that stay open from one call to the next, on any wall."""

import asyncio
import errno
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, Protocol

from msgspec import Struct

from sandroom.api.errors import BusyError, FileError, InvalidRequestError, NotFoundError
from sandroom.api.operations import rooms as ops

_MAX_OPEN = 1024
# Clients cancel what they give up, and a server cancels for a client that has gone. This is for
# one that is still there and does neither.
IDLE_SECONDS = 3600
_CLOSE_TIMEOUT = 5
_READ_RETRIES = 20


class OpenFile(Protocol):
    def close(self) -> Awaitable[object] | None:
        """Drops what was not committed. The result, if any, completes when that is done."""


class Reader(OpenFile, Protocol):
    async def read(self, length: int) -> bytes:
        """Returns less than `length` only if the file has ended, and all of it was one version."""


class Writer(OpenFile, Protocol):
    async def write(self, data: bytes, commit: bool) -> None: ...


class _Transfer(Struct, eq=False):
    file: Any
    subject: tuple[object, ...]
    next_part: int = 0
    expiry: asyncio.TimerHandle | None = None  # None while a call is using it


class Transfers:
    """A room's open transfers, by the name that the caller chose."""

    def __init__(self) -> None:
        self._open: dict[str | None, _Transfer] = {}
        self._closing: set[asyncio.Future[object]] = set()

    async def read(self, op: ops.ReadFile, start: Callable[[], Awaitable[Reader]]) -> bytes:
        # A file that is overwritten in place can change under a reader. Until the caller has any
        # of it, the read can simply begin again.
        for _ in range(0 if op.part else _READ_RETRIES):
            try:
                return await self._read(op, start)
            except FileError as error:
                if error.errno != errno.ESTALE:
                    raise
        return await self._read(op, start)

    async def _read(self, op: ops.ReadFile, start: Callable[[], Awaitable[Reader]]) -> bytes:
        async with self._part(op, start) as transfer:
            data: bytes = await transfer.file.read(op.length)
            if op.transfer and len(data) == op.length:
                self._keep(op.transfer, transfer)
            return data

    async def write(self, op: ops.WriteFile, start: Callable[[], Awaitable[Writer]]) -> None:
        if op.more and not op.transfer:
            raise InvalidRequestError("`more` needs a `transfer`.", "Give the transfer a name.")
        async with self._part(op, start) as transfer:
            await transfer.file.write(op.data, not op.more)
            if op.transfer and op.more:
                self._keep(op.transfer, transfer)

    async def write_at_once(self, data: bytes, start: Callable[[], Awaitable[Writer]]) -> None:
        """Makes a write that has no further parts, after any that were cancelled."""
        await self._until_closed()
        transfer = _Transfer(await start(), ())
        try:
            await transfer.file.write(data, True)
        finally:
            self._close(None, transfer)

    async def cancel(self, name: str, *, wait: bool) -> None:
        """Closes a transfer. With `wait`, it returns once the transfer's space is free again."""
        if transfer := self._open.get(name):
            self._close(name, transfer)
        if wait:
            await self._until_closed()

    @asynccontextmanager
    async def _part(
        self, op: ops.FilePart[Any], start: Callable[[], Awaitable[OpenFile]]
    ) -> AsyncIterator[_Transfer]:
        """Begins or resumes a transfer, and closes it after the call unless it was kept."""
        transfer = self._resume(op) if op.part else await self._begin(op, start)
        try:
            yield transfer
        finally:
            if not transfer.expiry:
                self._close(op.transfer, transfer)

    async def _begin(
        self, op: ops.FilePart[Any], start: Callable[[], Awaitable[OpenFile]]
    ) -> _Transfer:
        # A write that was cancelled must neither land after this one, nor still take up the disk.
        await self._until_closed()
        if op.transfer and len(self._open) >= _MAX_OPEN:
            raise BusyError(f"The room has {_MAX_OPEN} transfers under way.")
        transfer = _Transfer(await start(), _subject(op))
        if op.transfer and self._open.setdefault(op.transfer, transfer) is not transfer:
            self._close(None, transfer)
            raise InvalidRequestError(f"The transfer {op.transfer!r} has begun already.")
        return transfer

    def _resume(self, op: ops.FilePart[Any]) -> _Transfer:
        if not (transfer := self._open.get(op.transfer)):
            raise NotFoundError(
                f"The room has no transfer {op.transfer!r}.",
                "It failed, was cancelled or was idle for an hour. Begin again, from part 0.",
            )
        if not transfer.expiry or (op.part, _subject(op)) != (transfer.next_part, transfer.subject):
            self._close(op.transfer, transfer)
            raise InvalidRequestError(
                f"That is not the next part of the transfer {op.transfer!r}, which is cancelled.",
                "Send one part at a time, in order, with the same path and user.",
            )
        transfer.expiry.cancel()
        transfer.expiry = None
        return transfer

    def _keep(self, name: str, transfer: _Transfer) -> None:
        if self._open.get(name) is transfer:
            loop = asyncio.get_running_loop()
            transfer.next_part += 1
            transfer.expiry = loop.call_later(IDLE_SECONDS, self._close, name, transfer)

    def _close(self, name: str | None, transfer: _Transfer) -> None:
        if self._open.get(name) is transfer:
            del self._open[name]
        if transfer.expiry:
            transfer.expiry.cancel()
        if closed := transfer.file.close():
            self._closing.add(closing := asyncio.ensure_future(closed))
            closing.add_done_callback(self._closing.discard)

    @property
    def are_open(self) -> bool:
        return bool(self._open)

    def close_all(self) -> None:
        for name, transfer in list(self._open.items()):
            self._close(name, transfer)

    async def _until_closed(self) -> None:
        if closing := set(self._closing):
            _, stuck = await asyncio.wait(closing, timeout=_CLOSE_TIMEOUT)
            self._closing -= stuck


def _subject(op: ops.FilePart[Any]) -> tuple[object, ...]:
    return type(op), op.path, op.user
