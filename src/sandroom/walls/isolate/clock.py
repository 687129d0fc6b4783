"""The time as an isolate sees it. js/src/isolate/clock.js does the same."""

import time

from sandroom.walls.isolate.grants import Grants

_STEP = 10  # microseconds added by each reading, so that a loop that watches the clock ends
_LARGEST_LEAD = 1_000_000  # microseconds; any more means that the host's clock was set back


def virtual_start(grants: Grants) -> int | None:
    """Returns where the guest's virtual clock starts, in milliseconds since 1970.

    None means that it has none, and asks the host for the time.
    """
    if grants.clock is None:
        return None if grants.seed is None else 0
    return None if grants.clock == "real" else grants.clock


class CoarseClock:
    """The default clock. It is right when a cell starts, but cannot time the cell's computing.

    It is kept by the host, so that it also serves the guests that older snapshots carry.
    """

    __slots__ = ("_microseconds",)

    def __init__(self) -> None:
        self._microseconds = 0

    def start_cell(self) -> None:
        """Sets the clock to the real time, unless the last cell left it a little ahead of that."""
        real = time.time_ns() // 1_000_000 * 1000
        if not 0 <= self._microseconds - real <= _LARGEST_LEAD:
            self._microseconds = real

    def advance(self, milliseconds: int) -> None:
        self._microseconds += max(milliseconds, 0) * 1000

    def read(self) -> float:
        """Returns milliseconds since 1970, and never the same value twice."""
        self._microseconds += _STEP
        return self._microseconds / 1000
