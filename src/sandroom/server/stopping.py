"""How a server or a node stops: it lets calls finish, cuts the rest short, and saves its rooms."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from sandroom.api.errors import RoomLostError
from sandroom.rooms.registry import Registry
from sandroom.server.logs import log
from sandroom.server.middleware.calls import Middleware
from sandroom.service.wiring import Wiring

_SHORT_CALL = 1  # seconds. One that is younger will probably end soon.
_LAST_CALLS = 2  # seconds, which the calls that came at the very end of the draining still get
_UNWINDING = 5  # seconds, for cancelled calls to close what they had begun
_POLL_INTERVAL = 0.02
_SHORTEST_STOP = 5  # seconds, which stacks get even where no room is saved
_STACK_LOST = "The room was lost: its server stopped, and a compose stack cannot be saved."


async def until(is_done: Callable[[], object], deadline: float) -> None:
    while not is_done() and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_INTERVAL)


def _suspend_leases(registry: Registry) -> None:
    """No client can renew one from now on. Each starts again on the next server."""
    for room in registry.rooms(None):
        room.set_timer("lease", None, room.renew_lease)


async def finish_calls(
    middleware: Middleware, seconds: float, hurried: asyncio.Event, registry: Registry
) -> None:
    """Returns with no call under way, and with new ones refused. `hurried` ends the waiting.

    While long calls run, others are still served, since those may be what lets them finish. Under
    load there is never a moment with no call, so the short ones are waited for behind a shut door.
    """
    began = time.monotonic()

    def has_long_calls() -> bool:
        recently = max(time.monotonic() - _SHORT_CALL, began)
        return any(
            call.op.delays_shutdown and (call.op.is_long_poll or call.started < recently)
            for call in middleware.under_way.values()
        )

    await until(lambda: hurried.is_set() or not has_long_calls(), began + seconds)
    middleware.is_closed = True
    _suspend_leases(registry)
    deadline = max(began + seconds, time.monotonic() + min(seconds, _LAST_CALLS))
    await until(lambda: hurried.is_set() or not middleware.active_calls, deadline)
    middleware.cut_calls()
    await until(lambda: not middleware.under_way, time.monotonic() + _UNWINDING)
    _suspend_leases(registry)  # those that the last calls have started


@asynccontextmanager
async def stopping_stacks(wiring: Wiring, seconds: float) -> AsyncIterator[None]:
    """Stops the stacks in order, beside a block that has that long to save the other rooms."""

    async def stop() -> None:
        why, stacks = RoomLostError(_STACK_LOST), wiring.stacks_if_used()
        if stacks and (lost := await stacks.close_all(max(seconds, _SHORTEST_STOP), why)):
            log("stacks.lost", "error", stacks=lost)

    stopping = asyncio.create_task(stop())
    try:
        yield
    finally:
        await stopping


async def save_rooms(wiring: Wiring, seconds: float) -> None:
    """Puts the rooms to disk for the next server. No signal cuts this short."""
    if seconds and (rooms := wiring.registry.rooms(None)):
        from sandroom.rooms.keeping import shutdown

        log("saving", rooms=len(rooms))
        lost = await shutdown.save_rooms(wiring.keeper, rooms, seconds)
        saved = sum(room.is_released for room in rooms)
        log("saved", "error" if lost else "info", rooms=saved, lost=lost)
