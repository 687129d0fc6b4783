"""Keeps a command's deadline on the host, and works out what stopped it."""

import asyncio
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from sandroom.api.capture import Capture
from sandroom.api.results import Result, StoppedBy
from sandroom.protocol.stream import Activity, Stream
from sandroom.rooms.linux_room import LinuxRoom

_KILL_GRACE = 10
_MOST_FOR_APPROVAL = 3600  # seconds, or code that always asks would never be stopped
_START_GRACE, _INTERRUPT_GRACE, _LAST_GRACE = 5, 1, 0.5
_PROBE_INTERVAL = 0.1
_LONGEST_STALL = 15  # seconds that are added to a grace at most, whatever the room says


def _time_used(last: Activity | None, now: Activity | None) -> float:
    """How much of one interval a process could act in: while it ran or chose to wait."""
    if now and (now.is_waiting or not last):
        return _PROBE_INTERVAL
    if now and last:
        return min(max(now.cpu_seconds - last.cpu_seconds, 0), _PROBE_INTERVAL)
    return 0


class Grace:
    """Waits for a process that was told to stop. Time in which it is stalled does not count."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._give_up_at = time.monotonic() + _LONGEST_STALL

    async def wait(self, seconds: float, condition: Callable[[], object]) -> bool:
        """Returns whether the condition came true, or the process ended, within so much time."""
        self._give_up_at += seconds
        last = None
        self._stream.probe()  # any answer that this returns is an old one
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_PROBE_INTERVAL):
                    await self._stream.until(condition)
                return True
            now = self._stream.probe()
            seconds, last = seconds - _time_used(last, now), now or last
            if seconds < _PROBE_INTERVAL / 2 or time.monotonic() >= self._give_up_at:
                return False


class Watchdog:
    """Kills one process at its deadline. If the process then does not end, the room is lost."""

    def __init__(self, room: LinuxRoom, stream: Stream, timeout: float | None) -> None:
        self.stopping = self.killing = False
        self._room = room
        self._stream = stream
        self._started = time.perf_counter()
        self._kills = room.memory_kills()
        self._disk_stops = room.disk_stops()
        self._denials = room.audit.denials.count
        self._timed_out = False
        self.is_default = False  # its caller stated no timeout
        self._approval_start = room.identity.seconds_for_approval()
        self._extension = 0.0
        self._timer: asyncio.TimerHandle | None = None
        if timeout:
            self._after(timeout, self._time_out)

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        self.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, action)

    def _seconds_owed(self) -> float:
        """The default timeout leaves out waits for approval. One that was stated is kept."""
        if not self.is_default or "timeout" in self._room.quota.explicit:
            return 0
        waited = self._room.identity.seconds_for_approval() - self._approval_start
        return min(waited, _MOST_FOR_APPROVAL) - self._extension

    def _time_out(self) -> None:
        if (owed := self._seconds_owed()) > 0:
            self._extension += (seconds := max(owed, 1))
            return self._after(seconds, self._time_out)
        self._timed_out = True
        self.stop()

    def stop(self) -> None:
        self.stopping = True
        self.kill()

    def kill(self) -> None:
        self.killing = True
        self._room.touch()  # roomd may be asleep with the rest
        self._stream.held = False  # its exit is reported only after its output
        self._stream.acknowledge()
        self._stream.signal(signal.SIGKILL)
        self._after(1, self._expect_exit)

    def _expect_exit(self) -> None:
        self._room.instance.connection.lose_unless(
            lambda: self._stream.ended, _KILL_GRACE, "it did not stop a command when told to"
        )

    def cancel(self) -> None:
        """Cancels the timer, and leaves the process alone."""
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def finish(self) -> None:
        """Ends the watch when the caller stops waiting. A command that still runs is killed."""
        if self._stream.ended:
            self.cancel()
        else:
            self.stop()

    def result(self, exit_code: int, capture: Capture) -> Result:
        self.cancel()
        stopped_by: StoppedBy | None = None
        if self._timed_out:
            stopped_by, exit_code = "timeout", exit_code or 128 + signal.SIGKILL
        elif exit_code and (cause := self._room.stopped_by_memory(exit_code, self._kills)):
            stopped_by = cause
        elif self._room.was_stopped_by_disk(exit_code, self._disk_stops):
            stopped_by = "disk"
        return Result(
            exit_code=exit_code,
            stdout_bytes=capture.buffers["stdout"].getvalue(),
            stderr_bytes=capture.buffers["stderr"].getvalue(),
            truncated=capture.truncated,
            stopped_by=stopped_by,
            seconds=time.perf_counter() - self._started,
            denials=self._room.audit.denials.since(self._denials),
        )


class CellWatchdog(Watchdog):
    """Interrupts a cell before it kills the interpreter, so that the variables survive.

    An interpreter ignores an interrupt that comes before the cell has begun, so that one is held.
    A grace counts only the time in which the interpreter could act: while it ran or chose to wait.
    So a room that a busy host has stalled keeps its variables.
    """

    def __init__(
        self, room: LinuxRoom, stream: Stream, timeout: float | None, *, needs_sigint: bool = False
    ) -> None:
        super().__init__(room, stream, timeout)
        self._needs_sigint = needs_sigint
        self._has_begun = self._is_held = False
        self._give_up_at = 0.0

    def begin(self) -> None:
        """Call when the interpreter says that the cell can be interrupted."""
        if self._has_begun or self.killing:
            return
        self._has_begun = True
        if self.stopping:
            self._send_stop()
        elif self._is_held:
            self.interrupt()

    def interrupt(self) -> None:
        self._is_held = not self._has_begun
        self._room.touch()
        if self._has_begun:
            self._signal()

    def _signal(self) -> None:
        if self._needs_sigint:  # to it alone, since earlier cells' children share its group
            self._stream.signal_shell(signal.SIGINT)
        self._stream.interrupt()

    def stop(self) -> None:
        if not (self.stopping or self.killing):
            self.stopping = True
            self._send_stop()

    def _send_stop(self) -> None:
        self.interrupt()
        self._give_up_at = time.monotonic() + _LONGEST_STALL
        self._grant(_INTERRUPT_GRACE if self._has_begun else _START_GRACE, self._interrupt_again)

    def _interrupt_again(self) -> None:
        """Retries, as Python misses a signal that comes just before it blocks or in a finaliser."""
        self._signal()
        self._grant(_LAST_GRACE, self.kill)

    def _grant(self, seconds: float, action: Callable[[], None]) -> None:
        """Calls `action` once the interpreter has had so much time."""
        self._give_up_at += seconds
        self._stream.probe()  # any answer that this returns is an old one
        self._after(_PROBE_INTERVAL, lambda: self._count_down(seconds, None, action))

    def _count_down(self, left: float, last: Activity | None, action: Callable[[], None]) -> None:
        now = self._stream.probe()
        left -= _time_used(last, now)
        if left < _PROBE_INTERVAL / 2 or time.monotonic() >= self._give_up_at:
            action()
        else:
            self._after(_PROBE_INTERVAL, lambda: self._count_down(left, now or last, action))
