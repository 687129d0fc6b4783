"""Saves and restores a VM, by QEMU's live migration over a socket.

A socket is the one way that works with every QEMU: 7.2 has no `file:` address, and 11 refuses a
descriptor of a file. It also keeps the file itself, and so the host's disk, out of QEMU's reach.
"""

import asyncio
import socket
from pathlib import Path

from sandroom.linux.sockets import AsyncSocket
from sandroom.walls.microvm.qmp import Qmp

_FD_NAME = "state"
_CHUNK = 1 << 20
_POLL = 0.004
# QEMU keeps adding statuses for a migration that is under way, so these are the ones that end it.
_ENDED = (None, "none", "completed", "failed", "cancelled")


async def _write_stream(stream: AsyncSocket, path: Path, most: int) -> None:
    with path.open("xb") as file:
        while data := await stream.receive(_CHUNK):
            if file.tell() + len(data) > most:
                raise OSError("it sent more than the VM's memory can hold")
            await asyncio.to_thread(file.write, data)


async def _run_on(qmp: Qmp) -> object:
    """Continues the VM once any migration has ended. Returns the status that it ended with."""
    while (status := await qmp.status("query-migrate")) not in _ENDED:
        await asyncio.sleep(_POLL)
    while await qmp.status("query-status") == "finish-migrate":
        await asyncio.sleep(_POLL)
    await qmp.call("cont")
    return status


async def save(qmp: Qmp, path: Path, most: int) -> None:
    """Writes at most `most` bytes to a new file. The VM then runs on, even after an OSError."""
    ours, theirs = socket.socketpair()
    try:
        with ours:  # once it is closed, a migration that is under way fails
            with theirs:
                await qmp.call("getfd", {"fdname": _FD_NAME}, theirs.fileno())
            await qmp.call("migrate-set-parameters", {"max-bandwidth": 1 << 40})
            await qmp.call("stop")
            await qmp.call("migrate", {"uri": f"fd:{_FD_NAME}"})
            await _write_stream(AsyncSocket(ours), path, most)
    except OSError:
        await _run_on(qmp)
        raise
    if (status := await _run_on(qmp)) != "completed":
        raise OSError(f"its migration ended as {status!s:.40}")


async def restore(qmp: Qmp, stream: socket.socket, path: Path) -> None:
    """Sends a saved VM to a QEMU that has the other end of `stream`, and continues it."""
    stream.setblocking(False)
    with path.open("rb") as file:
        await asyncio.get_running_loop().sock_sendfile(stream, file)
    stream.shutdown(socket.SHUT_WR)
    while await qmp.status("query-status") == "inmigrate":
        await asyncio.sleep(_POLL)
    await qmp.call("cont")
