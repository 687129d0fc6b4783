"""Processes that run on while the caller does other things, and can be attached to again."""

import asyncio
import io
import weakref
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec import UNSET
from msgspec.structs import replace

from sandroom.api.capture import STREAM_NAMES, Capture
from sandroom.api.errors import NotFoundError, TooLargeError, WaitTimeoutError
from sandroom.api.limits import deadline
from sandroom.api.operations import rooms as ops
from sandroom.api.results import Output, ProcessInfo, Result, StreamName
from sandroom.api.slices import Account, Hold, Steps, current_account, run_in_steps
from sandroom.protocol import frames
from sandroom.protocol.stream import Stream
from sandroom.rooms.features.commands import command_payload, spawn_failure
from sandroom.rooms.features.watchdog import Watchdog
from sandroom.rooms.linux_room import LinuxRoom

if TYPE_CHECKING:
    from sandroom.api.checkpoints import SavedProcess
    from sandroom.api.stored_rooms import SavedOutput

ENTRYPOINT = "entrypoint"  # the id of the process that runs the image's ENTRYPOINT and CMD
_KEPT_AFTER_END = 256
_BYTES_KEPT_AFTER_END = 128 << 20
_UNREAD_LIMIT = 1 << 20
_KEPT_WHEN_UNLIMITED = 16 << 20
_BATCH = 1 << 20
_STORED_OUTPUT = 256 << 10  # of each process, in the record of a stored room
_PIECE_COST = 128  # what a piece takes beyond its bytes


def _weak_hold(account: Account, evict: Callable[[], None], *, can_shrink: bool) -> Hold:
    """Makes a hold that lasts as long as the object whose method `evict` is."""
    weak = weakref.WeakMethod(evict, lambda _: hold.close())
    hold = account.hold(lambda: (method := weak()) and method(), can_shrink=can_shrink)
    return hold


