"""A context's bash, which keeps its state between commands. shell_code.py explains how."""

import asyncio
import hashlib
import shlex
import signal
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import asdict, replace

from sandroom.api.capture import Capture, Emit
from sandroom.api.checkpoints import SavedShell
from sandroom.api.errors import (
    ConflictError,
    FileError,
    InvalidRequestError,
    SandroomError,
    SpawnError,
    UnsupportedError,
)
from sandroom.api.limits import deadline
from sandroom.api.operations.contexts import ContextInfo, ExecInShell
from sandroom.api.operations.rooms import Exec
from sandroom.api.results import Cell
from sandroom.api.slices import current_hold
from sandroom.api.specs import check_environment, check_text
from sandroom.images.bare_root import ROOMD
from sandroom.protocol import frames
from sandroom.protocol.stream import Stream
from sandroom.rooms.features import commands, shell_code
from sandroom.rooms.features.watchdog import Grace, Watchdog
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.users import User

BASH = "/bin/bash"
_START_TIMEOUT = 120
_STOP_WAITS = (0.1, 0.2, 0.4, 0.8, 1.5, 2)  # seconds after each signal; then the shell is killed
_LONGEST_REPORT = 64
_MOST_EARLIER_SHELLS = 256


async def _has_bash(room: LinuxRoom) -> bool:
    """An image may lack it, and a command may have installed it since."""
    if room.exec_defaults.shell != BASH:
        try:
            await commands.call_helper(room, room.exec_defaults.user, "stat", BASH, limit=8192)
        except FileError:
            return False
    return True


def _digests(env: dict[str, str]) -> dict[str, str]:
    """A checkpoint records these in place of the values."""
    return {
        name: hashlib.sha256(value.encode(errors="surrogateescape")).hexdigest()[:16]
        for name, value in env.items()
        if shell_code.VARIABLE_NAME.fullmatch(name)
    }


async def _wait_or_kill(
    room: LinuxRoom, stream: Stream, seconds: float, condition: Callable[[], object] = bool
) -> None:
    """Waits for the condition or the process's end. A `Watchdog` is too dear to make each time."""
    timer = asyncio.get_running_loop().call_later(
        seconds, lambda: Watchdog(room, stream, None).kill()
    )
    try:
        await stream.until(condition)
    finally:
        timer.cancel()


class _Holder:
    """The `roomd hold` process of one command, whose pipes the command uses."""

    def __init__(self, room: LinuxRoom, payload: bytes, capture: Capture, stdin: bytes) -> None:
        self.pid = 0  # it prints this first, once the shell can open its pipes
        self.complaint = b""
        self._capture = capture
        self.stream = room.instance.connection.spawn(payload, self._on_output, end_input=not stdin)
        self._feeding = asyncio.create_task(self._feed(stdin)) if stdin else None

    def _on_output(self, number: int, data: bytes) -> None:
        if self.pid:
            self._capture(number, data)
        elif number == 1:
            self.pid = int.from_bytes(data[:4], "little")
        else:
            self.complaint = data[:200]

    async def end(self, room: LinuxRoom, *, is_killed: bool = False) -> None:
        """Waits for the last of the output. A shell kills the process as it reports."""
        if not self.stream.ended:
            if not is_killed:
                self.stream.signal_shell(signal.SIGKILL)
            await _wait_or_kill(room, self.stream, 1)

    async def _feed(self, stdin: bytes) -> None:
        with suppress(SandroomError, OSError):  # the command's own wait gets the same error
            await self.stream.write(stdin)
            self.stream.end_input()


class _CommandWatchdog(Watchdog):
    """Leaves the stopping to `Shell`, which waits on the same stream."""

    def stop(self) -> None:
        self.stopping = True
        self._stream.wake()


