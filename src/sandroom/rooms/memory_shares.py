"""Decides which tenant gives way when the host runs short of memory. Does no I/O.

Tenants have equal shares, and may use what the others leave. So the one that holds the most is the
furthest over its share. Between tenants of about the same size, the one that grew last gives way:
taking from the other would only swap their places.
"""

from collections.abc import Mapping
from copy import copy
from typing import NamedTuple

from sandroom.linux.cgroups import MemoryReading

_ABOUT_THE_SAME = 1.5  # as a ratio of sizes
# What each limit leaves free, as a part of the reserve. Processes are killed once headroom is less
# than all of it, and rooms once it is less than half. The kernel acts in between, if that is late.
_LEFT_BY_FIRST, _LEFT_BY_LARGE, _LEFT_BY_ALL = 0.875, 0.625, 0.25
_LEAST_SLACK = 256 << 10
_LOOK_AHEAD = 0.1  # seconds that it takes to free a room's memory
FIRST_SCORE, _LARGE_SCORE, _SMALL_SCORE = 1000, 980, 0


class _Growth(NamedTuple):
    at: float
    size: int


class Shares:
    """What each tenant holds, and when it last grew."""

    def __init__(self) -> None:
        self.held: Mapping[str, int] = {}
        self.reading = MemoryReading(0, 0)
        self.expected = 0  # bytes that the smaller tenants are about to take
        self._marks: dict[str, int] = {}  # what each held when it last grew, or the least since
        self._growth: dict[str, _Growth] = {}
        self._updated_at = self._largest = 0.0

    def after(self, held: Mapping[str, int], reading: MemoryReading, now: float) -> "Shares":
        """Returns the shares after a new measurement. These stay as they are, for other threads."""
        shares = copy(self)
        shares._update(held, reading._replace(in_rooms=sum(held.values())), now)
        return shares

    def _update(self, held: Mapping[str, int], reading: MemoryReading, now: float) -> None:
        before, seconds = self.held, max(now - self._updated_at, 1e-3)
        self.held, self.reading, self._updated_at = held, reading, now
        self._largest = max(held.values(), default=0)
        self._marks = {name: min(self._marks.get(name, 0), size) for name, size in held.items()}
        self._growth = {name: self._growth.get(name, _Growth(0, 0)) for name in held}
        taken, reserve = 0, reading.reserve
        for tenant, size in held.items():
            if (grown := size - self._marks[tenant]) >= reserve // 4:
                self._marks[tenant], self._growth[tenant] = size, _Growth(now, grown)
                if not self.is_among_largest(tenant, reading.headroom + reserve):
                    taken += size - before.get(tenant, size)
        # It is a guess, so it must cost nobody anything while the host is not short.
        self.expected = int(min(taken * _LOOK_AHEAD / seconds, reserve))

    def is_among_largest(self, tenant: str, more: int = 0) -> bool:
        """Whether the tenant, with so many more bytes, holds about as much as any other."""
        return (self.held.get(tenant, 0) + more) * _ABOUT_THE_SAME >= self._largest

    def first_to_give_way(self) -> str | None:
        """None if no tenant holds enough to matter, as when other programs have the memory."""
        if not self.held or self._largest < self.reading.reserve:
            return None
        latest = max(self.held, key=self._growth.__getitem__)
        return (
            latest if self.is_among_largest(latest) else max(self.held, key=self.held.__getitem__)
        )

    def limits(self, in_cgroups: Mapping[str, int]) -> dict[str, int]:
        """Gives limits for the cgroups that hold these amounts. "" is the one above all rooms.

        A tenant that would be among the largest if it took all the headroom is stopped by its own
        limit. Any other may go on to the limit of all, where the scores decide.
        """
        headroom, reserve = self.reading.headroom, self.reading.reserve
        first, limits = self.first_to_give_way(), {}
        for tenant, size in in_cgroups.items():
            if not tenant:
                left = _LEFT_BY_ALL
            elif self.is_among_largest(tenant, headroom) and size + headroom >= 2 * reserve:
                left = _LEFT_BY_FIRST if tenant == first else _LEFT_BY_LARGE
            else:
                continue
            limits[tenant] = size + max(headroom - int(reserve * left), _LEAST_SLACK)
        return limits

    def scores(self) -> dict[str, int]:
        """Gives each tenant's oom_score_adj, or none while that would change little.

        Of the tenants that can become the largest, the kernel then kills the process that has
        grown the most since: see guest/roomd/oom.c.
        """
        headroom = self.reading.headroom
        if len(self.held) < 2 or self._largest < headroom / 8:
            return {}
        scores = {
            tenant: _LARGE_SCORE if self.is_among_largest(tenant, headroom) else _SMALL_SCORE
            for tenant in self.held
        }
        if first := self.first_to_give_way():
            scores[first] = FIRST_SCORE
        return scores
