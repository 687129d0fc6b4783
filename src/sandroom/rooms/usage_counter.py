"""Adds up what rooms use, and writes it to the journal each second and when a room closes."""

import asyncio
import operator
from collections import defaultdict
from collections.abc import Sequence

from sandroom.api.audit import Append
from sandroom.api.errors import StoreError
from sandroom.store.journal import USAGE

_INTERVAL = 1


class UsageCounter:
    def __init__(self, append: Append) -> None:
        self._append = append
        self._unwritten: defaultdict[str, dict[str, Sequence[float]]] = defaultdict(dict)
        self._timer: asyncio.TimerHandle | None = None

    def add(self, tenant: str, wall: str, amounts: Sequence[float]) -> None:
        if tenant.startswith("_"):  # Sandroom's own rooms
            return
        before = self._unwritten[tenant].get(wall)
        self._unwritten[tenant][wall] = [*map(operator.add, before, amounts)] if before else amounts
        self._timer = self._timer or asyncio.get_running_loop().call_later(_INTERVAL, self._tick)

    def _tick(self) -> None:
        self._timer = None
        self.write()

    def write(self) -> None:
        for tenant in list(self._unwritten):
            try:
                self._append(tenant, "", USAGE, self._unwritten[tenant])
            except StoreError:  # kept for the next time
                return
            del self._unwritten[tenant]
