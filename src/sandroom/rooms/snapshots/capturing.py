"""Copies what a room has changed since its last capture into a folder."""

import asyncio
import mmap
import os
import stat
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import IO

from sandroom.api.errors import ImageError
from sandroom.api.images import Contents
from sandroom.api.threads import start_thread
from sandroom.linux import inotify
from sandroom.linux.libc import inotify_init
from sandroom.rooms.linux_room import LinuxRoom
from sandroom.rooms.snapshots import packer
from sandroom.walls.driver import LinuxDriver, PackerFolder

_SHORTEST_SECRET = 8  # a shorter one would turn up by chance
_WORTH_WATCHING = 4 << 20  # below that, reading every file takes a few milliseconds
_SHARE = 4  # of the account's inotify instances and watches, a process takes a quarter at most


def refuse_secrets(data: bytes | mmap.mmap, secrets: Iterable[str]) -> None:
    """Raises if the data holds the real value of a secret."""
    if any(
        len(secret) >= _SHORTEST_SECRET and data.find(secret.encode()) >= 0 for secret in secrets
    ):
        raise ImageError(
            "The room holds the real value of one of its secrets, so it cannot be saved.",
            "Remove the value from the room.",
        )


def search_for_secrets(fd: int, secrets: Sequence[str]) -> None:
    """Like `refuse_secrets`, for a file that no room can shorten. It blocks."""
    if secrets and os.fstat(fd).st_size:
        with mmap.mmap(fd, 0, prot=mmap.PROT_READ) as data:
            refuse_secrets(data, secrets)


class Watchers:
    """Shares out inotify instances, which tell a listing what a container may have written to.

    The room that was captured longest ago loses its own first. It is then slower to capture,
    because every file is compared: see guest/roomd/layer_writes.c.
    """

    def __init__(self) -> None:
        self._fds: dict[LastCapture, int] = {}  # least recently used first
        self._watches: dict[LastCapture, int] = {}
        self.most_watches = inotify.account_limit("watches") // _SHARE
        self._most_instances = inotify.account_limit("instances") // _SHARE

    def take(self, last: "LastCapture") -> int | None:
        """Returns the room's instance, unless the account has none left."""
        if last not in self._fds:
            last.forget_events()
            with suppress(OSError):
                self._fds[last] = inotify_init()
        if (fd := self._fds.pop(last, None)) is not None:
            self._fds[last] = fd
        return fd

    def count(self, last: "LastCapture", watches: int) -> None:
        """Notes how many watches a room has, and gets back within the limits."""
        if not watches:
            self.drop(last)
        elif last in self._fds:
            self._watches[last] = watches
        while (
            len(self._fds) > self._most_instances or sum(self._watches.values()) > self.most_watches
        ):
            self.drop(next(iter(self._fds)))

    def drop(self, last: "LastCapture") -> None:
        self._watches.pop(last, None)
        if (fd := self._fds.pop(last, None)) is not None:
            try:
                start_thread(lambda: os.close(fd))  # the kernel takes some 10 ms over that
            except RuntimeError:  # Python is exiting
                os.close(fd)


class LastCapture:
    """What a live room's next capture is compared with, and stacked on."""

    def __init__(self, watchers: Watchers, scratch: Path) -> None:
        self.contents: Contents | None = None
        # Names the listing that gave the contents. If the index has another, all is listed anew.
        self.token = ""
        self.secrets: frozenset[str] = frozenset()  # those that the contents are known to lack
        self.watchers = watchers
        self.index: IO[bytes] = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        self._held = ExitStack()
        self._lock = asyncio.Lock()
        self._users = 0
        self._is_closed = False

    @asynccontextmanager
    async def exclusive(self) -> AsyncIterator[None]:
        self._users += 1
        try:
            async with self._lock:
                yield
        finally:
            self._users -= 1
            if self._is_closed:
                self.close()

    def forget_events(self) -> None:
        """Clears `has_all_events` of the index, as guest/roomd/layer.h has it."""
        os.pwrite(self.index.fileno(), b"\0", 0)

    def remember(
        self, contents: Contents, token: str, secrets: Iterable[str], held: ExitStack
    ) -> None:
        """`held` keeps the contents' layers, even after their snapshot has been removed."""
        self._held.close()
        self.contents, self.token, self._held = contents, token, held
        self.secrets = frozenset(secrets)

    def close(self) -> None:
        """Lets go of everything, as soon as no capture is under way."""
        self._is_closed = True
        if not self._users:
            self._held.close()
            self.index.close()
            self.watchers.drop(self)


def _is_worth_watching(room: LinuxRoom, upper: int) -> bool:
    """Whether inotify would save time. On a disk, a write through a mapping sets the ctime."""
    space = os.fstatvfs(upper)
    used = (space.f_blocks - space.f_bfree) * space.f_frsize
    return not room.config.on_disk and used >= _WORTH_WATCHING


def _folder_arguments(
    room: LinuxRoom, uppers: Sequence[int], last: LastCapture | None
) -> tuple[list[str], list[int]]:
    """Returns the words and descriptors with which the packer lists a room's upper folders."""
    passed = {"usr": uppers[1]} if len(uppers) > 1 else {}
    passed["source"] = uppers[0]
    more = []
    if last:
        passed["index"] = last.index.fileno()
        if _is_worth_watching(room, uppers[0]) and (fd := last.watchers.take(last)) is not None:
            passed["watcher"] = fd
            more = [f"watches={last.watchers.most_watches}", "view=../.."]
    words = [f"{name}={number}" for number, name in enumerate(passed, start=3)]
    return [*words, *more], list(passed.values())


async def copy_changes(
    driver: LinuxDriver,
    room: LinuxRoom,
    draft: Path,
    secrets: Sequence[str],
    last: LastCapture | None = None,
    since: str = "",
    token: str = "",
    meanwhile: Callable[[], Awaitable[None]] | None = None,
) -> packer.Stored:
    """Writes the room's changes into `draft`/root: all, or those after the listing `since`.

    The room is paused while its files are read. `meanwhile` runs first in that same pause.
    """
    space = os.statvfs(draft)
    limit = room.quota.disk or space.f_bavail * space.f_frsize
    words = [f"since={since}", f"token={token}", *(f"omit={file}" for file in room.injected_files)]
    async with packer.starting(driver, PackerFolder(draft / "root", writable=True)) as ready:
        with ExitStack() as opened:
            async with room.paused():
                if meanwhile:
                    await meanwhile()
                found = await room.instance.open_changes(opened, draft.parent, limit, words)
                listing, container = found[0], await ready()
                if stat.S_ISDIR(os.fstat(listing).st_mode):
                    limit *= 2  # a room can be a little past a soft quota, and still be saved
                    more, fds = _folder_arguments(room, found, last)
                    if not secrets:
                        return await container.copy([*more, *words], fds, limit)
                    # The host searches the listing, since no container may learn a secret.
                    listing = opened.enter_context(tempfile.TemporaryFile(dir=draft)).fileno()
                    await container.list(listing, [*more, *words], fds)
            if secrets:
                await asyncio.to_thread(search_for_secrets, listing, secrets)
            return await container.store(listing, limit)
