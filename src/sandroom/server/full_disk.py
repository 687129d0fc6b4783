"""What a server does while the disk of its home is full, and once it no longer is."""

import asyncio
from collections.abc import Awaitable, Callable

from sandroom.api.diagnostics import logging_failure
from sandroom.api.errors import UnavailableError
from sandroom.server.logs import log
from sandroom.service.wiring import Wiring
from sandroom.storage import space

_INTERVAL = 1
_CHECKS_BETWEEN_COLLECTIONS = 30


def refuse_if_full(home: str) -> None:
    if space.is_full(home):
        space.drop_ballast(home)
        raise UnavailableError(space.FULL, space.FREE_SPACE)


async def watch_disk(wiring: Wiring, on_recovery: Callable[[], Awaitable[None]]) -> None:
    """Frees what can be made again while the disk is full, and writes the events that waited."""
    full_for = 0
    while True:
        if await asyncio.to_thread(space.tend_ballast, wiring.settings.home):
            if not full_for:
                log("disk.full", "error", message=space.FULL, hint=space.FREE_SPACE)
            if not full_for % _CHECKS_BETWEEN_COLLECTIONS:
                with logging_failure("Removing idle unpacked layers"):
                    await wiring.layers.drop_last_captures()
                    await wiring.layers.collector.collect(lambda index: index.trees)
            full_for += 1
        elif full_for:
            log("disk.recovered")
            full_for = 0
            await on_recovery()
        wiring.store.journal.write_backlog()
        await asyncio.sleep(_INTERVAL)
