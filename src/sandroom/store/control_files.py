"""The file in a run's folder that tells other processes of the same user how to reach its rooms.

A process that shares its rooms listens on a control socket, and a client needs two things to use
it. The socket has an abstract name, which exists only in the host's network namespace, so no mount
can bring it into a room. The token is in this file, which keeps out a program that has the host's
network and the user's id but not the user's files, such as a container of another tool.
"""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from sandroom.linux import locks

_NAME = "control-v1"


class ControlFile(msgspec.Struct, frozen=True):
    name: str  # of the abstract socket
    token: str

    @property
    def address(self) -> str:
        return f"\0{self.name}"


def write(run_folder: Path, control: ControlFile) -> None:
    with locks.opened(run_folder / _NAME, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as fd:
        os.write(fd, msgspec.json.encode(control))


def read(run_folder: Path) -> ControlFile | None:
    """Returns None unless the run's process is alive, and has begun to share its rooms."""
    with suppress(OSError, msgspec.DecodeError):
        control = msgspec.json.decode((run_folder / _NAME).read_bytes(), type=ControlFile)
        with locks.opened(run_folder) as lock:
            if not locks.try_lock(lock, shared=True):
                return control
    return None


def sharing_runs(runs: Path) -> Iterator[Path]:
    """Yields the folder of each live process that shares its rooms."""
    for file in sorted(runs.glob(f"*/{_NAME}")):
        if read(file.parent):
            yield file.parent


def _peer(connection: socket.socket) -> tuple[int, int]:
    """Returns the process id and the user id of the other end."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, uid, _ = struct.unpack("iII", credentials)
    return pid, uid


def is_own_user(connection: socket.socket) -> bool:
    """Whether the other end is this user's. An abstract socket has no permissions of its own."""
    return _peer(connection)[1] == os.geteuid()


def suspended_peer(connection: socket.socket) -> int | None:
    """Returns the id of the process at the other end, if it is stopped, as by Ctrl-Z."""
    pid, _ = _peer(connection)
    with suppress(OSError):
        if b"\nState:\tT" in Path(f"/proc/{pid}/status").read_bytes():
            return pid
    return None