class OutputBuffer:
    """A process's latest output. An offset counts the bytes of both streams since the start.

    With backpressure, what is unread has a hold of its own, and is never dropped in silence.
    """

    def __init__(self, limit: int) -> None:
        self.start = self.end = 0
        self.lost_until = 0  # the end of the unread output that was evicted
        self._limit = limit
        self._keep_from: int | None = None
        self._pieces: deque[tuple[StreamName, bytearray]] = deque()
        self._holds: tuple[Hold, Hold] | None = None
        if account := current_account.get():
            self._holds = (
                _weak_hold(account, self._drop_unread, can_shrink=False),
                _weak_hold(account, self._drop_older_half, can_shrink=True),
            )

    @property
    def _droppable(self) -> int:
        return max((self.end if self._keep_from is None else self._keep_from) - self.start, 0)

    def _drop_older_half(self) -> None:
        self._drop((self._droppable + 1) // 2)
        self._count()

    def _drop_unread(self) -> None:
        self._pieces.clear()
        self.start = self.lost_until = self.end
        self._count()

    def _drop(self, size: int) -> None:
        """Drops up to so many of the oldest bytes. It changes no piece that `joined` may have."""
        while size > 0 and self._pieces:
            name, first = self._pieces.popleft()
            if size < len(first):
                self._pieces.appendleft((name, first[size:]))
            self.start += min(size, len(first))
            size -= len(first)

    def _count(self) -> None:
        if self._holds:  # each size is worked out just in time, since `add` may evict
            unread, old = self._holds
            unread.add(self.end - self.start - self._droppable - unread.size)
            overhead = len(self._pieces) * _PIECE_COST if self._droppable else 0
            old.add(self._droppable + overhead - old.size)

    def keep_from(self, offset: int | None) -> None:
        """Says where the unread output begins, or with None that any of it may be dropped."""
        self._keep_from = offset
        self._count()

    @classmethod
    def for_room(cls, room: LinuxRoom) -> "OutputBuffer":
        return cls(room.quota.output or _KEPT_WHEN_UNLIMITED)

    def append(self, name: StreamName, data: bytes, keep_from: int | None) -> None:
        """Adds output, and drops the oldest beyond the limit, but nothing after `keep_from`."""
        last = self._pieces[-1] if self._pieces else None
        if last and last[0] == name and len(last[1]) < frames.MAX_CHUNK:
            last[1].extend(data)
        else:
            self._pieces.append((name, bytearray(data)))
        self.end += len(data)
        while (excess := self._excess(keep_from)) > 0:
            self._drop(min(excess, len(self._pieces[0][1])))
        self.keep_from(keep_from)

    def _excess(self, keep_from: int | None) -> int:
        overhead = max(len(self._pieces) - 1024, 0) * _PIECE_COST
        excess = self.end - self.start + overhead - self._limit
        return excess if keep_from is None else min(excess, keep_from - self.start)

    def read(self, offset: int) -> tuple[list[tuple[StreamName, bytes]], int]:
        """Returns about one batch of output from `offset` on, and the offset to read next."""
        offset = min(max(offset, self.start), self.end)
        position, wanted = self.end, []
        for name, data in reversed(self._pieces):  # readers are usually near the end
            if position <= offset:
                break
            position -= len(data)
            wanted.append((name, data, max(offset - position, 0)))
        pieces, size = [], 0
        while wanted and size < _BATCH:
            name, data, skip = wanted.pop()
            pieces.append((name, bytes(data[skip:])))
            size += len(data) - skip
        return pieces, offset + size

    def tail(self, secrets: list[str]) -> "SavedOutput":
        """Gives the last of the output, or none of it if that holds a secret's value."""
        from sandroom.api.stored_rooms import SavedOutput

        start = max(self.end - _STORED_OUTPUT, self.start)
        pieces = self.read(start)[0]
        for name in {name for name, _ in pieces}:
            text = b"".join(data for source, data in pieces if source == name)
            if any(secret.encode() in text for secret in secrets):
                return SavedOutput(self.end, [])
        return SavedOutput(start, pieces)

    def prepend(self, earlier: "SavedOutput") -> None:
        """Puts the last instance's output first, so that readers go on from their offsets."""
        length = earlier.start + sum(len(data) for _, data in earlier.pieces)
        self.end += length
        if self.start:
            self.start += length
        else:
            self.start = earlier.start
            self._pieces.extendleft((name, bytearray(data)) for name, data in earlier.pieces[::-1])

    def joined(self) -> Steps[dict[StreamName, bytes]]:
        """Gives each stream's bytes, as they were when it began."""
        streams: dict[StreamName, io.BytesIO] = {"stdout": io.BytesIO(), "stderr": io.BytesIO()}
        for number, (name, data) in enumerate(list(self._pieces)):
            if number and number % 4 == 0:
                yield
            streams[name].write(data)
        return {name: stream.getvalue() for name, stream in streams.items()}


class SpawnedProcess:
    """One background process. Unless it is the entrypoint, it keeps the room awake."""

    def __init__(
        self,
        room: LinuxRoom,
        process_id: str,
        op: ops.Spawn,
        start: bytes | Stream,
        output: OutputBuffer | None = None,
    ) -> None:
        """`start` is what roomd is sent, or the stream of a process that runs already.

        `output` is a buffer to add to, such as that of the command's earlier runs.
        """
        timeout = deadline(op.timeout, None)
        self.id = process_id
        self._room = room
        self._op = op
        self._output = output or OutputBuffer.for_room(room)
        self._read_to = 0 if op.backpressure else None
        self._result: Result | None = None
        if isinstance(start, bytes):
            start = room.instance.connection.spawn(start, self._on_output)
        self.stream = start
        self.stream.on_output, self.stream.on_end = self._on_output, self._on_end
        self._watchdog = Watchdog(room, self.stream, timeout)
        self._holds_room = process_id != ENTRYPOINT
        if self._holds_room:
            room.hold()

    @property
    def info(self) -> ProcessInfo:
        op, stream, end = self._op, self.stream, self._output.end
        return ProcessInfo(
            self.id, stream.pid, op.command, stream.exit_code, pty=op.pty, output_end=end
        )

    @property
    def detailed_info(self) -> ProcessInfo:
        if self.stream.ended:
            return self.info
        return replace(self.info, cwd=self._op.cwd, env=self._op.env)

    @property
    def saved_state(self) -> "SavedProcess":
        from sandroom.api.checkpoints import SavedProcess

        op, stream = self._op, self.stream
        return SavedProcess(
            id=self.id,
            stream=stream.number,
            pid=stream.pid,
            command=op.command,
            pty=op.pty,
            timeout=op.timeout,
            cwd=op.cwd or UNSET,
        )

    @property
    def output(self) -> OutputBuffer:
        return self._output

    @output.setter
    def output(self, buffer: OutputBuffer) -> None:
        self._output = buffer

    @property
    def output_size(self) -> int:
        return self._output.end - self._output.start

    @property
    def _keep_from(self) -> int | None:
        return None if self._watchdog.killing else self._read_to

    def _on_output(self, number: int, data: bytes) -> None:
        self._output.append(STREAM_NAMES[number], data, self._keep_from)
        self._apply_backpressure()

    def _apply_backpressure(self) -> None:
        unread = 0 if self._read_to is None else self._output.end - self._read_to
        self.stream.held = unread > _UNREAD_LIMIT and not self._watchdog.killing
        self.stream.acknowledge()

    def _on_end(self) -> None:
        if self._holds_room:
            self._room.release()
        self._watchdog.cancel()
        if (code := self.stream.exit_code) is not None:
            self._result = self._watchdog.result(code, Capture(0))
            self._room.audit.record_end(
                "process.ended", process=self.id, exit_code=code, stopped_by=self._result.stopped_by
            )

    async def read(self, offset: int, *, peek: bool = False) -> Output:
        if self._read_to is not None and not peek:
            self._read_to = max(self._read_to, min(offset, self._output.end))
            self._output.keep_from(self._keep_from)
            self._apply_backpressure()
        await self.stream.until(lambda: self._output.end > offset)
        if offset < self._output.lost_until and not peek:
            raise TooLargeError(
                f"The server dropped unread output of process {self.id}, since it held more than "
                "this tenant's max_buffered.",
                "Read each process's output as it comes, or ask the operator to raise that.",
            )
        pieces, offset = self._output.read(offset)
        return Output(pieces, offset, self.stream.ended and offset == self._output.end)

    async def write(self, data: bytes, end: bool) -> None:
        await self.stream.write(data)
        if end and self._op.pty:
            await self.stream.write(b"\x04")
        elif end:
            self.stream.end_input()

    def signal(self, number: int) -> None:
        if number == 9:
            self._watchdog.stop()
        else:
            self.stream.signal(number)

    async def wait(self, timeout: float | None) -> Result:
        try:
            async with asyncio.timeout(timeout):
                await self.stream.until()
        except TimeoutError:
            raise WaitTimeoutError(f"Process {self.id} did not end in {timeout:g} s.") from None
        assert self._result
        truncated = self._output.start > 0
        printed = await run_in_steps(self._output.joined())
        return replace(
            self._result,
            stdout_bytes=printed["stdout"],
            stderr_bytes=printed["stderr"],
            truncated=truncated,
        )


class Processes:
    """A room's background processes, with the most recent of those that have ended."""

    def __init__(self, room: LinuxRoom) -> None:
        self._room = room
        self._known: dict[str, SpawnedProcess] = {}
        self.ran_entrypoint = False
        self.saved_outputs: dict[str, SavedOutput] = {}  # as they were when its memory was stored

    async def spawn(
        self, op: ops.Spawn, process_id: str | None = None, output: OutputBuffer | None = None
    ) -> ProcessInfo:
        flags = frames.ANNOUNCE | (frames.PTY if op.pty else 0)
        payload, cwd = await command_payload(self._room, op, flags, (op.rows, op.columns))
        process_id = process_id or self._room.identity.new_name("p")
        self.ran_entrypoint |= process_id == ENTRYPOINT
        process = SpawnedProcess(self._room, process_id, op, payload, output)
        try:
            await process.stream.until(lambda: process.stream.pid)
        except OSError as error:
            raise spawn_failure(error, cwd) from None
        except asyncio.CancelledError:
            process.signal(9)
            raise
        self._forget_old()
        self._known[process.id] = process
        return process.info

    def saved_state(self) -> "list[SavedProcess]":
        running = [process for process in self._known.values() if not process.stream.ended]
        if self._room.is_being_stored:
            secrets = self._room.unsavable_values
            self.saved_outputs = {process.id: process.output.tail(secrets) for process in running}
        return [process.saved_state for process in running]

    def continue_outputs(self, outputs: "dict[str, SavedOutput]") -> None:
        for process_id in outputs.keys() & self._known.keys():
            self._known[process_id].output.prepend(outputs[process_id])

    def adopt(self, process: "SavedProcess", stream: Stream) -> None:
        """Takes over a restored process. Its output and its timeout begin anew."""
        op = ops.Spawn(
            room=self._room.id,
            command=process.command,
            pty=process.pty,
            timeout=process.timeout,
            cwd=process.cwd or None,
        )
        stream.pid = process.pid
        if process.id != ENTRYPOINT:
            self._room.identity.reserve_name("p", int(process.id[1:]))
        self._known[process.id] = SpawnedProcess(self._room, process.id, op, stream)

    def _forget_old(self) -> None:
        ended = [p for p in self._known.values() if p.stream.ended and p.id != ENTRYPOINT]
        size = 0
        for count, known in enumerate(reversed(ended)):
            if count >= _KEPT_AFTER_END or size > _BYTES_KEPT_AFTER_END:
                del self._known[known.id]
            size += known.output_size

    def is_running(self, process_id: str) -> bool:
        return process_id in self._known and not self._known[process_id].stream.ended

    def get(self, process_id: str) -> SpawnedProcess:
        if process_id not in self._known:
            raise NotFoundError(
                f"The room has no process {process_id!r}.",
                f"It remembers running ones, and up to {_KEPT_AFTER_END} that have ended since it "
                "was last restored or woke from disk.",
            )
        return self._known[process_id]

    def describe(self, *, detailed: bool = False) -> list[ProcessInfo]:
        return [it.detailed_info if detailed else it.info for it in self._known.values()]
