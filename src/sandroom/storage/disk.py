"""One room's disk, while this process has it locked. disk_folders.py describes its folder."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from sandroom.api.errors import ConflictError, StoreError
from sandroom.api.threads import run_to_completion
from sandroom.linux import libc, locks
from sandroom.storage import disk_image
from sandroom.storage.disk_folders import DiskRecord, in_background, remove_garbage, used_on_host
from sandroom.storage.disk_image import DiskImage
from sandroom.storage.disk_reserve import Reserve

HARD = "hard quota: an ext4 image on a loop device"
SOFT = "soft quota: a watcher of a folder, which stops the processes that write past it"
_UNMOUNT_TIMEOUT = 60


def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text()


def _fsync(*paths: Path) -> None:
    for path in paths:
        with locks.opened(path) as fd:
            os.fsync(fd)


class Disk:
    """Each `Disks.create`, `Disks.open` and `hold` needs a `release`."""

    def __init__(
        self,
        folder: Path,
        record: DiskRecord,
        lock: int,
        reserve: Reserve,
        on_last_release: Callable[["Disk"], Awaitable[None]],
    ) -> None:
        self.name = folder.name
        self.folder = folder
        self.tenant = record.tenant
        self.size = record.size
        self.durable = record.durable
        self.ceiling = record.size  # what it may hold for now: see `set_ceiling`
        self.reserve = reserve
        self.image: DiskImage | None = None  # None under a soft quota
        self.is_empty = True  # no instance has started on it
        self.holds = 1
        # Each instance that runs on the disk, or has a volume of it, adds its own to these.
        self.on_lost: set[Callable[[str], None]] = set()
        self.on_ceiling: set[Callable[[int], None]] = set()
        # The instance that runs on the disk sets these.
        self.update_used: Callable[[], Awaitable[None]] | None = None
        self.stops: Callable[[], int] = int  # how often a soft quota has stopped its processes
        self._lock = lock
        self._mounted: list[int] = []  # the descriptors that keep its file system mounted
        self._on_last_release = on_last_release

    @property
    def descriptors(self) -> list[int]:
        return [self._lock, *self._mounted]

    @property
    def mechanism(self) -> str:
        return HARD if self.image else SOFT

    @property
    def files(self) -> Path:
        """Where the host finds the disk's files. They are hostile: follow no symlink in them."""
        if self.image:
            return Path(f"/proc/{os.getpid()}/fd/{self.image.root}")
        return self.folder / "files"

    @property
    def is_kept(self) -> bool:
        return (self.folder / "kept").exists()

    def used(self) -> int:
        """Under a soft quota this is the last reading, which `update_used` renews."""
        return self.image.used() if self.image else used_on_host(self.folder)

    def set_ceiling(self, size: int) -> None:
        """Makes the disk full at `size` bytes, or at its own size if that is less."""
        self.ceiling = min(max(size, 0), self.size)
        for callback in self.on_ceiling.copy():
            callback(self.ceiling)
        if self.image and self.image.quota != self.ceiling:
            self.reserve.set_quota(self.image, self.ceiling)

    def lower_size(self, size: int | None) -> None:
        """Makes the disk smaller until it is next opened. Call it before an instance has it."""
        self.size = min(size or self.size, self.size)
        self.set_ceiling(self.size)

    def keep(self) -> None:
        """Makes the disk outlive this process, and a crash. It blocks for a few fsyncs."""
        if self.is_kept:
            return
        if self.durable:
            _fsync(self.folder / ("image" if self.image else "files"))
        else:
            self._mark_unsynced()
        _fsync(self.folder / "disk.json")
        (self.folder / "kept").touch(0o600)
        _fsync(self.folder, self.folder.parent)

    def discard(self) -> None:
        """Stops keeping the disk. It is removed in the background, after its last release."""
        (self.folder / "kept").unlink(missing_ok=True)
        if not self.holds:
            remove_garbage([self.folder])

    def hold(self) -> None:
        """Keeps the disk locked after its instance is destroyed, for another one to start on."""
        self.holds += 1

    async def release(self, mounts: int | None = None) -> None:
        """Ends one hold. The last one unlocks a kept disk, and starts to remove any other.

        `mounts` is the mount namespace of an instance that has ended, which this closes. Unmounting
        can take seconds, so it is waited for only if the disk may be used again.
        """
        await run_to_completion(self._release(mounts))

    async def _release(self, mounts: int | None) -> None:
        if mounts is not None:
            if self.holds > 1 or self.is_kept:
                await asyncio.wrap_future(in_background(partial(locks.close_mount, mounts)))
            else:
                self._mounted.append(mounts)
        self.holds -= 1
        if not self.holds:
            await self._on_last_release(self)

    # The rest blocks, and is for `Disks` to call on a thread.

    def mount_image(self) -> None:
        self._mounted.append(image := locks.open(self.folder / "image", os.O_RDWR | os.O_CREAT))
        # A loop device shares this lock for as long as it has the file. After its process dies,
        # that is until the kernel has written everything out. Two mounts would corrupt the image.
        deadline = time.monotonic() + _UNMOUNT_TIMEOUT
        while not locks.try_lock(image):
            if time.monotonic() > deadline:
                raise ConflictError(f"The disk {self.name} is still mounted.", "Try again later.")
            time.sleep(0.01)
        if self.is_empty:
            disk_image.write_empty(image, self.size, has_journal=self.durable)
        self.image = DiskImage(self.folder, image, self.size, self._mounted.append)

    def resume(self) -> None:
        """Gets a kept disk ready for use. Raises if a power cut may have left it inconsistent."""
        self.is_empty = False
        unsynced = self.folder / "unsynced"
        if unsynced.exists() and unsynced.read_text() != _boot_id():
            raise StoreError(
                f"The disk {self.name} was not written out before this machine went down.",
                "Close its room. One with keep=True survives that.",
            )
        self._report_lost_writes()
        if not (self.durable or unsynced.exists()):
            self._mark_unsynced()
        if (self.folder / "image").exists():
            self.mount_image()

    def _report_lost_writes(self) -> None:
        """With a journal the files are only older, so the caller may go on once it knows."""
        if (note := self.folder / disk_image.AT_RISK).exists():
            hint = "Close its room. One with keep=True survives that."
            if self.durable:
                note.unlink()
                hint = "Call again to go on with the files that it has, and check the latest."
            raise StoreError(
                f"The disk {self.name} may have lost its writes of the last seconds that it ran: "
                "the host's disk was full or failing.",
                hint,
            )

    def _mark_unsynced(self) -> None:
        (self.folder / "unsynced").write_text(_boot_id())
        _fsync(self.folder / "unsynced", self.folder)

    def sync_and_close(self) -> None:
        try:
            if self.image:
                self.image.finish_writes()
                self.unmount()
                _fsync(self.folder / "image")
            else:
                with locks.opened(self.files) as files:
                    libc.sync_file_system(files)
            (self.folder / "unsynced").unlink(missing_ok=True)
            _fsync(self.folder)
        finally:
            self.close()

    def unmount(self) -> None:
        while self._mounted:
            locks.close_mount(self._mounted.pop())

    def close(self) -> None:
        try:
            self.unmount()
        finally:
            locks.close(self._lock)
