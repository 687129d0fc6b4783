"""Starts the processes of one container, and ends them."""

import asyncio
import os
import signal
import socket
import struct
import subprocess
from collections.abc import Sequence
from contextlib import suppress

from sandroom.api.errors import WallUnavailableError
from sandroom.api.settings import printable
from sandroom.api.specs import Mount
from sandroom.linux.libc import pidfd_open, pidfd_send_signal
from sandroom.linux.sockets import ready
from sandroom.protocol import frames

_TIMEOUT = 60
_GREETING = frames.encode(0, frames.HELLO, frames.WORD.pack(frames.PROTOCOL_VERSION))
_CREDENTIALS = struct.Struct("iII")
_DESCRIPTOR = struct.Struct("i")


def socket_pair(kind: int = socket.SOCK_STREAM) -> tuple[socket.socket, socket.socket]:
    """Returns (ours, theirs). The kernel tells our end which process sent each message."""
    ours, theirs = socket.socketpair(type=kind)
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    return ours, theirs


async def receive_with_sender(
    channel: socket.socket, size: int, passed: list[int] | None = None
) -> tuple[bytes, int]:
    """With `passed`, it also takes one descriptor, and adds it to that list."""
    await ready(channel.fileno())
    space = socket.CMSG_SPACE(_CREDENTIALS.size)
    if passed is not None:
        # Without the padding, a Python built on an old glibc, as conda's is, misses the descriptor.
        space += socket.CMSG_SPACE(_DESCRIPTOR.size)
    try:
        data, extras, _, _ = channel.recvmsg(size, space, socket.MSG_CMSG_CLOEXEC)
    except ConnectionResetError:
        return b"", 0
    if passed is not None:
        for _, kind, value in extras:
            if kind == socket.SCM_RIGHTS:
                fds = [fd for (fd,) in _DESCRIPTOR.iter_unpack(value)]
                passed += fds[:1]
                for surplus in fds[1:]:  # the padding has space for one more
                    os.close(surplus)
    return data, _CREDENTIALS.unpack(extras[0][2])[0] if data else 0


async def run_launcher(command: Sequence[object], fds: Sequence[int]) -> None:
    """Runs steps of the launcher to their end. Raises OSError with its message if one fails."""
    with subprocess.Popen(
        [*map(str, command)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        pass_fds=fds,
        env={},
    ) as process:
        assert process.stderr
        await ready(process.stderr.fileno())  # which it writes to, or closes, only as it ends
        printed = process.stderr.read()
    if process.returncode:
        raise OSError(printed.decode(errors="replace").strip() or "the launcher was killed")


class Container:
    """The processes of one container.

    Make it on a thread that outlives it, since --die-with-parent follows the thread.
    """

    def __init__(self, command: Sequence[str], fds: Sequence[int]) -> None:
        self.command = command
        self.pid = 0  # roomd's, on the host
        self.pidfd = -1
        self.channel, theirs = socket_pair()
        try:
            self._process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                bufsize=0,
                pass_fds=fds,
                env={},
                cwd="/",
                start_new_session=True,
            )
        except BaseException:
            self.channel.close()
            raise
        finally:
            theirs.close()

    async def wait_for_hello(self, mounts: Sequence[Mount]) -> None:
        """Waits for roomd's first frame, and raises with bubblewrap's error if none comes."""
        assert self._process.stderr
        with self._process.stderr as errors:
            greeting = b""
            with suppress(TimeoutError):
                async with asyncio.timeout(_TIMEOUT):
                    greeting, self.pid = await receive_with_sender(self.channel, len(_GREETING))
            if greeting == _GREETING:
                self.pidfd = pidfd_open(self.pid)
                self.channel.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 0)
                return
            os.set_blocking(errors.fileno(), False)
            cause = printable((errors.read(4096) or b"no answer").decode(errors="replace").strip())
        from sandroom.linux.host.restrictions import namespace_remedy
        from sandroom.walls.mount_errors import raise_for_mount

        raise_for_mount(cause, mounts)
        raise WallUnavailableError(f"The container did not start: {cause}", namespace_remedy(cause))

    def kill(self) -> None:
        if self.pidfd >= 0:
            with suppress(ProcessLookupError):
                pidfd_send_signal(self.pidfd, signal.SIGKILL)

    async def end(self) -> None:
        """Kills PID 1 and waits. By then the kernel has killed all else in its namespace."""
        self.channel.close()
        if self.pidfd >= 0:
            self.kill()
            await ready(self.pidfd)
            os.close(self.pidfd)
            self.pidfd = -1
        if self._process.poll() is None:
            exited = pidfd_open(self._process.pid)
            kill = asyncio.get_running_loop().call_later(1, os.killpg, self._process.pid, 9)
            try:
                await ready(exited)
            finally:
                kill.cancel()
                os.close(exited)
            self._process.wait()
