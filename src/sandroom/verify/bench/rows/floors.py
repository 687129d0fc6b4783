"""Parts of the work of `exec` and `preload`, which show the least that those rows could take."""

import asyncio
import queue
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager

from sandroom import Room
from sandroom.api.specs import WORKSPACE
from sandroom.protocol import frames
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.room import LiveRoom
from sandroom.sdk.transport.embedded import embedded
from sandroom.verify.bench.rows.rooms import PANDAS, plain_pandas
from sandroom.verify.bench.rows.work import TRUE, Work, expect
from sandroom.walls.container.instance import ContainerInstance

_FORK_FOR_EACH_LINE = """
import gc, os, sys, pandas
gc.freeze()
for _ in sys.stdin:
    if not os.fork():
        exec(sys.argv[1])
        os._exit(0)
    print(os.wait()[1])
"""


def roomd_alone() -> Work:
    """The caller writes to roomd's socket itself: no engine, deadline or audit log."""

    async def take_channel(room: LiveRoom) -> tuple[socket.socket, bytes]:
        assert isinstance(room, LinuxRoom) and isinstance(room.instance, ContainerInstance)
        channel, user = room.instance.container.channel.dup(), room.exec_defaults.user
        room.instance.connection.detach()
        return channel, frames.spawn_payload([TRUE], room.env, WORKSPACE, user.ids, user.flags)

    with Room() as room:
        channel, payload = embedded().in_room(room.id, take_channel)
        request = frames.encode(1, frames.SPAWN, payload) + frames.encode(1, frames.INPUT_END)
        success = frames.encode(1, frames.EXITED, frames.WORD.pack(0))

        def work() -> None:
            channel.sendall(request)
            expect(channel.recv(len(success)) == success)

        with channel:
            channel.setblocking(True)
            yield work


def no_sandbox_on_a_loop() -> Work:
    """A task of an event loop on another thread calls subprocess.run, as a handle's call would."""
    loop, exit_codes = asyncio.new_event_loop(), queue.SimpleQueue[int]()
    threading.Thread(target=loop.run_forever, daemon=True).start()

    async def run_true() -> None:
        exit_codes.put(subprocess.run([TRUE], capture_output=True).returncode)

    def work() -> None:
        loop.call_soon_threadsafe(loop.create_task, run_true())
        expect(exit_codes.get() == 0)

    yield work


def forked_pandas() -> Work:
    """The script in a plain fork of a Python that has imported pandas, until that has exited."""
    command = [sys.executable, "-Su", "-c", _FORK_FOR_EACH_LINE, PANDAS]
    with (
        contextmanager(plain_pandas)(),
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent,
    ):

        def work() -> None:
            assert parent.stdin and parent.stdout
            parent.stdin.write(b"\n")
            parent.stdin.flush()
            expect(parent.stdout.readline() == b"4950\n" and parent.stdout.readline() == b"0\n")

        yield work
