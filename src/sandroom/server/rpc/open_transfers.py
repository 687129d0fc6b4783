"""Remembers the transfers that an RPC client has open, to cancel them if it goes away."""

import asyncio
from typing import Any

from sandroom.api.operations import rooms as ops
from sandroom.api.transfers import Call, cancellation, is_last_part

_MAX_REMEMBERED = 1024  # one that is forgotten still expires in its room


class OpenTransfers:
    """Cancelling one that has ended does no harm, so only the usual end is looked for."""

    def __init__(self) -> None:
        self._cancellations: dict[ops.Operation[None], None] = {}  # least recently used first

    def __bool__(self) -> bool:
        return bool(self._cancellations)

    def note(self, op: ops.Operation[Any], result: Any) -> None:
        """Takes each call that has succeeded."""
        if cancel := cancellation(op):
            self._cancellations.pop(cancel, None)
            if not is_last_part(op, result):
                self._cancellations[cancel] = None
            if len(self._cancellations) > _MAX_REMEMBERED:
                del self._cancellations[next(iter(self._cancellations))]

    async def cancel_all(self, call: Call) -> None:
        cancellations, self._cancellations = self._cancellations, {}
        await asyncio.gather(*map(call, cancellations), return_exceptions=True)
