"""Has layers written, packed and unpacked in a container, where hostile files can reach nothing.

The other ends are guest/roomd/layer.h for folders, and guest/python/_sandroom/packer for archives.
"""

import asyncio
import errno
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from sandroom.api.capture import Capture
from sandroom.api.errors import ImageError
from sandroom.api.images import Digest
from sandroom.api.settings import printable
from sandroom.api.threads import run_to_completion
from sandroom.images.interpreter import VENV
from sandroom.protocol import frames
from sandroom.protocol.stream import Stream
from sandroom.storage.blob_store import TOO_LARGE, disk_full
from sandroom.walls.driver import (
    PACKER_FOLDER,
    LaunchConfig,
    LinuxDriver,
    LinuxInstance,
    PackerFolder,
)

NO_LIMIT = 1 << 62
MAX_ENTRIES = 1_000_000
_COMMAND = [f"{VENV}/bin/python", "-I", "-m", "_sandroom.packer"]
_PIPE_SIZE = 1 << 20
_NEEDS_XATTRS = (
    "SANDROOM_HOME needs a file system with extended attributes, such as ext4, XFS or Btrfs. "
    "In Docker, put it on a volume."
)
# What the errors of guest/roomd/layer.h mean. Each completes "A layer ...".
_REFUSALS = {
    errno.EFBIG: "is too large",
    errno.E2BIG: f"has over {MAX_ENTRIES:,} entries",
    errno.ENAMETOOLONG: "has a path of over 4,000 characters",
    errno.ERANGE: "has more extended attributes than the file system of SANDROOM_HOME holds",
    errno.ESTALE: "changed while it was being read",
    errno.EBADMSG: "is damaged",
}


class Reply(msgspec.Struct):
    """What the program for archives prints."""

    digest: Digest | None = None
    refusal: str = ""
    errno: int = 0


class Stored(msgspec.Struct, frozen=True):
    """What `store-layer` prints about the layer that it has written."""

    size: int
    entries: int
    folders: int
    watches: int
    is_whole: bool  # it has all of the room's changes, and not only those since the last listing
    changes_usr: bool
    hard_links: bool


def _refusal(cause: str, code: int, hint: str = "") -> Exception:
    if code in (errno.ENOSPC, errno.EDQUOT):
        return disk_full()
    hint = _NEEDS_XATTRS if code in (errno.EPERM, errno.EOPNOTSUPP) else hint
    return ImageError(f"A layer {printable(cause)}.", hint)


class _Process(NamedTuple):
    stream: Stream
    printed: Capture

    async def finish(self) -> bytes:
        """Waits for a file call, and returns its output or raises its error."""
        await self.stream.until()
        if code := self.stream.exit_code:
            path = self.printed.kept["stderr"].decode(errors="replace")
            cause = _REFUSALS.get(code) or f"cannot be stored: {os.strerror(code)}"
            place = f", at {path!r:.300}" if path else ""
            raise _refusal(cause + place, code, "Change or remove that in the room, and try again.")
        return bytes(self.printed.kept["stdout"])


