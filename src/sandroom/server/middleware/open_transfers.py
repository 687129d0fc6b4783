"""Remembers the transfers that a client has open, by watching its calls."""

import asyncio
import time
from typing import Any

from sandroom.api.errors import FileError, SandroomError
from sandroom.api.operations.base import Operation
from sandroom.api.transfers import Call, cancellation, is_last_part
from sandroom.rooms.transfers import IDLE_SECONDS

_MAX_REMEMBERED = 1024  # one that is forgotten still expires in its room


class OpenTransfers:
    """An RPC session cancels these when it ends, and a gateway keeps its sessions for them.

    Each is known by the operation that cancels it.
    """

    def __init__(self) -> None:
        self._last_used: dict[Operation[Any], float] = {}  # least recently used first

    def __bool__(self) -> bool:
        """Whether any may still be open."""
        newest = next(reversed(self._last_used.values()), None)
        return newest is not None and time.monotonic() - newest < IDLE_SECONDS

    def _remember(self, cancel: Operation[Any]) -> None:
        self._last_used.pop(cancel, None)
        self._last_used[cancel] = time.monotonic()
        if len(self._last_used) > _MAX_REMEMBERED:
            del self._last_used[next(iter(self._last_used))]

    async def track(self, call: Call, op: Operation[Any]) -> Any:
        """Makes a call that names a transfer, and notes whether it leaves the transfer open.

        One that has ended is forgotten, since another client may use its name next.
        """
        if not (cancel := cancellation(op)):  # it is no part, so it is the cancellation itself
            result = await call(op)
            self._last_used.pop(op, None)
            return result
        was_open = cancel in self._last_used
        self._remember(cancel)  # first, since a call that is cancelled may still have opened it
        try:
            result = await call(op)
        except SandroomError as error:
            if isinstance(error, FileError) or not was_open:
                self._last_used.pop(cancel, None)
            raise
        if is_last_part(op, result):
            self._last_used.pop(cancel, None)
        else:
            self._remember(cancel)
        return result

    async def cancel_all(self, call: Call) -> None:
        cancellations, self._last_used = self._last_used, {}
        await asyncio.gather(*map(call, cancellations), return_exceptions=True)


def names_transfer(op: Operation[Any]) -> bool:
    return bool(getattr(op, "transfer", None))
