"""The signals of the command's own process. Windows has only SIGINT and SIGTERM of these."""

import asyncio
import signal
import sys
from collections.abc import Callable


def named(*names: str) -> list[signal.Signals]:
    """Returns those of the signals that this system has."""
    return [signal.Signals[name] for name in names if name in signal.Signals.__members__]


def call_on(number: signal.Signals, callback: Callable[[int], object]) -> None:
    """Has the running event loop call back with the number, each time that the signal arrives."""
    loop = asyncio.get_running_loop()
    if sys.platform == "win32":  # whose loops have no signal handlers
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(callback, number))
    else:
        loop.add_signal_handler(number, callback, number)