class Shell:
    """Runs one context's shell commands, one at a time. Its bash starts with the first."""

    def __init__(self, room: LinuxRoom, context: ContextInfo | None, *, is_lost: bool) -> None:
        self._room = room
        self._context = context
        self._is_lost = is_lost  # from the loss of the state until a result has reported it
        self._closed = False
        self._lock = asyncio.Lock()
        self._user: User | None = None
        self._stream: Stream | None = None
        self._earlier_streams: list[int] = []
        self._env: dict[str, str] | None = None  # as last given to the shell
        self._env_digests: dict[str, str] = {}
        self._count = 0  # numbers the commands, whose marks these are, and the reports
        self._running = 0  # the mark of the command that has not ended
        self._exit_code = 0
        self._unread = b""
        self._report = shell_code.Report(0, 0)
        self._stop_is_due = False
        self._watchdog: Watchdog | None = None
        self._task: asyncio.Task[Cell] | None = None

    async def run(
        self, op: ExecInShell, emit: Emit | None, variables: dict[str, str] | None = None
    ) -> Cell:
        """Runs a command. `variables` are set first, and stay, but are not exported."""
        timeout = deadline(op.timeout, self._room.quota.timeout)
        command = op.command if isinstance(op.command, str) else shlex.join(op.command)
        check_text("The command", command)
        check_environment(op.env or {})
        for name in op.env or ():
            if not shell_code.VARIABLE_NAME.fullmatch(name):
                raise InvalidRequestError(f"{name!r:.80} cannot name a variable of a shell.")
        await self._lock.acquire()
        self._stop_is_due = False
        # The command has a task of its own, so that it is stopped even if the caller is cancelled.
        self._task = task = asyncio.create_task(
            self._run(op, command, variables or {}, timeout, emit)
        )
        task.add_done_callback(self._on_command_done)
        try:
            cell = await asyncio.shield(task)
        except asyncio.CancelledError:
            if not task.done():
                self.interrupt()
            raise
        self._is_lost = False
        return cell

    def _on_command_done(self, task: asyncio.Task[Cell]) -> None:
        self._task = None
        self._lock.release()
        if not task.cancelled():
            task.exception()  # a caller that gave up never reads it

    def interrupt(self) -> None:
        """Ends the command that is running, if any."""
        self._stop_is_due = True
        if self._watchdog:
            self._watchdog.stop()

    def kill(self) -> None:
        """Ends the shell and all its jobs. Commands that wait for their turn fail."""
        self._closed = True
        self.interrupt()
        self._room.touch()
        tree = frames.WORD.pack(frames.Scope.TREE)
        for number in (*self._earlier_streams, *([self._stream.number] if self._stream else [])):
            self._room.instance.connection.send(number, frames.SIGNAL, tree, signal.SIGKILL)

    async def wait_closed(self) -> None:
        if (stream := self._stream) and not stream.ended:
            await _wait_or_kill(self._room, stream, 1)

    def saved_state(self) -> SavedShell:
        stream = self._stream
        return SavedShell(
            stream=stream.number if stream else 0,
            pid=stream.pid if stream else 0,
            earlier_streams=list(self._earlier_streams),
            count=self._count + len(_STOP_WAITS) + 2,  # past any report that is about to be sent
            running=self._running,
            exit_code=self._exit_code,
            env_digests=self._env_digests,
            is_lost=self._is_lost,
        )

    def adopt(self, saved: SavedShell, stream: Stream | None) -> None:
        """Takes over a restored shell. A command that it was in runs on until the next one."""
        self._earlier_streams, self._env_digests = list(saved.earlier_streams), saved.env_digests
        self._count, self._running, self._exit_code = saved.count, saved.running, saved.exit_code
        self._is_lost = saved.is_lost or bool(saved.stream and not stream)
        self._room.has_variables |= bool(saved.stream)
        if stream:
            self._stream, stream.pid, stream.on_output = stream, saved.pid, self._on_output

    def _on_output(self, number: int, data: bytes) -> None:
        """Reads reports. The shell closes its own stdout and stderr as it starts."""
        if number == 0:
            *lines, rest = (self._unread + data).split(b"\n")
            self._unread = rest[:_LONGEST_REPORT]
            for line in lines[-2:]:
                self._report = shell_code.parse_report(line) or self._report

    def _next_number(self) -> int:
        self._count += 1
        return self._count

    async def _ask(self, stream: Stream, code: str = "\n") -> int:
        """Sends the code and then asks for a report, whose number it returns."""
        number = self._next_number()
        await stream.write((code + shell_code.report(number)).encode())
        return number

    def _wanted_env(self, user: User) -> dict[str, str]:
        own = (self._context and self._context.env) or {}
        return {**self._room.env, **user.env, **own}

    def _exec(self, command: str | list[str]) -> Exec:
        """Describes a process that has the context's user, folder and variables."""
        if not (context := self._context):
            return Exec(room=self._room.id, command=command)
        user, env = context.user or None, context.env or None
        return Exec(room=self._room.id, command=command, cwd=context.cwd, user=user, env=env)

    def _retire(self) -> None:
        """Forgets a shell that has ended. Its jobs run on until the context is closed."""
        if self._stream:
            self._earlier_streams = [*self._earlier_streams, self._stream.number]
            del self._earlier_streams[:-_MOST_EARLIER_SHELLS]
        self._stream, self._running = None, 0

    async def _start(self, notes_holder: int = 0) -> Stream:
        op = self._exec([BASH, *shell_code.OPTIONS])
        payload, cwd = await commands.command_payload(
            self._room, op, frames.DUPLEX | frames.ANNOUNCE
        )
        self._check_open()
        assert self._user
        env = self._wanted_env(self._user)
        self._stream = stream = self._room.instance.connection.spawn(payload, self._on_output)
        self._room.has_variables, self._unread = True, b""
        try:
            number = await self._ask(stream, shell_code.set_up(notes_holder))
            await _wait_or_kill(
                self._room, stream, _START_TIMEOUT, lambda: self._report.number == number
            )
        except SandroomError:
            raise
        except OSError as error:
            self._stream = None
            raise commands.spawn_failure(error, cwd) from None
        if stream.ended:
            self._retire()
            self._check_open()
            raise SpawnError(f"bash ended as it started, with exit code {stream.exit_code}.")
        if not self._report.took_over:
            self._env, self._env_digests, self._exit_code = env, _digests(env), 0
        return stream

    def _check_open(self) -> None:
        if self._closed:
            raise ConflictError("The session was closed or restarted.", "Run the command again.")

    async def _stop(self, stream: Stream) -> None:
        """Ends the running command and its processes, or if it will not end, the shell too."""
        mark, grace = self._running, Grace(stream)
        for seconds in _STOP_WAITS:
            self._room.touch()
            # Both signals come before the kill, or bash would go on to the command's next step.
            stream.signal_shell(signal.SIGURG)
            stream.signal_shell(signal.SIGINT, mark)
            # Once this is answered, no signal is left over for the next command.
            number = await self._ask(stream)
            if await grace.wait(seconds, lambda: self._report.number == number):  # noqa: B023
                break
        else:
            stream.signal_shell(signal.SIGKILL, mark)
            self._room.instance.connection.lose_unless(
                lambda: stream.ended, 10, "it did not stop a command when told to"
            )
            await stream.until()
        stream.signal_shell(0, mark)  # it may have started more on its way out
        self._running = 0

    async def _hold(self, stream: Stream, script: str, capture: Capture, stdin: bytes) -> _Holder:
        assert self._user
        argv = [ROOMD, "hold", str(stream.pid), str(self._count)]
        encoded = commands.encode_script(self._room, script)
        payload = frames.spawn_payload(argv, {}, "/", self._user.ids, script=encoded)
        holder = _Holder(self._room, payload, capture, stdin)
        try:
            await _wait_or_kill(self._room, holder.stream, _START_TIMEOUT, lambda: holder.pid)
        except SandroomError:
            raise
        except OSError as error:
            raise commands.spawn_failure(error, "/") from None
        return holder

    async def _ready(self) -> Stream:
        """Returns a shell that is waiting for a command."""
        if self._stream and self._running:  # it was saved in the middle of one
            await self._stop(self._stream)
        if self._stream and self._stream.ended:
            self._retire()
            self._is_lost = True
        return self._stream or await self._start()

    async def _run(
        self,
        op: ExecInShell,
        command: str,
        variables: dict[str, str],
        timeout: float | None,
        emit: Emit | None,
    ) -> Cell:
        self._check_open()
        if not (self._stream or await _has_bash(self._room)):
            assignments = "".join(f"{n}={shlex.quote(text)}; " for n, text in variables.items())
            return await self._run_without_bash(op, assignments + command, emit)
        room = self._room
        capture = Capture(room.quota.output, emit, current_hold.get())
        self._user = self._user or await commands.find_user(room, self._exec("").user)
        if cwd := None if op.cwd is None else room.path(op.cwd):
            await commands.call_helper(room, self._user, "stat", f"{cwd}/.", limit=8192)
        for is_retry in (False, True):
            stream, env = await self._ready(), self._wanted_env(self._user)
            digests = self._env_digests if env == self._env else _digests(env)
            changed = {name for name, _ in digests.items() ^ self._env_digests.items()}
            script = shell_code.script(
                command,
                last_exit_code=self._exit_code,
                exports={name: env.get(name) for name in changed},
                variables=variables,
                env=op.env or {},
                cwd=cwd,
            )
            mark = self._next_number()
            holder = await self._hold(stream, script, capture, op.stdin)
            if holder.pid and not stream.ended:
                break
            await holder.end(room)
            await stream.sync()
            if is_retry or not stream.ended:  # otherwise the shell had just been killed
                complaint = holder.complaint.decode(errors="replace").strip()
                raise SpawnError(f"The shell could not be given the command: {complaint!r}.")
        self._watchdog = watchdog = _CommandWatchdog(room, stream, timeout)
        watchdog.is_default = op.timeout is None
        try:
            exit_code = shell_code.STOPPED
            if self._stop_is_due:
                watchdog.stop()
            else:
                self._running = mark
                exit_code = await self._await_command(
                    stream, shell_code.run(holder.pid, command), watchdog
                )
                if not (watchdog.stopping or stream.ended):
                    capture.truncated |= self._report.lost_output
            if not watchdog.stopping:  # which may have come before the exports
                self._env, self._env_digests = env, digests
            watchdog.cancel()
            if stream.ended:
                await self._replace(holder)
            else:
                self._exit_code = exit_code
        finally:
            watchdog.cancel()
            self._watchdog = None
            await holder.end(room, is_killed=not (watchdog.stopping or stream.ended))
        return Cell(**asdict(watchdog.result(exit_code, capture)), state_lost=self._is_lost)

    async def _await_command(self, stream: Stream, line: str, watchdog: Watchdog) -> int:
        number = await self._ask(stream, line)
        await stream.until(lambda: self._report.number == number or watchdog.stopping)
        if watchdog.stopping:
            await self._stop(stream)
            return shell_code.STOPPED
        self._running = 0
        return self._report.exit_code if stream.exit_code is None else stream.exit_code

    async def _replace(self, holder: _Holder) -> None:
        """Starts the next shell at once if the last may have left its state with the holder."""
        assert self._stream
        exit_code, was_lost = self._stream.exit_code, self._is_lost
        self._retire()
        self._is_lost = True
        if exit_code and not holder.stream.ended:
            with suppress(SpawnError, ConflictError, FileNotFoundError):  # the next command says it
                await self._start(holder.pid)
                if self._report.took_over:
                    self._is_lost, self._exit_code = was_lost, exit_code

    async def _run_without_bash(self, op: ExecInShell, command: str, emit: Emit | None) -> Cell:
        """Runs a cell in an `sh` of its own, and so reports that its state is lost."""
        if op.context:
            raise UnsupportedError(
                f"A session needs {BASH}, and the room has none.",
                "Install bash, or use room.exec, which needs only sh.",
            )

        def on_start(watchdog: Watchdog) -> None:
            self._watchdog = watchdog
            if self._stop_is_due:
                watchdog.stop()

        own = self._exec(command)
        env = {**(own.env or {}), **(op.env or {})}
        own = replace(own, cwd=op.cwd or own.cwd, env=env, stdin=op.stdin, timeout=op.timeout)
        try:
            result = await commands.execute(self._room, own, emit, on_start)
        finally:
            self._watchdog = None
        return Cell(**asdict(result), state_lost=True)
