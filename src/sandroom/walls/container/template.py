"""A Python that has imported some modules in a container of its own, and forks into rooms.

guest/python/_sandroom/template.py is the other end. docs/internals/containers.md has the design.
"""

import asyncio
import os
import re
import resource
import signal
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from sandroom.api.diagnostics import logging_failure
from sandroom.api.errors import PackageError, SpawnError
from sandroom.api.settings import printable
from sandroom.api.specs import WORKSPACE
from sandroom.api.threads import run_to_completion
from sandroom.images.interpreter import VENV
from sandroom.linux.ids import USER_ID
from sandroom.linux.programs import syscall_numbers
from sandroom.protocol import frames
from sandroom.protocol.stream import OnOutput, Stream, discard
from sandroom.walls.container import plan, supervisor
from sandroom.walls.container.instance import ContainerInstance
from sandroom.walls.container.launch import receive_with_sender, socket_pair

_IMPORT_TIMEOUT = 300
_FORK_TIMEOUT = 30
_NO_ANSWER = f"The preloaded interpreter did not fork within {_FORK_TIMEOUT} s."
_FEW_PROCESSES = 16  # under such a limit, a waiting interpreter could keep a command from starting


async def _take_over(stream: Stream) -> bool:
    """Asks a waiting interpreter to serve cells. A command may have killed or stopped it."""
    answered: set[int] = set()
    stream.on_output = lambda number, _: answered.add(number)
    stream.signal(signal.SIGCONT)
    with suppress(OSError):  # TimeoutError is one
        async with asyncio.timeout(_FORK_TIMEOUT):
            await stream.write(b"?")
            await stream.until(lambda: 0 in answered)
    if 0 in answered and not stream.ended:
        return True
    stream.signal(signal.SIGKILL)
    return False


