"""What a room has used, by the host's own readings."""

import asyncio
import operator
import time
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress

from sandroom.api.metering import AMOUNTS
from sandroom.api.results import Usage, UsageSample
from sandroom.walls.driver import ResourceSample

_INTERVAL = 1
_RESOLUTION = 64  # neighbouring readings are merged while they span less than 1/64 of their age
_COLUMNS = 5


class UsageHistory:
    """A room's readings over its life. Old ones are merged, so a month takes under 40 KiB."""

    def __init__(self) -> None:
        self._rows = array("d")  # of the time, the seconds covered, CPU seconds, memory and disk
        self._added = 0

    def _each(self) -> list[Sequence[float]]:
        return [self._rows[n : n + _COLUMNS] for n in range(0, len(self._rows), _COLUMNS)]

    def add(self, now: float, seconds: float, cpu: float, memory: int, disk: int) -> None:
        self._rows.extend((now, seconds, cpu, memory, disk))
        self._added += 1
        if not self._added % _RESOLUTION:
            self._merge(now)

    def _merge(self, now: float) -> None:
        kept = array("d")
        for end, seconds, cpu, memory, disk in self._each():
            if kept:
                last_end, last_seconds, last_cpu, last_memory, last_disk = kept[-_COLUMNS:]
                if (end - last_end + last_seconds) * _RESOLUTION < now - end:
                    del kept[-_COLUMNS:]
                    seconds, cpu = seconds + last_seconds, cpu + last_cpu
                    memory, disk = max(memory, last_memory), max(disk, last_disk)
            kept.extend((end, seconds, cpu, memory, disk))
        self._rows = kept

    @property
    def samples(self) -> list[UsageSample]:
        return [
            UsageSample(time=end, cpus=cpu / seconds, memory=int(memory), disk_bytes=int(disk))
            for end, seconds, cpu, memory, disk in self._each()
        ]


class UsageMeter:
    """Samples one room each second while it is awake, and reports the increments."""

    def __init__(self, report: Callable[[Sequence[float]], None]) -> None:
        """`report` gets what was used since the last time, in the order of metering.AMOUNTS."""
        self._report = report
        self._reported: Sequence[float] = (0,) * len(AMOUNTS)
        self.sent = self.received = 0
        self._read: Callable[[], ResourceSample] | None = None
        self._loop = asyncio.get_running_loop()
        self._last = ResourceSample(0, 0, 0, 0)
        self._cpu = self._earlier_cpu = self._awake = self._memory_seconds = 0.0
        self._peak = 0
        self._since: float | None = None  # the last reading, while awake
        self._timer: asyncio.TimerHandle | None = None
        self._history = UsageHistory()
        self._recorded = 0.0, 0.0  # the awake and CPU seconds at the history's last reading

    def carry_on_from(self, usage: Usage) -> None:
        """Starts from what another process has measured and reported."""
        self._cpu, self._awake = usage.cpu_seconds, usage.awake_seconds
        self._memory_seconds, self._peak = usage.memory_seconds, usage.peak_memory
        self.sent, self.received = usage.network_sent, usage.network_received
        self._last = ResourceSample(0, 0, 0, usage.disk_bytes)
        self._reported = self._totals()
        self._recorded = self._awake, self._cpu

    def follow(self, read: Callable[[], ResourceSample] | None) -> None:
        """Takes a last sample of one instance, and goes on with another or with none."""
        self.stop()  # which reports a new room, so that it counts even if this process dies at once
        self._read, self._earlier_cpu = read, self._cpu
        self._last = ResourceSample(0, 0, 0, self._last.disk)
        if read:
            self.start()

    def start(self) -> None:
        self._since = self._loop.time()
        self._timer = self._loop.call_later(_INTERVAL, self._tick)

    def _tick(self) -> None:
        self.stop()
        awake, cpu = self._recorded
        memory, disk = self._last.memory, self._last.disk
        self._history.add(time.time(), self._awake - awake, self._cpu - cpu, memory, disk)
        self._recorded = self._awake, self._cpu
        self.start()

    def stop(self) -> None:
        self.sample()
        self._since = None
        if self._timer:
            self._timer.cancel()
        self._report_change()

    def _totals(self) -> Sequence[float]:
        return 1, self._awake, self._cpu, self._memory_seconds, self.sent, self.received

    def _report_change(self) -> None:
        totals = self._totals()
        self._report([*map(operator.sub, totals, self._reported)])
        self._reported = totals

    def sample(self) -> None:
        with suppress(OSError):  # the room has died
            self._last = self._read() if self._read else self._last
        self._cpu = max(self._cpu, self._earlier_cpu + self._last.cpu_seconds)
        self._peak = max(self._peak, self._last.peak_memory, self._last.memory)
        if self._since is not None:
            now = self._loop.time()
            self._awake += now - self._since
            self._memory_seconds += (now - self._since) * self._last.memory
            self._since = now

    def samples(self) -> list[UsageSample]:
        """Gives the history, and after it a reading of the present if the room is awake."""
        found = self._history.samples
        if self._since is None:
            return found
        self.sample()
        seconds, cpu = self._awake - self._recorded[0], self._cpu - self._recorded[1]
        # CPU time moves in ticks, so over a moment its rate would be far too high, or none.
        cpus = found[-1].cpus if found and seconds < _INTERVAL / 2 else cpu / max(seconds, 0.1)
        memory, disk = self._last.memory, self._last.disk
        return [*found, UsageSample(time=time.time(), cpus=cpus, memory=memory, disk_bytes=disk)]

    def count(self, sent: int = 0, received: int = 0) -> None:
        self.sent += sent
        self.received += received

    @property
    def usage(self) -> Usage:
        """The totals as of the last sample."""
        return Usage(
            cpu_seconds=round(self._cpu, 6),
            memory_seconds=round(self._memory_seconds),
            awake_seconds=round(self._awake, 6),
            peak_memory=self._peak,
            disk_bytes=self._last.disk,
            network_sent=self.sent,
            network_received=self.received,
        )