class Packer:
    """A container that has one folder of the blob store to work on."""

    def __init__(self, instance: LinuxInstance, owners: bool) -> None:
        self._connection = instance.connection
        self._owners = owners

    def _spawn(self, argv: Sequence[str], fds: Sequence[int], flags: int) -> _Process:
        """The first descriptor becomes stdin, and the others 3 and up."""
        printed = Capture(1 << 16)
        stream = self._connection.new_stream(printed)
        flags |= frames.PASSED_STDIN | frames.PASSED_MORE
        payload = frames.spawn_payload(argv, {}, "/", (0, 0), flags, (len(fds) - 1, 0))
        spawn = frames.encode(stream.number, frames.SPAWN, payload)
        self._connection.transmit(spawn, [*fds[1:], fds[0]])  # roomd takes stdin last
        return _Process(stream, printed)

    def _start_listing(self, out: int, words: Sequence[str], fds: Sequence[int]) -> _Process:
        return self._spawn(["layer", "out=0", *words], [out, *fds], frames.BUILTIN)

    def _start_storing(self, listing: int, size: int, entries: int) -> _Process:
        argv = ["store-layer", PACKER_FOLDER, f"{size} {entries}", str(int(self._owners))]
        return self._spawn(argv, [listing], frames.BUILTIN)

    async def list(self, out: int, words: Sequence[str], fds: Sequence[int]) -> None:
        """Writes a listing to `out`. guest/roomd/layer.c has the words; `fds` are 3 and up."""
        await self._start_listing(out, words, fds).finish()

    async def store(self, listing: int, size: int) -> Stored:
        """Writes out the listing in a file, unless it holds over `size` bytes."""
        os.lseek(listing, 0, os.SEEK_SET)
        printed = await self._start_storing(listing, size, MAX_ENTRIES).finish()
        return msgspec.json.decode(printed, type=Stored)

    async def copy(self, words: Sequence[str], fds: Sequence[int], size: int) -> Stored:
        """Does `list` and `store` at once, through a pipe."""
        import fcntl  # here, since Windows imports this module too

        reading, writing = os.pipe()
        try:
            with suppress(PermissionError):  # the account's pipes are at their limit
                fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
            storing = self._start_storing(reading, size, NO_LIMIT)
            listing = self._start_listing(writing, words, fds)
        finally:
            os.close(reading)
            os.close(writing)
        await storing.stream.until()
        if storing.stream.exit_code in (0, errno.EBADMSG):  # as when the listing was cut short
            await listing.finish()
        return msgspec.json.decode(await storing.finish(), type=Stored)

    async def convert(self, fds: Sequence[int], **request: Any) -> Reply:
        """Packs the folder into an archive, or unpacks archives into it."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ours, theirs:
            socket.send_fds(ours, [msgspec.json.encode({**request, "owners": self._owners})], fds)
            stream, printed = self._spawn(_COMMAND, [theirs.fileno()], 0)
            await stream.until()
        try:
            reply = msgspec.json.decode(printed.kept["stdout"], type=Reply)
        except msgspec.DecodeError:
            cause = printed.kept["stderr"].decode(errors="replace").strip().rpartition("\n")[2]
            reply = Reply(refusal=f"could not be read: {cause[:300] or 'its reader was killed'}")
        if reply.refusal:
            hint = TOO_LARGE if reply.refusal.startswith("is too large") else ""
            raise _refusal(reply.refusal, reply.errno, hint)
        return reply


async def _destroy(launch: asyncio.Task[LinuxInstance]) -> None:
    await asyncio.wait([launch])
    if not (launch.cancelled() or launch.exception()):
        await launch.result().destroy()


@asynccontextmanager
async def starting(
    driver: LinuxDriver, folder: PackerFolder
) -> AsyncIterator[Callable[[], Awaitable[Packer]]]:
    """Starts a container while the block goes on. What it yields waits for that container."""

    async def ready() -> Packer:
        return Packer(await asyncio.shield(launch), driver.guarantees.root_user)

    config = LaunchConfig(
        memory=None, cpus=None, processes=None, disk=1 << 20, packer_folder=folder
    )
    launch = asyncio.create_task(driver.start(config))
    try:
        yield ready
    finally:
        await run_to_completion(_destroy(launch))


async def run(driver: LinuxDriver, folder: Path, fds: Sequence[int], **request: Any) -> Reply:
    """With `pack`, writes `folder` to the one descriptor. With `unpack`, does the reverse."""
    async with starting(driver, PackerFolder(folder, writable="unpack" in request)) as ready:
        return await (await ready()).convert(fds, **request)


async def merge(driver: LinuxDriver, folder: Path, trees: Sequence[Path]) -> Stored:
    """Writes into `folder` one layer that shows what the trees do, which are lowest first."""
    packer_folder = PackerFolder(folder, writable=True, sources=tuple(trees))
    words = [f"source={path}" for path in reversed(packer_folder.source_paths())]
    async with starting(driver, packer_folder) as ready:
        return await (await ready()).copy(words, [], NO_LIMIT)
