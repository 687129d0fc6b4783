"""Keeps the interpreter from holding up the event loop, and measures how late that runs."""

import asyncio
import gc
import sys
import time

from sandroom.linux.libc import trim_heap
from sandroom.server.middleware.calls import Middleware

_SWITCH_SECONDS = 0.0002
_LAG_INTERVAL = 0.1
_RELEASE_INTERVAL = 10
_MOST_INTERVALS = 6  # from one full collection to the next, while there are calls


def tune_interpreter() -> None:
    """Call it once a process that only serves has started."""
    # The loop gives the GIL up at each system call. A busy thread would then keep it for 5 ms.
    sys.setswitchinterval(_SWITCH_SECONDS)
    # A full collection looks at every object, so it leaves out the modules. A large value would
    # set off several as it grows, and so `release_memory` chooses the time instead.
    gc.collect()
    gc.freeze()
    gc.set_threshold(*gc.get_threshold()[:2], 1000)


async def measure_lag(middleware: Middleware) -> None:
    while True:
        due = time.monotonic() + _LAG_INTERVAL
        await asyncio.sleep(_LAG_INTERVAL)
        middleware.metrics.loop_lag.observe(max(time.monotonic() - due, 0))


async def release_memory(middleware: Middleware) -> None:
    """Returns freed memory to the system after calls have run.

    A full garbage collection stops every room's calls, so it waits a while for a lull.
    """
    seen = collected = waited = 0
    while True:
        await asyncio.sleep(_RELEASE_INTERVAL)
        if middleware.calls != collected:
            waited += 1
            if middleware.calls == seen or waited >= _MOST_INTERVALS:
                gc.collect()
                collected, waited = middleware.calls, 0
            seen = middleware.calls
            await asyncio.to_thread(trim_heap)