class Template:
    def __init__(self, host: plan.Host, instance: ContainerInstance) -> None:
        self.instance = instance
        self.rooms = 0
        self._host = host
        self._requests, self._their_end = socket_pair(socket.SOCK_SEQPACKET)
        instance.on_destroyed(self._requests.close)
        self._process: Stream | None = None
        self._printed = b""
        # One request of each kind at a time, so that their socket never fills. A running room can
        # hold up its own fork, which must not keep new rooms from starting.
        self._new_rooms, self._running_rooms = asyncio.Lock(), asyncio.Lock()
        self._has_threads = self._is_stuck = False
        self._size = 0

    @property
    def alive(self) -> bool:
        return self._process is not None and not (self._process.ended or self._is_stuck)

    def _keep_tail(self, _: int, data: bytes) -> None:
        self._printed = (self._printed + data)[-2000:]

    async def import_modules(self) -> None:
        config, connection = self.instance.config, self.instance.connection
        argv = [f"{VENV}/bin/python", "-P", "-m", "_sandroom.template", *config.preload]
        flags = frames.PASSED_STDIN | frames.UNTAGGED  # its children take their own tags
        payload = frames.spawn_payload(argv, plan.environment(config), WORKSPACE, (0, 0), flags)
        self._process = connection.new_stream(self._keep_tail)
        with self._their_end:
            spawn = frames.encode(self._process.number, frames.SPAWN, payload)
            connection.transmit(spawn, [self._their_end.fileno()])
        names = ", ".join(config.preload)
        try:
            async with asyncio.timeout(_IMPORT_TIMEOUT):
                imported, pid = await receive_with_sender(self._requests, 1)
                if not imported:
                    await self._process.until()
        except TimeoutError:
            raise PackageError(f"Importing {names} took over {_IMPORT_TIMEOUT} s.") from None
        if not imported:
            cause = printable(self._printed.decode(errors="replace").strip())
            raise PackageError(
                f"Preloading {names} failed: {cause or 'it was killed'}",
                "Name each module's package in packages=. A large one needs more limits.memory.",
            )
        if re.search(rb"^VmFlags:.* sh ", Path(f"/proc/{pid}/smaps").read_bytes(), re.MULTILINE):
            raise PackageError(
                f"Importing {names} maps shared memory, which would connect the rooms.",
                "Import it in a cell, not through preload=.",
            )
        self._has_threads = len(os.listdir(f"/proc/{pid}/task")) > 1
        self._size = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize()
        self._requests.setblocking(False)

    def _can_share_memory(self, room: ContainerInstance) -> bool:
        """Says whether a process with the template's own memory may enter a new room.

        That process runs the libraries' fork handlers, and a thread that one of them restarted
        would die with it. The watcher would kill it if it were over the room's memory limit.
        """
        limit = room.config.memory
        return not (self._has_threads or (limit and limit < 2 * self._size))

    async def fork_into(
        self, room: ContainerInstance, seccomp: bytes, on_output: OnOutput
    ) -> Stream:
        """Returns the room's waiting interpreter if that is still usable, or else forks one."""
        stream, room.waiting_interpreter = room.waiting_interpreter, None
        if not (stream and await _take_over(stream)):
            return await self._fork(room, seccomp, on_output, is_new_room=False)
        stream.on_output = on_output
        return stream

    async def fork_ahead(self, room: ContainerInstance, seccomp: bytes) -> None:
        """Gives a room an interpreter that waits for its first cell.

        No code may have run in the room, nor may it be ended meanwhile: a process that shares the
        template's memory may enter it for a moment.
        """
        if (room.config.processes or _FEW_PROCESSES) < _FEW_PROCESSES:
            return
        with suppress(SpawnError):  # the first cell tries again, and reports it
            fork = self._fork(room, seccomp, discard, is_new_room=True)
            room.waiting_interpreter = await run_to_completion(fork)

    async def _fork(
        self, room: ContainerInstance, seccomp: bytes, on_output: OnOutput, *, is_new_room: bool
    ) -> Stream:
        """Forks an interpreter into a room's namespaces and cgroup, and has its roomd adopt it."""
        has_root = self._host.ids.has_range
        capabilities = plan.root_capabilities(room.config) if has_root else {}
        second_filter = supervisor.seccomp_program(self._host.duties(room.config))
        with ExitStack() as ours:
            control, their_control = map(ours.enter_context, socket_pair())
            outputs = []
            stream = room.connection.new_stream(on_output)
            request = {
                "is_new_room": is_new_room,
                "shares_memory": is_new_room and self._can_share_memory(room),
                "user": USER_ID,
                "has_groups": self._host.ids.has_range,
                "capabilities": list(capabilities.values()),
                "limits": list(plan.resource_limits(self._host, room.config).items()),
                "tag": stream.number,
                "seccomp": seccomp.hex(),
                "held": second_filter.hex(),
                "seccomp_call": syscall_numbers()["seccomp"],
            }
            async with self._new_rooms if is_new_room else self._running_rooms:
                with ExitStack() as theirs:
                    theirs.enter_context(their_control)
                    fds = [room.container.pidfd, their_control.fileno()]
                    for reading, writing in (os.pipe(), os.pipe()):
                        ours.callback(os.close, reading)
                        theirs.callback(os.close, writing)
                        os.fchmod(writing, 0o666)  # as roomd does, for /dev/stdout
                        outputs.append(reading)
                        fds.append(writing)
                    for path in room.cgroup.join_files:
                        fds.append(theirs.enter_context(open(path, "wb", buffering=0)).fileno())
                    with suppress(OSError):  # shows below, as the end of `control`
                        socket.send_fds(self._requests, [msgspec.json.encode(request)], fds)
                pid, listeners = b"", list[int]()
                try:
                    async with asyncio.timeout(_FORK_TIMEOUT):
                        pid, host_pid = await receive_with_sender(
                            control, frames.WORD.size, listeners
                        )
                except TimeoutError:
                    if is_new_room:  # the template could still enter it, so it must not be used
                        self._is_stuck = True  # the next room gets a new template
                        raise PackageError(_NO_ANSWER) from None
                except OSError:
                    pass
                for listener in listeners:
                    ours.callback(os.close, listener)
            if len(pid) != frames.WORD.size:
                os.set_blocking(outputs[1], False)
                with open(outputs[1], "rb", buffering=0, closefd=False) as errors:
                    cause = (errors.read(1000) or b"it was killed").decode(errors="replace")
                raise SpawnError(f"The preloaded interpreter did not start: {printable(cause)}.")
            control.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 0)
            if "cpu" not in self._host.controllers:  # it still has the template's cores
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(host_pid, os.sched_getaffinity(room.container.pid))
            stream.pid = frames.word(pid)
            payload = pid + frames.WORD.pack(len(listeners))
            adopt = frames.encode(stream.number, frames.ADOPT, payload)
            room.connection.transmit(adopt, [control.fileno(), *outputs, *listeners])
        return stream

    async def close(self) -> None:
        with logging_failure("Cleaning up after a template"):
            await self.instance.destroy()
